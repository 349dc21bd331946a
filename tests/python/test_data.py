"""DataFrames, arrays, tensors and PIL images in place of files."""

import numpy as np
import pandas as pd
import pydicom
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import matthews_corrcoef, roc_auc_score

import xrayfuse
from xrayfuse import XrayfuseError
from xrayfuse.results.writing import read_csv, write_csv


def get_probabilities(table):
    return table.filter(regex="^p_").to_numpy()


def test_labels_round_trip_unchanged(run, frame):
    assert set(run.predictions["label"]) == set(frame["label"]) == set(run.model.classes)
    assert set(run.predict(frame)["prediction"]) == set(frame["label"])
    assert "'+ve" in (run.folder / "predictions.csv").read_text()


@given(st.lists(st.text("'=+-@a1 ", min_size=1), min_size=1, max_size=4))
def test_csv_round_trips_any_text(tmp_path_factory, labels):
    file = tmp_path_factory.getbasetemp() / "labels.csv"
    write_csv(pd.DataFrame({"n": 1, "label": labels}), file)
    assert read_csv(file, dtype={"label": str})["label"].tolist() == labels


def test_in_memory_images_match_file_predictions(run, frame):
    path = frame["path"].iloc[25]
    array, pil = xrayfuse.read_image(path), Image.open(path)
    before, tensor = array.copy(), torch.from_numpy(array)
    colour = np.asarray(pil.convert("RGB"))
    forms = [array, array, tensor[None], pil, pil.convert("RGB"), colour, colour.transpose(2, 0, 1)]
    expected = get_probabilities(run.predict(path))
    np.testing.assert_allclose(
        get_probabilities(run.predict(forms)), expected.repeat(7, 0), atol=0.01
    )
    for inputs in (array, pil, colour, tensor[None, None], pd.DataFrame({"image": [pil]})):
        np.testing.assert_allclose(
            get_probabilities(xrayfuse.predict(run, inputs)), expected, atol=0.01
        )
    assert len(run.predict(np.stack([array] * 4))) == 4
    np.testing.assert_array_equal(array, before)


def test_arrays_train_the_same_model_as_their_files(run, frame, lbp, tmp_path):
    arrays = frame.assign(path=[np.asarray(Image.open(path)) for path in frame["path"]])
    other = xrayfuse.train(arrays, tmp_path, features=lbp)
    np.testing.assert_allclose(
        get_probabilities(other.predictions), get_probabilities(run.predictions)
    )


def test_extract_returns_the_table_of_its_file(frame, lbp, tmp_path):
    table = xrayfuse.extract(frame.assign(age=np.arange(60.0)), features=lbp)
    assert table["age"].tolist() == list(map(str, range(60)))
    written = pd.read_parquet(xrayfuse.extract(frame, tmp_path / "f.parquet", features=lbp))
    pd.testing.assert_frame_equal(table.drop(columns="age"), written, check_dtype=False)
    from_images = xrayfuse.extract([Image.open(path) for path in frame["path"][:2]], features=lbp)
    np.testing.assert_array_equal(from_images.filter(regex="^lbp"), table.filter(regex="^lbp")[:2])


def test_parquet_table_accepts_lists_of_findings(frame, lbp, tmp_path, cli):
    findings = [[]] * 20 + [["Mass"]] * 20 + [["Mass", "Edema, mild"]] * 20
    table = pd.DataFrame({"image": frame["path"].map(str), "labels": findings}).set_index("image")
    table.to_parquet(tmp_path / "labels.parquet")
    run = xrayfuse.train(tmp_path / "labels.parquet", tmp_path / "run", features=lbp)
    assert run.metrics["data"]["counts"] == {"Edema, mild": 20, "Mass": 40, "No Finding": 20}
    for _ in range(2):
        cli(
            "predict",
            run.folder,
            tmp_path / "labels.parquet",
            "--out",
            tmp_path / "p.parquet",
            "--overwrite",
        )
    assert pd.read_parquet(tmp_path / "p.parquet")["path"].tolist() == table.index.tolist()


