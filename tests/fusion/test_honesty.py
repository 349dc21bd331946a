"""No fitted step may depend on the rows that evaluate it."""

import numpy as np
import pytest
import torch

from xrayfuse import registry
from xrayfuse.fusion.fit_cache import FitCache
from xrayfuse.fusion.fitting import Fitter
from xrayfuse.fusion.fusion import Block, Fusion
from xrayfuse.fusion.selection import Fisher
from xrayfuse.heads.neighbours import KNN
from xrayfuse.splits.stratified import assign_stratified_folds
from xrayfuse.tasks.calibration import Calibration
from xrayfuse.tasks.multiclass import Multiclass

ROW_COUNT = 60
LABELS = np.arange(ROW_COUNT) % 2
FOLDS = assign_stratified_folds(
    np.eye(2, dtype=bool)[LABELS], np.arange(ROW_COUNT), [1] * 3, seed=0
)
FAST_OPTIONS = {"xgboost": {"trees": 10}, "lightgbm": {"trees": 10}, "catboost": {"trees": 10}}
FAST_OPTIONS |= {"random-forest": {"trees": 10}, "mlp": {"hidden": [8], "epochs": 20}}
FAST_OPTIONS |= {name: {"members": 3} for name in ("bagging", "subspaces", "adaboost", "arc-x4")}
SELECTORS = [{"name": name, "count": 20} for name in registry.BUILT_IN["selector"]]
STEPS = [
    *(
        ({"name": name, **FAST_OPTIONS.get(name, {})}, [SELECTORS[0]], [])
        for name in registry.BUILT_IN["head"]
    ),
    ("svm", [], []),
    ("ridge", [], []),
    *(("knn", [selector], []) for selector in SELECTORS),
    *(("linear-svm", [], [selector]) for selector in SELECTORS),
]


def make_noise(columns=3000):
    return np.random.default_rng(0).normal(size=(ROW_COUNT, columns)).astype(np.float32)


def fit_fold(X, labels, fold, head, select=(), block_select=(), cache=None):
    rows = np.flatnonzero(fold != FOLDS)
    inner_folds = [np.flatnonzero(other == FOLDS) for other in range(3) if other != fold]
    blocks, task = [Block("noise", X, select=block_select)], Multiclass(["a", "b"])
    cache = cache or FitCache()
    fitter = Fitter(blocks, task, np.eye(2)[labels], select, 0, cache)
    return fitter.fit(head, rows, inner_folds)


def test_leaky_selection_scores_above_chance_on_noise():
    X = Fisher(20).fit_transform(make_noise(), LABELS)
    assert KNN().fit(X[FOLDS != 0], LABELS[FOLDS != 0]).score(X, LABELS) > 0.9


@pytest.mark.parametrize(("head", "select", "block_select"), STEPS, ids=str)
def test_random_labels_score_at_chance_without_confidence(head, select, block_select):
    X, probabilities = make_noise(), np.empty((ROW_COUNT, 2))
    for fold in range(3):
        fitted = fit_fold(X, LABELS, fold, head, select, block_select)
        probabilities[fold == FOLDS] = fitted.predictor.compute_outputs([X[fold == FOLDS]])
    assert (probabilities.argmax(1) == LABELS).mean() < 0.7
    assert probabilities.max(1).mean() < 0.72


@pytest.mark.parametrize(("head", "select", "block_select"), STEPS, ids=str)
def test_model_is_independent_of_test_rows(head, select, block_select):
    X, is_test = make_noise(100), FOLDS == 0
    masked_X = np.where(is_test[:, None], np.float32("nan"), X)
    clean = fit_fold(X, LABELS, 0, head, select, block_select).predictor
    masked = fit_fold(
        masked_X, np.where(is_test, 1 - LABELS, LABELS), 0, head, select, block_select
    ).predictor
    np.testing.assert_array_equal(*(c.compute_outputs([X[is_test]]) for c in (clean, masked)))


def test_fit_cache_keeps_results_and_separates_folds():
    X, cache = make_noise(100), FitCache(2**30)
    for head in ("svm", "knn", "softmax", "ridge"):
        for fold in range(3):
            uncached, cached = (
                fit_fold(X, LABELS, fold, head, cache=c).predictor for c in (None, cache)
            )
            np.testing.assert_array_equal(
                *(c.compute_outputs([X.copy()]) for c in (uncached, cached))
            )
    assert len(cache.entries) == 2 * 3  # The fused and the Gram matrix of each fold.


def test_block_variance_is_independent_of_width():
    wide, narrow = make_noise() * 1000, make_noise(4) / 1000
    narrow[:, 3] = 5
    blocks = [Block("wide", wide), Block("narrow", narrow)]
    _, fused = Fusion.fit_transform(blocks, [], np.arange(ROW_COUNT), LABELS, 0)
    fused = fused.numpy()
    assert fused[:, -4:].var(0).sum() == pytest.approx(fused[:, :-4].var(0).sum(), rel=1e-3)


def test_block_variance_is_proportional_to_weight():
    blocks = [Block("wide", make_noise(), weight=0.25), Block("narrow", make_noise(4))]
    _, fused = Fusion.fit_transform(blocks, [], np.arange(ROW_COUNT), LABELS, 0)
    fused = fused.numpy()
    assert fused[:, :-4].var(0).sum() / fused[:, -4:].var(0).sum() == pytest.approx(0.25, 1e-3)


def test_calibration_recovers_true_probabilities():
    rng = np.random.default_rng(0)
    expected = rng.dirichlet([2, 1, 1], 5000)
    labels = (rng.random(5000)[:, None] > expected.cumsum(1)).sum(1)
    distorted = 6 * np.log(expected) + [4, 0, -3]
    assert np.abs(Calibration.fit(distorted, labels).transform(distorted) - expected).mean() < 0.015


def test_calibration_on_few_rows_is_not_overconfident():
    scores, labels = np.array([[9.0, 0], [9, 0], [0, 9], [0, 9]]), np.array([0, 0, 1, 1])
    assert 0.6 < Calibration.fit(scores, labels).transform(scores).max() < 0.85


@pytest.mark.parametrize(("shift", "min_refits", "max_refits"), [(0, 0, 3), (3, 40, 40)])
def test_few_images_refit_only_a_calibration_that_is_wrong(shift, min_refits, max_refits):
    rng, calibration = np.random.default_rng(0), Calibration(1.0, torch.zeros(2))
    refit_count = 0
    for _ in range(40):
        logits = rng.normal(0, 2, 40)
        labels = (rng.logistic(size=40) < logits).astype(int)
        scores = np.c_[0 * logits, logits + shift]
        refit_count += calibration.refit_if_needed(scores, labels).scale != 1
    assert min_refits <= refit_count <= max_refits
