"""Synthetic lateral chest views: random drawings, blended with one half of a real frontal view."""

import numpy as np
from non_chests import GRID_X, GRID_Y, sample_texture
from numpy.random import Generator
from scipy.ndimage import gaussian_filter, map_coordinates
from scipy.special import expit


def draw_lateral(frontal: np.ndarray, rng: Generator) -> np.ndarray:
    """Return an image in [0, 1] of a patient who faces left. `frontal` supplies the texture."""
    uniform = rng.uniform
    # In these coordinates the lung spans x = -1 (sternum) to 1 and y = -1 (apex) to about 1.
    y = (GRID_Y + uniform(-0.1, 0.3)) / uniform(0.5, 0.8) + 0.03 * sample_texture(rng, 3)
    x = (GRID_X + uniform(-0.2, 0.2)) / uniform(0.35, 0.75) + 0.03 * sample_texture(rng, 3)
    x = x + uniform(-0.15, 0.25) * y

    def draw_blob(center_x: float, center_y: float, width: float, height: float) -> np.ndarray:
        distance = np.hypot(
            (x - center_x - rng.normal(0, 0.08)) / (width * uniform(0.75, 1.25)),
            (y - center_y - rng.normal(0, 0.08)) / (height * uniform(0.75, 1.25)),
        )
        return expit((1 - distance) / uniform(0.04, 0.25))

    upper, lower = (0.1 - y).clip(min=0), (y - 0.1).clip(min=0)
    back = 1 - uniform(0.2, 0.6) * upper**2 - uniform(0, 0.2) * lower**2
    front = -1 + uniform(0.3, 0.9) * upper**2 + uniform(-0.1, 0.1) * lower
    diaphragm = uniform(0.45, 0.85) + uniform(0.1, 0.4) * (x + uniform(0, 0.7)) ** 2
    lung = expit((back - x) / uniform(0.03, 0.12)) * expit((x - front) / uniform(0.02, 0.1))
    lung *= expit((y + uniform(0.55, 1)) / uniform(0.08, 0.3))
    lung *= sum(
        expit((diaphragm + rng.normal(0, 0.07) - y) / uniform(0.015, 0.06)) / 2 for _ in range(2)
    )

    spine_offset = x - back + uniform(0.25, 0.5)
    spine = expit((uniform(0.1, 0.17) - abs(spine_offset)) / 0.03)
    vertebrae = spine * (1 + uniform(0, 0.6) * np.sin(uniform(25, 40) * y))
    ribs = np.sin(uniform(18, 30) * (y + uniform(0.3, 0.8) * x - uniform(0, 0.4) * x**2))
    aorta = np.exp(-(((np.hypot(x / 0.4, (y + 0.05) / 0.5) - 1) / 0.3) ** 2)) * expit(-6 * y)
    lucency = 1 - uniform(0.2, 0.8) * draw_blob(-0.45, 0.45, 0.55, 0.5)  # The heart.
    lucency *= 1 - uniform(0, 0.5) * draw_blob(0.05, -0.05, 0.2, 0.35)  # The hila.
    lucency *= (1 - uniform(0, 0.3) * vertebrae) * (1 - uniform(0, 0.35) * aorta)
    lucency *= (
        1 + uniform(0, 0.12) * ribs * expit(4 * x) + uniform(0, 0.1) * sample_texture(rng, 1.3)
    )
    tissue = 0.8 + uniform(0, 0.12) * y.clip(-1, 1) + uniform(0, 0.08) * vertebrae
    image = tissue - uniform(0.25, 0.7) * lung * lucency
    image -= uniform(-0.3, 0.3) * draw_blob(-0.3, 1.15, 0.25, 0.15) * rng.integers(2)

    # A stretched hemithorax has one lung field too, with the heart in front and the sulcus behind.
    rows, columns = 0.46 + uniform(0.28, 0.36) * y, 0.7 + uniform(0.14, 0.2) * x
    coordinates = np.stack([rows, columns]) * len(frontal)
    half = map_coordinates(frontal, coordinates, order=1, mode="nearest")
    image += rng.choice([0, uniform(0, 0.8)], p=[0.25, 0.75]) * (half - image)
    image += uniform(0, 1) * (half - gaussian_filter(half, 3))

    skin_back = np.maximum(back, uniform(-0.3, 0.5)) + uniform(0.1, 0.5)
    skin_front = np.minimum(front, uniform(-0.9, 0.1)) - uniform(0.1, 0.5)
    body = expit((skin_back - x) / uniform(0.03, 0.15)) * expit(
        (x - skin_front) / uniform(0.03, 0.2)
    )
    arm_axis = y + uniform(0.7, 1.3) - uniform(-0.1, 0.9) * x
    arms = expit((uniform(0.15, 0.45) - abs(arm_axis)) / 0.07) * expit(-8 * x)
    for appendage in arms, draw_blob(-1.2, 0.5, 0.55, 0.45):  # The second is a breast.
        body = np.maximum(body, appendage * uniform(0.4, 1) * (rng.random() < 0.6))
    image = (image * body).clip(min=0) ** np.exp(uniform(-0.3, 0.6))
    return (image - image.min()) / np.ptp(image)
