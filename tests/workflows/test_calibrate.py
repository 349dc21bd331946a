"""`calibrate` at a site whose images have a different noise level."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import xrayfuse
from xrayfuse.errors import XrayfuseError
from xrayfuse.results.run import Run

FEATURES = [{"name": "glcm", "size": 32, "levels": 32}]


def write_site(directory, seed, count=80, shift=0.0):
    """Write images whose noise level depends on the label, offset by `shift`."""
    rng, rows = np.random.default_rng(seed), []
    directory.mkdir()
    for index in range(count):
        is_ill = index % 2
        pixels = rng.normal(128, 20 + 6 * is_ill + rng.normal(0, 2) + shift, (32, 32)).clip(1, 254)
        pixels[0, :2] = 0, 255
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
        rows.append((f"{index}.png", ("normal", "ill")[is_ill], f"{seed}-{index}", 40 + is_ill))
    table = pd.DataFrame(rows, columns=["path", "label", "patient", "age"])
    table["findings"] = table["label"].map({"normal": "No Finding", "ill": "Mass"})
    table.loc[: 30 if not shift else 2, "findings"] = table["findings"].replace(
        "Mass", "Edema|Mass"
    )
    table.to_csv(directory / "labels.csv", index=False)
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sites")
    shifts = {"home": 0, "local": -6, "later": -6}
    return {
        name: write_site(directory / name, seed, shift=shift)
        for seed, (name, shift) in enumerate(shifts.items())
    }


def train_run(sites, out, **settings):
    defaults = {"features": FEATURES, "head": "linear-svm", "preprocess": {"contrast": "minmax"}}
    return xrayfuse.train(sites["home"], out, **defaults, **settings)


@pytest.fixture(scope="module")
def run(sites, tmp_path_factory):
    return train_run(sites, tmp_path_factory.mktemp("run"), threshold="sensitivity=0.9").folder


def test_calibration_restores_a_missed_sensitivity_goal(cli, run, sites, tmp_path, metrics_of):
    assert "xrayfuse calibrate" in cli("evaluate", run, sites["later"], "--out", tmp_path / "a").out
    output = cli("calibrate", run, sites["local"], "--out", tmp_path / "new").out
    assert "Before" in output
    assert "xrayfuse calibrate" not in output
    metrics = metrics_of(tmp_path / "new")
    assert metrics["before"]["operating_point"]["sensitivity"]["value"] < 0.5
    assert metrics["operating_point"]["sensitivity"]["value"] == pytest.approx(0.9, abs=0.05)
    assert "Before and after calibration" in (tmp_path / "new/report.html").read_text("utf-8")

    later = xrayfuse.evaluate(tmp_path / "new", sites["later"], tmp_path / "b")
    assert later["operating_point"]["sensitivity"]["value"] > 0.8
    assert later["auroc"]["value"] == metrics_of(tmp_path / "a")["auroc"]["value"]
    assert "xrayfuse calibrate" not in later["verdict"]


def test_auroc_is_that_of_the_saved_model(run, sites, tmp_path):
    metrics = xrayfuse.calibrate(run, sites["local"], tmp_path).metrics
    is_ill = pd.read_csv(sites["local"])["label"] == "ill"
    auroc = roc_auc_score(is_ill, xrayfuse.predict(tmp_path, sites["local"])["p_ill"])
    assert metrics["auroc"]["value"] == pytest.approx(auroc)
    assert metrics["before"]["auroc"]["value"] == pytest.approx(auroc)
    stored = Run(tmp_path)
    assert stored.task.metrics.estimate_main_score(stored.to_predictions()).value == pytest.approx(
        auroc
    )
    assert roc_auc_score(is_ill, stored.predictions["p_ill"]) < auroc  # The pooled calibrations.


def test_evaluate_excludes_training_and_calibration_images(run, sites, tmp_path):
    new = xrayfuse.calibrate(run, sites["local"], tmp_path / "new", threshold="specificity=0.8")
    assert new.model.task.goal == "specificity=0.8"
    with pytest.raises(XrayfuseError, match="nothing is left to score"):
        xrayfuse.evaluate(new.folder, sites["local"], tmp_path / "a")
    assert xrayfuse.evaluate(new.folder, sites["home"], tmp_path / "b")["n"] == 16

    same_patients = pd.read_csv(sites["later"]).replace({"patient": {"2-0": "1-0"}})
    same_patients.to_csv(table := sites["later"].with_name("same.csv"), index=False)
    assert xrayfuse.evaluate(new.folder, table, tmp_path / "c")["left_out"]["related"] == 1


def test_calibration_scores_are_cross_validated(run, sites, tmp_path, monkeypatch):
    from xrayfuse.model.model import Model

    sizes, refit = [], Model.recalibrate
    monkeypatch.setattr(
        Model, "recalibrate", lambda *args: sizes.append(len(args[1])) or refit(*args)
    )
    new = xrayfuse.calibrate(run, sites["local"], tmp_path)
    assert sizes == [72] * 10 + [80]
    assert new.predictions["threshold"].nunique() == 10


def test_calibration_refits_findings_and_regression(sites, tmp_path):
    findings = {"data": {"label_column": "findings"}}
    old = train_run(sites, tmp_path / "findings", **findings)
    new = xrayfuse.calibrate(old.folder, sites["local"], tmp_path / "a", **findings)
    assert new.metrics["not_refitted"] == ["Edema"]
    assert new.model.named_thresholds["Edema"] == old.model.named_thresholds["Edema"]
    assert new.metrics["per_class"]["Mass"]["f1"]["value"] > 0.8

    ages = {"data": {"label_column": "age"}}
    old = train_run(sites, tmp_path / "age", task="regression", **ages)
    metrics = xrayfuse.calibrate(old.folder, sites["local"], tmp_path / "b", **ages).metrics
    assert abs(metrics["bias"]["value"]) < 0.05 < 0.3 < abs(metrics["before"]["bias"]["value"])


def test_too_few_images_or_overwriting_the_source_run_is_refused(cli, run, sites, tmp_path):
    small_site = write_site(tmp_path / "few", 9, count=8)
    assert (
        "needs 5" in cli("calibrate", run, small_site, "--out", tmp_path / "a", check=False).error
    )
    command = ("calibrate", run, sites["local"], "--overwrite", "--out")
    assert "never replaced" in cli(*command, run, check=False).error
    for _ in range(2):
        cli(*command, tmp_path / "new")
