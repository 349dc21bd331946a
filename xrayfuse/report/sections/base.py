"""The base class of each task's report section."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from xrayfuse.report.charts import AnyChart, Chart, ForestPlot, build_size_chart
from xrayfuse.report.sections.scores import Scores
from xrayfuse.report.sections.tables import TableMixin
from xrayfuse.report.sections.verdict import VerdictMixin
from xrayfuse.tasks.base import Predictions


class Section(TableMixin, VerdictMixin):
    """A task's tables, verdict, charts and Methods sentences.

    Attributes:
        loss, balanced_loss: The network's loss, without and with class weights.
        svm_description: The SVM variant that the task uses.
        calibration_template: The calibration method, with a `{validation_data}` field.
        chart_note: The caption of `build_charts`.
    """

    loss: ClassVar[str]
    balanced_loss: ClassVar[str]
    svm_description: ClassVar[str]
    tuning_objective: ClassVar[str] = "lowest log loss"
    calibration_template: ClassVar[str]
    chart_note: ClassVar[str]

    def format_chart_note(self) -> str:
        return self.chart_note

    def build_charts(self, predictions: Predictions) -> list[AnyChart]:
        raise NotImplementedError

    def build_target_charts(self, predictions: Predictions) -> list[Chart]:
        """Return the charts of single classes or findings, which only `figures` writes."""
        return []

    def build_size_charts(self) -> list[Chart]:
        """Plot the main score against the size of the training set, if the run measured that."""
        if not (points := self.metrics.get("learning_curve")):
            return []
        scores = {point["n"]: self.format_score(point, self.main_score) for point in points}
        return build_size_chart(self.get_title(self.main_score), scores)

    def build_forest_plots(self) -> list[ForestPlot]:
        """Plot the main score by site and by subgroup."""
        return [
            self.build_forest_plot(f"By {column}", rows, self.main_score)
            for column, rows in self.subgroups.items()
        ]

    def build_forest_plot(self, title: str, rows: Mapping[str, Scores], key: str) -> ForestPlot:
        formatted = {name: self.format_score(scores, key) for name, scores in rows.items()}
        return ForestPlot(title, self.get_title(key), formatted, 50 if key == "auroc" else None)

    def describe_statistics(self) -> Iterator[str]:
        """Yield the Methods sentences about the scores and their intervals."""
        raise NotImplementedError

    def assess_balance(self, counts: Mapping[str, int]) -> tuple[bool, str] | None:
        """Return whether the label `counts` are balanced and a description, or None."""
        return None
