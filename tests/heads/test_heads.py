import json

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC, LinearSVC

from xrayfuse import registry
from xrayfuse.heads import landmarks, matrix
from xrayfuse.heads.adapters import as_head_module, compute_scores
from xrayfuse.heads.base import build_estimator
from xrayfuse.heads.bayes import NaiveBayes
from xrayfuse.heads.combiners import AdaBoost, ArcX4, Subspaces
from xrayfuse.heads.dense import Softmax
from xrayfuse.heads.forest import RandomForest
from xrayfuse.heads.matrix import FeatureMatrix, Fold
from xrayfuse.heads.neighbours import KNN
from xrayfuse.heads.svm import SVM
from xrayfuse.model.storage import Packer, Unpacker

HEADS = list(registry.BUILT_IN["head"])


def make_problem(classes=3, rows=240, columns=12):
    X, y = make_classification(
        rows, columns, n_informative=6, n_classes=classes, n_clusters_per_class=1,
        class_sep=2, random_state=0,
    )  # fmt: skip
    X = ((X - X[80:].mean(0)) / X[80:].std(0)).astype(np.float32)
    return X[80:], y[80:], X[:80], y[:80]


def make_fold(X, y, X_test):
    """Shuffle the rows, so that the fold's indices are tested."""
    order = np.random.default_rng(0).permutation(len(X) + len(X_test))
    train, held_out = np.split(np.argsort(order), [len(X)])
    return FeatureMatrix(torch.from_numpy(np.vstack([X, X_test], dtype="f")[order])), Fold(
        train, y, held_out
    )


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", HEADS)
def test_head_is_accurate_deterministic_and_serialisable(name, classes, tmp_path):
    X, y, X_test, y_test = make_problem(classes)
    head = build_estimator("head", name, seed=1).fit(X, y)
    probabilities = head.predict_proba(X_test)
    assert (probabilities.argmax(1) == y_test).mean() > 0.85
    np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-5)
    np.testing.assert_array_equal(
        build_estimator("head", name, 1).fit(X, y).predict_proba(X_test), probabilities
    )

    packer = Packer()
    tree = json.loads(json.dumps(packer.pack(as_head_module(head))))
    packer.write(tmp_path)
    assert not list(tmp_path.glob("*.skops"))
    loaded = Unpacker(tmp_path).unpack(tree)
    np.testing.assert_allclose(
        softmax(compute_scores(loaded, X_test), axis=1), probabilities, atol=1e-5
    )


@pytest.mark.parametrize("base", ["svm", "naive-bayes", "nn", "lightgbm", "sklearn.svm.LinearSVC"])
@pytest.mark.parametrize("combiner", ["bagging", "subspaces", "adaboost", "arc-x4"])
def test_combiners_accept_any_base_head(combiner, base):
    X, y, X_test, y_test = make_problem()
    head = build_estimator("head", {"name": combiner, "base": base, "members": 3}, 0).fit(X, y)
    assert head.score(X_test, y_test) > 0.85


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_svm_matches_scikit_learn_one_vs_rest(kernel):
    X, y, X_test, _ = make_problem()
    cost = 3 if kernel == "rbf" else 3 / X.shape[1]
    expected = OneVsRestClassifier(SVC(kernel=kernel, C=cost)).fit(X, y).decision_function(X_test)
    np.testing.assert_allclose(
        SVM(kernel, C=3).fit(X, y).compute_scores(X_test), expected, atol=5e-3
    )


def test_primal_svm_matches_liblinear(monkeypatch):
    monkeypatch.setattr(matrix, "MAX_GRAM_ROWS", 50)
    monkeypatch.setattr(landmarks, "MAX_LANDMARKS", 60)
    X, y, X_test, y_test = make_problem()
    reference = LinearSVC(C=1 / X.shape[1], intercept_scaling=100, tol=1e-8).fit(X, y)
    scores = SVM("linear").fit(X, y).compute_scores(X_test)
    np.testing.assert_allclose(scores, reference.decision_function(X_test), atol=0.03)
    approximate = SVM("rbf").fit(X, y)
    assert len(approximate.rows_) < len(X) / 2
    assert approximate.score(X_test, y_test) > 0.9


@pytest.mark.parametrize("head", [SVM(C=2), SVM("linear"), KNN(3)])
def test_scores_from_products_equal_scores_from_features(head):
    X, y, X_test, _ = make_problem()
    expected = head.fit(X, y).compute_scores(X_test)
    features, fold = make_fold(X, y, X_test)
    ((from_products,),) = head.score_folds([head], features, [fold])
    np.testing.assert_allclose(from_products, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("head", "reference"),
    [
        (KNN(3), KNeighborsClassifier(3)),
        (RandomForest(20, random_state=0), RandomForestClassifier(20, random_state=0)),
        (Softmax(C=0.1), LogisticRegression(alpha=10)),
    ],
)
def test_probabilities_match_scikit_learn(head, reference):
    X, y, X_test, _ = make_problem()
    expected = reference.fit(X, y).predict_proba(X_test)
    np.testing.assert_allclose(head.fit(X, y).predict_proba(X_test), expected, atol=3e-3)


