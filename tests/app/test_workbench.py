"""The application state."""

import json
import re
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

import xrayfuse
from xrayfuse.app.dataset import get_label_names, read_column_values
from xrayfuse.app.directories import Directories
from xrayfuse.app.job import Job
from xrayfuse.app.predictions import _build_captions, explain_image, predict_uploads
from xrayfuse.app.runs import SavedRun, build_sorted_rows
from xrayfuse.app.workbench import Workbench
from xrayfuse.errors import XrayfuseError
from xrayfuse.tasks.kinds import get_task_class


def wait_for_result(workbench, name):
    while (result := getattr(workbench, name)).is_pending:
        time.sleep(0.01)
    return result


def set_controls(workbench, values):
    for key, value in values.items():
        workbench[key] = value


def open_data_with(workbench, values):
    set_controls(workbench, values)
    workbench.open_data()
    return wait_for_result(workbench, "dataset").value


def test_options_and_demo_recipe_reset_with_data(workbench):
    shutil.copytree("xrays", "runs/phantoms")
    workbench["config"] = "fast"
    workbench.open_demo()
    set_controls(workbench, {"data.positive": "clear", "task": "multiclass", "covariates": ["age"]})
    assert workbench["config"] == "demo"
    assert len(open_data_with(workbench, {"path": "xrays"}).counts) == 3
    assert workbench.training_choice.build_command(Path("a"))[2:] == [
        "xrays",
        "--config",
        "fast",
        "--out",
        "a",
    ]


def test_options_persist_when_mistyped_path_is_corrected(workbench):
    set_controls(workbench, {"path": "xray", "data.positive": "clear"})
    assert open_data_with(workbench, {"path": "xrays"}).counts == {"clear": 20, "not clear": 40}


def test_dataset_version_changes_only_with_files_or_options(workbench):
    first = open_data_with(workbench, {"path": "xrays"})
    assert open_data_with(workbench, {}).version == first.version
    shutil.copy(first.find_sample(), sorted(Path("xrays/diffuse").iterdir())[0])
    second = open_data_with(workbench, {})
    assert open_data_with(workbench, {"skip_unreadable": True}).version == second.version
    third = open_data_with(workbench, {"data.frontal_only": False})
    assert len({first.version, second.version, third.version}) == 3


def test_dropdowns_offer_table_columns_and_labels(workbench):
    values = read_column_values(workbench.directories, "labels.csv")
    assert (list(values), values["ward"]) == (["file", "dx", "age", "ward"], ["a", "b"])
    assert get_label_names(values, ["dx"]) == ["clear", "consolidation", "diffuse"]
    assert get_label_names(values, ["dx", "ward"]) == ["dx", "ward"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"features": []}, "nothing to learn from"),
        ({"features": ["hgo"]}, "hgo"),
        ({"preprocess.trim": True}, "preprocess.trim has no effect"),
        ({"trainer.max_epochs": 3}, "without a network"),
        ({"match_patients": "true"}, "with one source"),
        ({"folds": 1}, "at least 2"),
        ({"trainer.max_epochs": 2.5}, "positive integer"),
        ({"covariates": ["weight"]}, "weight"),
        ({"measure": "sensitivity"}, "positive"),
        ({"measure": "sensitivity", "goal": 0.9}, "Did you mean 90?"),
        ({"measure": "specificity", "goal": 1}, "Did you mean 100?"),
        ({"measure": "sensitivity", "goal": None}, "must be above 0%"),
    ],
)
def test_invalid_recipe_is_rejected_before_training(workbench, values, message):
    open_data_with(workbench, {"path": "north", "config": "fast"} | values)
    assert message in wait_for_result(workbench, "recipe").error


def test_empty_number_boxes_use_defaults(workbench):
    set_controls(
        workbench, {"config": "demo", "trainer.max_epochs": None, "repeats": None, "goal": None}
    )
    recipe = wait_for_result(workbench, "recipe").value
    assert (recipe.trainer["max_epochs"], recipe.repeats) == (20, 1)


def test_site_folds_support_per_source_options(workbench, metrics_of):
    set_controls(
        workbench, {"path": "labels.csv", "data.label_column": ["dx"], "data.positive": "diffuse"}
    )
    workbench.data.add_source()
    open_data_with(workbench, {"path": "north", "data.positive": "diffuse"})
    set_controls(
        workbench, {"config": "demo", "features": ["HOG"], "network": "none", "head": "naive-bayes"}
    )
    set_controls(
        workbench, {"folds": 3, "fold_column": "site", "measure": "sensitivity", "goal": 80}
    )
    workbench.start_training()
    metrics = metrics_of(Path("runs/run-1"))
    assert (metrics["n"], metrics["data"]["fold_column"]) == (78, "site")
    config = yaml.safe_load(Path("runs/run-1/config.yaml").read_text())
    assert config["threshold"] == "sensitivity=0.8"


