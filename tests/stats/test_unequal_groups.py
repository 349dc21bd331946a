"""Coverage of 95% intervals when a few patients have very different numbers of images."""

# ruff: noqa: B023

import numpy as np
import pytest
from scipy.stats import norm, ttest_1samp

from xrayfuse.stats.bootstrap import bootstrap_score, compute_bootstrap_error
from xrayfuse.stats.intervals import estimate_mean, estimate_proportion
from xrayfuse.stats.losses import estimate_mean_loss, estimate_r_squared
from xrayfuse.stats.paired import estimate_paired_difference
from xrayfuse.stats.ranking import estimate_auroc
from xrayfuse.tasks.base import Predictions
from xrayfuse.tasks.regression import Regression

MEAN_ABSOLUTE_ERROR = (2 / np.pi) ** 0.5  # Of a standard normal error.


def draw_sample(rng, patient_count, column_count):
    """Return groups of geometric sizes, and normal columns with a correlation of 0.7 in each."""
    groups = np.repeat(np.arange(patient_count), rng.geometric(0.15, patient_count))
    shared = rng.normal(size=(column_count, patient_count))[:, groups]
    return groups, 0.7**0.5 * shared + 0.3**0.5 * rng.normal(size=shared.shape)


def is_covered(score, expected):
    return score["low"] <= expected <= score["high"]


@pytest.mark.parametrize("patient_count", [5, 12])
def test_regression_scores_cover_the_truth(patient_count):
    rng, results = np.random.default_rng(0), []
    expected = {"bias": 0, "mae": MEAN_ABSOLUTE_ERROR, "rmse": 1, "r2": 0.8}
    for _ in range(300):
        groups, (signal, errors) = draw_sample(rng, patient_count, 2)
        outputs = 2 * signal[:, None]
        predictions = Predictions(outputs + errors[:, None], outputs, outputs * np.nan, groups)
        scores = Regression(["age"]).metrics.compute_summary_metrics(predictions)
        results.append([is_covered(scores[name], expected[name]) for name in expected])
    assert np.mean(results, axis=0).min() >= 0.93


@pytest.mark.parametrize("patient_count", [5, 12])
def test_classification_scores_and_paired_differences_cover_the_truth(patient_count):
    rng, results = np.random.default_rng(0), []
    for _ in range(300):
        groups, (first, second) = draw_sample(rng, patient_count, 2)
        labels = (groups % 5 < 2).astype(float)
        pairs = {
            (0.8, 0.7): lambda noise, value: estimate_proportion(noise < norm.ppf(value), groups),
            (0.9, 0.7): lambda noise, value: estimate_proportion(
                noise < norm.ppf(value), groups, labels == 1
            ),
            (0.85, 0.75): lambda noise, value: estimate_auroc(
                labels, norm.ppf(value) * 2**0.5 * labels + noise, groups
            ),
            (1, 1.3): lambda noise, value: estimate_mean_loss(
                value * abs(noise) / MEAN_ABSOLUTE_ERROR, groups
            ),
        }
        covered = []
        for (value, other_value), estimate in pairs.items():
            current, other = estimate(first, value), estimate(second, other_value)
            covered.append(is_covered(current.score, value))
            if value != 0.9:  # Sensitivity is no main score, so it has no paired test.
                difference = estimate_paired_difference(current, other, groups)
                covered.append(is_covered(difference.score, value - other_value))
        results.append(covered)
    assert np.mean(results, axis=0).min() >= 0.93


def test_bootstrap_interval_covers_the_truth():
    rng, results = np.random.default_rng(0), []
    for _ in range(100):
        groups, (errors,) = draw_sample(rng, 5, 1)
        score = bootstrap_score(errors.mean(), lambda rows: errors[rows].mean(), groups)
        results.append(is_covered(score, 0))
    assert np.mean(results) >= 0.93


def test_bootstrap_of_a_constant_statistic_has_no_interval():
    assert bootstrap_score(1.0, lambda _: 1.0, np.arange(5)) == {
        "value": 1,
        "low": None,
        "high": None,
    }


def test_intervals_of_many_patients_match_the_sampling_error():
    rng, estimates = np.random.default_rng(0), []
    for _ in range(200):
        groups, (signal, errors) = draw_sample(rng, 500, 2)
        explained = estimate_r_squared(signal + errors, signal, groups)
        estimates.append(
            [estimate_mean(errors, groups), estimate_mean_loss(abs(errors), groups), explained]
        )
    for column in zip(*estimates, strict=True):
        width = np.mean([estimate.high - estimate.low for estimate in column])
        assert width < 1.5 * 2 * 1.96 * np.std([estimate.value for estimate in column])


def test_equal_groups_get_students_interval():
    values = np.random.default_rng(0).normal(size=(6, 4))
    estimate = estimate_mean(values.ravel(), np.repeat(np.arange(6), 4))
    expected = ttest_1samp(values.mean(axis=1), 0).confidence_interval()
    assert (estimate.low, estimate.high) == pytest.approx(expected)


def test_r_squared_is_finite_when_one_patient_has_nearly_all_images():
    groups, truth = np.r_[np.zeros(500, int), 1, 2], np.r_[np.zeros(500), 5, 9]
    assert estimate_r_squared(truth, truth / 2, groups).is_defined


def test_bootstrap_error_of_a_mean_counts_groups_and_not_rows():
    values = np.random.default_rng(0).normal(size=100)
    error = compute_bootstrap_error(
        lambda rows: values.repeat(4)[rows].mean(), np.arange(100).repeat(4)
    )
    assert error == pytest.approx(values.std() / 10, rel=0.15)
