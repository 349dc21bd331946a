"""The base class of the multiclass and multilabel sections."""

from collections.abc import Collection, Iterator
from statistics import NormalDist

from xrayfuse.evaluation.curves import compute_class_curves
from xrayfuse.report.charts import (
    BinaryScores,
    Chart,
    build_decision_chart,
    build_decision_summary,
    build_ranking_charts,
    split_targets,
)
from xrayfuse.report.formatting import UNDEFINED, format_list
from xrayfuse.report.sections.base import Section
from xrayfuse.report.sections.scores import Scores
from xrayfuse.report.statements import describe_external_thresholds
from xrayfuse.report.tables import Row, Table
from xrayfuse.tasks.base import Predictions

MIN_CASE_COUNT = 30
MAX_NAMED_LABELS = 3
GOOD_AUROC = 0.7
# A threshold is shifted if balanced accuracy is this far below the value that the AUROC implies.
MIN_BALANCED_ACCURACY_GAP = 0.1
MAX_SLOPE_FACTOR = 1.5  # The calibration slope is acceptable from 1 / factor to factor.
DECISION_NOTE = (
    "The decision curve shows the net benefit of acting from each probability up: the true "
    "positives, less the false positives weighted by that probability's odds. It holds at these "
    "images' prevalence."
)
GAIN_NOTE = "Each line is the gain over the better of treating all and treating none."


class ClassificationSection(Section):
    @property
    def charted_targets(self) -> Collection[str]:
        """The classes or findings that get a curve."""
        raise NotImplementedError

    def format_chart_note(self) -> str:
        gain_note = [GAIN_NOTE] if len(self.charted_targets) > 1 else []
        return " ".join([self.chart_note, DECISION_NOTE, *gain_note])

    def build_curve_charts(self, predictions: Predictions, calibration: Chart) -> list[Chart]:
        targets = self._select_targets(predictions)
        rankings = split_targets(predictions, self.metrics["classes"], for_ranking=True)
        curves = {name: compute_class_curves(*rankings[name]) for name in targets}
        return [*build_ranking_charts(curves), calibration, *build_decision_summary(targets)]

    def build_target_charts(self, predictions: Predictions) -> list[Chart]:
        targets = self._select_targets(predictions)
        return [
            build_decision_chart(f"Decision curve of {name}", {name: scores})
            for name, scores in targets.items()
            if len(targets) > 1
        ]

    def _select_targets(self, predictions: Predictions) -> dict[str, BinaryScores]:
        targets = split_targets(predictions, self.metrics["classes"])
        return {name: targets[name] for name in self.charted_targets if name in targets}

    def needs_calibration(self) -> bool:
        if (self.metrics["auroc"]["value"] or 0) < GOOD_AUROC:
            return False
        slope = self.metrics["calibration_slope"]
        if slope["value"] is not None and not (
            slope["high"] >= 1 / MAX_SLOPE_FACTOR and slope["low"] <= MAX_SLOPE_FACTOR
        ):
            return True
        if not self.goal:
            return self.has_shifted_decisions()
        metric, goal = self.goal
        achieved = self.metrics["operating_point"][metric]
        if achieved["value"] is None:
            return False
        # Exceeding the goal by a wide margin lowers the complementary metric.
        return achieved["high"] < goal or achieved["low"] > (1 + goal) / 2

    def has_shifted_decisions(self) -> bool:
        raise NotImplementedError

    def describe_statistics(self) -> Iterator[str]:
        yield (
            "Intervals are 95% and take groups as the units. Shares, AUROC and average precision "
            "have Clopper–Pearson intervals at an effective sample size (for AUROC, from the "
            "larger of DeLong's and Newcombe's variances), and means of them combine those "
            "intervals."
        )

    def describe_few_cases(self) -> Iterator[str]:
        unscored = self.metrics.get("too_rare", [])
        rare_labels = [
            name
            for name, scores in self.metrics["per_class"].items()
            if 0 < scores["n"] < MIN_CASE_COUNT and name not in unscored
        ]
        if count := len(rare_labels):
            is_short = count <= MAX_NAMED_LABELS
            names = format_list(rare_labels) if is_short else f"{count} of the labels"
            yield f"The scores for {names} rest on fewer than {MIN_CASE_COUNT} images each."

    def build_card_tables(self) -> list[Table]:
        rows = {name: self.metrics["per_class"][name] for name in self.charted_targets}
        keys = ("recall", "specificity", "auroc")
        return [self.build_table(f"By {self.stratum.lower()}", self.stratum, rows, keys)]

    def describe_threshold_source(self) -> str:
        if "external" in self.metrics:
            return describe_external_thresholds(self.metrics)
        return "Each fit has its own threshold."

    def build_operating_point_tables(self, title: str, note: str) -> list[Table]:
        if not (point := self.metrics.get("operating_point")):
            return []
        rows: list[Row] = [
            [self.get_title(key), self.format_score(point, key)]
            for key in ("sensitivity", "specificity", "ppv", "npv")
        ]
        note += f" It aims at {point['goal'].replace('=', ' ')}." if self.goal else ""
        return [Table("At the operating point", [title, "Achieved"], rows, note, plotted_column=1)]


def format_threshold(scores: Scores) -> str:
    """Format the threshold in percent, as a range if it differs between folds."""
    if scores["threshold"] is None:
        return UNDEFINED
    low, high = (f"{100 * scores[key]:.1f}" for key in ("threshold_low", "threshold_high"))
    return f"{low}%" if low == high else f"{low}–{high}%"


def has_shifted_threshold(auroc: Scores, sensitivity: Scores, specificity: Scores) -> bool:
    """Return whether balanced accuracy is far below the binormal optimum for `auroc`."""
    if (auroc_value := auroc["value"]) is None or auroc_value < GOOD_AUROC:
        return False
    normal = NormalDist()
    optimum = normal.cdf(normal.inv_cdf(min(auroc_value, 0.9999)) / 2**0.5)
    return optimum - (sensitivity["value"] + specificity["value"]) / 2 >= MIN_BALANCED_ACCURACY_GAP
