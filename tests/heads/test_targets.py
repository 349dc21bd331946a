"""Heads with multilabel and continuous targets."""

import json

import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import r2_score, roc_auc_score

from xrayfuse import registry
from xrayfuse.errors import XrayfuseError
from xrayfuse.fusion.selection import Entropy, Fisher
from xrayfuse.heads import matrix
from xrayfuse.heads.adapters import as_head_module, compute_scores
from xrayfuse.heads.base import build_estimator
from xrayfuse.heads.matrix import FeatureMatrix, Fold
from xrayfuse.heads.targets import adapt_to_targets
from xrayfuse.model.storage import Packer, Unpacker
from xrayfuse.tasks.calibration import FindingCalibration

MULTILABEL, CONTINUOUS = "multilabel-indicator", "continuous"
CLASSIFIERS = ["naive-bayes", "adaboost", "arc-x4"]
HEADS = list(registry.BUILT_IN["head"])
FAST_OPTIONS = {
    name: {"trees": 80} for name in ("random-forest", "xgboost", "lightgbm", "catboost")
}
FAST_OPTIONS |= {name: {"members": 3} for name in ("bagging", "subspaces", "adaboost", "arc-x4")}
FAST_OPTIONS |= {"lightgbm.LGBMRegressor": {"n_jobs": 1}}
FAST_OPTIONS |= {"mlp": {"hidden": [16], "learning_rate": 0.02}}

X, X_TEST = np.random.default_rng(0).normal(size=(2, 150, 5)).astype(np.float32)
LABELS = (X[:, :3] > 0.3).astype(np.float32)
MASKED = np.where(np.random.default_rng(1).random(LABELS.shape) < 0.2, np.nan, LABELS)


def compute_age(rows):
    return 50 + 10 * rows[:, 0] - 5 * rows[:, 1]


def make_head(name, target_type, **options):
    return adapt_to_targets(
        build_estimator("head", {"name": name, **FAST_OPTIONS.get(name, {}), **options}, 0),
        target_type,
    )


def save_and_load(head, directory):
    packer = Packer()
    tree = json.loads(json.dumps(packer.pack(as_head_module(head))))
    packer.write(directory)
    return Unpacker(directory).unpack(tree)


@pytest.mark.parametrize("name", [*HEADS, "sklearn.svm.LinearSVC"])
def test_multilabel_head_tolerates_constant_and_unknown_labels(name, tmp_path):
    head = make_head(name, MULTILABEL).fit(X, np.c_[MASKED, np.zeros(150), np.full(150, np.nan)])
    scores = compute_scores(save_and_load(head, tmp_path), X_TEST)
    assert np.isfinite(scores).all()
    assert roc_auc_score(X_TEST[:, :3] > 0.3, scores[:, :3]) > 0.87
    np.testing.assert_allclose(scores, head.compute_scores(X_TEST), atol=1e-4)


@pytest.mark.parametrize("name", [*sorted(set(HEADS) - {*CLASSIFIERS}), "lightgbm.LGBMRegressor"])
def test_heads_predict_numbers_in_their_unit(name, tmp_path):
    head = make_head(name, CONTINUOUS).fit(X, compute_age(X))
    assert (
        r2_score(compute_age(X_TEST), compute_scores(save_and_load(head, tmp_path), X_TEST)) > 0.65
    )


@pytest.mark.parametrize(
    ("name", "target_type"),
    [*((name, CONTINUOUS) for name in CLASSIFIERS), ("sklearn.linear_model.Ridge", "multiclass")],
)
def test_head_for_another_target_type_is_rejected(name, target_type):
    with pytest.raises(XrayfuseError, match="Choose another"):
        make_head(name, target_type)


def test_multilabel_svm_matches_kernel_ridge_on_known_rows():
    head = make_head("svm", MULTILABEL, C=3).fit(X, MASKED)
    for scores, targets in zip(
        head.compute_scores(X_TEST).T, sum(head._build_targets(MASKED)).T, strict=True
    ):
        is_known = ~np.isnan(targets)
        ridge = KernelRidge(alpha=1 / 3, kernel="rbf", gamma=1 / (X**2).sum(1).mean())
        mean = targets[is_known].mean()
        expected = ridge.fit(X[is_known], targets[is_known] - mean).predict(X_TEST) + mean
        np.testing.assert_allclose(scores, expected, atol=2e-3)


def test_softmax_is_a_logistic_regression_on_the_known_rows():
    scores = make_head("softmax", MULTILABEL, C=0.1).fit(X, MASKED).compute_scores(X_TEST)
    is_known = ~np.isnan(MASKED[:, 1])
    expected = (
        LogisticRegression(alpha=10).fit(X[is_known], MASKED[is_known, 1]).decision_function(X_TEST)
    )
    np.testing.assert_allclose(scores[:, 1], expected, atol=0.05)


@pytest.mark.parametrize("name", ["svm", "knn", "ridge"])
@pytest.mark.parametrize(("target_type", "y"), [(MULTILABEL, MASKED), (CONTINUOUS, compute_age(X))])
def test_fold_scores_from_gram_match_separate_fits(name, target_type, y):
    unit = X / np.linalg.norm(X, axis=1, keepdims=True)  # So that all folds scale the kernel alike.
    splits = [(np.flatnonzero(np.arange(150) % 3 != k), np.arange(k, 150, 3)) for k in range(3)]
    head = make_head(name, target_type)
    features = FeatureMatrix(torch.from_numpy(unit))
    batched = head.score_folds([head], features, [Fold(a, y[a], b) for a, b in splits])
    for (scores,), (train, held_out) in zip(batched, splits, strict=True):
        separate = (
            make_head(name, target_type).fit(unit[train], y[train]).compute_scores(unit[held_out])
        )
        np.testing.assert_allclose(scores, separate, atol=2e-3)


def test_nystroem_scores_approximate_exact_scores(monkeypatch):
    exact = make_head("svm", MULTILABEL).fit(X, MASKED).compute_scores(X_TEST)
    monkeypatch.setattr(matrix, "MAX_GRAM_ROWS", 50)
    approximate = make_head("svm", MULTILABEL).fit(X, MASKED).compute_scores(X_TEST)
    assert np.corrcoef(exact.ravel(), approximate.ravel())[0, 1] > 0.99


@pytest.mark.parametrize("selector", [Fisher, Entropy])
def test_selectors_find_the_columns_of_findings_and_numbers(selector):
    assert set(selector(3).fit(X, MASKED).columns_) == {0, 1, 2}
    assert selector(2).fit(X, compute_age(X)).columns_.tolist() == [0, 1]


@pytest.mark.parametrize(("noise", "is_mixed"), [(3.0, True), (0.0, False)])
def test_calibration_mixes_findings_only_if_loss_improves(noise, is_mixed):
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(4000, 1)) + 0.5 * rng.normal(size=(4000, 4))
    y, scores = (signal > 1).astype(float), signal + noise * rng.normal(size=signal.shape)
    calibration = FindingCalibration.fit(scores[:2000], y[:2000])
    assert calibration.weights[0, 1] > 0 if is_mixed else calibration.weights[0, 1] == 0
    probabilities = calibration.transform(scores[2000:])
    assert (
        roc_auc_score(y[2000:], probabilities)
        >= roc_auc_score(y[2000:], scores[2000:]) + 0.03 * is_mixed - 1e-6
    )
    assert probabilities.mean(axis=0) == pytest.approx(y[2000:].mean(axis=0), abs=0.03)
