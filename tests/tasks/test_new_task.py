"""A new task needs a `Task` subclass, the components that differ, and a report section."""

import numpy as np
import pandas as pd

import xrayfuse
from xrayfuse.report.sections import SECTIONS
from xrayfuse.report.sections.regression import RegressionSection
from xrayfuse.stats.intervals import estimate_proportion
from xrayfuse.tasks.kinds import TASKS
from xrayfuse.tasks.regression import Regression, RegressionFormatter, RegressionMetrics


class GradesFormatter(RegressionFormatter):
    def build_table(self, outputs, thresholds):
        return super().build_table(outputs, thresholds).assign(grade=outputs[:, 0].round())


class GradesMetrics(RegressionMetrics):
    def compute_all_metrics(self, predictions):
        is_exact = predictions.outputs[:, 0].round() == predictions.targets[:, 0]
        exact = estimate_proportion(is_exact, predictions.groups).score
        return super().compute_all_metrics(predictions) | {"exact": exact}


class Grades(Regression):
    kind = "grades"
    formatter_class = GradesFormatter
    metrics_class = GradesMetrics


class GradesSection(RegressionSection):
    summary_keys = ("exact", *RegressionSection.summary_keys)
    titles = RegressionSection.titles | {"exact": "Exactly graded"}


def test_new_task_trains_reports_and_predicts(phantoms, tmp_path, monkeypatch, cli):
    monkeypatch.setitem(TASKS, "grades", Grades)
    monkeypatch.setitem(SECTIONS, "grades", GradesSection)
    paths = sorted(phantoms.glob("*/*.png"))
    table = pd.DataFrame({"path": paths, "label": np.arange(60) // 20})
    table.to_csv(source := tmp_path / "grades.csv", index=False)
    options = ("--task", "grades", "--features", "lbp", "--size", 32)
    output = cli("train", source, "--out", tmp_path / "run", *options)
    assert "Exactly graded" in output.out
    assert "Exactly graded" in (tmp_path / "run/report.html").read_text("utf-8")
    assert xrayfuse.predict(tmp_path / "run", paths[0])["grade"][0] in (0, 1, 2)
