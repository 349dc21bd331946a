"""The module of each head, against the library that fitted it."""

import catboost
import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn.base import is_regressor

from xrayfuse.heads.adapters import EstimatorCall, as_head_module, compute_scores
from xrayfuse.heads.base import build_estimator, expand_binary_logits
from xrayfuse.heads.layers import MIN_PROBABILITY
from xrayfuse.heads.targets import adapt_to_targets

rng = np.random.default_rng(0)
# Some columns hold integers, so that many values equal a tree's threshold.
X = np.hstack([rng.integers(0, 6, (120, 9)), rng.normal(size=(120, 14))]).astype(np.float32)
SIGNAL = X[:, :3] / 2 + X[:, 9:12]
TARGETS = {
    "binary": SIGNAL[:, :2].argmax(axis=1),
    "multiclass": SIGNAL.argmax(axis=1),
    "continuous": 50 + 10 * SIGNAL[:, 0].astype(float),
}
NATIVE_PREDICTORS = {
    "lightgbm": lambda content, X: lightgbm.Booster(model_str=content.decode()).predict(
        X, raw_score=True
    ),
    "xgboost": lambda content, X: xgboost.Booster(model_file=bytearray(content)).inplace_predict(
        X, predict_type="margin"
    ),
    "catboost": lambda content, X: (
        catboost.CatBoost().load_model(blob=content).predict(X, prediction_type="RawFormulaVal")
    ),
}


def fit_head(part, target, features=X):
    target_type = "continuous" if target == "continuous" else "multiclass"
    head = adapt_to_targets(build_estimator("head", part, seed=0), target_type)
    return head.fit(features[:90], TARGETS[target][:90])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", NATIVE_PREDICTORS)
def test_boosted_trees_match_their_library(name, target):
    head = fit_head({"name": name, "trees": 6, "columns": 12, "column_share": 0.5}, target)
    margins = NATIVE_PREDICTORS[name](head.file_.content, X[:, head.columns_]).reshape(len(X), -1)
    if target == "continuous":
        expected = margins * head.y_scale_ + head.y_mean_
    else:
        expected = expand_binary_logits(margins)
    assert np.ptp(expected, axis=0).min() > 0.01
    np.testing.assert_allclose(head.compute_scores(X), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["lightgbm", "xgboost", "random-forest"])
def test_trees_without_a_split_predict_the_mean(name):
    head = fit_head({"name": name, "trees": 30}, "continuous", features=0 * X)
    np.testing.assert_allclose(head.compute_scores(X), TARGETS["continuous"][:90].mean(), rtol=0.02)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("linear_model.LogisticRegression", "binary"),
        ("linear_model.LogisticRegression", "multiclass"),
        ("svm.LinearSVC", "multiclass"),
        ("linear_model.RidgeClassifier", "binary"),
        ("linear_model.Ridge", "continuous"),
    ],
)
def test_linear_models_match_scikit_learn(name, target, fit_intercept):
    head = fit_head({"name": f"sklearn.{name}", "fit_intercept": fit_intercept}, target)
    assert not any(isinstance(step, EstimatorCall) for step in as_head_module(head).modules())
    if hasattr(head, "predict_proba"):
        expected = np.log(head.predict_proba(X) + MIN_PROBABILITY)
    elif is_regressor(head):
        expected = head.predict(X)[:, None]
    else:
        expected = expand_binary_logits(head.decision_function(X).reshape(len(X), -1))
    np.testing.assert_allclose(compute_scores(head, X), expected, atol=1e-4)
