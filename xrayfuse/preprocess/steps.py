"""The steps after resizing. Each maps one image, float32 (H, W) in [0, 1], to the same.

They are OpenCV's where it has them, and repeat the border pixels.
"""

import cv2
import numpy as np

from xrayfuse.preprocess.clahe import apply_clahe
from xrayfuse.preprocess.options import PreprocessOptions, UnroundedClaheOptions

WINDOW_STANDARD_DEVIATIONS = 3
GAUSSIAN_RADIUS = 4  # In standard deviations, as in SciPy.
MAX_OPENCV_MEDIAN = 5  # Beyond this side, it takes only 8-bit images.


def apply_filters(image: np.ndarray, options: PreprocessOptions) -> np.ndarray:
    """Apply the chosen steps: median, Gaussian, window, normalisation, CLAHE."""
    if options.median is not None:
        image = apply_median_filter(image, options.median)
    if options.gaussian is not None:
        image = apply_gaussian_filter(image, options.gaussian)
    if options.window is not None:
        image = apply_window(image, *options.window)
    if options.normalize == "minmax":
        image = normalize_minmax(image)
    if options.normalize == "standard":
        image = normalize_standard(image)
    if options.clahe is not None:
        is_rounded = not isinstance(options, UnroundedClaheOptions)
        image = apply_clahe(image, options.clahe, options.clahe_tiles, is_rounded)
    return image


def apply_median_filter(image: np.ndarray, side: int) -> np.ndarray:
    if side <= MAX_OPENCV_MEDIAN:
        return cv2.medianBlur(image, side)
    padded, middle = np.pad(image, side // 2, mode="edge"), side**2 // 2
    windows = np.lib.stride_tricks.sliding_window_view(padded, (side, side))
    # Row by row, since each pixel is copied into every window that holds it.
    return np.stack([np.sort(row.reshape(len(row), -1))[:, middle] for row in windows])


def apply_gaussian_filter(image: np.ndarray, sigma: float) -> np.ndarray:
    side = 2 * int(GAUSSIAN_RADIUS * sigma + 0.5) + 1
    return cv2.GaussianBlur(image, (side, side), sigma, borderType=cv2.BORDER_REPLICATE)


def apply_window(image: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map [low, high] to [0, 1] and clip the rest."""
    stretched = image - low
    stretched /= high - low
    return stretched.clip(0, 1, out=stretched)


def normalize_minmax(image: np.ndarray) -> np.ndarray:
    """Scale the image to [0, 1]. A constant image becomes black."""
    low, high, *_ = cv2.minMaxLoc(image)
    return apply_window(image, low, high if high > low else low + 1)


def normalize_standard(image: np.ndarray) -> np.ndarray:
    """Map the mean ± 3 standard deviations to [0, 1]. A constant image becomes mid-grey."""
    centred = image - cv2.mean(image)[0]
    half_width = WINDOW_STANDARD_DEVIATIONS * (cv2.norm(centred) / image.size**0.5 or 1)
    return apply_window(centred, -half_width, half_width)
