"""Find the image inside its blank borders: padding, collimation and empty air.

Borders differ between hospitals, and their sharp edge dominates the texture near it.
"""

import numpy as np

MAX_BLANK_DEVIATION = 1 / 8  # A blank line's standard deviation, as a fraction of the image's.
MAX_BORDER_WIDTH = 1 / 8
INSET = 0.01  # Resampling and JPEG blur a border's edge into the image.
SAMPLED_LINES, SAMPLES_PER_LINE = 32, 128


def find_content_box(pixels: np.ndarray, contrast: str = "percentile") -> list[int]:
    """Return the left, top, right and bottom of the part of `pixels` (H, W) to keep."""
    left, top, (bottom, right) = 0, 0, pixels.shape
    while contrast != "minmax":  # Remove constant padding of any width and shade first.
        inner = pixels[top:bottom, left:right]
        above, below, before, after = map(
            _count_constant_rows, (inner, inner[::-1], inner.T, inner.T[::-1])
        )
        is_blank = above + below >= inner.shape[0] or before + after >= inner.shape[1]
        if is_blank or not (above or below or before or after):
            break
        top, bottom, left, right = top + above, bottom - below, left + before, right - after
    inner = pixels[top:bottom, left:right]
    (above, below), (before, after) = _measure_borders(inner), _measure_borders(inner.T)
    return [left + before, top + above, right - after, bottom - below]


def _count_constant_rows(pixels: np.ndarray) -> int:
    return next((i for i, row in enumerate(pixels) if (row != row[0]).any()), len(pixels))


def _measure_borders(pixels: np.ndarray) -> list[int]:
    """Return the number of rows to remove at the top and at the bottom."""
    height, width = pixels.shape
    lines = pixels[:, :: max(1, width // SAMPLES_PER_LINE)]
    threshold = MAX_BLANK_DEVIATION * lines[:: max(1, height // SAMPLED_LINES)].std()
    margins = (rows[: int(MAX_BORDER_WIDTH * height)] for rows in (lines, lines[::-1]))
    blank_counts = (int((rows.std(axis=1) <= threshold).cumprod().sum()) for rows in margins)
    return [count + round(INSET * height) for count in blank_counts]
