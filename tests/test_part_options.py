import json
import math

import numpy as np
import pytest
import yaml
from sklearn.feature_selection import chi2
from sklearn.svm import SVC

import xrayfuse
from xrayfuse import XrayfuseError, registry
from xrayfuse.model.recipe import Recipe
from xrayfuse.model.saving import load_model
from xrayfuse.options import to_strict_json

LOGISTIC = "sklearn.linear_model.LogisticRegression"
BAGGING = "sklearn.ensemble.BaggingClassifier"


def round_trip_head(head):
    text = Recipe.from_settings({"head": head}).resolve_defaults().to_yaml()
    return registry.build_part(
        "head", Recipe.from_settings(yaml.safe_load(text)).resolve_defaults().head
    )


@pytest.mark.parametrize(
    ("name", "option", "value", "expected"),
    [
        (LOGISTIC, "C", math.inf, math.inf),
        (LOGISTIC, "C", "inf", math.inf),
        ("softmax", "C", "inf", math.inf),
        (LOGISTIC, "C", np.float32(0.5), 0.5),
        (LOGISTIC, "max_iter", np.int64(7), 7),
        (LOGISTIC, "class_weight", {0: 1, 1: 5}, {0: 1, 1: 5}),
        ("sklearn.naive_bayes.GaussianNB", "priors", np.array([0.25, 0.75]), [0.25, 0.75]),
        ("sklearn.preprocessing.MinMaxScaler", "feature_range", [-1, 1], (-1, 1)),
        ("xgboost.XGBClassifier", "max_depth", 2, 2),
        ("lightgbm.LGBMClassifier", "num_leaves", 5, 5),
    ],
)
def test_part_options_round_trip_through_yaml(name, option, value, expected):
    assert round_trip_head({"name": name, option: value}).get_params()[option] == expected


@pytest.mark.parametrize(
    "inner",
    [{"name": "sklearn.svm.SVC", "C": 3}, {"class_path": "sklearn.svm.SVC", "init_args": {"C": 3}}],
)
def test_nested_estimator_reaches_the_recipe_and_the_model(inner, cli, phantoms, tmp_path):
    head = json.dumps({"name": BAGGING, "n_estimators": 2, "estimator": inner})
    cli("train", phantoms, "--out", tmp_path, "--features", "lbp", "--size", 32, "--head", head)
    recipe = yaml.safe_load((tmp_path / "config.yaml").read_text())
    for built in (
        round_trip_head(recipe["head"]),
        load_model(tmp_path).predictor.head[0].estimator,
    ):
        assert built.estimator.get_params() | {"random_state": None} == SVC(C=3).get_params()


def test_infinite_option_is_kept_and_metrics_stay_strict_json(phantoms, tmp_path):
    head = {"name": LOGISTIC, "C": math.inf}
    xrayfuse.train(phantoms, tmp_path, features="lbp", size=32, head=head)
    assert math.isinf(round_trip_head(head).C)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["head"]["C"] == math.inf
    json.loads((tmp_path / "metrics.json").read_text(), parse_constant=pytest.fail)
    assert to_strict_json({"C": [1, math.inf]}) == {"C": [1, "inf"]}


@pytest.mark.parametrize(
    ("kind", "part", "message"),
    [
        ("head", {"name": BAGGING, "estimator": SVC(C=3)}, "cannot hold estimator"),
        ("head", {"name": BAGGING, "estimator": {"name": "svm", "c": 3}}, "unknown svm option"),
        ("head", {"name": BAGGING, "estimator": {"class_path": "pathlib.Path"}}, "is not a head"),
        ("head", {"name": "svm", "estimator": {"name": "knn"}}, "unknown svm option"),
        ("head", {"name": "svm", "C": math.nan}, "cannot hold C"),
        ("head", {"name": "svm", "gamma": math.inf}, "finite"),
        ("head", {"name": "svm", "tune": {"C": [1, "inf"]}}, "finite"),
        ("head", {"name": BAGGING, "tune": {"estimator": [{"name": "knn"}]}}, "no estimators"),
        ("head", {"name": "svm", "select": "pca"}, "has no `select`"),
        ("head", {"name": "bagging", "base": {"name": "svm", "tune": {"C": [1]}}}, "`tune`"),
        ("feature", {"name": "lbp", "tune": {"radius": [1]}}, "has no `tune`"),
        (
            "selector",
            {"name": "sklearn.feature_selection.SelectKBest", "score_func": chi2},
            "cannot hold score_func",
        ),
    ],
)
def test_unsupported_option_value_is_refused(kind, part, message):
    with pytest.raises(XrayfuseError, match=message):
        registry.resolve_defaults(kind, part)
