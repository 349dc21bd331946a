import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, permutation_test, ttest_rel

from xrayfuse.stats.losses import estimate_mean_loss
from xrayfuse.stats.paired import apply_holm_correction, run_paired_t_test, run_sign_flip_test
from xrayfuse.stats.ranking import estimate_auroc


@given(st.integers(0, 30), st.integers(1, 30))
def test_sign_flip_test_matches_mcnemar_for_single_images(wins, losses):
    first = np.arange(wins + losses) < wins
    actual = run_sign_flip_test(first, ~first, np.arange(len(first)))
    assert actual == pytest.approx(binomtest(wins, wins + losses).pvalue)


def test_sign_flip_test_flips_whole_groups():
    rng = np.random.default_rng(1)
    groups, a, b = np.repeat(np.arange(10), 5), rng.random(50) < 0.9, rng.random(50) < 0.6
    differences = np.bincount(groups, a.astype(int) - b)
    expected = permutation_test([differences], np.sum, permutation_type="samples").pvalue
    assert run_sign_flip_test(a, b, groups) == pytest.approx(expected)


def test_paired_t_test_matches_scipy():
    a, b = np.random.default_rng(0).random((2, 30))
    groups = np.arange(30)
    actual = run_paired_t_test(estimate_mean_loss(a, groups), estimate_mean_loss(b, groups), groups)
    assert actual == pytest.approx(ttest_rel(a, b).pvalue)


def test_paired_auroc_test_has_nominal_size_with_repeated_patients():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(40), 8)
    truth = (groups < 15).astype(float)

    def draw_p_value(advantage):
        scores = [
            separation * truth + rng.normal(size=40)[groups] for separation in (1, 1 + advantage)
        ]
        return run_paired_t_test(*(estimate_auroc(truth, row, groups) for row in scores), groups)

    assert np.mean([draw_p_value(0) < 0.05 for _ in range(400)]) < 0.075
    assert np.mean([draw_p_value(3) < 0.05 for _ in range(50)]) > 0.8


def test_holm_correction_adjusts_p_values():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
