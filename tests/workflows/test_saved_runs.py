"""`predict`, `extract` and `evaluate` on a finished run."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import timm
from PIL import Image, ImageOps
from sklearn.linear_model import LogisticRegression

import xrayfuse
from xrayfuse.data.phantoms import write_phantoms
from xrayfuse.features import LBP


@pytest.fixture(scope="module")
def run(phantoms, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    paths = sorted(phantoms.rglob("*.png"))
    table = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})
    table.assign(patient=[f"P{index}" for index in range(60)]).to_csv(
        directory / "labels.csv", index=False
    )
    tiny = {"name": "test_resnet", "weights": "random"}
    settings = {"features": ["lbp", tiny], "network": tiny, "trainer": {"max_epochs": 1}}
    return xrayfuse.train(directory / "labels.csv", directory / "run", size=48, **settings)


def test_moved_model_directory_predicts_offline(run, tmp_path, monkeypatch, empty_cache):
    shutil.copytree(run.folder / "model", tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timm.models._builder, "load_pretrained", pytest.fail)
    predicted = xrayfuse.load("moved").predict(list(run.predictions["path"]))
    np.testing.assert_allclose(predicted["p_clear"], run.predictions["p_clear"], atol=1e-4)
    suffixes = {file.suffix for file in (tmp_path / "moved").iterdir()}
    assert suffixes == {".json", ".md", ".safetensors"}
    assert not empty_cache.exists()


def test_predict_marks_unreadable_files_and_scores_the_rest(cli, run, phantoms, tmp_path):
    (tmp_path / "bad.png").write_text("no picture")
    command = ("predict", run.folder, tmp_path / "bad.png", phantoms / "clear")
    assert "bad.png" in cli(*command, "--out", tmp_path / "p.csv", check=False).error
    table = pd.read_csv(tmp_path / "p.csv")
    assert (
        table["prediction"].notna().tolist()
        == table["error"].isna().tolist()
        == [False] + [True] * 20
    )
    assert "--overwrite" in cli(*command, "--out", tmp_path / "p.csv", check=False).error


def test_predict_marks_a_missing_file(run, phantoms):
    table = run.predict([phantoms / "clear/synthetic-clear-000.png", "lost.png"])
    assert list(table["error"]) == ["", "no such file or directory"]


def test_prediction_is_independent_of_the_file_format(run, phantoms, tmp_path):
    image = Image.open(phantoms / "diffuse/synthetic-diffuse-000.png")
    grey = np.asarray(image).astype(np.uint16)
    for name, variant in {
        "8.png": image,
        "12.png": Image.fromarray(grey * 16),
        "16.TIF": Image.fromarray(grey * 257),
        "alpha.png": image.convert("RGBA"),
        "palette.bmp": image.convert("P"),
    }.items():
        variant.save(tmp_path / name)
    probabilities = run.predict(tmp_path)["p_clear"]
    assert len(probabilities) == 5
    assert np.ptp(probabilities) < 1e-3


def test_predict_flags_non_chest_images(run, tmp_path):
    chests = sorted(write_phantoms(tmp_path / "new", 10, 96, seed=5).rglob("*.png"))
    ImageOps.invert(Image.open(chests[0])).save(tmp_path / "negative.png")
    y, x = np.mgrid[-1:1:96j, -1:1:96j]
    Image.fromarray(np.hypot(y, x) < 0.7).save(tmp_path / "slice.png")
    Image.fromarray(np.abs(x + 0.2 * y) < 0.15).save(tmp_path / "limb.png")
    assert run.predict(sorted(tmp_path.glob("*.png")))["unusual"].all()
    assert run.predict(chests)["unusual"].mean() <= 0.1


@pytest.mark.parametrize("damage", ["truncate", "delete", "newer", "garble"])
def test_damaged_or_newer_model_is_refused(cli, run, phantoms, tmp_path, damage):
    model = shutil.copytree(run.folder / "model", tmp_path / "model")
    arrays, index = model / "arrays.safetensors", model / "model.json"
    {
        "truncate": lambda: arrays.write_bytes(arrays.read_bytes()[:500]),
        "delete": arrays.unlink,
        "newer": lambda: index.write_text(
            json.dumps(json.loads(index.read_text()) | {"format": 99})
        ),
        "garble": lambda: index.write_text("{"),
    }[damage]()
    error = cli("predict", model, phantoms, check=False).error
    assert ("Upgrade xrayfuse" if damage == "newer" else "damaged") in error


def test_feature_formats_agree_with_each_other_and_the_extractor(
    cli, phantoms, tmp_path, monkeypatch
):
    import torch

    for suffix in ("npz", "parquet", "csv"):
        cli(
            "extract",
            phantoms / "clear",
            "--features",
            "lbp",
            "--size",
            96,
            "--out",
            tmp_path / f"f.{suffix}",
        )
    arrays = np.load(tmp_path / "f.npz")
    assert set(arrays) == {"path", "label", "group", "split", "X", "names"}
    for table in (pd.read_parquet(tmp_path / "f.parquet"), pd.read_csv(tmp_path / "f.csv")):
        assert list(table) == ["path", "label", "group", "split", *arrays["names"]]
        assert list(table["path"]) == list(arrays["path"])
        np.testing.assert_allclose(table.iloc[:, 4:], arrays["X"], rtol=1e-6)
    image = torch.from_numpy(xrayfuse.read_image(arrays["path"][3], "percentile"))
    np.testing.assert_allclose(arrays["X"][3], LBP()(image[None, None])[0], atol=1e-6)


def test_extract_from_a_run_marks_training_images(cli, run, phantoms, tmp_path):
    data = shutil.copytree(phantoms, tmp_path / "elsewhere")
    write_phantoms(tmp_path / "new", 1, 96, seed=5)
    shutil.copy(next((tmp_path / "new/clear").iterdir()), data / "diffuse/z.png")
    cli("extract", data, "--run", run.folder, "--out", tmp_path / "all.parquet")
    table = pd.read_parquet(tmp_path / "all.parquet")
    assert list(table["split"]) == [*pd.read_csv(run.folder / "splits.csv")["split"], "new"]
    assert {name.split("_")[0] for name in table.columns[4:]} == {"lbp", "test", "network"}
    X = table.filter(like="network_")
    assert LogisticRegression().fit(X, table["label"]).n_features_in_ == 96

    cli("extract", data, "--run", run.folder, "--features", "none", "--out", tmp_path / "deep.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "deep.npz")["X"], X)


def test_evaluate_excludes_training_images(cli, run, phantoms, tmp_path, metrics_of):
    cli("evaluate", run.folder, phantoms, "--out", tmp_path)
    metrics = metrics_of(tmp_path)
    assert metrics["left_out"]["trained_on"] == 48
    assert metrics["accuracy"] == run.metrics["accuracy"]


def test_evaluate_matches_classes_by_name_and_excludes_training_patients(
    cli, run, tmp_path, metrics_of
):
    paths = sorted(write_phantoms(tmp_path / "new", 4, 96, seed=5).rglob("*.png"))
    splits = pd.read_csv(run.folder / "splits.csv")
    training_patient = f"P{splits.index[splits['split'] == 'train'][0]}"
    table = pd.DataFrame({"path": paths, "label": np.repeat(["CLEAR", "mass", "Diffuse"], 4)})
    table.assign(patient=[training_patient, *"abcdefghijk"]).to_csv(
        tmp_path / "new.csv", index=False
    )
    cli("evaluate", run.folder, tmp_path / "new.csv", "--out", tmp_path / "a")
    metrics = metrics_of(tmp_path / "a")
    assert metrics["left_out"] == {"trained_on": 0, "related": 1, "other_classes": 4}
    assert [scores["n"] for scores in metrics["per_class"].values()] == [3, 0, 4]
    cli(
        "evaluate",
        run.folder,
        tmp_path / "new.csv",
        "--out",
        tmp_path / "b",
        "--match_patients=false",
    )
    assert metrics_of(tmp_path / "b")["n"] == 8


def test_evaluate_reuses_the_label_rules(phantoms, tmp_path):
    xrayfuse.train(phantoms, tmp_path / "run", "fast", size=48, data={"positive": "diffuse"})
    other = write_phantoms(tmp_path / "new", 3, 96, seed=5)
    metrics = xrayfuse.evaluate(tmp_path / "run", other, tmp_path / "out")
    assert {name: scores["n"] for name, scores in metrics["per_class"].items()} == {
        "diffuse": 3,
        "not diffuse": 6,
    }


def test_evaluate_without_training_index_reports_unchecked_overlap(cli, run, phantoms, tmp_path):
    model = shutil.copytree(run.folder / "model", tmp_path / "shared/model")
    outcome = cli("evaluate", model, phantoms, "--out", tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert all(
        "Overlap with the training images was not checked" in text for text in (outcome.out, page)
    )


def test_shifted_test_set_is_reported(cli, phantoms, tmp_path):
    other = write_phantoms(tmp_path / "other", 10, 96, seed=5)
    options = ["--features", "lbp", "--size", 32, "--test", other]
    assert "shifted:" not in cli("train", phantoms, "--out", tmp_path / "same", *options).out
    for file in other.rglob("*.png"):
        ImageOps.expand(Image.open(file).point(lambda grey: grey**2 // 255), 10).save(file)
    assert "test set is shifted" in cli("train", phantoms, "--out", tmp_path / "run", *options).out
    assert (
        "test set is shifted"
        in cli("evaluate", tmp_path / "run", other, "--out", tmp_path / "out").out
    )
