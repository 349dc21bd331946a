"""The ridge head and its solvers, against scikit-learn and a direct solution."""

import numpy as np
import pytest
import torch
from sklearn import linear_model

from xrayfuse.fusion.fitting import Fitter
from xrayfuse.fusion.fusion import Block
from xrayfuse.heads import least_squares, matrix
from xrayfuse.heads.matrix import FeatureMatrix, Fold
from xrayfuse.heads.ridge import Ridge
from xrayfuse.heads.targets import adapt_to_targets
from xrayfuse.tasks.multiclass import Multiclass

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def make_features(row_count, column_count):
    """Return correlated columns, whose spectrum decays like that of image features."""
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(row_count, column_count)) / np.arange(1, column_count + 1) ** 0.7
    return (latent @ rng.normal(size=(column_count, column_count))).astype(np.float32)


@pytest.mark.parametrize("cost", [0.1, 100])
@pytest.mark.parametrize("solver", ["dual", "primal"])
def test_findings_match_scikit_learn_on_their_known_rows(solver, cost, monkeypatch):
    monkeypatch.setattr(matrix, "MAX_GRAM_ROWS", 0 if solver == "primal" else 1000)
    monkeypatch.setattr(least_squares, "PRECONDITIONER_RANK", 40)
    X, X_test = np.split(make_features(750, 250), [700])
    y = (X[:, :3] > 0.5).astype(np.float32)
    y[np.random.default_rng(1).random(y.shape) < [0, 0.1, 0.5]] = np.nan
    head = adapt_to_targets(Ridge(cost), "multilabel-indicator").fit(X, y)
    targets, means = head._build_targets(y)
    scale = np.square(X).sum(axis=1).mean()
    rows, test_rows = (
        np.c_[part, np.full(len(part), scale**0.5)].astype(float) for part in (X, X_test)
    )
    for finding, is_known in enumerate(~np.isnan(y.T)):
        reference = linear_model.Ridge(scale / cost, fit_intercept=False)
        expected = reference.fit(rows[is_known], targets[is_known, finding]).predict(test_rows)
        actual = head.compute_scores(X_test)[:, finding]
        np.testing.assert_allclose(actual, expected + means[finding], atol=0.01)


@pytest.mark.parametrize("column_count", [20, 300])
def test_shared_fold_scores_match_separate_fits(column_count):
    X, rows = make_features(150, column_count), np.arange(150)
    X /= np.linalg.norm(X, axis=1, keepdims=True)  # So that all folds scale the penalty alike.
    y = X[:, :3].argmax(axis=1)
    folds = [Fold(rows[rows % 3 != k], y[rows % 3 != k], rows[k::3]) for k in range(3)]
    costs = [0.3, 3, 100]
    shared = Ridge.score_folds(list(map(Ridge, costs)), FeatureMatrix(torch.from_numpy(X)), folds)
    separate = [
        [Ridge(cost).fit(X[train], labels).compute_scores(X[held_out]) for cost in costs]
        for train, labels, held_out in folds
    ]
    np.testing.assert_allclose(shared, separate, atol=3e-3)


@pytest.mark.parametrize("column_count", [2, 40])
def test_constant_features_predict_the_mean(column_count):
    head = adapt_to_targets(Ridge(), "continuous").fit(
        np.zeros((30, column_count)), np.arange(30.0)
    )
    np.testing.assert_allclose(head.compute_scores(np.ones((1, column_count))), 14.5, atol=1e-3)


@requires_cuda
@pytest.mark.parametrize("gpu_memory_fraction", [0, 0.1])
@pytest.mark.parametrize("column_count", [20, 300])
def test_fit_on_cuda_matches_cpu(column_count, gpu_memory_fraction, monkeypatch):
    monkeypatch.setattr(matrix, "MAX_GPU_MEMORY_FRACTION", gpu_memory_fraction)
    X, rows = make_features(400, column_count), np.arange(400)
    copies = X[:40] + np.random.default_rng(1).normal(0, 0.3, X[:40].shape).astype(np.float32)
    blocks = [Block("a", X, copied=rows[:40], copies=copies), Block("b", np.abs(X), True)]
    task, targets = Multiclass(["a", "b", "c"]), np.eye(3)[X[:, :3].argmax(axis=1)]
    outputs = [
        Fitter(blocks, task, targets, device=torch.device(device))
        .fit("ridge", rows, np.array_split(rows, 5))
        .predictor.compute_outputs([X, np.abs(X)])
        for device in ("cpu", "cuda")
    ]
    np.testing.assert_allclose(*outputs, atol=5e-3)
