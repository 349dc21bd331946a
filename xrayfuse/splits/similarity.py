"""The correlation of two images' fine detail after registration."""

import cv2
import numpy as np

from xrayfuse.runtime.blas_threads import map_in_threads
from xrayfuse.splits.alignment import (
    compute_correlations,
    estimate_transforms,
    refine_transforms,
    warp_images,
)
from xrayfuse.splits.fingerprints import decode_details, iterate_batches
from xrayfuse.splits.keypoints import Keypoints, compute_match_weights

MIN_INLIER_WEIGHT = 1.5  # A pair with less is not registered. An exact match has weight 1.
# Before refinement. It rejects most distinct pairs, and under 0.3% of heavily augmented copies.
MIN_COARSE_CORRELATION = 0.35
TILE_SIZE = 4
# The fraction of the overlap that must match. The rest may be padding or burnt-in text.
MATCHING_FRACTION = 1 / 3
MIN_OVERLAP = 0.5  # As a fraction of the image. Of a smaller overlap, more must match.
NOISE_ENERGY = 0.002  # The mean squared gradient that quantisation alone can cause.


def compute_similarities(
    pairs: np.ndarray, queries: Keypoints, references: Keypoints
) -> np.ndarray:
    """Return a correlation for each row (i, j) of `pairs`, or zero if it cannot be aligned."""
    scores = np.zeros(len(pairs), np.float32)

    def score_batch(batch: slice) -> None:
        i, j = pairs[batch].T
        descriptors = queries.descriptors[i].astype(np.float32)
        products = descriptors @ references.descriptors[j].astype(np.float32).mT
        matched = references.frames[j[:, None], products.argmax(axis=2)]
        transforms, inlier_weight = estimate_transforms(
            queries.frames[i], matched, compute_match_weights(products.max(axis=2))
        )
        if not len(rows := np.flatnonzero(inlier_weight > MIN_INLIER_WEIGHT)):
            return
        a = decode_details(queries.fingerprints[i[rows]])
        b = decode_details(references.fingerprints[j[rows]])
        is_close = compute_correlations(a, b, transforms[rows]) > MIN_COARSE_CORRELATION
        if len(rows := rows[is_close]):
            scores[batch][rows] = _register_and_score(a[is_close], b[is_close], transforms[rows])

    map_in_threads(score_batch, iterate_batches(len(pairs), 128))
    return scores


def _register_and_score(a: np.ndarray, b: np.ndarray, transforms: np.ndarray) -> np.ndarray:
    # Downsample the magnified image onto the other, which loses less than upsampling.
    is_reversed = abs(np.linalg.det(transforms[:, :, :2]))[:, None, None] < 1
    fixed, moving = np.where(is_reversed, [b, a], [a, b])
    inverses = [cv2.invertAffineTransform(transform) for transform in transforms]
    transforms = refine_transforms(fixed, moving, np.where(is_reversed, inverses, transforms))
    warped, is_valid = warp_images(moving, transforms)
    return _compute_overlap_quantile(_compute_tile_correlations(fixed, warped), is_valid)


def _compute_tile_correlations(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return each tile's correlation of the gradients along its edges.

    Any two registered outlines correlate across an edge, but only duplicates also correlate along
    it. A constant tile scores zero, so an image with too little detail matches nothing.
    """
    sum_and_difference = np.stack([a + b, a - b])
    dy, dx = map(_split_tiles, np.gradient(sum_and_difference, axis=(2, 3)))
    # The structure tensors of the sum and of the difference. The first orients the edges.
    xx, xy, yy = (np.vecdot(u, v) for u, v in [(dx, dx), (dx, dy), (dy, dy)])
    angle = np.arctan2(2 * xy[0], xx[0] - yy[0])
    tangential = xx + yy - (xx - yy) * np.cos(angle) - 2 * xy * np.sin(angle)
    sum_energy, difference_energy = tangential / (2 * TILE_SIZE**2)
    return (sum_energy - difference_energy) / (sum_energy + difference_energy + NOISE_ENERGY)


def _compute_overlap_quantile(correlations: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Return the correlation that `MATCHING_FRACTION` of the overlapping tiles reach."""
    batch_size, tile_count = correlations.shape
    is_overlap = _split_tiles(is_valid).mean(axis=-1) > 0.7
    descending = np.sort(np.where(is_overlap, correlations, -1), axis=1)[:, ::-1]
    ranks = MATCHING_FRACTION * is_overlap.sum(axis=1).clip(MIN_OVERLAP * tile_count)
    return descending[np.arange(batch_size), ranks.astype(int)]


def _split_tiles(images: np.ndarray) -> np.ndarray:
    """Reshape (..., S, S) to (..., tiles, pixels)."""
    *leading, size, _ = images.shape
    split = images.reshape(*leading, size // TILE_SIZE, TILE_SIZE, size // TILE_SIZE, TILE_SIZE)
    return split.swapaxes(-3, -2).reshape(*leading, -1, TILE_SIZE**2)
