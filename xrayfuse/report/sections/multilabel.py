"""The report section for multilabel classification."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from heapq import nlargest

import numpy as np

from xrayfuse.report.charts import AnyChart, build_calibration_chart
from xrayfuse.report.formatting import format_count, format_list
from xrayfuse.report.sections.classification import (
    GOOD_AUROC,
    MIN_CASE_COUNT,
    ClassificationSection,
    format_threshold,
)
from xrayfuse.report.sections.scores import Scores
from xrayfuse.report.sections.verdict import HIGH_SKILL_RATIO
from xrayfuse.report.tables import FormattedScore, Row, Table
from xrayfuse.tasks.base import Predictions

MAX_CONTROLS = 5  # The number of columns that fit the page.
MIN_CLASS_RECALL = 0.15


class MultilabelSection(ClassificationSection):
    summary_keys = (
        *("auroc", "average_precision", "sensitivity", "specificity", "macro_f1"),
        *("specificity_at_90_sensitivity", "brier", "calibration_slope"),
    )
    leaderboard_keys = ("auroc", "average_precision", "macro_f1")
    subgroup_keys = ("sensitivity", "specificity", "auroc")
    control_keys = ("auroc",)
    calibration_keys = ("sensitivity", "specificity", "macro_f1", "brier", "calibration_slope")
    stratum, strata = "Finding", "overlapping sets"
    loss = "binary cross-entropy over the known labels"
    balanced_loss = f"{loss}, with cases weighted up"
    svm_description = "It was a least-squares SVM for each finding, on one shared kernel matrix."
    summary_title = "Mean over the findings"
    tuning_objective = "highest mean AUROC"
    calibration_template = (
        "On {validation_data}, the findings' scores were mixed by their labels' correlations as "
        "far as that raised the AUROC. Each finding was then calibrated by Platt's method, and got "
        "its own threshold, at its best F1 unless a goal is named."
    )
    chart_note = (
        "Each finding, on the images where it is known. Calibration pools the findings; on the "
        "diagonal, probabilities mean what they say."
    )

    @cached_property
    def findings(self) -> dict[str, Scores]:
        """The scores of each finding that was not too rare to score."""
        per_class, too_rare = self.metrics["per_class"], self.metrics["too_rare"]
        return {name: scores for name, scores in per_class.items() if name not in too_rare}

    @property
    def charted_targets(self) -> list[str]:
        return list(self.findings)

    @property
    def unlabelled_findings(self) -> list[str]:
        return self.metrics["data"].get("unlabelled_targets", [])

    def describe_result(self, subject: str, images: str) -> str:
        ranked = self._rank_findings()
        if not ranked:
            return f"{subject} cannot be scored on {images}: no finding is both present and absent."
        lowest, highest = (
            f"{self.findings[name]['auroc']['value']:.1%} for {name}"
            for name in (ranked[0], ranked[-1])
        )
        spread = f" It runs from {lowest} to {highest}." if len(ranked) > 1 else ""
        auroc = self.format_score(self.metrics, "auroc").format_inline()
        return (
            f"{subject} has a mean AUROC of {auroc} over "
            f"{format_count(len(ranked), 'finding')}, on {images}.{spread}"
        )

    def describe_missed_goal(self) -> str:
        if not self.goal:
            return ""
        metric, goal = self.goal
        key, text = "recall" if metric == "sensitivity" else metric, super().describe_missed_goal()
        if missed := [
            f"{name} ({scores[key]['value']:.0%})"
            for name, scores in self.findings.items()
            if scores[key]["high"] < goal
        ]:
            names = format_list(missed)
            text += f" The goal of {100 * goal:g}% {metric} is clearly missed for {names}."
        return text.strip()

    def has_shifted_decisions(self) -> bool:
        """Test only for extremes, since the threshold with the best F1 is asymmetric by design."""
        return any(
            scores["n"] >= MIN_CASE_COUNT
            and min(scores["recall"]["high"], scores["specificity"]["high"]) < MIN_CLASS_RECALL
            for scores in self.findings.values()
            if scores["auroc"]["value"] >= GOOD_AUROC
        )

    def assess_balance(self, counts: Mapping[str, int]) -> tuple[bool, str]:
        if rare_findings := [name for name, count in counts.items() if count < MIN_CASE_COUNT]:
            names = format_list(rare_findings)
            return False, f"There are fewer than {MIN_CASE_COUNT} images of {names}."
        return True, f"Every finding has at least {min(counts.values()):,} images."

    def describe_caveats(self) -> Iterator[str]:
        yield from self._describe_unscored_findings()
        if at_chance := [
            name for name, scores in self.findings.items() if scores["auroc"]["low"] <= 0.5
        ]:
            yield f"It is not clearly better than guessing for {format_list(at_chance)}."
        if explained := list(filter(self._is_explained_by_control, self.findings)):
            yield (
                f"For {format_list(explained)}, a control gets over half of the way from chance "
                "to the model."
            )
        yield from self.describe_few_cases()
        yield from super().describe_caveats()

    def build_task_tables(self) -> list[Table]:
        findings, keys = dict(self.metrics["per_class"]), ("recall", "specificity", "auroc")
        for name in self.unlabelled_findings:  # Their case count is unknown, not 0.
            del findings[name]
        decisions = self.build_table(
            "By finding", "Finding", findings, keys, "Cases", plotted_column=None
        )
        source = self.describe_threshold_source()
        decisions.note = f"A finding is called from its threshold up. {source}"
        decisions.headers.insert(2, "Threshold")
        for row, scores in zip(decisions.rows, findings.values(), strict=True):
            row.insert(2, format_threshold(scores))
        detail_keys = (
            *("average_precision", "precision", "f1"),
            *("specificity_at_90_sensitivity", "brier", "calibration_slope"),
        )
        details = self.build_table("Precision and calibration", "Finding", findings, detail_keys)
        details.plotted_column, details.terminal_column_count = None, 0
        note = "Each finding has its own threshold."
        return [decisions, details, *self.build_operating_point_tables(self.summary_title, note)]

    def build_control_tables(
        self, controls: Mapping[str, Scores], model: Scores | None = None
    ) -> list[Table]:
        columns = {}
        if model:
            columns["the model"] = {name: scores["auroc"] for name, scores in self.findings.items()}
        strongest = nlargest(
            MAX_CONTROLS, controls.values(), lambda control: control["auroc"]["value"] or 0
        )
        columns |= {control["description"]: control["auroc_by_finding"] for control in strongest}
        undefined = {"value": None}
        rows: list[Row] = [
            [name, *(FormattedScore(column.get(name, undefined)) for column in columns.values())]
            for name in next(iter(columns.values()))
        ]
        by_finding = Table("AUROC by finding", ["Finding", *columns], rows, terminal_column_count=0)
        return [*super().build_control_tables(controls, model), by_finding]

    def build_charts(self, predictions: Predictions) -> list[AnyChart]:
        rows, columns = np.nonzero(~np.isnan(predictions.targets))
        probabilities = predictions.outputs[rows, columns]
        is_present = predictions.targets[rows, columns] == 1
        calibration = build_calibration_chart(
            "Present, %", probabilities, is_present, predictions.groups[rows], is_skewed=True
        )
        ranked = {name: self.findings[name] for name in reversed(self._rank_findings())}
        forest_plots = [self.build_forest_plot("By finding", ranked, "auroc")] if ranked else []
        return [*self.build_curve_charts(predictions, calibration), *forest_plots]

    def describe_statistics(self) -> Iterator[str]:
        steps = "scoring" if "external" in self.metrics else "fitting and scoring"
        yield (
            f"Unknown labels were masked in {steps}. Overall scores are unweighted means over the "
            "findings."
        )
        yield from self._describe_unscored_findings()
        yield from super().describe_statistics()
        if "per_patient" in self.metrics:
            yield (
                "Per-patient scores average the probabilities of all of a patient's images, and "
                "count a finding as present if any of them has it."
            )

    def _rank_findings(self) -> list[str]:
        """Sort the findings by ascending AUROC."""
        return sorted(self.findings, key=lambda name: self.findings[name]["auroc"]["value"])

    def _describe_unscored_findings(self) -> Iterator[str]:
        if unlabelled := self.unlabelled_findings:
            yield f"Not labelled in this data set, and so in no mean: {format_list(unlabelled)}."
        if too_rare := [name for name in self.metrics["too_rare"] if name not in unlabelled]:
            yield f"Too rare to learn or score, and so in no mean: {format_list(too_rare)}."

    def _is_explained_by_control(self, name: str) -> bool:
        model_skill = self.findings[name]["auroc"]["value"] - 0.5
        control_scores = [
            control["auroc_by_finding"][name]
            for control in self.metrics.get("controls", {}).values()
            if name in control["auroc_by_finding"]
        ]
        return any(
            score["low"] > 0.5 and score["value"] - 0.5 >= HIGH_SKILL_RATIO * model_skill
            for score in control_scores
        )
