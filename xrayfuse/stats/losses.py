"""Mean losses, R² and the calibration slope, with intervals. NaN marks an unknown label."""

import math
from dataclasses import replace

import numpy as np
from scipy.special import expit, gammaincinv, logit, ndtri, stdtrit

from xrayfuse.stats.intervals import (
    TAIL,
    Estimate,
    build_t_interval,
    compute_cluster_variance,
    compute_influence,
    compute_kish_size,
    compute_small_sample_correction,
    compute_t_inflation,
    count_effective_groups,
    estimate_mean,
)

NEWTON_STEPS = 50
MIN_RELIABLE_DEGREES = 10
MAX_LOG_FACTOR = 20


def estimate_mean_loss(losses: np.ndarray, groups: np.ndarray, max_loss: float = 0.0) -> Estimate:
    """Return the mean of `losses` with Fay and Feuer's gamma interval, since losses are skewed.

    The upper bound allows for one more group with the largest observed loss, or with `max_loss`.
    """
    is_known = ~np.isnan(losses)
    if not is_known.any():
        return Estimate()
    value, known_groups = losses[is_known].mean(), groups[is_known]
    influence, degrees_of_freedom = compute_influence(losses, groups, is_known)
    inflation = compute_t_inflation(degrees_of_freedom)
    variance = compute_cluster_variance(influence, groups) * inflation**2
    # With many groups the mean is known well, so only a group's excess over it counts.
    excess = losses[is_known] - value * _compute_reliability(degrees_of_freedom)
    max_excess = np.bincount(known_groups, excess).max() / len(known_groups)
    unobserved_loss = max(max_excess, max_loss / count_effective_groups(known_groups))
    # No mean is less certain than one squared normal error. Beyond that, `low` would underflow.
    low = _compute_gamma_quantile(value, min(variance, 2 * value**2), TAIL)
    high = _compute_gamma_quantile(value + unobserved_loss, variance + unobserved_loss**2, 1 - TAIL)
    low, high = min(low, value), min(max(high, value), max_loss or math.inf)
    return Estimate(value, low, high, influence, degrees_of_freedom)


def estimate_r_squared(truth: np.ndarray, predicted: np.ndarray, groups: np.ndarray) -> Estimate:
    """Return R², with Student's interval for log(1 − R²) by the delta method."""
    errors, deviations = np.square(predicted - truth), np.square(truth - truth.mean())
    if not deviations.any():
        return Estimate()
    if not errors.any():
        return Estimate(1, 1, 1)
    linearized = estimate_mean(errors / errors.mean() - deviations / deviations.mean(), groups)
    squares = np.square(np.bincount(groups, linearized.influence))
    # The second term allows for the bias of a log ratio, and vanishes quickly with more groups.
    standard_error = math.sqrt(squares.sum() + (2 / count_effective_groups(groups)) ** 2)
    degrees_of_freedom = linearized.degrees_of_freedom
    if squares.any():  # Satterthwaite's estimate, which heavy tails reduce.
        degrees_of_freedom = min(degrees_of_freedom, 2 * compute_kish_size(squares))
    factor = math.exp(min(stdtrit(degrees_of_freedom, 1 - TAIL) * standard_error, MAX_LOG_FACTOR))
    unexplained = errors.sum() / deviations.sum()
    return Estimate(1 - unexplained, 1 - unexplained * factor, 1 - unexplained / factor)


def estimate_calibration_slope(
    truth: np.ndarray, probabilities: np.ndarray, groups: np.ndarray
) -> Estimate:
    """Return the slope of a logistic regression on the log-odds. Below 1 is overconfidence.

    It is undefined if the probabilities separate the cases from the controls.
    """
    is_known = ~np.isnan(truth)
    y, logits = truth[is_known], logit(probabilities[is_known].clip(1e-9, 1 - 1e-9))
    cases, controls = logits[y == 1], logits[y == 0]
    if not (len(cases) and len(controls)):
        return Estimate()
    if cases.min() >= controls.max() or cases.max() <= controls.min():
        return Estimate()
    # Newton's method, since the interval needs the information matrix too.
    X, weights = np.c_[logits, np.ones(len(y))], np.zeros(2)
    for _ in range(NEWTON_STEPS):
        fitted = expit(X @ weights)
        covariance = np.linalg.pinv(X.T * (fitted * (1 - fitted)) @ X)
        step = covariance @ X.T @ (y - fitted)
        weights += step
        if abs(step).max() < 1e-8:
            break
    contributions = np.zeros(len(truth))
    contributions[is_known] = X @ covariance[0] * (y - fitted) * len(y)
    influence, degrees_of_freedom = compute_influence(contributions, groups, is_known)
    # The rarer class limits the degrees of freedom.
    for label in (0, 1):
        _, class_degrees = compute_small_sample_correction(groups[truth == label])
        degrees_of_freedom = min(degrees_of_freedom, class_degrees)
    slope = build_t_interval(weights[0], influence, degrees_of_freedom, groups)
    half_width = max(slope.high - slope.value, ndtri(1 - TAIL) * math.sqrt(covariance[0, 0]))
    return replace(slope, low=slope.value - half_width, high=slope.value + half_width)


def _compute_reliability(degrees_of_freedom: float) -> float:
    """Return a weight that is 0 up to `MIN_RELIABLE_DEGREES`, and then approaches 1."""
    return max(0, 1 - MIN_RELIABLE_DEGREES / degrees_of_freedom)


def _compute_gamma_quantile(mean: float, variance: float, probability: float) -> float:
    if not (mean and variance):
        return mean
    return float(gammaincinv(mean**2 / variance, probability) * variance / mean)
