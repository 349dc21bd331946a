"""Reduce a large image by an integer factor, so that later steps process fewer pixels."""

import cv2
import numpy as np


def get_reduction_factor(height: int, width: int, min_side: int | None) -> int:
    """Return the largest factor that leaves `min_side` pixels. None means no reduction."""
    return max(1, min(height, width) // min_side) if min_side else 1


def reduce_image(values: np.ndarray, min_side: int | None) -> np.ndarray:
    """Return the float32 means of square blocks, as `avg_pool2d` does. This is idempotent.

    Incomplete blocks are dropped. If the factor is 1, `values` is returned unchanged.
    """
    factor = get_reduction_factor(len(values), values.shape[1], min_side)
    if factor == 1:
        return values
    height, width = (side // factor for side in values.shape)
    blocks = values[: height * factor, : width * factor].reshape(height, factor, -1)
    row_sums = blocks.sum(1, dtype=np.float32)  # Whole rows vectorise well, in any dtype.
    return cv2.resize(row_sums, (width, height), interpolation=cv2.INTER_AREA) / factor
