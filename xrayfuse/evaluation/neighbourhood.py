"""Fits a robust Mahalanobis ellipsoid that contains the inliers of a feature matrix."""

from typing import Any

import numpy as np

FOLD_COUNT = 5
# Added to every variance, to regularise the covariance of few or nearly constant rows.
RIDGE = 0.1
RADIUS_QUANTILE, MARGIN = 0.99, 1.2
MIN_RADIUS = 3.0
# The largest distance of an inlier, as a multiple of the median held-out distance.
MAX_DISTANCE = 2.0

Neighbourhood = dict[str, Any]


def fit_neighbourhood(X: np.ndarray, groups: np.ndarray) -> Neighbourhood:
    """Return the `mean`, the `whitening` matrix, and the `radius` in whitened units."""
    distances = _compute_held_out_distances(X, groups)
    is_inlier = distances <= MAX_DISTANCE * np.median(distances)
    margin = MARGIN + 1 / len(X)  # A small sample underestimates the quantile.
    radius = margin * float(np.quantile(distances[is_inlier], RADIUS_QUANTILE))
    return _fit_gaussian(X[is_inlier]) | {"radius": max(radius, MIN_RADIUS)}


def _compute_held_out_distances(X: np.ndarray, groups: np.ndarray) -> np.ndarray:
    fold_indices = np.unique(groups, return_inverse=True)[1] % FOLD_COUNT
    if not fold_indices.any():
        fold_indices = np.arange(len(X)) % FOLD_COUNT
    distances = np.zeros(len(X))
    for fold in np.unique(fold_indices):
        is_held_out = fold_indices == fold
        gaussian = _fit_gaussian(X[~is_held_out])
        whitened = (X[is_held_out] - gaussian["mean"]) @ gaussian["whitening"]
        distances[is_held_out] = np.linalg.norm(whitened, axis=1)
    return distances


def _fit_gaussian(X: np.ndarray) -> Neighbourhood:
    variances, axes = np.linalg.eigh(np.cov(X.T, ddof=0))
    whitening = axes / np.sqrt(variances + RIDGE)
    return {"mean": X.mean(axis=0), "whitening": whitening.astype(np.float32)}
