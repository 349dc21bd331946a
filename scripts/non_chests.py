"""Random drawings that represent all images other than chest X-rays."""

import string

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import gaussian_filter
from scipy.special import expit

SIZE = 80
GRID_Y, GRID_X = np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j].astype(np.float32)
FREQUENCIES = np.hypot(np.fft.fftfreq(SIZE)[:, None], np.fft.rfftfreq(SIZE)).clip(min=1 / SIZE)
FONTS = [ImageFont.load_default(size) for size in (4, 5, 7, 10, 16)]


def draw_non_chest(rng: Generator) -> np.ndarray:
    """Return an image (SIZE, SIZE) in [0, 1]."""
    generators = {
        draw_scene: 0.45,
        draw_clouds: 0.15,
        draw_screen: 0.15,
        draw_limb: 0.15,
        draw_ct_slice: 0.1,
    }
    image = list(generators)[rng.choice(len(generators), p=list(generators.values()))](rng)
    return (image - image.min()) / (np.ptp(image) + 1e-6)


def sample_texture(rng: Generator, smoothness: float) -> np.ndarray:
    """Return noise whose spectrum falls as a power of the frequency, like a photograph's."""
    spectrum = np.fft.rfft2(rng.normal(size=(SIZE, SIZE))) / FREQUENCIES**smoothness
    noise = np.fft.irfft2(spectrum)
    return (noise - noise.mean()) / noise.std()


def draw_clouds(rng: Generator) -> np.ndarray:
    noise = sample_texture(rng, rng.uniform(0, 3.5))
    if rng.random() < 0.3:
        noise = np.sin(noise * rng.uniform(1, 4))
    if rng.random() < 0.4:
        noise = blend_mirror_image(noise, rng)
    shading = rng.normal() * GRID_Y + rng.normal() * GRID_X + rng.normal() * GRID_X**2
    return expit(rng.uniform(0.3, 2) * (noise + shading + rng.normal()))


def draw_scene(rng: Generator) -> np.ndarray:
    """Draw overlapping shaded shapes, sometimes with left-right symmetry."""
    image = draw_clouds(rng) * rng.random() + rng.random() * 0.5
    warp = rng.uniform(0, 0.15) * sample_texture(rng, 2.5)
    noise = sample_texture(rng, rng.uniform(0.5, 2))
    for radius in np.sort(0.9 * rng.random(rng.integers(1, 14)) ** 2 + 0.05)[::-1]:
        x, y = rotate_grid(rng.uniform(0, np.pi), *rng.normal(0, 0.45, 2))
        x, y = x / radius + warp, y / (radius * np.exp(rng.normal(0, 0.6))) - warp.T
        distance = np.hypot(x, y) if rng.random() < 0.7 else np.maximum(abs(x), abs(y))
        opacity = expit((1 - distance) / 10 ** rng.uniform(-2, -0.6))
        stripes = np.sin(rng.uniform(4, 25) * (y + rng.normal() * x**2)) * rng.random() ** 4
        shading = rng.normal(0, 0.15) * x + rng.normal(0, 0.2) * distance**2 + 0.2 * stripes
        image += opacity * (rng.random() + shading + 0.15 * rng.random() ** 2 * noise - image)
    if rng.random() < 0.35:
        image = blend_mirror_image(image, rng) + rng.uniform(0, 0.08) * noise
    return gaussian_filter(image, 2 * rng.random() ** 2)


