"""The score tables that all tasks share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from xrayfuse.report.formatting import format_count, format_list, format_p_value
from xrayfuse.report.sections.scores import ScoreFormatter, Scores
from xrayfuse.report.tables import FormattedScore, Row, Table


class TableMixin(ScoreFormatter):
    """Builds score tables. Each `*_keys` attribute lists the metrics of one kind of table.

    The last of `control_keys` is the task's `skill`. `calibration_keys` are the metrics that
    `calibrate` can change.
    """

    summary_keys: ClassVar[tuple[str, ...]]
    leaderboard_keys: ClassVar[tuple[str, ...]]
    subgroup_keys: ClassVar[tuple[str, ...]]
    control_keys: ClassVar[tuple[str, ...]]
    calibration_keys: ClassVar[tuple[str, ...]]
    summary_title: ClassVar[str] = "Score"

    def build_tables(self) -> list[Table]:
        metrics = self.metrics
        tables = [self._build_summary_table(), *self.build_task_tables()]
        if custom_metrics := metrics.get("own_metrics"):
            rows: list[Row] = [
                [name, FormattedScore(custom_metrics[name], 3)] for name in custom_metrics
            ]
            tables.append(Table("Your own metrics", ["Metric", "Value (95% interval)"], rows))
        if "before" in metrics:
            tables[0].title = "After calibration"
            tables.insert(0, self._build_calibration_table())
        tables += self.build_subgroup_tables()
        if "covariates" in metrics:
            tables.append(self._build_covariate_table(metrics["covariates"]))
        if "repeats" in metrics:
            tables.append(self._build_repeat_table(metrics["repeats"]))
        if points := metrics.get("learning_curve"):
            title, by_size = "By training-set size", {f"{point['n']:,}": point for point in points}
            tables.append(self.build_table(title, "Training images", by_size, self.subgroup_keys))
        return tables

    def build_subgroup_tables(self) -> list[Table]:
        return [
            self.build_table(f"By {column}", column, scores, self.subgroup_keys, "Images")
            for column, scores in self.subgroups.items()
        ]

    def build_card_tables(self) -> list[Table]:
        """Return the model card's scores by class or finding, which have no counts."""
        return []

    def build_all_tables(self) -> list[Table]:
        """Return the score tables and the control tables, each with a title."""
        tables = self.build_tables()
        tables[0].title = tables[0].title or "Scores"
        if controls := self.metrics.get("controls"):
            first, *others = self.build_control_tables(controls, self.metrics)
            tables += [replace(first, title="Controls")]
            tables += [replace(table, title=f"Controls: {table.title}") for table in others]
        return tables

    def build_task_tables(self) -> list[Table]:
        return []

    def build_control_tables(
        self, controls: Mapping[str, Scores], model: Scores | None = None
    ) -> list[Table]:
        rows = {"the model's features": model} if model else {}
        rows |= {control["description"]: control for control in controls.values()}
        chance = self.task.chance_level
        return [self.build_table("", "Predicted from", rows, self.control_keys, chance=chance)]

    def build_table(
        self,
        title: str,
        header: str,
        rows: Mapping[str, Scores],
        keys: Sequence[str],
        count_header: str = "",
        **options: Any,
    ) -> Table:
        """Build one row per entry of `rows`, and plot the last of `keys` by default.

        If `count_header` is given, a column with that header holds each row's `n`.
        """
        headers = [header, *filter(None, [count_header]), *map(self.get_title, keys)]
        cells: list[Row] = [
            [
                name,
                *([f"{row['n']:,}"] if count_header else []),
                *(self.format_score(row, key) for key in keys),
            ]
            for name, row in rows.items()
        ]
        options.setdefault("plotted_column", len(headers) - 1)
        return Table(title, headers, cells, **options)

    def merge_decision_scores(self, scores: Scores) -> Scores:
        """Return `scores` with any nested `calibration_keys` copied to the top level."""
        return scores

    def _build_summary_table(self) -> Table:
        columns = {format_count(self.metrics["n"], "image"): self.metrics}
        if studies := self.metrics.get("per_study"):
            columns[format_count(studies["n"], "study", "studies")] = studies
        if patients := self.metrics.get("per_patient"):
            columns[format_count(patients["n"], "patient")] = patients
        rows: list[Row] = [
            [self.get_title(key), *(self.format_score(scores, key) for scores in columns.values())]
            for key in self.summary_keys
        ]
        return Table("", [f"{self.summary_title} (95% interval)", *columns], rows, plotted_column=1)

    def _build_calibration_table(self) -> Table:
        before, after = map(self.merge_decision_scores, (self.metrics["before"], self.metrics))
        rows: list[Row] = [
            [self.get_title(key), self.format_score(before, key), self.format_score(after, key)]
            for key in self.calibration_keys
            if key in before
        ]
        note = "Each image is scored after a calibration on the images of other groups."
        return Table("Before and after calibration", ["Score", "Before", "After"], rows, note)

    def _build_covariate_table(self, parts: Scores) -> Table:
        names = format_list(parts["names"])
        rows = {
            f"{names} alone": parts["covariates_alone"],
            "the image alone": parts["image_alone"],
            "both": self.metrics,
        }
        title = "With and without the covariates"
        table = self.build_table(title, "Predicted from", rows, self.subgroup_keys)
        metric = self.get_inline_title(self.main_score)
        table.note = f"p is from a paired test of {metric} against both."
        table.headers.append("p")
        for row, scores in zip(table.rows, rows.values(), strict=True):
            row.append(format_p_value(scores["p_value"]) if "p_value" in scores else "")
        return table

    def _build_repeat_table(self, repeats: Scores) -> Table:
        rows: list[Row] = []
        keys = dict.fromkeys([self.main_score, *self.subgroup_keys])
        for key in filter(repeats.__contains__, keys):
            values, score = repeats[key]["values"], self.format_score(self.metrics, key)
            numbers = (repeats[key]["mean"], repeats[key]["sd"], min(values), max(values))
            rows.append([self.get_title(key), *map(score.format_number, numbers)])
        headers = ["Score", "Mean", "SD", "Lowest", "Highest"]
        note = "Each seed has its own splits and weights. All other scores are the first seed's."
        return Table(f"Over {len(repeats['seeds'])} seeds", headers, rows, note)
