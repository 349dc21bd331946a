"""ROC, precision–recall, calibration and decision curves, with few enough points to draw."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xrayfuse.stats.intervals import Score, estimate_proportion

MAX_POINTS = 200
MAX_BINS, MIN_BIN_SIZE = 10, 15


class ClassCurves(NamedTuple):
    """Points of shape (n, 2): (false positive rate, recall) and (recall, precision)."""

    roc: np.ndarray
    precision_recall: np.ndarray


def compute_class_curves(is_case: np.ndarray, scores: np.ndarray) -> ClassCurves:
    """Return the one-vs-rest curves. `is_case` must mark both cases and controls."""
    order = np.argsort(-scores)
    # Tied scores share one threshold.
    predicted_counts = np.append(np.flatnonzero(np.diff(scores[order])) + 1, len(order))
    true_positives = np.cumsum(is_case[order])[predicted_counts - 1]
    recall = np.append(0, true_positives / true_positives[-1])
    precision = true_positives / predicted_counts
    false_positive_rate = np.append(0, (predicted_counts - true_positives) / (~is_case).sum())
    # A step function, so that its area is the average precision.
    steps = np.c_[np.repeat(recall, 2)[1:-1], np.repeat(precision, 2)]
    roc = np.c_[false_positive_rate, recall]
    return ClassCurves(_subsample_curve(roc), _subsample_curve(steps))


def average_curves(curves: Sequence[ClassCurves]) -> ClassCurves:
    """Average `curves` vertically, so that each area is the mean of the areas."""
    if len(curves) == 1:
        return curves[0]
    grid = np.linspace(0, 1, MAX_POINTS)
    roc, precision = (
        np.c_[grid, np.mean([np.interp(grid, *points.T) for points in same_type], axis=0)]
        for same_type in zip(*curves, strict=True)
    )
    return ClassCurves(np.vstack([[0, 0], roc]), precision)


def compute_calibration_curve(
    confidence: np.ndarray, is_correct: np.ndarray, groups: np.ndarray, is_skewed: bool = False
) -> list[tuple[float, Score]]:
    """Return the mean confidence and the observed frequency in each quantile bin.

    If `is_skewed` (most probabilities are near 0), each bin is half the size of the previous one.
    """
    bin_count = int(np.clip(len(confidence) // MIN_BIN_SIZE, 1, MAX_BINS))
    # By value and not by position, which would sort equal probabilities by class.
    steps = np.arange(1, bin_count)
    if is_skewed:
        steps = steps[len(confidence) / 2.0**steps >= MIN_BIN_SIZE]
    edges = np.quantile(confidence, 1 - 0.5**steps if is_skewed else steps / bin_count)
    bin_indices = np.searchsorted(edges, confidence)
    return [
        (float(confidence[mask].mean()), estimate_proportion(is_correct[mask], groups[mask]).score)
        for mask in bin_indices == np.unique(bin_indices)[:, None]
    ]


def compute_net_benefit(
    is_case: np.ndarray, probabilities: np.ndarray, thresholds: np.ndarray
) -> np.ndarray:
    """Return the net benefit of treating from each of `thresholds` up (Vickers and Elkin 2006)."""
    true_positives, false_positives = (
        mask.sum() - np.searchsorted(np.sort(probabilities[mask]), thresholds)
        for mask in (is_case, ~is_case)
    )
    return (true_positives - false_positives * thresholds / (1 - thresholds)) / len(is_case)


def _subsample_curve(points: np.ndarray) -> np.ndarray:
    """Keep at most `MAX_POINTS`, evenly spaced by arc length so that steep parts are preserved."""
    if len(points) <= MAX_POINTS:
        return points
    arc_length = np.append(0, abs(np.diff(points, axis=0)).sum(axis=1).cumsum())
    indices = np.searchsorted(arc_length, np.linspace(0, arc_length[-1], MAX_POINTS))
    return points[np.unique(indices)]
