"""Ranking metrics. `truth` is 1 for a case, 0 for a control and NaN for unknown."""

import math
from dataclasses import replace

import numpy as np
from scipy.special import bdtr

from xrayfuse.stats.intervals import (
    TAIL,
    Estimate,
    compute_clopper_pearson,
    compute_cluster_variance,
    compute_effective_size,
    compute_influence,
    estimate_proportion,
)


def estimate_auroc(truth: np.ndarray, scores: np.ndarray, groups: np.ndarray) -> Estimate:
    """Return the AUROC, with the larger of DeLong's clustered variance and Newcombe's.

    DeLong's alone is too small with few cases or a high score.
    """
    is_case, is_control = truth == 1, truth == 0
    if not (is_case.any() and is_control.any()):
        return Estimate()
    case_placements = _compute_placements(scores[is_case], scores[is_control])
    control_placements = 1 - _compute_placements(scores[is_control], scores[is_case])
    area, placements = case_placements.mean(), np.zeros(len(truth))
    placements[is_case], placements[is_control] = case_placements, control_placements
    case_influence, case_degrees = compute_influence(placements, groups, is_case)
    control_influence, control_degrees = compute_influence(placements, groups, is_control)
    influence = case_influence + control_influence

    case_count = compute_effective_size(case_placements - area, groups[is_case])
    control_count = compute_effective_size(control_placements - area, groups[is_control])
    overlap = (1 - area) / (2 - area) + area / (1 + area)
    size = case_count * control_count / (1 + ((case_count + control_count) / 2 - 1) * overlap)
    if (variance := compute_cluster_variance(influence, groups)) > 0:
        size = min(size, area * (1 - area) / variance)
    return compute_clopper_pearson(area, size, influence, min(case_degrees, control_degrees))


def compute_mean_auroc(truth: np.ndarray, scores: np.ndarray) -> float:
    """Return the mean AUROC of the columns that have both classes, or 0.5 if none has."""
    areas = [
        _compute_placements(column[labels == 1], column[labels == 0]).mean()
        for labels, column in zip(truth.T, scores.T, strict=True)
        if (labels == 1).any() and (labels == 0).any()
    ]
    return float(np.mean(areas or 0.5))


def estimate_average_precision(
    truth: np.ndarray, scores: np.ndarray, groups: np.ndarray
) -> Estimate:
    """Return the average precision, with a binomial interval on the cases (Boyd et al. 2013)."""
    is_case = truth == 1
    if not is_case.any():
        return Estimate()
    negated_scores = -scores[is_case]
    true_positives = np.searchsorted(np.sort(negated_scores), negated_scores, "right")
    predicted_counts = np.searchsorted(np.sort(-scores[~np.isnan(truth)]), negated_scores, "right")
    precisions = true_positives / predicted_counts
    value, image_precisions = precisions.mean(), np.zeros(len(truth))
    image_precisions[is_case] = precisions
    size = compute_effective_size(precisions - value, groups[is_case])
    influence, degrees_of_freedom = compute_influence(image_precisions, groups, is_case)
    return compute_clopper_pearson(value, size, influence, degrees_of_freedom)


def estimate_specificity_at_sensitivity(
    sensitivity: float, truth: np.ndarray, scores: np.ndarray, groups: np.ndarray
) -> Estimate:
    """Return a point of the ROC curve. The interval includes the threshold's uncertainty."""
    is_case, is_control = truth == 1, truth == 0
    if not (is_case.any() and is_control.any()):
        return Estimate()
    case_scores = np.sort(scores[is_case])
    threshold = case_scores[math.floor((1 - sensitivity) * len(case_scores) + 1e-9)]
    at_threshold = estimate_proportion(scores < threshold, groups, is_control)

    # The order statistics that bound the true threshold, among `case_count` independent cases.
    is_missed = scores[is_case] < threshold
    case_count = round(compute_effective_size(is_missed - is_missed.mean(), groups[is_case]))
    cdf = bdtr(np.arange(case_count + 1), case_count, 1 - sensitivity)
    ranks = np.searchsorted(cdf, [TAIL, 1 - TAIL]) + np.array([0, 1])
    indices = np.ceil(ranks * len(case_scores) / case_count).astype(int)
    threshold_bounds = np.r_[-np.inf, case_scores, np.inf].take(indices, mode="clip")
    lowest, highest = (scores[is_control][:, None] < threshold_bounds).mean(axis=0)

    value = at_threshold.value
    low = value - math.hypot(value - at_threshold.low, value - lowest)
    high = value + math.hypot(at_threshold.high - value, highest - value)
    return replace(at_threshold, low=max(low, 0), high=min(high, 1))


def _compute_placements(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the fraction of `reference` below each of `values`. Ties count half."""
    reference = np.sort(reference)
    ranks = np.searchsorted(reference, values, "left") + np.searchsorted(reference, values, "right")
    return ranks / (2 * len(reference))
