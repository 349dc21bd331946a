"""Encodes an image's edges and texture in 1.4 kB, invariant to brightness and contrast."""

from functools import cache

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter1d

# Runs store fingerprints: increment this if the output of `compute_fingerprints` changes.
FINGERPRINT_VERSION = 1
LAYOUT_SIZE, LAYOUT_SIGMA, LAYOUT_ZERO_POINT = 16, 2.0, 127
DETAIL_SIZE, DETAIL_SIGMA, DETAIL_ZERO_POINT = 48, 0.7, 7
LAYOUT_BYTES = LAYOUT_SIZE**2
FINGERPRINT_BYTES = LAYOUT_BYTES + DETAIL_SIZE**2 // 2
MIN_CONTRAST = 0.001  # As a fraction of the image's range. Less is rounding noise.
BATCH_SIZE = 64


def compute_fingerprints(thumbnails: np.ndarray) -> np.ndarray:
    """Return a uint8 row for each uint16 thumbnail: the 8-bit layout, then the 4-bit detail."""
    fingerprints = np.empty((len(thumbnails), FINGERPRINT_BYTES), np.uint8)
    for batch in iterate_batches(len(thumbnails)):
        images = thumbnails[batch].astype(np.float32)
        images -= images.min((1, 2), keepdims=True)
        images /= images.max((1, 2), keepdims=True).clip(1)
        layout = _encode_band(images, LAYOUT_SIZE, LAYOUT_SIGMA, LAYOUT_ZERO_POINT)
        detail = _encode_band(images, DETAIL_SIZE, DETAIL_SIGMA, DETAIL_ZERO_POINT)
        packed_detail = detail[:, ::2] << 4 | detail[:, 1::2]
        fingerprints[batch] = np.hstack([layout, packed_detail])
    return fingerprints


def decode_layouts(fingerprints: np.ndarray) -> np.ndarray:
    """Return the low-frequency bands in [-1, 1], upsampled to `DETAIL_SIZE`."""
    levels = fingerprints[:, :LAYOUT_BYTES].reshape(-1, LAYOUT_SIZE, LAYOUT_SIZE)
    return _resample_images(levels / np.float32(LAYOUT_ZERO_POINT) - 1, DETAIL_SIZE)


def decode_details(fingerprints: np.ndarray) -> np.ndarray:
    """Return the high-frequency bands in [-1, 1]."""
    packed = fingerprints[:, LAYOUT_BYTES:]
    levels = np.stack([packed >> 4, packed & 15], axis=-1)
    return levels.reshape(-1, DETAIL_SIZE, DETAIL_SIZE) / np.float32(DETAIL_ZERO_POINT) - 1


def blur_images(images: np.ndarray, sigma: float) -> np.ndarray:
    weights = _build_gaussian_matrix(images.shape[-1], sigma)
    return weights @ images @ weights.T


def iterate_batches(count: int, batch_size: int = BATCH_SIZE) -> list[slice]:
    return [slice(start, start + batch_size) for start in range(0, count, batch_size)]


def _encode_band(images: np.ndarray, size: int, sigma: float, zero_point: int) -> np.ndarray:
    """Quantise a difference of Gaussians over its local contrast, which cancels tone curves."""
    band = blur_images(images, sigma) - blur_images(images, 2 * sigma)
    contrast = np.sqrt(blur_images(band**2, 2.5 * sigma) + MIN_CONTRAST**2)
    normalized = _resample_images(band / (2 * contrast), size).clip(-1, 1)
    return np.rint(zero_point + zero_point * normalized).astype(np.uint8).reshape(len(images), -1)


def _resample_images(images: np.ndarray, size: int) -> np.ndarray:
    """Resample by cubic splines without antialiasing, so `images` must be smooth."""
    weights = _build_spline_matrix(images.shape[-1], size)
    return weights @ images @ weights.T


@cache
def _build_gaussian_matrix(size: int, sigma: float) -> np.ndarray:
    return gaussian_filter1d(np.eye(size, dtype=np.float32), sigma, axis=0)


@cache
def _build_spline_matrix(old_size: int, new_size: int) -> np.ndarray:
    old_centres, new_centres = ((np.arange(size) + 0.5) / size for size in (old_size, new_size))
    rounded = np.rint(new_centres * old_size * 32) / (old_size * 32)
    positions = rounded.clip(old_centres[0], old_centres[-1])
    weights = CubicSpline(old_centres, np.eye(old_size), bc_type="natural")(positions)
    return weights.round(6).astype(np.float32)  # Rounding removes slow denormal numbers.
