"""Blob keypoints in a fingerprint, with descriptors invariant to rotation, reflection and scale.

A keypoint's frame is the affine transform from its canonical patch to the image.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.linalg import eigh

from xrayfuse.io.large_arrays import RowSource, allocate_zeros
from xrayfuse.runtime.blas_threads import map_in_threads
from xrayfuse.splits.alignment import build_grid, sample_pixels
from xrayfuse.splits.fingerprints import (
    DETAIL_SIZE,
    blur_images,
    decode_details,
    decode_layouts,
    iterate_batches,
)

ZOOM_BY_SIGMA = {1.0: 1.0, 1.4: 1.3, 1.9: 1.7}  # The patch's zoom for each detection scale.
KEYPOINTS_PER_SCALE = 12
KEYPOINT_COUNT = KEYPOINTS_PER_SCALE * len(ZOOM_BY_SIGMA)
DESCRIPTOR_LENGTH = 32
DESCRIPTOR_NORM = 127
PATCH_SIGMA, GRADIENT_SIGMA = 1.1, 3.0
SAMPLE_SIZE = 256
# Standard deviations of a duplicate's frame error: in pixels, in radians, and relative.
SHIFT_ERROR, ROTATION_ERROR, ZOOM_ERROR = 0.25, 0.06, 0.2


def _build_disc(radius: float, side_count: int) -> np.ndarray:
    points = build_grid(np.linspace(-radius, radius, side_count))
    is_inside = np.hypot(*points[:2]) < 1.1 * radius
    return points[:, is_inside]


PATCH, CONTEXT = _build_disc(6, 9), _build_disc(6, 5)


@dataclass(frozen=True)
class Keypoints:
    """The keypoints of N images.

    Attributes:
        frames: float16 of shape (N, KEYPOINT_COUNT, 2, 3).
        descriptors: int8 of shape (N, KEYPOINT_COUNT, DESCRIPTOR_LENGTH). The norm of each is
            `DESCRIPTOR_NORM`, or zero for a constant patch.
    """

    fingerprints: RowSource
    frames: np.ndarray
    descriptors: np.ndarray

    def __len__(self) -> int:
        return len(self.fingerprints)


def find_keypoints(*fingerprint_sets: RowSource) -> list[Keypoints]:
    """Return the keypoints of each set. Only descriptors from the same call are comparable."""
    mean, axes = _fit_projection(fingerprint_sets)

    def describe_set(fingerprints: RowSource) -> Keypoints:
        shape = len(fingerprints), KEYPOINT_COUNT
        frames = allocate_zeros((*shape, 2, 3), np.float16, spill=True)
        descriptors = allocate_zeros((*shape, DESCRIPTOR_LENGTH), np.int8, spill=True)

        def describe_batch(batch: slice) -> None:
            details, layouts = decode_details(rows := fingerprints[batch]), decode_layouts(rows)
            frames[batch] = batch_frames = _detect_frames(details, layouts)
            patches = _sample_patches(details, batch_frames)
            descriptors[batch] = np.rint(DESCRIPTOR_NORM * _normalize_l2((patches - mean) @ axes))
            descriptors[batch][~patches.any(axis=2)] = 0

        map_in_threads(describe_batch, iterate_batches(len(fingerprints)))
        return Keypoints(fingerprints, frames, descriptors)

    return [describe_set(fingerprints) for fingerprints in fingerprint_sets]


def compute_match_weights(products: np.ndarray) -> np.ndarray:
    """Map dot products of descriptors to weights: 0 up to a cosine of 0.5, and 1 if equal."""
    return (2 * products / DESCRIPTOR_NORM**2 - 1).clip(0) ** 2


def _fit_projection(fingerprint_sets: tuple[RowSource, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean patch, and the axes that maximise patch variance over error variance."""
    rng = np.random.default_rng(0)
    samples = [
        rows[rng.choice(len(rows), min(len(rows), SAMPLE_SIZE), replace=False)]
        for rows in fingerprint_sets
    ]
    fingerprints = np.vstack(samples)
    details = decode_details(fingerprints)
    frames = _detect_frames(details, decode_layouts(fingerprints))
    errors = [SHIFT_ERROR, SHIFT_ERROR, ROTATION_ERROR, ZOOM_ERROR]
    x, y, rotation, zoom = rng.normal(0, errors, (*frames.shape[:2], 4)).transpose(2, 0, 1)
    perturbed_frames = frames + frames[..., :2] @ _build_frames(zoom, rotation, x, y)
    exact, perturbed = (
        _sample_patches(details, variant).reshape(-1, PATCH.shape[1])
        for variant in (frames, perturbed_frames)
    )
    error_covariance = np.cov(perturbed - exact, rowvar=False)
    ridge = np.eye(len(error_covariance)) * (0.1 * error_covariance.diagonal().mean() + 1e-6)
    axes = eigh(np.cov(exact, rowvar=False), error_covariance + ridge)[1][:, -DESCRIPTOR_LENGTH:]
    return exact.mean(axis=0), axes.astype(np.float32)


