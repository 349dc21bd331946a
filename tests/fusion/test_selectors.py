import numpy as np
import pytest
from scipy.special import ndtri
from sklearn import decomposition
from sklearn.feature_selection import f_classif
from sklearn.metrics import mutual_info_score

from xrayfuse import registry
from xrayfuse.fusion.reduction import PCA, KernelPCA
from xrayfuse.fusion.selection import Entropy, Fisher
from xrayfuse.heads.base import build_estimator


def make_data(rows=90, columns=30, classes=3):
    y = np.arange(rows) % classes
    X = np.random.default_rng(0).normal(size=(rows, columns)) * np.linspace(1, 3, columns)
    X[:, :3] += y[:, None] * [3, 2, 1]
    return X.astype(np.float32), y


def test_fisher_of_two_classes_is_the_textbook_formula():
    X, y = make_data(classes=2)
    a, b = X[y == 0], X[y == 1]
    expected = (a.mean(0) - b.mean(0)) ** 2 / (a.var(0) + b.var(0))
    np.testing.assert_allclose(Fisher().score_columns(X, y), expected, rtol=1e-3, atol=1e-7)


def test_fisher_of_equal_classes_ranks_as_anova():
    X, y = make_data()
    assert (np.argsort(Fisher().score_columns(X, y)) == np.argsort(f_classif(X, y)[0])).all()


def test_fisher_drops_the_weaker_of_two_redundant_columns():
    X, y = make_data()
    X[:, 9] = -X[:, 0] + 0.2 * X[:, 9]
    selected = set(Fisher(4).fit(X, y).columns_)
    assert len(selected & {0, 9}) == 1
    assert selected - {0, 9} == {1, 2}


def test_entropy_is_mutual_information_in_bits():
    X, y = make_data()
    edges = ndtri(np.arange(1, 8) / 8)
    expected = [mutual_info_score(y, np.digitize((x - x.mean()) / x.std(), edges)) for x in X.T]
    np.testing.assert_allclose(
        Entropy().score_columns(X, y), np.divide(expected, np.log(2)), atol=1e-6
    )


@pytest.mark.parametrize("columns", [30, 200])
def test_reductions_match_scikit_learn(columns):
    X, _ = make_data(columns=columns)
    X_test = X[:7] * 0.5 + 1
    gamma = 1 / (X**2).sum(1).mean()
    for selector, reference in [
        (PCA(5), decomposition.PCA(5, svd_solver="full")),
        (KernelPCA(5), decomposition.KernelPCA(5, kernel="rbf", gamma=gamma)),
    ]:
        fitted, expected = selector.fit_transform(X), reference.fit_transform(X)
        signs = np.sign((fitted * expected).sum(0))
        np.testing.assert_allclose(fitted * signs, expected, atol=5e-3)
        np.testing.assert_allclose(
            selector.transform(X_test) * signs, reference.transform(X_test), atol=5e-3
        )


@pytest.mark.parametrize("name", registry.BUILT_IN["selector"])
def test_count_is_limited_by_the_data_shape(name):
    X, y = make_data(rows=6, columns=12)
    for values in (X, np.zeros_like(X)):
        reduced = build_estimator("selector", name, 0).fit_transform(values, y)
        assert 1 <= reduced.shape[1] <= (5 if "pca" in name else 12)
        assert np.isfinite(reduced).all()
