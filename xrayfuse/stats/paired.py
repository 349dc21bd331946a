"""Paired significance tests of two models on the same images."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtr

from xrayfuse.stats.intervals import Estimate, build_t_interval, compute_cluster_variance


def run_sign_flip_test(
    is_correct: np.ndarray, other_is_correct: np.ndarray, groups: np.ndarray
) -> float:
    """Return the exact two-sided p-value, flipping whole groups. For single images, McNemar's."""
    from scipy.stats import binom

    differences = np.bincount(groups, is_correct.astype(int) - other_is_correct).astype(int)
    sizes, counts = np.unique(abs(differences[differences != 0]), return_counts=True)
    # The null distribution of the sum of the positive differences, under random signs.
    null_pmf = np.ones(1)
    for size, count in zip(sizes, counts, strict=True):
        size_pmf = np.zeros(size * count + 1)
        size_pmf[::size] = binom.pmf(np.arange(count + 1), count, 0.5)
        null_pmf = np.convolve(null_pmf, size_pmf)
    statistic = min(differences.clip(min=0).sum(), -differences.clip(max=0).sum())
    return min(1.0, 2 * float(null_pmf[: statistic + 1].sum()))


def run_paired_t_test(first: Estimate, second: Estimate, groups: np.ndarray) -> float:
    """Return the cluster-robust two-sided p-value. For AUROC, Obuchowski's form of DeLong's."""
    difference = estimate_paired_difference(first, second, groups)
    if not (difference.is_defined and difference.high - difference.low > 1e-12):
        return 1.0
    statistic = difference.value / math.sqrt(compute_cluster_variance(difference.influence, groups))
    return float(2 * stdtr(difference.degrees_of_freedom, -abs(statistic)))


def estimate_paired_difference(first: Estimate, second: Estimate, groups: np.ndarray) -> Estimate:
    """Return `first` minus `second`, with the 95% interval that matches `run_paired_t_test`."""
    if len(np.unique(groups)) < 2 or not (first.is_defined and second.is_defined):
        return Estimate()
    value, influence = first.value - second.value, first.influence - second.influence
    degrees_of_freedom = min(first.degrees_of_freedom, second.degrees_of_freedom)
    return build_t_interval(value, influence, degrees_of_freedom, groups)


def apply_holm_correction(p_values: Sequence[float]) -> np.ndarray:
    """Return the adjusted p-values, which control the family-wise error rate."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values, float)[order] * np.arange(len(order), 0, -1)
    return np.maximum.accumulate(scaled).clip(max=1)[np.argsort(order)]
