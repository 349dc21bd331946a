"""Which models hold the features of training images, and that they say so."""

import numpy as np
import pytest

import xrayfuse
from xrayfuse.fusion.fitting import Fitter
from xrayfuse.fusion.fusion import Block
from xrayfuse.model.configs import find_recipe
from xrayfuse.model.privacy import describe_stored_features
from xrayfuse.model.storage import Packer
from xrayfuse.tasks.multiclass import Multiclass

WIDTH, COPY_COUNT = 150, 16


def fit_and_pack(head, select=(), row_count=128):
    """Return the predictor, what it would store, and the rows before and after each step."""
    rng, rows = np.random.default_rng(0), np.arange(row_count)
    X = rng.normal(size=(row_count, WIDTH)).astype(np.float32)
    copies = X[:COPY_COUNT] + rng.normal(size=(COPY_COUNT, WIDTH)).astype(np.float32)
    blocks = [Block("a", X, copied=rows[:COPY_COUNT], copies=copies)]
    fitter = Fitter(blocks, Multiclass(["a", "b"]), np.eye(2)[rows % 2], select)
    predictor, packer = fitter.fit(head, rows, np.array_split(rows, 2)).predictor, Packer()
    packer.pack(predictor)
    return predictor, packer, np.vstack([X, copies, predictor.fusion.scalers[0].transform(X)])


def compute_max_correlation(packer, rows):
    """Compare `rows` with every stored vector of their width."""
    matrices = [array.T if array.shape[0] == WIDTH else array for array in packer.arrays.values()]
    vectors = np.vstack([matrix for matrix in matrices if matrix.shape[-1] == WIDTH])
    return abs(np.corrcoef(vectors, rows)[: len(vectors), len(vectors) :]).max()


@pytest.mark.parametrize("name", ["default", "fast", "finetune", "rad-dino"])
def test_main_recipe_stores_no_training_features_and_has_constant_size(name):
    recipe = find_recipe(name)
    predictor, packer, rows = fit_and_pack(recipe["head"], recipe.get("select", ()))
    assert not describe_stored_features(predictor)
    assert compute_max_correlation(packer, rows) < 0.6
    assert fit_and_pack(recipe["head"], recipe.get("select", ()), 240)[1].size == packer.size


@pytest.mark.parametrize(
    ("head", "select", "holds_features"),
    [
        ("svm", [], True),
        ("knn", [], True),
        ({"name": "bagging", "base": "svm", "members": 2}, [], True),
        ("ridge", ["kernel-pca"], True),
        ("ridge", [{"name": "pca", "count": 5}], False),
        ("ridge", [], False),
        ("linear-svm", [], False),
        ("naive-bayes", [], False),
        ("sklearn.linear_model.LogisticRegression", [], False),
    ],
    ids=str,
)
def test_notice_agrees_with_the_stored_arrays(head, select, holds_features):
    predictor, packer, rows = fit_and_pack(head, select)
    assert (compute_max_correlation(packer, rows) > 0.9) == holds_features
    assert ("This model holds" in describe_stored_features(predictor)) == holds_features


def test_notice_names_a_plug_in():
    notice = describe_stored_features(fit_and_pack("sklearn.svm.SVC")[0])
    assert "may hold the features of training images, in SVC" in notice


@pytest.mark.parametrize(("head", "holds_features"), [("knn", True), ("ridge", False)])
def test_train_reports_stored_features(head, holds_features, phantoms, tmp_path, capsys):
    run = xrayfuse.train(phantoms, tmp_path, features="lbp", size=64, head=head)
    assert xrayfuse.load(run).holds_training_features == holds_features
    assert ("holds the features of training images" in capsys.readouterr().err) == holds_features
