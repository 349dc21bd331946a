"""Image changes that another scanner or archive might make."""

import io

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps


def rescale(image, rng):
    return image.resize([round(0.7 * side) for side in image.size], Image.Resampling.BICUBIC)


def compress(image, rng):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=70)
    return Image.open(file)


def shift(image, rng):
    """Shift by 4% of the side in a random direction, and fill with black."""
    angle = rng.uniform(0, 2 * np.pi)
    offsets = np.round(0.04 * np.array(image.size) * [np.cos(angle), np.sin(angle)])
    return image.rotate(0, translate=tuple(offsets))


def apply_gamma(image, rng):
    exponent = rng.choice([0.8, 1.25])
    return image.point(lambda level: round(255 * (level / 255) ** exponent))


def apply_combination(image, rng):
    for disturb in (apply_gamma, shift, rescale, compress):
        image = disturb(image, rng)
    return image


def add_black_bars(image, rng):
    """Pad each side with black, by up to half of the image's width."""
    return ImageOps.expand(image, tuple(rng.integers(image.width // 2, size=4).tolist()))


def crop_edges(image, rng):
    """Remove up to 6% at the top and at each side, and up to 12% at the bottom."""
    margins = rng.uniform(0, [0.06, 0.06, 0.06, 0.12]) * (image.size * 2)
    return ImageOps.crop(image, tuple(margins.round().astype(int).tolist()))


def apply_clahe(image, rng):
    return Image.fromarray(cv2.createCLAHE(2, (8, 8)).apply(np.asarray(image)))


def add_text(image, rng):
    image, font = image.copy(), ImageFont.load_default(image.height // 16)
    position = rng.uniform(0, [0.6, 0.03]) * image.size
    ImageDraw.Draw(image).text(tuple(position), "AP PORTABLE", 255, font)
    return image


def pad_bottom(image, rng):
    """Pad with black, as on a plate larger than the exposed field: mostly at the bottom."""
    widths = rng.uniform([0, 0, 0, 0.15], [0.12, 0.06, 0.12, 0.6]) * (image.size * 2)
    return ImageOps.expand(image, tuple(widths.round().astype(int).tolist()))


def add_labels(image, rng):
    """Dim the anatomy, and burn in a side marker and an identification card that are brighter."""
    gain = rng.uniform(0.65, 0.95)
    image = image.point(lambda level: round(gain * level))
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(image.width // 14)
    draw.text(tuple(rng.uniform([0.72, 0.02], [0.88, 0.12]) * image.size), "L", 255, font)
    corner = rng.uniform(0, 0.06, 2) * image.size
    opposite = corner + rng.uniform([0.12, 0.05], [0.28, 0.12]) * image.size
    draw.rectangle([*corner, *opposite], int(rng.choice([0, 255])))
    return image


def add_labels_and_padding(image, rng):
    return pad_bottom(add_labels(image, rng), rng)


DISTURBANCES = {
    "gamma, shift, rescaling and JPEG": apply_combination,
    "black bars": add_black_bars,
    "cropped edges": crop_edges,
    "CLAHE": apply_clahe,
    "text": add_text,
    "padding at the bottom": pad_bottom,
    "burnt-in labels": add_labels,
    "labels and padding": add_labels_and_padding,
}
