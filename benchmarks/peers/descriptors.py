"""The 308 statistics, the Haralick properties and SURF of one uint8 image, by other libraries."""

import math

import numpy as np
from scipy import fft
from skimage.feature import graycomatrix, graycoprops, local_binary_pattern

from xrayfuse.features.glcm import PROPERTIES

RADIANS = np.radians([0, 45, 90, 135])
GLDM_OFFSETS = [(0, 10), (7, 7), (10, 0), (7, -7)]


def summarize(array: np.ndarray) -> list[float]:
    """Compute 14 statistics from shared terms. `scipy.stats` would be several times slower."""
    size = array.size
    if array.dtype.kind == "f":
        values = array.ravel()
        bins = np.copysign(np.rint(64 * np.log(1 + np.abs(values))), values).astype(np.intp)
        counts = np.bincount(bins - bins.min())
        counts = counts[counts > 0]
        median = np.median(values)
        average = np.mean
    else:
        counts = np.bincount(array.ravel())
        values = np.flatnonzero(counts)
        counts = counts[values]
        median = values[counts.cumsum().searchsorted([(size - 1) // 2, size // 2], "right")].mean()

        def average(terms: np.ndarray) -> float:
            return terms @ counts / size

    mean, low, high, probabilities = average(values), values.min(), values.max(), counts / size
    deviations = values - mean
    squares = deviations * deviations
    variance = average(squares)
    mean_square = variance + mean**2
    return [
        mean * size,
        mean,
        math.sqrt(variance),
        average(squares * deviations) / variance**1.5,
        average(squares * squares) / variance**2 - 3,
        mean_square * size,
        -probabilities @ np.log2(probabilities),
        high,
        average(np.abs(deviations)),
        median,
        low,
        high - low,
        math.sqrt(mean_square),
        probabilities @ probabilities,
    ]


def count_differences(image: np.ndarray, offset_y: int, offset_x: int) -> np.ndarray:
    height, width = image.shape
    pixels = image[: height - offset_y, max(0, -offset_x) : width - max(0, offset_x)]
    neighbours = image[offset_y:, max(0, offset_x) : width - max(0, -offset_x)]
    return np.bincount(np.abs(pixels.astype(np.int16) - neighbours).ravel(), minlength=256)


def compute_statistics(image: np.ndarray) -> np.ndarray:
    import pywt

    floats = image.astype(np.float64)
    first = pywt.dwtn(floats, "sym4")
    second = pywt.dwtn(first["aa"], "sym4")
    maps = [
        image,
        fft.fftshift(np.abs(fft.fft2(floats))),
        *first.values(),
        *second.values(),
        *graycomatrix(image, [1], RADIANS)[:, :, 0].transpose(2, 0, 1),
        *(count_differences(image, *offset) for offset in GLDM_OFFSETS),
        *(local_binary_pattern(image, 8, radius).astype(np.uint8) for radius in (2, 3, 5, 7)),
    ]
    return np.concatenate([summarize(array) for array in maps])


def compute_haralick(image: np.ndarray) -> list[np.ndarray]:
    matrices = graycomatrix(image, [1], RADIANS, symmetric=True)
    return [graycoprops(matrices, name.replace("asm", "ASM")) for name in PROPERTIES]


def compute_surf(image: np.ndarray) -> np.ndarray:
    """Search four scales, as xrayfuse does, instead of mahotas's slower default of six."""
    from mahotas.features import surf

    return surf.surf(image, nr_octaves=4, nr_scales=4, max_points=500, descriptor_only=True)
