"""Affine registration of small square images.

Images are float32 of shape (B, S, S). A transform is an affine map of shape (2, 3), which takes
the column (x, y, 1) to a position in pixels.
"""

import cv2
import numpy as np

from xrayfuse.splits.fingerprints import blur_images

# A frame's axes are weighted like two points at a distance of 4 pixels from its centre.
FRAME_WEIGHTS = np.array([4, 4, 1], np.float32)
HYPOTHESIS_COUNT = 24
INLIER_TOLERANCES = (4.0, 2.5, 1.5)  # In pixels, for each round of reweighting.
BLUR_SIGMAS = (1.2, 0.6)  # For each stage, from coarse to fine.
STEP_COUNT = 4
STRIDE = 2
MARGIN = 1


def estimate_transforms(
    source_frames: np.ndarray, target_frames: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the transform that fits most keypoint matches, and the total weight of its inliers.

    This is RANSAC over the most confident matches, since one pair of frames determines a transform.

    Args:
        source_frames, target_frames: The frames of the matched keypoints, of shape (B, K, 2, 3).
        weights: The confidence of each match, of shape (B, K).
    """
    batch_size, match_count = weights.shape
    source_frames = np.insert(source_frames.astype(np.float32), 2, [0, 0, 1], axis=2)
    confident = np.arange(batch_size)[:, None], np.argsort(-weights)[:, :HYPOTHESIS_COUNT]
    confident_sources = source_frames[confident]
    inverses = np.linalg.inv(confident_sources)
    candidates = target_frames[confident] @ inverses
    sources, targets = (
        (frames * FRAME_WEIGHTS).transpose(0, 2, 3, 1).reshape(batch_size, -1, 3 * match_count)
        for frames in (source_frames, target_frames)
    )

    def weight_inliers(transforms: np.ndarray, tolerance: float) -> np.ndarray:
        errors = transforms @ sources[:, None] - targets[:, None]
        squared_errors = (errors**2).reshape(batch_size, -1, 6, match_count).sum(2)
        return weights[:, None] / (1 + (squared_errors / tolerance**2) ** 2)

    best = weight_inliers(candidates, INLIER_TOLERANCES[0]).sum(2).argmax(1)
    transforms = candidates[np.arange(batch_size), best]
    for tolerance in INLIER_TOLERANCES:
        inlier_weights = weight_inliers(transforms[:, None], tolerance)
        weighted = sources * np.tile(inlier_weights + 1e-6, 3)
        transforms = np.linalg.solve(weighted @ sources.mT, weighted @ targets.mT).mT
    return transforms, inlier_weights.sum((1, 2))


def refine_transforms(fixed: np.ndarray, moving: np.ndarray, transforms: np.ndarray) -> np.ndarray:
    """Refine `transforms` by Gauss-Newton steps, so that the warped `moving` matches `fixed`."""
    batch_size, size, _ = fixed.shape
    points = build_grid(np.arange(0, size, STRIDE))
    for sigma in BLUR_SIGMAS:
        target, source = blur_images(fixed, sigma), blur_images(moving, sigma)
        dy, dx, values = (
            image[:, ::STRIDE, ::STRIDE].reshape(batch_size, 1, -1)
            for image in (*np.gradient(target, axis=(1, 2)), target)
        )
        # The fixed image's gradient approximates the moving one's, so the Jacobian is constant.
        jacobian = np.hstack([dx * points, dy * points])
        variance = values.var(axis=2, keepdims=True) + 1e-6
        for _ in range(STEP_COUNT):
            positions = transforms @ points
            sampled = sample_pixels(source, positions)[:, None]
            errors = values - sampled
            # Cauchy weights suppress padding, and other content that only one image has.
            weights = _is_inside(positions, size)[:, None] / (1 + 4 * errors**2 / variance)
            weighted = jacobian * weights
            hessian = weighted @ jacobian.mT + 1e-3 * np.eye(6)
            step = np.linalg.solve(hessian, weighted @ errors.mT).reshape(batch_size, 2, 3)
            transforms = transforms + transforms[:, :, :2] @ step.astype(np.float32)
    return transforms


def compute_correlations(
    fixed: np.ndarray, moving: np.ndarray, transforms: np.ndarray
) -> np.ndarray:
    """Return the cosine (B,) of `fixed` and the warped `moving`, sampled in their overlap."""
    size = fixed.shape[-1]
    positions = transforms @ build_grid(np.arange(0, size, STRIDE))
    is_inside = _is_inside(positions, size)
    a = fixed[:, ::STRIDE, ::STRIDE].reshape(is_inside.shape) * is_inside
    b = sample_pixels(moving, positions) * is_inside
    return np.vecdot(a, b) / (np.vecdot(a, a) * np.vecdot(b, b) + 1e-6) ** 0.5


def warp_images(images: np.ndarray, transforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `images` sampled at the transformed pixel positions, and the mask of valid pixels."""
    size = images.shape[-1]
    positions = transforms @ build_grid(np.arange(size))
    values = sample_pixels(images, positions, cv2.INTER_CUBIC)
    return values.reshape(images.shape), _is_inside(positions, size).reshape(images.shape)


def sample_pixels(
    images: np.ndarray, positions: np.ndarray, interpolation: int = cv2.INTER_LINEAR
) -> np.ndarray:
    """Return the values (B, ..., N) at `positions` (B, ..., 2, N), clamped to the image."""
    batch_size, size, _ = images.shape
    x, y = (positions[..., axis, :].reshape(batch_size, -1).clip(0, size - 1) for axis in (0, 1))
    # Stack the images vertically, so that one `remap` call samples the batch.
    y += size * np.arange(batch_size, dtype=np.float32)[:, None]
    values = cv2.remap(images.reshape(-1, size), x, y, interpolation)
    return values.reshape(positions[..., 0, :].shape)


def build_grid(coordinates: np.ndarray) -> np.ndarray:
    """Return the homogeneous points (x, y, 1) of a square grid as columns, in row-major order."""
    x, y = np.meshgrid(coordinates, coordinates)
    return np.stack([x, y, np.ones_like(x)], dtype=np.float32).reshape(3, -1)


def _is_inside(positions: np.ndarray, size: int) -> np.ndarray:
    is_within = (positions >= MARGIN) & (positions <= size - 1 - MARGIN)
    return is_within[:, 0] & is_within[:, 1]
