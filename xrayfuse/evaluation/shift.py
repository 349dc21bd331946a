"""Detects distribution shift from the stored means and covariances of the training images."""

from typing import Any

import numpy as np
from scipy.special import ndtr

from xrayfuse.data.view_classifier import map_thumbnails
from xrayfuse.evaluation.summaries import summarize_thumbnails
from xrayfuse.stats.intervals import count_effective_groups

MIN_TRAINING_GROUPS, MIN_TEST_GROUPS = 16, 8
# A moderate change in class prevalence stays below this.
MIN_AUROC = 0.65
# In standard errors, so that few images do not look shifted by chance.
MIN_Z = 2.3
# Added to every variance, as `RIDGE + RIDGE_IMAGES / count`.
RIDGE, RIDGE_IMAGES = 0.005, 3
# In Mahalanobis distance. The mean of a subgroup that is a fraction p of the training set is within
# sqrt((1 - p) / p) of the overall mean, so no class of a tenth or more exceeds this.
MAX_SUBGROUP_DISTANCE = 3

Moments = dict[str, Any]


def compute_split_moments(thumbnails: np.ndarray, groups: np.ndarray) -> list[Moments]:
    """Return the training moments for `measure_shift`, or [] with too few groups."""
    if len(np.unique(groups)) < MIN_TRAINING_GROUPS:
        return []
    return _compute_half_moments(thumbnails, groups)


def measure_shift(
    training: list[Moments], thumbnails: np.ndarray, groups: np.ndarray
) -> dict[str, Any] | None:
    """Fit a linear discriminant on one half of both sets, and score it on the other half.

    The AUROC is that of two normal distributions, since no training image is stored.
    """
    if not training or len(np.unique(groups)) < MIN_TEST_GROUPS:
        return None
    first, second = zip(training, _compute_half_moments(thumbnails, groups), strict=True)
    separations = [
        _measure_separation(_fit_discriminant(*fitted), *scored)
        for fitted, scored in ((first, second), (second, first))
    ]
    separation, z = np.mean(separations, axis=0)
    auroc = float(ndtr(separation))
    return {"is_shifted": bool(auroc >= MIN_AUROC and z >= MIN_Z), "auroc": auroc}


def is_foreign_batch(training: list[Moments], summaries: np.ndarray, groups: np.ndarray) -> bool:
    """Whether the mean of `summaries` is too far from the training mean for any subgroup of it.

    Unlike `measure_shift`, this is insensitive to the batch's class prevalence.
    """
    if not training or len(np.unique(groups)) < MIN_TEST_GROUPS:
        return False
    batch, count = _compute_moments(summaries, groups), sum(half["count"] for half in training)
    mean, covariance = (
        np.mean([half[key] for half in training], 0) for key in ("mean", "covariance")
    )
    precision = np.linalg.inv(_regularize_covariance(covariance, count))
    offset = batch["mean"] - mean
    # The expected squared distance from sampling alone. It is doubled as a margin for its variance.
    sampling_error = np.sum(precision * batch["covariance"]) * (1 / batch["count"] + 1 / count)
    return bool(offset @ precision @ offset > MAX_SUBGROUP_DISTANCE**2 + 2 * sampling_error)


def _compute_half_moments(thumbnails: np.ndarray, groups: np.ndarray) -> list[Moments]:
    group_ids, group_indices = np.unique(groups, return_inverse=True)
    X = map_thumbnails(summarize_thumbnails, thumbnails)
    halves = np.random.default_rng(0).permutation(len(group_ids))[group_indices] % 2
    return [_compute_moments(X[halves == half], group_indices[halves == half]) for half in (0, 1)]


def _compute_moments(X: np.ndarray, groups: np.ndarray) -> Moments:
    return {
        "mean": X.mean(axis=0),
        "covariance": np.cov(X.T, dtype=np.float32),
        "count": count_effective_groups(groups),
    }


def _fit_discriminant(training: Moments, test: Moments) -> np.ndarray:
    count = training["count"] + test["count"]
    pooled = sum(moments["count"] * moments["covariance"] for moments in (training, test)) / count
    return np.linalg.solve(_regularize_covariance(pooled, count), test["mean"] - training["mean"])


def _regularize_covariance(covariance: np.ndarray, count: float) -> np.ndarray:
    return covariance + (RIDGE + RIDGE_IMAGES / count) * np.eye(len(covariance))


def _measure_separation(
    direction: np.ndarray, training: Moments, test: Moments
) -> tuple[float, float]:
    """Return the difference of the means along `direction`, in SDs and in standard errors."""
    difference = direction @ (test["mean"] - training["mean"])
    variances = np.array(
        [direction @ moments["covariance"] @ direction for moments in (training, test)]
    )
    variances = variances.clip(min=1e-12)
    squared_errors = variances / [training["count"], test["count"]]
    return difference / np.sqrt(variances.sum()), difference / np.sqrt(squared_errors.sum())