def test_finished_run_is_not_overwritten(workbench):
    open_data_with(workbench, {"path": "north", "name": "plain"})
    with pytest.raises(XrayfuseError, match="another name"):
        workbench.start_training()


def test_calibrated_run_is_listed(workbench):
    open_data_with(workbench, {"path": "north", "task": "multiclass", "run": "plain"})
    workbench.start_calibration()
    Path("runs/clinical/metrics.json").write_text("[]")
    rows = build_sorted_rows(workbench.list_runs(), "Tested", descending=True)
    assert [[row[key].text for key in ("Run", "Model", "Tested")] for row in rows] == [
        ["plain-calibrated-1", "hog, calibrated", "18"],
        ["plain", "hog → naive-bayes", "12"],
        ["clinical", "Damaged", ""],
    ]


def test_export_is_keyed_by_run_version(workbench, monkeypatch):
    exported = []
    monkeypatch.setattr(xrayfuse, "export", lambda **options: exported.append(options))
    workbench.choose_run("plain")
    workbench.start_export()
    assert Path(exported[0]["run"]).samefile("runs/plain")
    assert Path(exported[0]["out"]).is_relative_to(workbench.directories.served)
    job = workbench.get_job("export", Path("runs/plain"))
    assert job.inputs_key == workbench.require_run()
    shutil.copytree("runs/clinical", "runs/plain", dirs_exist_ok=True)
    assert job.inputs_key != workbench.require_run()


def test_uploading_only_a_table_keeps_images(workbench):
    for files in (["a.png", "old.csv"], ["new.csv"]):
        Path(files[-1]).touch()
        workbench.add_uploads(files)
    assert workbench.uploaded_files == ("a.png", "new.csv")
    workbench.add_uploads(["b.png"])
    assert workbench.uploaded_files == ("b.png",)


def test_uploaded_table_supplies_covariates_without_opening_paths(workbench):
    run, table = SavedRun.from_directory(Path("runs/clinical")), pd.read_csv("labels.csv")
    uploaded_files = [*table["file"][[50, 3]], str(next(Path("north/clear").glob("*005.png")))]
    with pytest.raises(XrayfuseError, match="age"):
        predict_uploads(workbench.directories, run, uploaded_files)
    table.drop(index=5).to_csv("some.csv", index=False)
    result = predict_uploads(workbench.directories, run, [*uploaded_files, "some.csv"])
    expected = xrayfuse.predict(run.directory, "labels.csv")["p_diffuse"][[50, 3]]
    assert pd.read_csv(result.file)["p_diffuse"][:2].tolist() == pytest.approx(expected.tolist())
    assert result.display_table["Warning"].tolist() == ["Imputed: age", "", ""]
    assert len(explain_image(result, result.first_predicted_name)) == 1


def test_export_and_figures_jobs_are_per_run(workbench, monkeypatch):
    started = []
    monkeypatch.setattr(Job, "start", lambda job, *_: started.append(job))
    for name in ("plain", "clinical", "plain"):
        workbench.choose_run(name)
        workbench.start_export()
        workbench.start_figures()
    assert len({job.log_file for job in started}) == 4
    assert started[:2] == started[4:]


def test_fractional_calibration_goal_is_rejected(workbench):
    values = {"calibration.measure": "sensitivity", "calibration.goal": 0.95}
    open_data_with(workbench, {"path": "north", "run": "plain"} | values)
    with pytest.raises(XrayfuseError, match=r"Did you mean 95\?"):
        workbench.start_calibration()


def test_unrelated_tables_are_ignored_with_a_note(workbench):
    tables = {
        "budget.csv": "item,cost\npens,3\n",
        "other.csv": "path,age\nother.png,40\n",
        "empty.csv": "",
        "broken.xlsx": "no workbook",
    }
    for name, text in tables.items():
        Path(name).write_text(text)
    images = pd.read_csv("labels.csv")["file"][:2].tolist()
    for run, extra in {"plain": [], "clinical": ["labels.csv"]}.items():
        result = predict_uploads(
            workbench.directories,
            SavedRun.from_directory(Path("runs", run)),
            [*images, *tables, *extra],
        )
        assert pd.read_csv(result.file).filter(like="p_").notna().all(axis=None)
        assert [note.split()[2] for note in result.notes] == list(tables)
    with pytest.raises(XrayfuseError, match=r"age.*budget.csv was ignored"):
        predict_uploads(
            workbench.directories,
            SavedRun.from_directory(Path("runs/clinical")),
            [*images, "budget.csv"],
        )


