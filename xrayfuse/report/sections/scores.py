"""Titles and number formats of a task's scores."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from xrayfuse.report.tables import FormattedScore
from xrayfuse.tasks.base import Task
from xrayfuse.tasks.kinds import get_task_class

Scores = Mapping[str, Any]

TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "majority_baseline": "Majority-class baseline",
    "macro_f1": "Macro F1",
    "auroc": "AUROC",
    "average_precision": "Average precision",
    "sensitivity": "Sensitivity",
    "recall": "Sensitivity",
    "specificity": "Specificity",
    "precision": "Precision",
    "f1": "F1",
    "ppv": "PPV",
    "npv": "NPV",
    "specificity_at_90_sensitivity": "Specificity at 90% sensitivity",
    "brier": "Brier score",
    "calibration_slope": "Calibration slope",
}


@dataclass
class ScoreFormatter:
    """Formats `metrics`. It needs no other input, so it also works for a stored run."""

    metrics: Scores

    titles: ClassVar[Mapping[str, str]] = TITLES

    @property
    def task(self) -> type[Task]:
        return get_task_class(self.metrics.get("task", "multiclass"))

    @property
    def main_score(self) -> str:
        return self.metrics.get("main_score", "accuracy")

    @cached_property
    def subgroups(self) -> dict[str, dict[str, Scores]]:
        """The scores by column and value: first by site, then by each subgroup column."""
        rows_by_column = self.metrics.get("subgroups", {})
        if sites := self.metrics.get("sites"):
            site_column = self.metrics["data"].get("fold_column") or "site"
            rows_by_column = {site_column: sites} | rows_by_column
        return {
            column: {row["value"]: row for row in rows} for column, rows in rows_by_column.items()
        }

    @property
    def goal(self) -> tuple[str, float] | None:
        """The metric and the value of a goal such as `sensitivity=0.9`, if there is one."""
        point = self.metrics.get("operating_point") or {}
        metric, _, value = point.get("goal", "").partition("=")
        return (metric, float(value)) if value else None

    def get_title(self, key: str) -> str:
        return self.titles[key]

    def get_inline_title(self, key: str) -> str:
        """Return the title of `key` in the case used within a sentence."""
        first, _, rest = self.get_title(key).partition(" ")
        return f"{first if first.isupper() else first.lower()} {rest}".strip()

    def format_score(self, scores: Scores, key: str) -> FormattedScore:
        return FormattedScore(scores[key], {"brier": 3, "calibration_slope": 2}.get(key))

    def format_skill(self, value: float) -> str:
        """Format a value of the task's `skill` metric, without an interval."""
        key = self.task.skill_score
        return self.format_score({key: {"value": value}}, key).format_inline()

    def format_main_result(self) -> str:
        score = self.format_score(self.metrics, self.main_score)
        return f"{self.get_inline_title(self.main_score)} {score.format_inline()}"