def _detect_frames(details: np.ndarray, layouts: np.ndarray) -> np.ndarray:
    """Return frames oriented along the gradient of `layouts`, and reflected to one chirality."""
    dy, dx = np.gradient(blur_images(layouts, GRADIENT_SIGMA), axis=(1, 2))
    # Prefer strong gradients, whose direction is stable, and the centre, which survives crops.
    offsets = np.arange(DETAIL_SIZE, dtype=np.float32) / (DETAIL_SIZE - 1) - 0.5
    centrality = np.exp(-4 * offsets**2) * (abs(offsets) < 0.45)
    weights = np.sqrt(dy**2 + dx**2) * np.outer(centrality, centrality)
    blobs = [_detect_blobs(blur_images(details, sigma), weights) for sigma in ZOOM_BY_SIGMA]
    centres = np.dstack(blobs)
    angles = np.arctan2(sample_pixels(dy, centres), sample_pixels(dx, centres))
    zooms = np.repeat(list(ZOOM_BY_SIGMA.values()), KEYPOINTS_PER_SCALE)
    frames = _build_frames(zooms * np.cos(angles), zooms * np.sin(angles), *centres.swapaxes(0, 1))
    chirality = sample_pixels(layouts, frames @ CONTEXT) @ (CONTEXT[0] * CONTEXT[1])
    frames[chirality < 0, :, 1] *= -1
    return frames


def _detect_blobs(images: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the strongest maxima of the Hessian's determinant, as (B, 2, KEYPOINTS_PER_SCALE)."""
    stacked = images.reshape(-1, DETAIL_SIZE)
    xx, xy, yy = (cv2.Sobel(stacked, -1, 2 - order, order, ksize=5) for order in range(3))
    strength = np.sqrt((xx * yy - xy**2).clip(0))
    is_peak = strength == cv2.dilate(strength, np.ones((3, 3), np.uint8))
    scores = ((strength * is_peak).reshape(images.shape) * weights).reshape(len(images), -1)
    peak_indices = np.argpartition(-scores, KEYPOINTS_PER_SCALE, axis=1)[:, :KEYPOINTS_PER_SCALE]
    strength = strength.reshape(scores.shape)

    def interpolate_peak(step: int) -> np.ndarray:
        """Return the subpixel offset of the parabola through a peak and its two neighbours."""
        before, peak, after = (
            np.take_along_axis(strength, (peak_indices + shift) % DETAIL_SIZE**2, axis=1)
            for shift in (-step, 0, step)
        )
        return (after - before) / (4 * peak - 2 * before - 2 * after).clip(1e-6)

    y, x = np.divmod(peak_indices, DETAIL_SIZE)
    offsets = np.stack([interpolate_peak(1), interpolate_peak(DETAIL_SIZE)], axis=1).clip(-0.5, 0.5)
    return np.stack([x, y], axis=1, dtype=np.float32) + offsets


def _build_frames(cos: np.ndarray, sin: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.stack([cos, -sin, x, sin, cos, y], -1, dtype=np.float32).reshape(*x.shape, 2, 3)


def _sample_patches(details: np.ndarray, frames: np.ndarray) -> np.ndarray:
    return _normalize_l2(sample_pixels(blur_images(details, PATCH_SIGMA), frames @ PATCH))


def _normalize_l2(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-6)
