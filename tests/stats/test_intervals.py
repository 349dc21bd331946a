"""Intervals must have a coverage of at least 93%, also with few groups or extreme values."""

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binomtest, norm
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_curve

from xrayfuse.stats.intervals import estimate_macro_average, estimate_proportion
from xrayfuse.stats.losses import estimate_calibration_slope, estimate_mean_loss, estimate_r_squared
from xrayfuse.stats.ranking import (
    estimate_auroc,
    estimate_average_precision,
    estimate_specificity_at_sensitivity,
)


def measure_coverage(draw_estimate, expected, trial_count=300):
    estimates = [draw_estimate() for _ in range(trial_count)]
    return np.mean([item.low <= expected <= item.high for item in estimates if item.is_defined])


def draw_correlated_noise(rng, groups):
    return 0.7 * rng.normal(size=groups.max() + 1)[groups] + 0.51**0.5 * rng.normal(
        size=len(groups)
    )


@pytest.mark.parametrize("correct_count", [0, 170, 200])
def test_proportion_of_independent_images_has_exact_interval(correct_count):
    actual = estimate_proportion(np.arange(200) < correct_count, np.arange(200))
    assert (actual.low, actual.high) == pytest.approx(binomtest(correct_count, 200).proportion_ci())


@pytest.mark.parametrize("patient_count", [5, 20, 40])
@pytest.mark.parametrize(("accuracy", "correlation"), [(0.7, 0.6), (0.9, 0.2), (0.97, 0.6)])
def test_proportion_coverage_with_few_patients(patient_count, accuracy, correlation):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(patient_count), 10)
    shape = (1 / correlation - 1) * np.array([accuracy, 1 - accuracy])

    def draw_estimate():
        return estimate_proportion(
            rng.random(len(groups)) < rng.beta(*shape, patient_count)[groups], groups
        )

    assert measure_coverage(draw_estimate, accuracy) >= 0.93


def test_proportion_coverage_is_near_nominal_with_many_patients():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(300), 4)

    def draw_estimate():
        return estimate_proportion(rng.random(1200) < rng.beta(3, 1, 300)[groups], groups)

    assert 0.93 <= measure_coverage(draw_estimate, 0.75, 600) <= 0.975


@pytest.mark.parametrize(
    ("case_count", "control_count", "group_size"), [(10, 100, 1), (5, 10, 10), (60, 60, 1)]
)
@pytest.mark.parametrize("area", [0.7, 0.97])
def test_probability_metric_coverage_with_few_cases(case_count, control_count, group_size, area):
    rng, separation = np.random.default_rng(0), norm.ppf(area) * 2**0.5
    truth = np.repeat([1.0] * case_count + [0.0] * control_count, group_size)
    groups = np.repeat(np.arange(case_count + control_count), group_size)

    def calibrate_scores(scores):
        return expit(separation * scores - separation**2 / 2 + np.log(case_count / control_count))

    def draw_probabilities():
        return calibrate_scores(separation * truth + draw_correlated_noise(rng, groups))

    population = np.tile(truth, 100_000 // len(truth))
    probabilities = calibrate_scores(separation * population + rng.normal(size=len(population)))
    checks = [
        (lambda: estimate_auroc(truth, draw_probabilities(), groups), area),
        (
            lambda: estimate_average_precision(truth, draw_probabilities(), groups),
            average_precision_score(population, probabilities),
        ),
        (
            lambda: estimate_specificity_at_sensitivity(0.9, truth, draw_probabilities(), groups),
            norm.cdf(separation + norm.ppf(0.1)),
        ),
        (
            lambda: estimate_mean_loss((draw_probabilities() - truth) ** 2, groups, 1),
            np.mean((probabilities - population) ** 2),
        ),
        (lambda: estimate_calibration_slope(truth, draw_probabilities(), groups), 1),
    ]
    assert min(measure_coverage(*check) for check in checks) >= 0.93


def test_macro_average_coverage_with_correlated_findings():
    rng, groups = np.random.default_rng(0), np.arange(300)
    truth, separation = (groups < 40).astype(float), norm.ppf(0.8) * 2**0.5

    def draw_estimate():
        common = 0.9 * rng.normal(size=300)
        scores = separation * truth + common + 0.19**0.5 * rng.normal(size=(6, 300))
        return estimate_macro_average(
            [estimate_auroc(truth, row, groups) for row in scores], groups
        )

    assert measure_coverage(draw_estimate, 0.8) >= 0.93


@pytest.mark.parametrize(("patient_count", "group_size"), [(5, 10), (12, 1), (100, 2)])
def test_regression_metric_coverage(patient_count, group_size):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(patient_count), group_size)

    def draw_r_squared():
        signal = 2 * draw_correlated_noise(rng, groups)
        return estimate_r_squared(signal + draw_correlated_noise(rng, groups), signal, groups)

    assert (
        measure_coverage(
            lambda: estimate_mean_loss(abs(draw_correlated_noise(rng, groups)), groups), 0.798
        )
        >= 0.93
    )
    assert measure_coverage(draw_r_squared, 0.8) >= 0.93


def test_r_squared_interval_of_weak_model_is_not_too_wide():
    rng, groups = np.random.default_rng(0), np.arange(100)

    def draw_r_squared():
        signal = rng.normal(size=100)
        return estimate_r_squared(signal + 3 * rng.normal(size=100), signal, groups)

    assert 0.93 <= measure_coverage(draw_r_squared, 0.1, 1500) <= 0.975


def test_slope_and_specificity_at_sensitivity_match_sklearn():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=400)
    truth, groups = (rng.random(400) < expit(logits)).astype(float), np.arange(400)
    slope = LogisticRegression(alpha=0, tol=1e-9).fit(2 * logits[:, None], truth).coef_.item()
    assert estimate_calibration_slope(truth, expit(2 * logits), groups).value == pytest.approx(
        slope, 1e-4
    )
    false_positive_rate, recall, _ = roc_curve(truth, logits, drop_intermediate=False)
    expected = 1 - false_positive_rate[recall >= 0.9].min()
    assert estimate_specificity_at_sensitivity(0.9, truth, logits, groups).value == pytest.approx(
        expected
    )
    assert not estimate_calibration_slope(truth, 0.1 + truth / 2, groups).is_defined
