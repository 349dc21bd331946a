"""Figures, tables and paired tests from finished results."""

import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import xrayfuse
from xrayfuse.data.phantoms import write_phantoms
from xrayfuse.report import plotting
from xrayfuse.report.charts import build_flow_diagram
from xrayfuse.report.table_files import to_latex
from xrayfuse.report.tables import Table
from xrayfuse.workflows import figures

LBP = [{"name": "lbp", "regions": 2, "size": 48}]
TASKS = {
    "classes": ({}, np.repeat(["a", "b", "c"], 20)),
    "threshold": ({"threshold": "specificity=0.8"}, np.repeat(["normal", "+ve", "+ve"], 20)),
    "findings": ({}, ["No Finding"] * 20 + ["Mass|Rare"] + ["Mass"] * 19 + ["Mass?|Edema"] * 20),
    "number": ({"task": "regression"}, np.arange(60) / 7),
}


@pytest.fixture(scope="module")
def build_table(phantoms):
    paths = sorted(phantoms.rglob("*.png"))
    return lambda labels: pd.DataFrame(
        {"path": paths, "label": labels, "patient": np.arange(60) // 2}
    )


@pytest.fixture(scope="module")
def comparison(build_table, tmp_path_factory):
    out = tmp_path_factory.mktemp("papers") / "comparison"
    table = build_table(TASKS["threshold"][1])
    xrayfuse.compare(table, out, features=[LBP], heads=["svm", "knn"], folds=3)
    return out


@pytest.fixture
def only_svg(monkeypatch):
    monkeypatch.setattr(figures, "FORMATS", ["svg"])


def list_stems(directory):
    return {file.stem for file in directory.iterdir()}


@pytest.mark.parametrize("kind", TASKS)
def test_stored_predictions_reproduce_the_run_scores(kind, build_table, tmp_path, only_svg):
    settings, labels = TASKS[kind]
    table = build_table(labels).assign(site=["north", "south"] * 30)
    run = xrayfuse.train(table, tmp_path, features=LBP, folds=2, **settings)
    reopened = xrayfuse.Run(tmp_path)
    for key, score in reopened.task.metrics.compute_all_metrics(reopened.to_predictions()).items():
        if isinstance(score, dict) and "value" in score:
            assert score == pytest.approx(run.metrics[key], abs=1e-6), key
    xrayfuse.figures(run)
    assert {"flow", "by-site"} < list_stems(tmp_path / "figures")
    assert ("by-finding" in list_stems(tmp_path / "figures")) == (kind == "findings")
    scores = pd.read_csv(tmp_path / "tables" / "scores.csv")
    main_score = run.metrics[
        "mae" if kind == "number" else "auroc" if kind == "findings" else "accuracy"
    ]
    factor = 1 if kind == "number" else 100
    assert scores.iloc[0, 1:4].tolist() == pytest.approx(
        [factor * value for value in main_score.values()]
    )


def test_comparison_figures_are_one_column_wide(comparison, tmp_path, cli, monkeypatch):
    cli("figures", comparison, "--out", tmp_path)
    assert list_stems(tmp_path / "figures") == {
        *("roc-by-model", "precision-recall-by-model", "by-model", "roc", "precision-recall"),
        *("calibration", "confusion-matrix", "flow", "decision-curve", "decision-curve-by-model"),
    }
    assert len(list((tmp_path / "figures").iterdir())) == 3 * 10
    assert Image.open(tmp_path / "figures" / "roc.png").width == 3.5 * plotting.DPI
    assert b"/Type3" not in (tmp_path / "figures" / "roc.pdf").read_bytes()
    svg = (tmp_path / "figures" / "roc-by-model.svg").read_text("utf-8")
    assert "lbp-svm" in svg and "lbp-knn" in svg
    assert "lbp-knn &" in (tmp_path / "tables" / "leaderboard.tex").read_text("utf-8")


def test_compare_runs_matches_the_leaderboard_paired_test(comparison, tmp_path, cli):
    leaderboard = pd.read_csv(comparison / "leaderboard.csv")
    runs = [
        shutil.copytree(comparison / "models" / name, tmp_path / name)
        for name in leaderboard["model"]
    ]
    # In another order, and reached by another path.
    moved = pd.read_csv(runs[1] / "predictions.csv")[::-1]
    moved.assign(path="elsewhere" + moved["path"]).to_csv(runs[1] / "predictions.csv", index=False)
    paired = xrayfuse.compare_runs(runs).iloc[1]
    assert paired["p_value"] == pytest.approx(leaderboard["p_value"][1])
    assert paired["difference"] == pytest.approx(leaderboard["auroc"].diff()[1])
    assert (paired["difference_high"] < 0) == (paired["p_value"] < 0.05)
    assert f"{100 * paired['difference']:.1f}" in cli("compare-runs", *runs).out
    other_images = write_phantoms(tmp_path / "alike", per_class=20, size=32, seed=1)
    other_paths = moved["path"].str.replace(
        os.path.commonpath(list(moved["path"])), str(other_images)
    )
    moved.assign(path=other_paths).to_csv(runs[1] / "predictions.csv", index=False)
    assert "scored different images" in cli("compare-runs", *runs, check=False).error
    moved[1:].to_csv(runs[1] / "predictions.csv", index=False)
    assert "59 are the same" in cli("compare-runs", *runs, check=False).error


def test_figures_spare_user_files_and_are_deleted_with_their_run(build_table, tmp_path, only_svg):
    table = build_table(TASKS["number"][1])
    run = xrayfuse.train(table, tmp_path, task="regression", features=LBP)
    (tmp_path / "figures").mkdir()
    (user_file := tmp_path / "figures" / "flow.svg").write_text("mine")
    with pytest.raises(xrayfuse.XrayfuseError, match="not even --overwrite"):
        xrayfuse.figures(run, overwrite=True)
    user_file = user_file.rename(user_file.with_name("mine.svg"))
    xrayfuse.figures(run)
    with pytest.raises(xrayfuse.XrayfuseError, match="already holds"):
        xrayfuse.figures(run)
    xrayfuse.train(table, tmp_path, task="regression", features=LBP, overwrite=True)
    assert (
        list((tmp_path / "figures").iterdir()) == [user_file] and not (tmp_path / "tables").exists()
    )


def test_flow_diagram_accounts_for_every_file():
    split, excluded = {"train": 60, "val": 10, "test": 20}, {"it has no label": 7, "it leaks": 3}
    (flow,) = build_flow_diagram({"n": 20, "data": {"split": split, "excluded": excluded}})
    assert (flow.found, flow.used) == ("100 files found", "90 images included")
    assert [part.split()[-2] for part in flow.parts] == ["70", "20"]


def test_latex_tables_escape_user_text():
    table = Table("A\n\\input{x}", ["50% & more"], [["[a]_b \\input{x} $1 #2 <~^"]])
    comment, *lines = to_latex(table).splitlines()
    assert comment.startswith("%") and comment.endswith("\\input{x}")
    assert lines[2] == r"50\% \& more \\"
    assert lines[4] == (
        r"{[}a]\_b \textbackslash{}input\{x\} \$1 \#2 "
        r"\textless{}\textasciitilde{}\textasciicircum{} \\"
    )


def test_results_of_earlier_formats_recover_their_groups(comparison, tmp_path, only_svg):
    old = shutil.copytree(comparison, tmp_path / "old")
    for file in old.glob("models/*/predictions.csv"):
        pd.read_csv(file).drop(columns="group").to_csv(file, index=False)
    for file in old.rglob("metrics.json"):
        metrics = json.loads(file.read_text())
        absent = {"task"} if file.parent == old else {"task", "data"}
        file.write_text(json.dumps({key: metrics[key] for key in metrics.keys() - absent}))
    current_runs, old_runs = (sorted(directory.glob("models/*")) for directory in (comparison, old))
    pd.testing.assert_frame_equal(
        xrayfuse.compare_runs(old_runs), xrayfuse.compare_runs(current_runs)
    )
    assert old / "figures" / "roc-by-model.svg" in xrayfuse.figures(old)
