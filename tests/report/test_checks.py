"""Reports state which checks ran, and account for every file."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import xrayfuse
from xrayfuse.evaluation.covariate_leaks import check_covariate_leaks
from xrayfuse.fusion.covariates import CovariateEncoder
from xrayfuse.report.sections import make_section
from xrayfuse.tasks.multiclass import Multiclass
from xrayfuse.tasks.multilabel import Multilabel
from xrayfuse.tasks.regression import Regression

FAST_OPTIONS = {"features": [{"name": "lbp", "regions": 2}], "size": 32}


def write_table(table, file):
    table.to_csv(file, index=False)
    return file


@pytest.fixture(scope="module")
def table(phantoms):
    """Two classes of 20 images, two for each patient. The last 8 rows are never trained on."""
    paths = [sorted((phantoms / name).glob("*.png")) for name in ("clear", "diffuse")]
    table = pd.DataFrame({"path": np.transpose(paths).ravel()})
    return table.assign(
        label=[path.parent.name for path in table["path"]],
        patient=[f"P{index // 2}" for index in table.index],
    )


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    directory = tmp_path_factory.mktemp("identified")
    source = write_table(table[:32], directory / "labels.csv")
    return xrayfuse.train(source, directory / "run", "fast", **FAST_OPTIONS)


@pytest.fixture(scope="module")
def leaky_run(table, tmp_path_factory):
    """A run without patient ids, with a covariate that copies the label."""
    directory = tmp_path_factory.mktemp("anonymous")
    rows = table[:32].drop(columns="patient").assign(ward=["A", "B"] * 16)
    source = write_table(rows, directory / "labels.csv")
    return xrayfuse.train(source, directory / "run", "fast", covariates="ward", **FAST_OPTIONS)


@pytest.mark.parametrize(
    ("case", "status", "reason"),
    [
        ("complete", "ran", ""),
        ("run without ids", "skipped", "the patients of the training images are not known"),
        ("test set without ids", "skipped", "the patients of these images are not known"),
        ("partial ids", "partial", "patients are not known for 2 of 8 images"),
        ("no key", "skipped", "the secret key that hashed their ids is missing"),
        ("turned off", "skipped", "--match_patients was false"),
        ("no index", "skipped", "the model came without its run's seen.npz"),
    ],
)
def test_evaluate_reports_patient_check_status(
    read_report_text, case, status, reason, run, leaky_run, table, tmp_path, monkeypatch
):
    rows, model = table[32:].assign(ward="A"), leaky_run if case == "run without ids" else run
    if case == "test set without ids":
        rows = rows.drop(columns="patient")
    elif case == "partial ids":
        rows.loc[38:, "patient"] = ""
    elif case == "no key":
        monkeypatch.setenv("XRAYFUSE_KEY", str(tmp_path / "other-key"))
    elif case == "no index":
        model = shutil.copytree(run.folder / "model", tmp_path / "copy" / "model")
    source, out = write_table(rows, tmp_path / "test.csv"), tmp_path / "out"
    metrics = xrayfuse.evaluate(model, source, out, match_patients=case != "turned off")

    check, text = metrics["checks"]["training_patients"], read_report_text(out)
    assert (check["status"], check["reason"]) == (status, reason)
    assert metrics["overlap_checked"]["patients"] == ("and by patient id" in text) == (not reason)
    assert ("that it did not learn from" in text) == (case != "no index")
    warnings = [
        caveat for caveat in make_section(metrics).describe_caveats() if "Overlap" in caveat
    ]
    assert [reason in warning for warning in warnings] == ([True] if reason else [])


def test_partial_patient_ids_give_partial_check(read_report_text, table, tmp_path):
    rows = table[:32].assign(patient=table["patient"][:16])
    run = xrayfuse.train(rows, tmp_path / "run", "fast", **FAST_OPTIONS)
    assert "patients are not known for 16 of 32 images" in read_report_text(run.folder)
    check = xrayfuse.evaluate(run, table[32:], tmp_path / "out")["checks"]["training_patients"]
    assert (check["status"], check["found"]) == ("partial", 0)


def test_evaluate_accounts_for_every_file(read_report_text, run, table, tmp_path, cli):
    training_paths = pd.read_csv(run.folder / "splits.csv").query("split == 'train'")["path"][:3]
    rows = pd.concat([table[32:], table[table["path"].astype(str).isin(training_paths)]])
    rows = rows.assign(view=["LATERAL"] + ["PA"] * 10).reset_index(drop=True)
    (tmp_path / "broken.png").write_bytes(b"not pixels")
    rows.loc[len(rows)] = [tmp_path / "broken.png", "clear", "P99", "PA"]
    source, out = write_table(rows, tmp_path / "test.csv"), tmp_path / "out"
    stdout = cli("evaluate", run.folder, source, "--out", out, "--skip_unreadable").out

    metrics, text = json.loads((out / "metrics.json").read_text()), read_report_text(out)
    kinds = {"not_frontal": 1, "unreadable": 1, "trained_on": 3}
    assert pd.read_csv(out / "exclusions.csv")["kind"].value_counts().to_dict() == kinds
    assert metrics["data"]["excluded_by_kind"] == kinds
    assert sum(metrics["data"]["counts"].values()) == metrics["data"]["images"] == metrics["n"] == 7
    for output in (text, stdout):
        assert "Of 12 files found, 5 were left out and 7 were scored." in output
        assert f"The model has an AUROC of {metrics['auroc']['value']:.1%}" in output
    assert "broken.png : it cannot be read" in text


@pytest.fixture
def screenshot_table(table, tmp_path):
    """A label table with one screenshot in the training split and one in the test split."""
    rows = table.assign(split=np.where(table.index < 30, "train", "test"))
    for split, spacing in (("train", 8), ("test", 11)):
        pixels = np.full((96, 96), 240, np.uint8)
        pixels[10:90:spacing, 8 : 8 * spacing], pixels[:6] = 20, 90
        Image.fromarray(pixels).save(file := tmp_path / f"{split}-screenshot.png")
        rows.loc[len(rows)] = [file, "clear", f"P-{split}", split]
    return write_table(rows, tmp_path / "labels.csv")


@pytest.mark.parametrize("command", ["train", "compare"])
def test_screenshots_are_listed_without_prediction(
    read_report_text, command, screenshot_table, tmp_path
):
    out = tmp_path / "out"
    getattr(xrayfuse, command)(screenshot_table, out, "fast", features="lbp", size=32)

    metrics, text = json.loads((out / "metrics.json").read_text()), read_report_text(out)
    assert "Of 42 files found, 1 was left out and 41 were used." in text
    assert re.search("Left out.*train-screenshot.png.*Unusual images.*test-screenshot.png", text)
    assert "test-screenshot" not in text.partition("Worst mistakes")[2]
    predictions = pd.read_csv(next(out.rglob("predictions.csv")))
    assert (len(predictions), metrics["n"], metrics["unusual"]) == (11, 11, 1)
    assert predictions["prediction"].isna().tolist() == [False] * 10 + [True]


def test_audit_lists_screenshots(read_report_text, screenshot_table, tmp_path):
    audit = xrayfuse.audit(screenshot_table, tmp_path / "out", check_labels=False)
    names = ["train-screenshot.png", "test-screenshot.png"]
    text = read_report_text(tmp_path / "out")
    assert audit["not_frontal"] == [str(tmp_path / name) for name in names]
    assert all(name in text for name in names)
    assert "2 images do not appear to be frontal chest X-rays." in text
    assert audit["checks"]["doubtful_labels"]["status"] == "skipped"


def test_covariate_leak_alert_precedes_score(read_report_text, leaky_run):
    alert = "A covariate may be a copy of the label"
    assert leaky_run.metrics["verdict"].startswith(f"{alert}: 'ward' alone predicts")
    for page in (read_report_text(leaky_run.folder), leaky_run._repr_html_()):
        assert page.index(alert) < page.index("The model has an AUROC")


def test_covariate_leaks_include_near_copies_single_targets_and_numbers():
    rng, groups = np.random.default_rng(0), np.arange(300)
    classes, age = rng.integers(0, 3, 300), rng.uniform(20, 90, 300)
    is_last = classes == 2
    covariates = pd.DataFrame(
        {
            "ward": np.where(is_last ^ (rng.random(300) < 0.05), "ICU", "general"),
            "birth_year": (2020 - age + rng.normal(0, 3, 300)).round(),
            "marker": (is_last + rng.normal(0, 1.5, 300)).round(2),
        }
    )
    encoder = CovariateEncoder.fit(covariates)

    def find_leaks(task, targets):
        leaks = check_covariate_leaks(encoder, covariates, task, targets, groups)["leaks"]
        return {leak["covariate"]: leak["target"] for leak in leaks}

    assert find_leaks(Multiclass(["a", "b", "c"]), np.eye(3)[classes]) == {"ward": "c"}
    findings = np.c_[rng.random(300) < 0.3, np.where(groups < 50, np.nan, is_last)]
    assert find_leaks(Multilabel(["mass", "edema"]), findings) == {"ward": "edema"}
    assert find_leaks(Regression(["age"]), age[:, None]) == {"birth_year": "age"}


def test_format_3_metrics_keep_their_warnings(run):
    metrics = {key: value for key, value in run.metrics.items() if key != "checks"} | {
        "overlap_checked": {"images": True, "patients": False},
        "pretraining": {"rad-dino": "NIH"},
        "own_modules": ["Net"],
    }
    caveats = " ".join(make_section(metrics).describe_caveats())
    for phrase in ("patients was not checked", "pretrained on NIH", "Net have an unknown origin"):
        assert phrase in caveats
