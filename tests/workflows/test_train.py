import shutil

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image
from sklearn.metrics import accuracy_score

import xrayfuse
from xrayfuse.data.phantoms import write_phantoms
from xrayfuse.fusion.fitting import Fitter

QUICK_FLAGS = ("--config", "fast", "--size", 48)
NETWORK_FLAGS = ("--config", "demo", "--size", 32, "--trainer.max_epochs", 2)
CLASSES = ["clear", "consolidation", "diffuse"]


def test_demo_learns_and_states_that_images_are_synthetic(cli, tmp_path, monkeypatch, metrics_of):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/demo").mkdir(parents=True)
    assert "synthetic" in cli("demo").out
    metrics = metrics_of(tmp_path / "runs/demo-2")
    assert metrics["accuracy"]["value"] > 0.8
    assert metrics["fits"][0]["network"]["history"][-1]["val_accuracy"] > 0.5


@pytest.mark.parametrize("folds", [None, 3])
def test_run_contains_the_documented_files(cli, phantoms, tmp_path, metrics_of, folds):
    outcome = cli(
        "train", phantoms, "--out", tmp_path, *NETWORK_FLAGS, *(["--folds", folds] if folds else [])
    )
    splits, predictions = (
        pd.read_csv(tmp_path / f"{name}.csv") for name in ("splits", "predictions")
    )
    metrics = metrics_of(tmp_path)
    assert list(splits) == ["path", "label", "group", "split"]
    assert set(splits["split"]) == ({0, 1, 2} if folds else {"train", "val", "test"})
    assert list(predictions) == [
        "path",
        "prediction",
        *(f"p_{name}" for name in CLASSES),
        "unusual",
        "label",
        "group",
    ]
    scored = splits if folds else splits[splits["split"] == "test"]
    assert list(predictions["path"]) == list(scored["path"])
    assert metrics["n"] == len(scored)
    accuracy = accuracy_score(predictions["label"], predictions["prediction"])
    assert metrics["accuracy"]["value"] == pytest.approx(accuracy)
    assert "Majority-class baseline" in outcome.out
    assert metrics["verdict"] in outcome.out
    assert "val_loss" in next((tmp_path / "logs/final").rglob("metrics.csv")).read_text()
    assert not (tmp_path / ".unfinished").exists()


def test_config_reproduces_a_run_and_another_seed_changes_the_result(cli, phantoms, tmp_path):
    cli("train", phantoms, "--out", tmp_path / "a", *NETWORK_FLAGS, "--head", "xgboost")
    cli("train", "--config", tmp_path / "a/config.yaml", "--out", tmp_path / "b")
    cli("train", "--config", tmp_path / "a/config.yaml", "--out", tmp_path / "c", "--seed", 1)
    a, b, c = ((tmp_path / name / "predictions.csv").read_text() for name in "abc")
    assert a == b != c


