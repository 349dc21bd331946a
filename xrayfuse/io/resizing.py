"""Resize one array as Pillow does. Saved models depend on the exact values."""

import math
from functools import lru_cache

import numpy as np
from PIL import Image
from scipy.sparse import csr_array

MIN_LARGE_PIXELS = 640**2


def resize(pixels: np.ndarray, height: int, width: int, kernel: str = "bilinear") -> np.ndarray:
    """Resize with antialiasing. The aspect ratio is not kept, so nothing is cropped."""
    # A sparse product processes whole rows, which is much faster than Pillow's per-pixel loop.
    is_large = pixels.size >= MIN_LARGE_PIXELS and len(pixels) > 2 * height
    if is_large and pixels.dtype == np.float32 and kernel == "bilinear":
        pixels = _build_row_weights(len(pixels), height) @ pixels
    resampling = Image.Resampling[kernel.upper()]
    return np.asarray(Image.fromarray(pixels).resize((width, height), resampling))


@lru_cache(16)
def _build_row_weights(input_height: int, output_height: int) -> csr_array:
    """Return sparse weights (output_height, input_height) of an antialiased triangle filter."""
    scale = input_height / output_height
    centres = (np.arange(output_height)[:, None] + 0.5) * scale - 0.5
    rows = np.ceil(centres - scale).astype(int) + np.arange(math.ceil(2 * scale))
    weights = (1 - abs(rows - centres) / scale).clip(min=0) * ((rows >= 0) & (rows < input_height))
    weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
    starts = np.arange(output_height + 1) * rows.shape[1]
    return csr_array(
        (weights.ravel(), rows.clip(0, input_height - 1).ravel(), starts),
        (output_height, input_height),
    )
