"""Cluster bootstrap intervals and standard errors for an arbitrary statistic."""

from collections.abc import Callable
from contextlib import suppress
from warnings import catch_warnings

import numpy as np

from xrayfuse.stats.intervals import (
    TAIL,
    Score,
    compute_small_sample_correction,
    compute_t_inflation,
)

RESAMPLE_COUNT = 200


def bootstrap_score(
    value: float, statistic: Callable[[np.ndarray], float], groups: np.ndarray
) -> Score:
    """Return `value` with a 95% interval from `statistic(rows)` on resamples of whole groups.

    Percentile intervals are too narrow with few groups, so this one is expanded as Student's
    is. It has no interval if the resamples do not vary, since their spread is then unknown.
    """
    if not np.isfinite(value):
        return Score(value=None, low=None, high=None)
    resampled = _resample_statistic(statistic, groups)
    if len(set(resampled)) < 2:
        return Score(value=value, low=None, high=None)
    factors, degrees_of_freedom = compute_small_sample_correction(groups)
    expansion = compute_t_inflation(degrees_of_freedom) * factors.mean()
    low, high = np.quantile(resampled, [TAIL, 1 - TAIL])
    margin = (expansion - 1) * max(value - low, high - value)
    return Score(value=value, low=float(low - margin), high=float(high + margin))


def compute_bootstrap_error(statistic: Callable[[np.ndarray], float], groups: np.ndarray) -> float:
    """Return the standard deviation of `statistic(rows)` over resamples of whole groups."""
    return float(np.std(_resample_statistic(statistic, groups) or [0]))


def _resample_statistic(
    statistic: Callable[[np.ndarray], float], groups: np.ndarray
) -> list[float]:
    rng, values = np.random.default_rng(0), []
    group_ids, group_indices = np.unique(groups, return_inverse=True)
    for _ in range(RESAMPLE_COUNT):
        sample = rng.integers(len(group_ids), size=len(group_ids))
        counts = np.bincount(sample, minlength=len(group_ids))
        with suppress(ValueError), catch_warnings(action="ignore"):  # A class may be absent.
            values.append(float(statistic(np.arange(len(groups)).repeat(counts[group_indices]))))
    return list(filter(np.isfinite, values))