def test_only_a_successful_overwrite_replaces_a_run(cli, phantoms, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    command = ("train", phantoms, "--out", tmp_path, *QUICK_FLAGS)
    cli(*command)
    before = (tmp_path / "metrics.json").read_text()
    assert "--overwrite" in cli(*command, check=False).error
    assert "--overwrite" in cli(*command, "--resume", "--seed", 3, check=False).error
    assert "already finished" in cli(*command, "--resume").err
    assert cli(*command, "--overwrite", "--folds", 50, check=False).code
    assert (tmp_path / "metrics.json").read_text() == before
    cli(*command, "--overwrite", "--seed", 1)
    assert (tmp_path / "metrics.json").read_text() != before
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_heads_are_tuned_on_the_network_validation_split(phantoms, tmp_path, monkeypatch):
    held_out, fit = [], Fitter.fit

    def record_inner_folds(self, part, rows, inner_folds, **options):
        held_out.extend(np.concatenate(inner_folds))
        return fit(self, part, rows, inner_folds, **options)

    monkeypatch.setattr(Fitter, "fit", record_inner_folds)
    xrayfuse.train(phantoms, tmp_path, "demo", size=32, trainer={"max_epochs": 1})
    splits = pd.read_csv(tmp_path / "splits.csv")
    assert held_out == list(splits.index[splits["split"] == "val"])


@pytest.mark.parametrize(
    "settings",
    [
        {"features": ["hog"], "select": "fisher", "head": {"name": "knn", "k": 3}},
        {
            "features": "none",
            "network": {"name": "cnn", "filters": [8], "global_pooling": "flatten"},
            "trainer": {"max_epochs": 8},
            "training": {"learning_rate": 0.01},
        },
    ],
    ids=["selection", "network"],
)
def test_random_labels_score_at_chance_despite_duplicates(tmp_path, write_noise, settings):
    for path in write_noise(tmp_path / "data", {"a": 28, "b": 27}, size=64):
        Image.open(path).save(path.with_suffix(".bmp"))
    run = xrayfuse.train(tmp_path / "data", tmp_path / "run", size=64, folds=3, **settings)
    assert run.metrics["accuracy"]["value"] < 0.68
    assert "not clearly better than guessing" in run.metrics["verdict"]


def test_network_alone_predicts_with_its_output_layer(phantoms, tmp_path):
    settings = {"features": [], "head": "softmax", "size": 32, "trainer": {"max_epochs": 1}}
    run = xrayfuse.train(phantoms, tmp_path, "demo", **settings)
    assert xrayfuse.load(tmp_path).predictor.fusion is None
    repeated = run.predict(list(run.predictions["path"]))
    np.testing.assert_allclose(repeated["p_clear"], run.predictions["p_clear"], atol=1e-5)


def test_custom_lightning_logger_is_used(cli, phantoms, tmp_path):
    logger = f"{{class_path: CSVLogger, init_args: {{save_dir: {tmp_path / 'mine'}}}}}"
    cli("train", phantoms, "--out", tmp_path / "run", *NETWORK_FLAGS, "--trainer.logger", logger)
    assert "train_loss" in next((tmp_path / "mine").rglob("metrics.csv")).read_text()


def test_every_image_of_a_test_set_is_scored(cli, phantoms, tmp_path, metrics_of):
    other = write_phantoms(tmp_path / "other", per_class=3, size=96, seed=9)
    (other / "clear").rename(other / "CLEAR")
    cli("train", phantoms, "--test", other, "--out", tmp_path / "run", *QUICK_FLAGS)
    metrics = metrics_of(tmp_path / "run")
    assert (metrics["n"], metrics["classes"]) == (9, CLASSES)


def test_run_reports_thresholds_subgroups_and_patients(cli, phantoms, tmp_path, metrics_of):
    paths = sorted(phantoms.rglob("*.png"))
    table = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})
    table = table.assign(patient=np.arange(60) // 2, Sex=["F", "M", ""] * 20)
    table.to_csv(tmp_path / "labels.csv", index=False)
    study = ("--data.positive", "diffuse", "--threshold", "sensitivity=0.95", "--by", "sex")
    outcome = cli(
        "train",
        tmp_path / "labels.csv",
        "--out",
        tmp_path / "run",
        *QUICK_FLAGS,
        "--folds",
        3,
        *study,
    )
    metrics = metrics_of(tmp_path / "run")
    assert metrics["per_patient"]["n"] == 30
    assert [row["value"] for row in metrics["subgroups"]["Sex"]] == ["F", "M", "(missing)"]
    assert metrics["operating_point"]["sensitivity"]["value"] >= 0.8
    assert all(word in outcome.out for word in ("PPV", "(missing)", "30 patients"))

    model = xrayfuse.load(tmp_path / "run")
    predicted = model.predict(phantoms)
    is_positive = predicted["p_diffuse"] >= model.named_thresholds["diffuse"]
    assert ((predicted["prediction"] == "diffuse") == is_positive).all()


def test_border_control_detects_a_shortcut(phantoms, tmp_path):
    data = shutil.copytree(phantoms, tmp_path / "data")
    for index, name in enumerate(CLASSES):
        for path in (data / name).iterdir():
            image = Image.open(path)
            image.paste(200, (30 * index, 88, 30 * index + 25, 96))
            image.save(path)
    metrics = xrayfuse.train(data, tmp_path / "run", "fast", size=48, folds=3).metrics
    assert metrics["controls"]["border"]["accuracy"]["value"] > 0.9
    assert "can be had" in metrics["verdict"]


def test_unreadable_files_stop_training_unless_skipped(cli, phantoms, tmp_path):
    data = shutil.copytree(phantoms, tmp_path / "data")
    (data / "clear/empty.png").touch()
    command = ("train", data, "--out", tmp_path / "run", *QUICK_FLAGS)
    assert "empty.png (empty file)" in cli(*command, check=False).error
    assert "empty.png" in cli(*command, "--skip_unreadable").err
    assert len(pd.read_csv(tmp_path / "run/splits.csv")) == 60


def test_labels_stay_text_in_terminals_and_spreadsheets(cli, tmp_path, write_noise):
    write_noise(tmp_path / "data", {"=1+1": 5, "[bold]x": 5, "-1": 5})
    outcome = cli("train", tmp_path / "data", "--out", tmp_path / "run", *QUICK_FLAGS)
    assert "[bold]x" in outcome.out
    assert set(pd.read_csv(tmp_path / "run/splits.csv")["label"]) == {"'=1+1", "[bold]x", "-1"}


def test_custom_lung_masks_are_used_and_implausible_ones_reported(phantoms, tmp_path, capsys):
    mask = np.zeros((96, 96), np.uint8)
    mask[20:70, 15:40] = mask[20:70, 56:81] = 1
    (masks := tmp_path / "masks").mkdir()
    for index, path in enumerate(sorted(phantoms.rglob("*.png"))):
        Image.fromarray(mask * (index > 0)).save(masks / f"{path.stem}_mask.png")
    preprocess = {"lungs": "mask", "masks": masks}
    xrayfuse.train(phantoms, tmp_path / "run", "fast", size=48, preprocess=preprocess)
    assert "for lack of plausible lungs (1)" in capsys.readouterr().err
    assert str(tmp_path) not in (tmp_path / "run/model/model.json").read_text()

    path = phantoms / "clear/synthetic-clear-001.png"
    image = Image.open(path)
    image.paste(128, (0, 80, 96, 96))
    image.save(tmp_path / path.name)
    inputs = [path, tmp_path / path.name, phantoms / "clear/synthetic-clear-000.png"]
    predicted = xrayfuse.load(tmp_path / "run").predict(inputs, masks=masks)
    assert predicted["p_clear"][0] == pytest.approx(predicted["p_clear"][1], abs=0.02)
    assert list(predicted["mask_warning"]) == ["", "", "no lungs found"]


def test_missing_table_files_can_be_skipped(cli, phantoms, tmp_path):
    rows = [f"{path},{path.parent.name}" for path in phantoms.rglob("*.png")]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label", "lost.png,clear", *rows]))
    command = ("train", tmp_path / "labels.csv", "--out", tmp_path / "run", *QUICK_FLAGS)
    assert "'lost.png' (row 2) is missing" in cli(*command, check=False).error
    assert (
        "1 file because it cannot be read (no such file" in cli(*command, "--skip_unreadable").err
    )
    assert len(pd.read_csv(tmp_path / "run/splits.csv")) == 60


@pytest.mark.parametrize(
    ("images_per_patient", "groups"), [(2, 30), (60, 60)], ids=["ids", "placeholder"]
)
def test_dicom_patients_are_grouped_and_their_ids_never_stored(
    cli, phantoms, tmp_path, images_per_patient, groups
):
    for index, path in enumerate(sorted(phantoms.rglob("*.png"))):
        scan = pydicom.Dataset()
        scan.set_pixel_data(np.asarray(Image.open(path)), "MONOCHROME2", 8)
        scan.SOPClassUID = pydicom.uid.ComputedRadiographyImageStorage
        scan.PatientID = f"SECRET{index // images_per_patient}"
        (directory := tmp_path / "data" / path.parent.name).mkdir(parents=True, exist_ok=True)
        scan.save_as(directory / f"scan{index}", enforce_file_format=True)
    run = tmp_path / "run"
    cli("train", tmp_path / "data", "--out", run, *QUICK_FLAGS)
    cli("extract", tmp_path / "data", "--run", run, "--out", run / "features.csv")
    splits = pd.read_csv(run / "splits.csv")
    assert len(splits[["group", "split"]].drop_duplicates()) == splits["group"].nunique() == groups
    assert not any(b"SECRET" in file.read_bytes() for file in run.rglob("*.*"))
    assert not any(bytes(tmp_path) in file.read_bytes() for file in run.glob("model/*"))
