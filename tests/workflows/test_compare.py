from collections import Counter

import pandas as pd
import pytest

import xrayfuse
from xrayfuse.features.blocks import FeatureBlock
from xrayfuse.heads.bayes import NaiveBayes
from xrayfuse.stages import heads, networks

GRID = {"features": "lbp,hog,lbp+hog", "heads": "svm,naive-bayes", "size": 48, "folds": 3}


@pytest.mark.usefixtures("empty_cache")
def test_compare_matches_train_and_extracts_features_once(phantoms, tmp_path, monkeypatch):
    extracted, function = Counter(), FeatureBlock.build_extract_function

    def count_extractions(self, device, count=1):
        extracted[self.name] += count if count > 1 else 0  # Skip single-image timing calls.
        return function(self, device, count)

    monkeypatch.setattr(FeatureBlock, function.__name__, count_extractions)
    leaderboard = xrayfuse.compare(phantoms, tmp_path / "all", **GRID)
    assert extracted == {"lbp": 60, "hog": 60}
    assert len(leaderboard) == 6
    assert leaderboard["accuracy"].is_monotonic_decreasing
    assert leaderboard["p_value"][0] == 1
    assert (leaderboard.filter(regex="seconds|_ms|_mb|features") > 0).all(axis=None)
    assert list(pd.read_csv(tmp_path / "all/leaderboard.csv")) == list(leaderboard)

    model_directory = tmp_path / "all/models/lbp+hog-naive-bayes"
    xrayfuse.train(out=tmp_path / "one", config=model_directory / "config.yaml")
    assert (tmp_path / "one/predictions.csv").read_text() == (
        model_directory / "predictions.csv"
    ).read_text()


def test_failed_model_leaves_the_others_ranked(cli, phantoms, tmp_path, monkeypatch):
    monkeypatch.setattr(NaiveBayes, "fit_encoded", lambda *_: 1 / 0)
    output = cli("compare", phantoms, "--out", tmp_path, "--recipes", "handefu/lbp-*", "--size", 48)
    leaderboard = pd.read_csv(tmp_path / "leaderboard.csv")
    assert leaderboard["accuracy"].notna().tolist() == [True, True, True, False]
    assert "handefu/lbp-nb failed: ZeroDivisionError" in output.out


def test_compare_resumes_after_an_interruption(phantoms, tmp_path, monkeypatch):
    expected = xrayfuse.compare(phantoms, tmp_path / "whole", **GRID)
    fits, fit = [], heads.fit_split

    def fit_or_interrupt(features, split, *arguments):
        fits.append(split)
        if len(fits) == 8:
            raise KeyboardInterrupt
        return fit(features, split, *arguments)

    monkeypatch.setattr(heads, "fit_split", fit_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        xrayfuse.compare(phantoms, tmp_path / "cut", **GRID)
    assert not (tmp_path / "cut/leaderboard.csv").exists()
    resumed = xrayfuse.compare(phantoms, tmp_path / "cut", **GRID)
    assert len(fits) == 6 * 3 + 1
    pd.testing.assert_frame_equal(resumed.loc[:, :"p_value"], expected.loc[:, :"p_value"])


def test_heads_share_a_trained_network(phantoms, tmp_path, monkeypatch):
    fits, fit = [], networks.fit_learner
    monkeypatch.setattr(
        networks, "fit_learner", lambda *arguments: fits.append(1) or fit(*arguments)
    )
    settings = {"heads": ["softmax", "knn"], "size": 32, "trainer": {"max_epochs": 1}}
    leaderboard = xrayfuse.compare(phantoms, tmp_path, "demo", **settings)
    assert (len(fits), list(leaderboard["error"])) == (1, ["", ""])


def test_recipes_must_agree_on_the_folds(cli, phantoms, tmp_path):
    recipes = "handefu/lbp-svm,texture-ensemble/lbp-knn-bagging"
    assert (
        "--folds"
        in cli("compare", phantoms, "--out", tmp_path, "--recipes", recipes, check=False).error
    )


@pytest.mark.parametrize(
    ("features", "models"), [("none,lbp", {"cnn-svm", "lbp+cnn-svm"}), ("none", {"cnn-svm"})]
)
def test_features_none_selects_the_network_alone(cli, phantoms, tmp_path, features, models):
    options = ["--features", features, "--size", 32, "--trainer.max_epochs", 1]
    cli("compare", phantoms, "--out", tmp_path, "--network", "cnn", *options)
    leaderboard = pd.read_csv(tmp_path / "leaderboard.csv", index_col="model")
    assert set(leaderboard.index) == models
    assert leaderboard["features"]["cnn-svm"] == 128
    refused = cli("compare", phantoms, "--out", tmp_path / "other", *options, check=False)
    assert "without a --network" in refused.error
