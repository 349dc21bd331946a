"""Refitting a calibrator on a few images from a site with shifted scores."""

import numpy as np
import pytest
from scipy.special import expit

from xrayfuse.tasks.calibration import Calibration, ConformalInterval, FindingCalibration
from xrayfuse.tasks.multiclass import Multiclass

IDENTITY = Calibration(1.0, np.zeros(2))


def draw_site(rng, count, shift=12, scale=3):
    logits = rng.normal(0, 2, count)
    y = (rng.random(count) < expit(logits)).astype(int)
    return np.outer(scale * logits + shift, [-0.5, 0.5]), y, expit(logits)


def test_refit_on_100_images_reaches_sensitivity_goal():
    rng, task = np.random.default_rng(0), Multiclass(["a", "b"], "b", goal="sensitivity=0.9")
    test_scores, truth, probabilities = draw_site(rng, 5000)
    sensitivities, errors = [], []
    for _ in range(100):
        scores, y, _ = draw_site(rng, 100)
        calibration = IDENTITY.refit(scores, y)
        threshold = task.decisions.fit_thresholds(calibration.transform(scores), np.eye(2)[y])[1]
        sensitivities.append(
            np.mean(calibration.transform(test_scores)[truth == 1, 1] >= threshold)
        )
        errors.append(np.abs(calibration.transform(test_scores)[:, 1] - probabilities).mean())
    assert np.mean(sensitivities) == pytest.approx(0.9, abs=0.015)
    assert np.abs(np.subtract(sensitivities, 0.9)).mean() < 0.05
    assert np.mean(errors) < 0.06


def test_refit_skips_finding_with_too_few_cases():
    scores, y, probabilities = draw_site(np.random.default_rng(0), 400)
    scores, y = scores[:, [1, 1]], np.c_[y, np.arange(400) < 4].astype(float)
    before = FindingCalibration(np.eye(2), np.array([0.0, -3]))
    after = before.refit(scores, y)
    assert np.abs(after.transform(scores)[:, 0] - probabilities).mean() < 0.05
    np.testing.assert_array_equal(after.transform(scores)[:, 1], before.transform(scores)[:, 1])


def test_refit_shifts_and_widens_conformal_interval():
    y = np.random.default_rng(0).normal(50, 10, 2000)
    scores = (y + 8 + np.random.default_rng(1).normal(0, 5, 2000))[:, None]
    prediction, low, high = ConformalInterval(1.0).refit(scores[:300], y[:300]).transform(scores).T
    assert (prediction - y).mean() == pytest.approx(0, abs=0.7)
    assert np.mean((low <= y) & (y <= high)) == pytest.approx(0.9, abs=0.04)