def test_naive_bayes_matches_scikit_learn():
    X, y, X_test, _ = make_problem()
    module = NaiveBayes(smoothing=1e-9).fit(X, y).build_module()
    actual = module.compute_log_joint(torch.from_numpy(X_test)).log_softmax(dim=1)
    np.testing.assert_allclose(actual, GaussianNB().fit(X, y).predict_log_proba(X_test), atol=1e-4)


def test_softmax_in_the_row_span_matches_scikit_learn():
    X, y, X_test, _ = make_problem(columns=400)
    # The head scales its 160 coordinates to unit variance, which is a smaller C on 400 columns.
    expected = LogisticRegression(alpha=10 * 400 / 160, tol=1e-8).fit(X, y).predict_proba(X_test)
    scores = Softmax(C=0.1).fit(X, y).compute_scores(X_test)
    np.testing.assert_allclose(softmax(scores, axis=1), expected, atol=5e-3)


def test_combiner_weights_and_samples_match_the_papers():
    errors = [np.array([1, 0, 0, 0], bool), np.array([1, 1, 0, 0], bool)]
    assert ArcX4().update_weights(np.ones(4), errors).tolist() == [17, 2, 1, 1]
    assert ArcX4(p="share").update_weights(np.ones(4), errors).tolist() == [2, 1.0625, 1, 1]
    boost = AdaBoost()
    boost.classes_ = np.arange(2)
    np.testing.assert_allclose(
        boost.update_weights(np.ones(4), errors[:1]), [2, 2 / 3, 2 / 3, 2 / 3]
    )
    X, y, *_ = make_problem()
    assert {len(columns) for columns in Subspaces(members=4).fit(X, y).columns_} == {9}


@pytest.mark.parametrize("classes", [2, 3])
def test_batched_svm_tuning_matches_separate_fits(classes):
    rng = np.random.default_rng(0)
    y = np.arange(60) % classes
    X, X_test = (rng.normal(size=(60, 20)).astype("f") + y[:, None] for _ in range(2))
    options = [{"C": C, "gamma": gamma} for C in (100, 0.1, 1, 1000) for gamma in (0.1, 1)]
    heads = [SVM(**candidate) for candidate in options]
    features, fold = make_fold(X, y, X_test)
    batched = SVM.score_folds(heads, features, [fold, Fold(fold.held_out, y, fold.train)])
    separate = [
        [SVM(**candidate).fit(train, y).compute_scores(held_out) for candidate in options]
        for train, held_out in ((X, X_test), (X_test, X))
    ]
    np.testing.assert_allclose(batched, separate, atol=0.01)


@pytest.mark.parametrize("name", ["lightgbm", "xgboost"])
def test_screening_keeps_columns_of_rare_classes_and_small_scales(name):
    rng = np.random.default_rng(0)
    X, y = rng.normal(5, 1, (600, 300)).astype(np.float32), np.repeat([0, 1, 2], [280, 280, 40])
    X[:, :50] += 4 * (y == 0)[:, None] - 4 * (y == 1)[:, None]
    X[:, 222] = 1e-3 * (X[:, 222] + 2 * (y == 2))
    X[:, 100] = 7
    head = build_estimator("head", {"name": name, "columns": 9, "trees": 20}, 0).fit(X, y)
    assert len(set(head.columns_)) == 9
    assert set(head.columns_) & set(range(50)) and 222 in head.columns_
    assert 100 not in head.columns_
    assert head.score(X, y) > 0.95


def test_nystroem_svm_finds_a_weak_signal_in_wide_features(monkeypatch):
    rng = np.random.default_rng(0)
    y = np.arange(3000) % 2
    X = (rng.normal(size=(3000, 600)) + 0.1 * y[:, None]).astype(np.float32)
    exact = roc_auc_score(y[1000:], SVM(C=1).fit(X[:1000], y[:1000]).compute_scores(X[1000:])[:, 1])
    monkeypatch.setattr(matrix, "MAX_GRAM_ROWS", 50)
    monkeypatch.setattr(landmarks, "MAX_LANDMARKS", 40)
    scores = SVM(C=1, random_state=0).fit(X[:1000], y[:1000]).compute_scores(X[1000:])
    assert roc_auc_score(y[1000:], scores[:, 1]) > exact - 0.01 > 0.85