def draw_screen(rng: Generator) -> np.ndarray:
    """Draw panels and lines of text, sometimes over a picture."""
    background = (
        draw_scene(rng).clip(0, 1) if rng.random() < 0.2 else np.full_like(GRID_Y, rng.random())
    )
    canvas = Image.fromarray((background * 255).astype(np.uint8)).resize((2 * SIZE, 2 * SIZE))
    drawer = ImageDraw.Draw(canvas)
    for _ in range(rng.integers(1, 7)):
        (left, right), (top, bottom) = np.sort(rng.integers(-20, 2 * SIZE + 20, (2, 2)))
        drawer.rectangle((left, top, right, bottom), int(rng.integers(256)), int(rng.integers(256)))
        colour, line_spacing = int(rng.integers(256)), int(rng.integers(3, 12))
        for y in range(top + 2, bottom - line_spacing, line_spacing):
            drawer.line((left + 2, y, rng.uniform(left, right), y), colour, int(rng.integers(1, 3)))
    words = "".join(rng.choice(list(string.ascii_letters + " \n" * 3), 30))
    drawer.text(rng.uniform(0, SIZE, 2), words, int(rng.integers(256)), rng.choice(FONTS))
    return np.asarray(canvas.reduce(2)) / 255


def draw_limb(rng: Generator) -> np.ndarray:
    """Draw bones in soft tissue, on black: one for a leg, five for a hand."""
    image, angle, count = np.zeros_like(GRID_Y), rng.normal(0, 0.4), rng.choice([1, 1, 1, 2, 5])
    for offset in np.arange(count) - (count - 1) / 2:
        x, y = rotate_grid(angle + 0.2 * offset, 0.3 * offset + rng.normal(0, 0.1), 0)
        x = abs(x + rng.normal(0, 0.2) * abs(y))
        width = rng.uniform(0.15, 0.8) / count * (1 + rng.normal(0, 0.2) * y).clip(min=0.2)
        joint = y - rng.normal(0, 0.5)
        bone = width * rng.uniform(0.2, 0.5) * (1 + np.exp(-((joint / 0.25) ** 2)))
        image += rng.uniform(0.2, 0.6) * np.sqrt((1 - (x / width) ** 2).clip(min=0))
        image += rng.uniform(0.1, 0.5) * expit((bone - x) / 0.015) * expit(abs(joint) / 0.01 - 2)
    return image * (1 + 0.08 * sample_texture(rng, 1.5))


def draw_ct_slice(rng: Generator) -> np.ndarray:
    """Draw an oval body, often with two dark lungs, a heart and a vertebra."""
    warp = rng.uniform(0, 0.05) * sample_texture(rng, 3)

    def draw_ellipse(x: float, y: float, width: float, height: float) -> np.ndarray:
        width, height = np.array([width, height]) * rng.uniform(0.85, 1.15, 2)
        distance = np.hypot((GRID_X + warp - x) / width, (GRID_Y + warp.T - y) / height)
        return expit((1 - distance) / 0.02)

    body_height = rng.uniform(0.55, 0.95)
    lungs = np.maximum(
        draw_ellipse(-0.38, 0, 0.33, 0.72 * body_height),
        draw_ellipse(0.38, 0, 0.33, 0.72 * body_height),
    )
    lungs *= (
        1 - draw_ellipse(0.07, -0.25 * body_height, rng.uniform(0.1, 0.35), 0.35 * body_height)
    ) * rng.uniform(0, 3)
    body = draw_ellipse(0, 0, 0.9, body_height) * (1 - lungs.clip(max=rng.uniform(0.6, 1)))
    image = body * (1 + rng.uniform(0, 0.15) * sample_texture(rng, 1.2))
    image += rng.uniform(0, 0.8) * draw_ellipse(0, 0.45 * body_height, 0.11, 0.13)
    return image + rng.uniform(0, 0.3) * lungs.clip(max=1) * expit(3 * sample_texture(rng, 0.7) - 4)


def rotate_grid(angle: float, x: float, y: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixel coordinates relative to (`x`, `y`), rotated by `angle` radians."""
    offset_x, offset_y = GRID_X - x, GRID_Y - y
    cos, sin = np.cos(angle), np.sin(angle)
    return offset_x * cos + offset_y * sin, offset_y * cos - offset_x * sin


def blend_mirror_image(image: np.ndarray, rng: Generator) -> np.ndarray:
    return image + rng.uniform(0.7, 1) * (GRID_X > 0) * (image[:, ::-1] - image)
