"""Results that each released format wrote, from `scripts/store_example_results.py`."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import xrayfuse
from xrayfuse.model.diagnostics import clear_flagged_predictions
from xrayfuse.report import plotting
from xrayfuse.workflows import figures

STORED = Path(__file__).with_name("stored")
RESULTS = sorted(str(file.parent.relative_to(STORED)) for file in STORED.rglob("metrics.json"))


@pytest.fixture
def charts(monkeypatch):
    """Collect the charts instead of rendering them, which other tests cover."""
    collected = []
    monkeypatch.setattr(
        plotting, "save_chart", lambda chart, file: (collected.append(chart), file.touch())
    )
    monkeypatch.setattr(plotting, "render_png_uri", lambda _: "")
    monkeypatch.setattr(figures, "FORMATS", ["svg"])
    return collected


@pytest.mark.parametrize("name", RESULTS)
def test_readers_show_the_recorded_decisions_and_scores(name, charts, tmp_path):
    run = xrayfuse.Run(STORED / name)
    scored, recorded = run.to_predictions(), run.metrics
    decisions = run.task.formatter.build_table(scored.outputs, scored.thresholds)["prediction"]
    assert decisions.tolist() == run.predictions["prediction"].tolist()
    assert (
        run.task.metrics.compute_all_metrics(scored)["confusion_matrix"]
        == recorded["confusion_matrix"]
    )

    xrayfuse.figures(run, tmp_path)
    tables = {file.stem: pd.read_csv(file, index_col=0) for file in tmp_path.glob("tables/*.csv")}
    for title, key in {"Accuracy": "accuracy", "AUROC": "auroc"}.items():
        expected = [100 * value for value in recorded[key].values()]
        assert tables["scores"].loc[title].iloc[:3].tolist() == pytest.approx(expected)
    assert ("at-the-operating-point" in tables) == ("threshold" in name)
    assert ("by-sex" in tables) == ("subgroups" in recorded)
    assert ("controls" in tables) == ("controls" in recorded)
    assert ("leaderboard" in tables) == ("best" in recorded)
    assert {"ROC", "Confusion matrix"} < {chart.title for chart in charts}

    page = run._repr_html_()
    assert "{:.1f} ({:.1f}–{:.1f})".format(*expected) in page
    assert f"{recorded['per_patient']['n']} patients" in page


@pytest.mark.parametrize("stored_format", [1, 2, 3])
@pytest.mark.parametrize("kind", ["holdout", "folds", "evaluation", "comparison"])
def test_paired_tests_use_the_recorded_scores(stored_format, kind, cli):
    directories = sorted(STORED.glob(f"format-{stored_format}/*-{kind}"))
    table = xrayfuse.compare_runs(directories)
    expected = pd.DataFrame([xrayfuse.Run(path).metrics["auroc"] for path in directories])
    pd.testing.assert_frame_equal(table[list(expected)], expected)
    assert table["difference"][1] == pytest.approx(np.diff(expected["value"]).item())
    assert f"{100 * table['value'][1]:.1f}" in cli("compare-runs", *directories).out


def test_fold_thresholds_are_reported():
    run = xrayfuse.Run(STORED / "format-2/threshold-folds")
    low, *_, high = sorted(100 * fit["threshold"] for fit in run.metrics["fits"])
    assert f"from a probability of {low:.1f}–{high:.1f}%" in run._repr_html_()


def test_unrecorded_groups_give_a_conservative_paired_interval(tmp_path):
    widths = []
    for has_groups in (False, True):
        directories = []
        for name in ("format-2/plain-evaluation", "format-3/threshold-evaluation"):
            directory = shutil.copytree(STORED / name, tmp_path / str(has_groups) / name)
            table = pd.read_csv(directory / "predictions.csv").assign(group=np.arange(20) // 2)
            table = table if has_groups else table.drop(columns="group")
            table.to_csv(directory / "predictions.csv", index=False)
            directories.append(directory)
        row = xrayfuse.compare_runs(directories).iloc[1]
        widths.append(row["difference_high"] - row["difference_low"])
    assert widths[0] >= widths[1] > 0


def test_flagged_row_without_a_prediction_still_counts(tmp_path):
    directory = shutil.copytree(STORED / "format-3/threshold-folds", tmp_path / "run")
    table = pd.read_csv(directory / "predictions.csv")
    table.loc[:3, "prediction"] = ""
    table.to_csv(directory / "predictions.csv", index=False)
    run = xrayfuse.Run(directory)
    assert (
        run.task.metrics.compute_all_metrics(run.to_predictions())["confusion_matrix"]
        == run.metrics["confusion_matrix"]
    )


def test_flagged_row_of_a_regression_still_counts(tmp_path):
    numbers = {"prediction": [30.0, 41.0], "low": [20, 31], "high": [40, 51], "label": [33, 40]}
    table = pd.DataFrame(numbers).assign(path=["a", "b"], group=[0, 1], unusual=[True, False])
    clear_flagged_predictions(table).to_csv(tmp_path / "predictions.csv", index=False)
    (tmp_path / "metrics.json").write_text('{"task": "regression", "target": "age", "data": {}}')
    run = xrayfuse.Run(tmp_path)
    assert run.predictions["prediction"].isna().tolist() == [True, False]
    assert run.task.metrics.estimate_main_score(run.to_predictions()).value == 2