@pytest.mark.parametrize(("image_count", "patient_count"), [(2, 2), (6, 2)])
def test_small_class_is_reported_before_training(workbench, image_count, patient_count):
    table = pd.read_csv("labels.csv")[: 40 + image_count]
    table["patient"] = [*(f"p{index}" for index in range(40)), *"ab" * (image_count // 2)]
    table.to_csv("small.csv", index=False)
    dataset = open_data_with(workbench, {"path": "small.csv", "data.label_column": ["dx"]})
    assert f"class 'diffuse' has {patient_count} patients" in dataset.describe_training_error()
    with pytest.raises(XrayfuseError, match=r"--data\.classes"):
        workbench.start_training()
    dataset = open_data_with(workbench, {"data.classes": "clear;consolidation"})
    assert dataset.describe_training_error(folds=20) == ""
    assert "too few for 21 folds" in dataset.describe_training_error(folds=21)


def test_relative_name_resolves_in_allowed_directory(workbench, tmp_path, monkeypatch):
    home = Path.cwd()
    monkeypatch.chdir(tmp_path)
    for allowed, name in [(home, "north"), (home / "north", "north"), (home, "home/north")]:
        workbench = Workbench(Directories([allowed], home / "runs", tmp_path))
        assert sum(open_data_with(workbench, {"path": name}).counts.values()) == 18
        assert Path(workbench.training_choice.build_command(Path("run"))[2]).samefile(
            home / "north"
        )
    workbench = Workbench(Directories([home / "north", home / "xrays"], home / "runs", tmp_path))
    for name, message in {
        "clear": "could be .*north.* or .*xrays",
        "labels.csv": "outside",
    }.items():
        open_data_with(workbench, {"path": name})
        assert re.search(message, workbench.dataset.error)


def test_scores_are_ranked_within_each_measure(workbench):
    template = json.loads(Path("runs/clinical/metrics.json").read_text())
    scores = {"a": 6.8, "b": 0.92, "c": 0.5, "d": 0.7, "e": 9.0}
    for name, value in scores.items():
        score = {"value": value, "low": value - 0.01, "high": value + 0.01}
        metrics = {"auroc": score}
        if name in "ace":
            metrics = {"task": "regression", "main_score": "mae", "mae": score, "target": "age"}
        directory = shutil.copytree("runs/clinical", Path("runs", name))
        (directory / "metrics.json").write_text(json.dumps(template | metrics))
    runs = [SavedRun.from_directory(Path("runs", name)) for name in scores]
    for column in ("Score", "95% interval"):
        for is_descending, expected in {True: "bdcae", False: "dbeac"}.items():
            rows = build_sorted_rows(runs, column, is_descending)
            assert "".join(row["Run"].text for row in rows) == expected


def test_flagged_image_has_no_prediction_in_table_or_download(workbench):
    Image.new("L", (96, 96)).save("blank.png")
    files = ["blank.png", pd.read_csv("labels.csv")["file"][0]]
    run = SavedRun.from_directory(Path("runs/plain"))
    result = predict_uploads(workbench.directories, run, files)
    assert pd.read_csv(result.file)["prediction"].isna().tolist() == [True, False]
    assert result.display_table["Prediction"]["blank.png"].startswith("No diagnosis")
    assert result.first_predicted_name == Path(files[1]).name
    with pytest.raises(XrayfuseError, match="no prediction to explain"):
        explain_image(result, "blank.png")


def test_captions_list_all_findings_unless_flagged():
    task = get_task_class("multilabel")(list("ABCDEFG"))
    table = pd.DataFrame([np.linspace(0.4, 0.9, 7)] * 2, columns=task.formatter.output_columns)
    table = table.assign(unusual=[False, True], unusual_reason=["", "blank"], error="")
    model = SimpleNamespace(task=task, thresholds=np.full(7, 0.45))
    predicted, flagged = _build_captions(table, model)
    assert [line[0] for line in predicted.splitlines()] == list("GFEDCB")
    assert flagged == "No diagnosis: blank"
