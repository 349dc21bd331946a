"""Synthetic chest phantoms for demos and tests. They contain no patient data."""

import os
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.special import expit

CLASSES = ("clear", "consolidation", "diffuse")


def write_phantoms(
    directory: str | os.PathLike[str], per_class: int = 100, size: int = 128, seed: int = 0
) -> Path:
    """Write `per_class` PNG files to a subdirectory of `directory` for each class."""
    rng = np.random.default_rng(seed)
    for name in CLASSES:
        Path(directory, name).mkdir(parents=True, exist_ok=True)
        for index in range(per_class):
            pixels = (draw_phantom(name, size, rng) * 255).round().astype(np.uint8)
            Image.fromarray(pixels).save(Path(directory, name, f"synthetic-{name}-{index:03}.png"))
    return Path(directory)


def draw_phantom(finding: str, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return a (size, size) image in [0, 1]. Only the lung opacity depends on `finding`."""
    grid_y, grid_x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j] * rng.uniform(0.92, 1.1)
    rotation = rng.normal(0, 0.04)
    x = grid_x + rotation * grid_y + rng.normal(0, 0.03)
    y = grid_y - rotation * grid_x + rng.normal(0, 0.04)

    def draw_ellipse(
        centre_x: float, centre_y: float, radius_x: float, radius_y: float, softness: float = 0.04
    ) -> np.ndarray:
        radius_x, radius_y = np.array([radius_x, radius_y]) * rng.uniform(0.92, 1.08, 2)
        distance = np.hypot((x - centre_x) / radius_x, (y - centre_y) / radius_y)
        return expit((1 - distance) / softness)

    def draw_texture(sigma: float) -> np.ndarray:
        smooth = gaussian_filter(rng.normal(size=(size, size)), sigma * size)
        return smooth / smooth.std()

    body = np.maximum(draw_ellipse(0, 0.3, 0.88, 1.2), draw_ellipse(0, -1, 0.25, 0.4))
    heart = draw_ellipse(0.1, 0.28, 0.3, 0.27, 0.08)
    diaphragm = np.maximum(draw_ellipse(-0.4, 0.85, 0.5, 0.36), draw_ellipse(0.42, 0.92, 0.5, 0.36))
    lung_fields = np.maximum(*(draw_ellipse(offset, 0.05, 0.31, 0.72) for offset in (-0.39, 0.39)))
    lungs = lung_fields * (1 - diaphragm) * (1 - 0.85 * heart)
    ribs = expit(6 * np.sin(rng.uniform(30, 36) * (y - 0.55 * x**2) + rng.uniform(0, 6)) - 2)
    spine = np.exp(-((x / 0.08) ** 2)) * (1 + 0.15 * np.sin(55 * y))

    opacity = np.zeros_like(x)
    if finding == "consolidation":
        patch = draw_ellipse(rng.choice([-0.42, 0.45]), rng.uniform(-0.3, 0.25), 0.2, 0.2, 0.2)
        opacity = rng.uniform(0.15, 0.4) * patch
    elif finding == "diffuse":
        opacity = rng.uniform(0.03, 0.14) * expit(3 * draw_texture(0.012) - 1)
    tissue = 0.55 + 0.18 * spine + 0.1 * diaphragm + 0.08 * ribs * lung_fields
    tissue += 0.025 * draw_texture(0.02)
    image = 0.05 + body * (tissue - lungs * (0.38 - opacity)) + rng.normal(0, 0.012, x.shape)
    return image.clip(0, 1) ** rng.uniform(0.85, 1.15)