def test_predictions_include_model_id_and_optional_uids(run, frame, tmp_path, cli):
    scan = pydicom.Dataset()
    scan.set_pixel_data(np.asarray(Image.open(frame["path"].iloc[0])), "MONOCHROME2", 8)
    scan.SOPClassUID = pydicom.uid.ComputedRadiographyImageStorage
    scan.StudyInstanceUID, scan.SeriesInstanceUID = "1.2.3", "1.2.3.4"
    scan.save_as(tmp_path / "scan", enforce_file_format=True)
    inputs, out = [tmp_path / "scan", frame["path"].iloc[0]], tmp_path / "p.csv"
    cli("predict", run.folder, *inputs, "--out", out)
    assert not any("uid" in column for column in pd.read_csv(out))
    cli("predict", run.folder, *inputs, "--out", out, "--uids", "--overwrite")
    table = pd.read_csv(out, keep_default_na=False)
    uids = table[["study_uid", "series_uid", "instance_uid"]].to_numpy().tolist()
    assert uids == [["1.2.3", "1.2.3.4", scan.SOPInstanceUID], ["", "", ""]]
    assert set(table["model"]) == {run.model.id} == {xrayfuse.load(run.folder).id} != {""}


def test_custom_metrics_receive_decisions_or_probabilities(frame, lbp, tmp_path):
    binary_frame = frame.iloc[:40].assign(label=["normal"] * 20 + ["mass"] * 20)
    metrics = [matthews_corrcoef, roc_auc_score]
    run = xrayfuse.train(binary_frame, tmp_path, features=lbp, folds=2, metrics=metrics)
    scores, table = run.metrics["own_metrics"], run.predictions
    assert scores["roc_auc_score"]["value"] == pytest.approx(run.metrics["auroc"]["value"])
    mcc = scores["matthews_corrcoef"]
    assert mcc["value"] == pytest.approx(matthews_corrcoef(table["label"], table["prediction"]))
    assert mcc["low"] <= mcc["value"] <= mcc["high"]
    assert "matthews_corrcoef" in (tmp_path / "report.html").read_text("utf-8")


def test_run_html_has_scores_and_plots_but_no_xray(run):
    html = xrayfuse.Run(run.folder)._repr_html_()
    assert f"{100 * run.metrics['accuracy']['value']:.1f}" in html
    assert html.count("data:image/png") == 5 and "data:image/jpeg" not in html


INVALID_CALLS = {
    "no rows": lambda run, frame: xrayfuse.train(frame[:0], "x"),
    "no path column": lambda run, frame: xrayfuse.train(frame[["label"]], "x"),
    "several columns are called": lambda run, frame: xrayfuse.train(frame[["path"] * 2], "x"),
    "but not int": lambda run, frame: xrayfuse.train(3, "x"),
    "must be a path": lambda run, frame: xrayfuse.train(frame, frame),
    "cannot be None": lambda run, frame: xrayfuse.train(frame, None),
    "Did you mean 'features'": lambda run, frame: xrayfuse.train(frame, "x", feature="lbp"),
    "Did you mean 'overwrite'": lambda run, frame: xrayfuse.predict(run, frame, overwite=True),
    "missing a required": lambda run, frame: xrayfuse.evaluate(run),
    "not the class": lambda run, frame: xrayfuse.train(frame, "x", network=torch.nn.Flatten),
    "is not a head": lambda run, frame: xrayfuse.train(frame, "x", "fast", head=torch.nn.Flatten()),
    "has no name": lambda run, frame: xrayfuse.train(frame, "x", features=[3]),
    "is not a function": lambda run, frame: xrayfuse.train(frame, "x", "fast", metrics=[3]),
    "not finite": lambda run, frame: run.predict(np.full((9, 9), np.nan)),
    "but not NoneType": lambda run, frame: run.predict(None),
    "but not \\(9,\\)": lambda run, frame: run.predict([np.zeros(9)]),
    "three grey images or one": lambda run, frame: run.predict(np.zeros((3, 9, 9))),
    "no images found": lambda run, frame: run.predict([]),
    "by its path": lambda run, frame: xrayfuse.read_image(np.zeros((9, 9))),
    "by its folder": lambda run, frame: xrayfuse.load(None),
    "holds no scores": lambda run, frame: xrayfuse.Run("nowhere").predictions,
    "two runs or more": lambda run, frame: xrayfuse.compare_runs(run),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_raises_and_writes_nothing(message, run, frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(XrayfuseError, match=message):
        INVALID_CALLS[message](run, frame)
    assert not list(tmp_path.iterdir())
