"""Read a result directory: a run, calibration, evaluation, or one model of a comparison."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from xrayfuse.errors import XrayfuseError, prefix_errors
from xrayfuse.model.diagnostics import restore_flagged_predictions
from xrayfuse.model.model import Model
from xrayfuse.model.saving import load_model
from xrayfuse.report.pages import render_notebook_summary
from xrayfuse.results.detection import get_candidate_directory
from xrayfuse.results.migrations import (
    add_threshold_column,
    assume_correlated_groups,
    migrate_metrics,
)
from xrayfuse.results.writing import read_csv
from xrayfuse.tasks.base import Predictions, Task
from xrayfuse.tasks.kinds import get_task_class


@dataclass
class Run:
    """A finished run. It is accepted wherever its path is, and renders as HTML in Jupyter.

    Examples:
        >>> import xrayfuse
        >>> run = xrayfuse.Run("runs/first")
        >>> run.predictions.columns[:2].tolist(), list(run.metrics["auroc"])
        (['path', 'prediction'], ['value', 'low', 'high'])
    """

    folder: Path
    opened_model: Model | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        self.folder = Path(self.folder)

    def __fspath__(self) -> str:
        return str(self.folder)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The contents of `metrics.json`."""
        with prefix_errors(f"{self.folder} holds no scores", OSError, ValueError):
            return json.loads((self.folder / "metrics.json").read_text())

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """One row per scored image, predicted by a model that was not trained on it."""
        labels = dict.fromkeys(("prediction", "label"), self.task.labels.dtype)
        # A flagged row has no prediction, which a number column holds as NaN.
        thresholds = [f"threshold_{name}" for name in self.task.names]
        numeric = [*self.task.formatter.output_columns, "estimate", *thresholds]
        dtypes, na_values = {"path": str, "site": str} | labels, dict.fromkeys(numeric, "")
        with prefix_errors(f"{self.folder} holds no predictions", OSError, ValueError):
            return read_csv(self._get_predictions_path(), dtype=dtypes, na_values=na_values)

    @property
    def model(self) -> Model:
        """The saved model, loaded on first access."""
        self.opened_model = self.opened_model or load_model(self.folder)
        return self.opened_model

    def predict(self, inputs: Any) -> pd.DataFrame:
        """Predict image files, folders, tables, a DataFrame, arrays or PIL images, one row each."""
        return self.model.predict(inputs)

    @cached_property
    def task(self) -> Task:
        try:
            return get_task_class(self.metrics.get("task", "multiclass")).from_metrics(self.metrics)
        except (LookupError, AttributeError) as error:
            raise XrayfuseError(f"{self.folder}/metrics.json holds no model's scores") from error

    @cached_property
    def current_metrics(self) -> dict[str, Any]:
        """`metrics` in the current format. Every recorded score keeps its value and interval."""
        metrics = self.metrics
        if "data" not in metrics:
            metrics = metrics | {"data": self._read_comparison_data()}
        if "task" in metrics:
            return metrics
        task_fields = {"task": self.task.kind, "main_score": self.task.metrics.main_score}
        recomputed = self.task.metrics.compute_all_metrics(self.to_predictions())
        return migrate_metrics(metrics, task_fields | recomputed)

    def to_predictions(self, names: list[str] | None = None) -> Predictions:
        """Return `predictions` as arrays. `names` sets the order of the targets."""
        table, task = self.predictions, replace(self.task, names=names or self.task.names)
        message = f"{self._get_predictions_path()} has been changed"
        with prefix_errors(message, LookupError, ValueError):
            if "task" not in self.metrics and (point := self.metrics.get("operating_point")):
                table = add_threshold_column(table, point["positive"])
            table = restore_flagged_predictions(table)
            outputs = table[task.formatter.output_columns].to_numpy(float)
            targets = task.labels.encode_targets(table["label"].astype(str))
            if (groups := self.groups) is None:
                # Ordered by class, and within a class by the probability of the label.
                order = 2 * targets.argmax(axis=1) + outputs[targets == 1]
                groups = assume_correlated_groups(order, self.metrics["n_groups"])
            thresholds, columns = (
                task.formatter.read_thresholds(table),
                task.formatter.ranking_columns,
            )
            rankings = table[columns].to_numpy(float) if columns[0] in table else None
            return Predictions(targets, outputs, thresholds, groups, rankings)

    @cached_property
    def groups(self) -> np.ndarray | None:
        """The group of each row of `predictions`. None for an evaluation of format 1 or 2."""
        table, splits = self.predictions, self._find_study_directory() / "splits.csv"
        if "group" in table:
            return table["group"].to_numpy(int)
        if splits.exists():
            groups = read_csv(splits, dtype={"path": str}).groupby("path")["group"].first()
            return groups[table["path"]].to_numpy(int)
        return np.arange(len(table)) if self.metrics["n_groups"] == len(table) else None

    def _get_predictions_path(self) -> Path:
        """For a comparison, return the path of its best model's predictions."""
        best = self.metrics.get("best")
        return self.folder / (get_candidate_directory(best) if best else "") / "predictions.csv"

    def _find_study_directory(self) -> Path:
        """For one model of a comparison, the comparison's directory. Otherwise `folder`."""
        parents = () if "data" in self.metrics else self.folder.resolve().parents
        return next((parent.parent for parent in parents if parent.name == "models"), self.folder)

    def _read_comparison_data(self) -> dict[str, Any]:
        comparison = Run(self._find_study_directory())
        metrics = comparison.metrics if (comparison.folder / "metrics.json").exists() else {}
        return metrics.get("data", {"images_without_patient": 0})

    def _repr_html_(self) -> str:
        return render_notebook_summary(
            self.folder.name, self.current_metrics, self.to_predictions()
        )
