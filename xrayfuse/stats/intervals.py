"""Estimates, and 95% intervals that hold with few groups and near 0% and 100%."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypedDict

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

TAIL = 0.025
# Weight, in groups, of the prior that the images within a group are perfectly correlated.
PRIOR_GROUPS = 2


class Score(TypedDict):
    """A value and its interval. All are None if the score is undefined on the data."""

    value: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Estimate:
    """A value with a 95% interval. The default is undefined.

    Attributes:
        influence: Each image's contribution to the value's error, corrected for leverage. The
            squares of its group totals sum to the cluster-robust variance.
        degrees_of_freedom: Of that variance.
    """

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    influence: np.ndarray = field(default_factory=lambda: np.zeros(0))
    degrees_of_freedom: float = 1

    @property
    def is_defined(self) -> bool:
        return math.isfinite(self.value + self.low + self.high)

    @property
    def score(self) -> Score:
        if not self.is_defined:
            return Score(value=None, low=None, high=None)
        return Score(value=float(self.value), low=float(self.low), high=float(self.high))

    def apply_monotonic(self, function: Callable[[float], float]) -> Self:
        """Return the estimate of a monotonic `function` of this quantity."""
        low, high = sorted([function(self.low), function(self.high)])
        return replace(self, value=function(self.value), low=low, high=high)


def estimate_proportion(
    is_success: np.ndarray, groups: np.ndarray, mask: np.ndarray | None = None
) -> Estimate:
    """Return the mean of `is_success[mask]`, with Korn and Graubard's interval."""
    mask = np.ones(len(groups), bool) if mask is None else mask
    if not mask.any():
        return Estimate()
    value = is_success[mask].mean()
    size = compute_effective_size(is_success[mask] - value, groups[mask])
    return compute_clopper_pearson(value, size, *compute_influence(is_success, groups, mask))


def compute_clopper_pearson(
    value: float, size: float, influence: np.ndarray, degrees_of_freedom: float
) -> Estimate:
    """Return `value` with the exact binomial interval. `size` need not be an integer."""
    successes, failures = value * size, (1 - value) * size
    low = betaincinv(successes, failures + 1, TAIL) if successes > 0 else 0.0
    high = betaincinv(successes + 1, failures, 1 - TAIL) if failures > 0 else 1.0
    return Estimate(value, low, high, influence, degrees_of_freedom)


def estimate_mean(values: np.ndarray, groups: np.ndarray) -> Estimate:
    """Return the mean with Student's cluster-robust interval."""
    influence, degrees_of_freedom = compute_influence(values, groups, np.ones(len(groups), bool))
    return build_t_interval(values.mean(), influence, degrees_of_freedom, groups)


def build_t_interval(
    value: float, influence: np.ndarray, degrees_of_freedom: float, groups: np.ndarray
) -> Estimate:
    standard_error = math.sqrt(compute_cluster_variance(influence, groups))
    half_width = stdtrit(degrees_of_freedom, 1 - TAIL) * standard_error
    return Estimate(value, value - half_width, value + half_width, influence, degrees_of_freedom)


def compute_influence(
    values: np.ndarray, groups: np.ndarray, mask: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the influence (N,) on the mean of `values[mask]`, and its degrees of freedom."""
    factors, degrees_of_freedom = compute_small_sample_correction(groups[mask])
    influence = np.zeros(len(groups))
    influence[mask] = (values[mask] - values[mask].mean()) * factors / mask.sum()
    return influence, degrees_of_freedom


def compute_small_sample_correction(groups: np.ndarray) -> tuple[np.ndarray, float]:
    """Return a factor for each image's residual, and the variance's degrees of freedom.

    A large group pulls the mean towards itself, which shrinks its residuals. This is Bell and
    McCaffrey's correction for the least favourable case: perfect correlation within each group.
    With G groups of equal size, it gives Student's t-test with G - 1 degrees of freedom.
    """
    _, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        return np.ones(len(groups)), 1
    leverage = sizes / len(groups)
    # The residuals of groups g and h have the covariance [g = h] + offsets[g] + offsets[h].
    offsets = np.square(leverage).sum() / 2 - leverage
    residual_variances = 1 + 2 * offsets
    weights = np.square(leverage) / residual_variances
    # Satterthwaite's approximation, from the mean and variance of the estimated variance.
    half_variance = np.square(weights) @ (1 + 4 * offsets)
    half_variance += 2 * weights.sum() * (weights @ offsets**2) + 2 * (weights @ offsets) ** 2
    degrees_of_freedom = np.square(leverage).sum() ** 2 / half_variance
    return residual_variances[group_indices] ** -0.5, max(float(degrees_of_freedom), 1)


def compute_t_inflation(degrees_of_freedom: float) -> float:
    """Return the ratio of Student's 97.5% quantile to the normal one."""
    return float(stdtrit(degrees_of_freedom, 1 - TAIL) / ndtri(1 - TAIL))


def estimate_macro_average(estimates: Sequence[Estimate], groups: np.ndarray) -> Estimate:
    """Average the defined `estimates`, and combine their intervals by Zou's MOVER."""
    defined = [estimate for estimate in estimates if estimate.is_defined]
    if len(defined) < 2:
        return defined[0] if defined else Estimate()
    values, lows, highs, influences, degrees = map(
        np.array, zip(*(vars(estimate).values() for estimate in defined), strict=True)
    )
    influence = influences.sum(axis=0)
    variances = np.array([compute_cluster_variance(row, groups) for row in influences])
    total = variances.sum()
    # Positively correlated estimates widen the interval.
    variance_ratio = compute_cluster_variance(influence, groups) / total if total else 1
    inflation = math.sqrt(max(variance_ratio, 1))
    low = max(values.sum() - inflation * np.linalg.norm(values - lows), lows.sum())
    high = min(values.sum() + inflation * np.linalg.norm(highs - values), highs.sum())
    count = len(defined)
    # Welch and Satterthwaite's formula, capped since the estimates share their groups.
    combined = float(total**2 / (variances**2 / degrees).sum() if total else degrees.min())
    combined = min(combined, compute_small_sample_correction(groups)[1])
    return Estimate(values.sum() / count, low / count, high / count, influence / count, combined)


def compute_cluster_variance(influence: np.ndarray, groups: np.ndarray) -> float:
    return float(np.square(np.bincount(groups, influence)).sum())


def count_effective_groups(groups: np.ndarray) -> float:
    """Return Kish's effective number of groups, which unequal group sizes reduce."""
    return compute_kish_size(np.bincount(groups))


def compute_effective_size(deviations: np.ndarray, groups: np.ndarray) -> float:
    """Return the effective sample size, from each image's deviation from the mean.

    Few groups underestimate the between-group variance, so the result is shrunk towards the
    effective number of groups.
    """
    group_count = count_effective_groups(groups)
    squares = np.square(np.bincount(groups, deviations))
    if squares.sum() < 1e-18:
        return group_count
    observed = len(groups) * min(np.square(deviations).sum() / squares.sum(), 1)
    prior_weight = PRIOR_GROUPS / (PRIOR_GROUPS + compute_kish_size(squares) - 1)
    return min(observed, 1 / (prior_weight / group_count + (1 - prior_weight) / observed))


def compute_kish_size(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / np.square(weights, dtype=float).sum())
