import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

import xrayfuse
from xrayfuse.errors import InvalidValueError
from xrayfuse.heads.interactions import Interactions
from xrayfuse.heads.matrix import FeatureMatrix, Fold
from xrayfuse.heads.ridge import Ridge

X = (np.random.default_rng(0).normal(size=(600, 10)) * [5, 4, *[1] * 8]).astype("f4")
X -= X.mean(axis=0)
XOR_LABELS = (X[:, 0] * X[:, 1] > 0).astype(int)


def test_interactions_learn_what_a_linear_head_cannot():
    linear, quadratic = (
        Ridge(100, interactions).fit(X[:400], XOR_LABELS[:400]).score(X[400:], XOR_LABELS[400:])
        for interactions in (0, 2)
    )
    assert linear < 0.65
    assert quadratic > 0.9


def test_expanded_gram_matrix_adds_the_squared_kernel_of_the_components():
    features = FeatureMatrix(torch.from_numpy(X[:100] - X[:100].mean(axis=0)))
    step = Interactions.fit(features, 2)
    expanded, norms = step.expand_matrix(features), np.linalg.norm(features.array, axis=1)
    projections = PCA(2).fit_transform(features.array)
    added = (projections @ projections.T) ** 2 / np.outer(norms, norms)
    np.testing.assert_allclose(expanded.gram, features.gram_array + added, atol=1e-2)
    torch.testing.assert_close(expanded.tensor, step(features.tensor))


def test_shared_fold_scores_match_a_separate_fit():
    train, held_out, head = np.arange(400), np.arange(400, 600), Ridge(10, 10)
    folds = [Fold(train, XOR_LABELS[train], held_out)]
    [[shared]] = Ridge.score_folds([head], FeatureMatrix(torch.from_numpy(X)), folds)
    expected = head.fit(X[train], XOR_LABELS[train]).compute_scores(X[held_out])
    np.testing.assert_allclose(shared, expected, atol=0.05)


def test_components_do_not_span_the_training_rows():
    assert Interactions.fit(FeatureMatrix(torch.rand(20, 50)), 32).components.shape == (50, 5)


def test_negative_interactions_are_rejected():
    with pytest.raises(InvalidValueError, match="interactions must be from 0 to 128, got -1"):
        Ridge(interactions=-1).fit(X, XOR_LABELS)


def test_saved_model_with_interactions_predicts_the_same(phantoms, tmp_path):
    head = {"name": "ridge", "tune": {"interactions": [2, 4]}, "C": 10}
    run = xrayfuse.train(phantoms, tmp_path, features=["lbp"], size=32, head=head)
    predictions = xrayfuse.load(tmp_path).predict(list(run.predictions["path"]))
    np.testing.assert_allclose(predictions["p_clear"], run.predictions["p_clear"], atol=1e-4)
