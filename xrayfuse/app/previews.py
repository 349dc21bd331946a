"""Previews of the preprocessing and the handcrafted features for one image."""

import math

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from xrayfuse.errors import UnreadableImageError
from xrayfuse.features.gabor import Gabor
from xrayfuse.features.hog import HOG
from xrayfuse.features.lbp import compute_lbp_codes
from xrayfuse.io.readers import read_image
from xrayfuse.io.rendering import Preprocessing, render_one, to_unit_range
from xrayfuse.preprocess.options import PreprocessOptions
from xrayfuse.preprocess.preprocessor import Preprocessor

PREVIEW_SIZE = 256
HOG_CELLS, GLYPH_SIZE = 16, 32


def create_thumbnail(path: str) -> Image.Image | str:
    """Return a thumbnail, or the error message for an unreadable image."""
    try:
        canvas = _to_grayscale_image(read_image(path))
    except UnreadableImageError as error:
        return error.cause
    canvas.thumbnail((PREVIEW_SIZE, PREVIEW_SIZE))
    return canvas


def render_previews(path: str, options: PreprocessOptions) -> list[tuple[str, Image.Image]]:
    """Return captioned images: before and after preprocessing, then each feature response."""
    before, _ = _preprocess_image(path, Preprocessing("minmax"))
    after, warning = _preprocess_image(path, Preprocessor(options))
    lbp_codes = compute_lbp_codes(after, 8, 1)[0, 0].numpy()
    gabor_magnitude = (
        Gabor(scales=1, stride=1, wavelength=8)(after).view(-1, PREVIEW_SIZE, PREVIEW_SIZE).amax(0)
    )
    return [
        ("Before preprocessing", _to_grayscale_image(before[0, 0].numpy())),
        (
            f"Left whole: {warning}" if warning else "After preprocessing",
            _to_grayscale_image(after[0, 0].numpy()),
        ),
        ("LBP: texture codes", _to_grayscale_image(lbp_codes / 255)),
        ("HOG: edge directions", _draw_hog_glyphs(after)),
        ("Gabor: wave strength", _to_grayscale_image(_normalize_contrast(gabor_magnitude))),
    ]


def _preprocess_image(path: str, preprocessing: Preprocessing) -> tuple[Tensor, str]:
    batch = render_one(path, [PREVIEW_SIZE], preprocessing)
    image = torch.from_numpy(to_unit_range(batch.resized[PREVIEW_SIZE]))
    return image, batch.warnings.astype(str)[0]


def _draw_hog_glyphs(image: Tensor) -> Image.Image:
    """Draw a line for each cell and orientation, with brightness proportional to strength."""
    # With one block for the whole image, cells keep their strength relative to each other.
    hog = HOG(cell=PREVIEW_SIZE // HOG_CELLS, block=HOG_CELLS)
    strengths = _normalize_contrast(hog(image).view(HOG_CELLS, HOG_CELLS, -1))
    canvas = Image.new("L", (HOG_CELLS * GLYPH_SIZE,) * 2)
    draw = ImageDraw.Draw(canvas)
    for (row, column, orientation_index), strength in sorted(
        np.ndenumerate(strengths), key=lambda item: item[1]
    ):
        angle = math.pi * (orientation_index + 0.5) / hog.orientations
        centre = GLYPH_SIZE * np.array([column + 0.5, row + 0.5])
        half_length = GLYPH_SIZE * 0.48 * np.array([-math.sin(angle), math.cos(angle)])
        draw.line(
            [*(centre - half_length), *(centre + half_length)], round(255 * strength), width=2
        )
    return canvas


def _normalize_contrast(values: Tensor) -> np.ndarray:
    """Scale to [0, 1] by the 99th percentile, so that outliers such as text do not dominate."""
    return (values / values.quantile(0.99).clamp(min=1e-6)).clamp(max=1).numpy()


def _to_grayscale_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray((255 * pixels).round().astype(np.uint8))
