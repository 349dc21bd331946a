"""Findings, numbers and covariates, through every command."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pydicom import Dataset, uid
from sklearn.metrics import mean_absolute_error, r2_score, roc_auc_score

import xrayfuse
from xrayfuse.errors import XrayfuseError

QUICK_FLAGS = [
    "--features",
    "[{name: hog, size: 32, cell: 16, block: 1, norm: L1}, {name: lbp, size: 32, regions: 2}]",
]
NETWORK_FLAGS = [
    "--network",
    "{name: cnn, size: 16, filters: [], dense: [16]}",
    "--features",
    "none",
    "--head",
    "softmax",
]
CORNERS = {"Mass": np.s_[2:14, 2:14], "Edema": np.s_[18:30, 18:30]}
IMAGE_COUNT = 120


def write_study(directory, seed):
    """Each finding is a striped corner, and the age is the height of a striped band."""
    rng, rows = np.random.default_rng(seed), []
    for index in range(IMAGE_COUNT):
        pixels, age = rng.integers(0, 256, (32, 32), np.uint8), rng.integers(20, 80)
        present = {name: rng.random() < 0.4 for name in CORNERS} | {"Hernia": index < 2}
        for name in filter(present.get, CORNERS):
            pixels[CORNERS[name]] = np.arange(12) // 2 % 2 * 255
        pixels[: age // 5, 16:] = np.arange(age // 5)[:, None] // 2 % 2 * 255
        Image.fromarray(pixels).save(directory / f"{index}.png")
        cells = {name: 1 if is_present else "" for name, is_present in present.items()}
        cells["Edema"] = -1 if index % 10 == 9 else cells["Edema"]
        metadata = {
            "patient": f"{seed}-{index // 2}",
            "Patient Age": age,
            "Gender": "FM"[index // 2 % 2],
        }
        rows.append({"path": f"{index}.png", "No Finding": "", **cells, **metadata})
    pd.DataFrame(rows).to_csv(directory / "labels.csv", index=False)
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("study"), 0)


@pytest.fixture(scope="module")
def other_table(tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("other"), 1)


def test_findings_work_from_training_to_explanations(table, other_table, tmp_path, cli, metrics_of):
    run = tmp_path / "run"
    outcome = cli(
        "train",
        table,
        "--out",
        run,
        *QUICK_FLAGS,
        "--folds",
        3,
        "--by",
        "sex,age=50",
        "--repeats",
        2,
    )
    metrics, predicted, truth = (
        metrics_of(run),
        pd.read_csv(run / "predictions.csv"),
        pd.read_csv(table),
    )
    is_known = truth["Edema"] != -1
    aurocs = [
        roc_auc_score(truth["Mass"] == 1, predicted["p_Mass"]),
        roc_auc_score(truth["Edema"][is_known] == 1, predicted["p_Edema"][is_known]),
    ]
    assert metrics["auroc"]["value"] == pytest.approx(np.mean(aurocs))
    assert min(aurocs) > 0.95
    assert metrics["too_rare"] == ["Hernia"]
    assert "Too rare to learn or score" in outcome.out
    assert metrics["per_class"]["Edema"]["unknown"] == 12
    is_positive = predicted["p_Mass"] >= predicted["threshold_Mass"]
    assert (predicted["prediction"].str.contains("Mass") == is_positive).all()
    assert {"No Finding", "Mass|Edema"} <= set(predicted["prediction"])
    assert [row["value"] for row in metrics["subgroups"]["age"]] == ["under 50", "50 and over"]
    assert metrics["repeats"]["auroc"]["values"][0] == metrics["auroc"]["value"]
    assert set(metrics["controls"]["border"]["auroc_by_finding"]) == {"Mass", "Edema"}

    assert xrayfuse.evaluate(run, other_table, tmp_path / "external")["auroc"]["value"] > 0.95
    two_finding_path = predicted["path"][predicted["label"] == "Mass|Edema"].iloc[0]
    cli("explain", run, two_finding_path, "--out", tmp_path / "why", "--grid", 3)
    explained = pd.read_csv(tmp_path / "why/explanations.csv")
    assert explained["explained"].tolist() == ["Mass", "Edema"]
    assert all((tmp_path / "why" / name).is_file() for name in explained["picture"])
    assert "Mass (" in cli("predict", run, two_finding_path).out


def test_regression_intervals_have_nominal_coverage(table, other_table, tmp_path, cli, metrics_of):
    with pytest.raises(XrayfuseError, match="--task regression"):
        xrayfuse.train(table, tmp_path / "run", features="lbp", data={"label_column": "age"})
    options = ["--task", "regression", "--data.label_column", "age", "--by", "age", "--folds", 3]
    cli("train", table, "--out", tmp_path / "run", *QUICK_FLAGS, *options)
    metrics, predicted = metrics_of(tmp_path / "run"), pd.read_csv(tmp_path / "run/predictions.csv")
    pair = predicted["label"], predicted["prediction"]
    assert metrics["mae"]["value"] == pytest.approx(mean_absolute_error(*pair))
    assert metrics["r2"]["value"] == pytest.approx(r2_score(*pair))
    assert metrics["r2"]["low"] > 0.5
    assert 0.82 < predicted["label"].between(predicted["low"], predicted["high"]).mean() < 0.98
    assert "Bland–Altman" in (tmp_path / "run/report.html").read_text("utf-8")

    external = xrayfuse.evaluate(tmp_path / "run", other_table, tmp_path / "external")
    assert 0.8 < external["coverage"]["value"] < 0.99
    explained = xrayfuse.explain(
        tmp_path / "run", table.with_name("0.png"), tmp_path / "why", grid=3
    )
    assert explained["low"][0] < explained["prediction"][0] < explained["high"][0]


@pytest.mark.parametrize(
    ("options", "score", "minimum"),
    [([], "auroc", 0.85), (["--task", "regression", "--data.label_column", "age"], "r2", 0.1)],
)
def test_networks_audit_and_compare_support_each_task(
    table, tmp_path, cli, metrics_of, options, score, minimum
):
    no_geometric_augmentation = [f"--augment.{name}=0" for name in ("rotation", "shift", "zoom")]
    training = [
        "--training.learning_rate",
        0.01,
        "--training.batch_size",
        16,
        *no_geometric_augmentation,
    ]
    cli("train", table, "--out", tmp_path / "net", *NETWORK_FLAGS, *training, *options)
    assert metrics_of(tmp_path / "net")[score]["value"] > minimum
    assert len(xrayfuse.predict(tmp_path / "net", table)) == IMAGE_COUNT

    cli("audit", table, "--out", tmp_path / "audit", *options)
    assert "Shortcuts" in (tmp_path / "audit/report.html").read_text("utf-8")

    grid = ["--features", "lbp", "--size", 32, "--heads", "svm,knn,softmax"]
    cli("compare", table, "--out", tmp_path / "ranking", *grid, *options)
    ranked = pd.read_csv(tmp_path / "ranking/leaderboard.csv")
    assert ranked["error"].isna().all()
    assert (ranked["auroc"] if score == "auroc" else -ranked["mae"]).is_monotonic_decreasing
    assert (ranked["p_holm"] >= ranked["p_value"]).all()


def test_covariates_add_information_that_images_lack(table, tmp_path, cli, metrics_of):
    rows = pd.read_csv(table).assign(path=lambda rows: str(table.parent) + "/" + rows["path"])
    rows["label"] = np.where((rows["Mass"] == 1) | (rows["Gender"] == "F"), "ill", "normal")
    rows.loc[::7, "Patient Age"] = None
    rows.to_csv(source := tmp_path / "labels.csv", index=False)
    cli(
        "train",
        source,
        "--out",
        run := tmp_path / "run",
        *QUICK_FLAGS,
        "--folds",
        3,
        "--covariates",
        "age,sex",
    )
    metrics = metrics_of(run)
    ablations = [metrics["covariates"][f"{part}_alone"] for part in ("covariates", "image")]
    assert (
        metrics["auroc"]["value"]
        > 0.97
        > max(ablation["auroc"]["value"] for ablation in ablations)
        > 0.7
    )
    assert all(ablation["p_value"] < 0.05 for ablation in ablations)

    predicted = xrayfuse.predict(run, source)
    assert (predicted["prediction"] == rows["label"]).mean() > 0.95
    assert (predicted["imputed"] == "age").tolist() == rows["Patient Age"].isna().tolist()
    assert "needs each image's age" in cli("predict", run, rows["path"][0], check=False).error
    scan = Dataset()
    scan.SOPClassUID, scan.PatientSex, scan.PatientAge = (
        uid.ComputedRadiographyImageStorage,
        "F",
        f"0{rows['Patient Age'][1]:.0f}Y",
    )
    scan.set_pixel_data(np.asarray(Image.open(rows["path"][1])), "MONOCHROME2", 8)
    scan.save_as(tmp_path / "scan.dcm", enforce_file_format=True)
    explained = xrayfuse.explain(run, tmp_path / "scan.dcm", tmp_path / "why", grid=3)
    assert explained["p_ill"][0] == pytest.approx(predicted["p_ill"][1], abs=1e-4)
    assert explained["share_covariates"][0] > 0.3

    leaking = cli(
        "train",
        source,
        "--out",
        tmp_path / "leak",
        *QUICK_FLAGS,
        "--covariates",
        "label",
        check=False,
    )
    assert "would reveal the label" in leaking.error


@pytest.mark.parametrize("suffix", ["csv", "parquet", "npz"])
def test_extracted_features_keep_extra_table_columns(table, tmp_path, suffix):
    out = tmp_path / f"features.{suffix}"
    for _ in range(2):
        xrayfuse.extract(
            table, out, features=[{"name": "lbp", "regions": 1}], size=32, overwrite=True
        )
    exported = {"csv": pd.read_csv, "parquet": pd.read_parquet, "npz": np.load}[suffix](out)
    assert list(exported["Gender"]) == pd.read_csv(table)["Gender"].tolist()
