"""The report section for multiclass classification."""

from collections.abc import Iterator, Mapping

from xrayfuse.report.charts import AnyChart, ConfusionMatrix, ForestPlot, build_calibration_chart
from xrayfuse.report.formatting import format_count, format_list
from xrayfuse.report.sections.classification import (
    ClassificationSection,
    format_threshold,
    has_shifted_threshold,
)
from xrayfuse.report.sections.scores import Scores
from xrayfuse.report.tables import Table
from xrayfuse.tasks.base import Predictions

MAX_IMBALANCE_RATIO = 3  # Size of the largest class over that of the smallest.
POSITIVE_CLASS_KEYS = ("average_precision", "specificity_at_90_sensitivity")


class MulticlassSection(ClassificationSection):
    summary_keys = (
        *("accuracy", "balanced_accuracy", "macro_f1", "auroc", *POSITIVE_CLASS_KEYS),
        *("brier", "calibration_slope", "majority_baseline"),
    )
    leaderboard_keys = ("accuracy", "balanced_accuracy", "macro_f1", "auroc")
    subgroup_keys = ("sensitivity", "specificity", "accuracy", "auroc")
    control_keys = ("accuracy", "balanced_accuracy", "auroc")
    calibration_keys = (
        *("sensitivity", "specificity", "accuracy", "balanced_accuracy"),
        *("brier", "calibration_slope"),
    )
    stratum, strata = "Class", "classes"
    loss, balanced_loss = "cross-entropy", "class-weighted cross-entropy"
    svm_description = "It set each class against the rest."
    calibration_template = (
        "Probabilities were calibrated on {validation_data} with a temperature and class offsets."
    )
    chart_note = (
        "On the diagonal, probabilities mean what they say. The confusion matrix is shaded by the "
        "share of each label's images."
    )

    @property
    def charted_targets(self) -> list[str]:
        """Of two classes only the positive one, since the other's ROC curve is its mirror image."""
        return [positive] if (positive := self.metrics.get("positive")) else self.metrics["classes"]

    @property
    def scored_classes(self) -> dict[str, Scores]:
        return {name: scores for name, scores in self.metrics["per_class"].items() if scores["n"]}

    def get_title(self, key: str) -> str:
        if (positive := self.metrics.get("positive")) and key in POSITIVE_CLASS_KEYS:
            return f"{self.titles[key]} ({positive})"
        return self.titles[key]

    def describe_result(self, subject: str, images: str) -> str:
        accuracy = self.format_score(self.metrics, "accuracy").format_inline()
        baseline = self.metrics["majority_baseline"]["value"]
        baseline_text = f"Always naming the commonest class would score {baseline:.1%}."
        accuracy_text = f"{subject} is right on {accuracy} of {images}."
        if self.main_score == "accuracy":
            return f"{accuracy_text} {baseline_text}"
        if self.metrics["auroc"]["value"] is None:
            return f"{accuracy_text} With one class, AUROC is undefined."
        auroc = self.format_score(self.metrics, "auroc").format_inline()
        return (
            f"{subject} has an AUROC of {auroc} on {images}. It is right on {accuracy} of them. "
            f"{baseline_text}"
        )

    def has_shifted_decisions(self) -> bool:
        return any(
            has_shifted_threshold(scores["auroc"], scores["recall"], scores["specificity"])
            for scores in self.scored_classes.values()
        )

    def merge_decision_scores(self, scores: Scores) -> Scores:
        if not (positive := scores["per_class"].get(scores["positive"])):
            return scores
        return {**scores, "sensitivity": positive["recall"], "specificity": positive["specificity"]}

    def describe_threshold(self) -> str:
        if "operating_point" in self.metrics or not self.has_shifted_decisions():
            return ""
        classes = self.scored_classes
        name = min(classes, key=lambda name: classes[name]["recall"]["value"])
        return (
            f"The model ranks the images well (AUROC {self.metrics['auroc']['value']:.1%}), but "
            f"its threshold is shifted: it finds only {classes[name]['recall']['value']:.1%} of "
            f"{name}."
        )

    def assess_balance(self, counts: Mapping[str, int]) -> tuple[bool, str]:
        if len(counts) == 1:
            return False, "There is one class; training needs two."
        smallest, *_, largest = sorted(counts, key=counts.__getitem__)
        min_count, max_count = counts[smallest], counts[largest]
        if max_count >= MAX_IMBALANCE_RATIO * min_count:
            return False, (
                f"{largest} has {max_count / min_count:,.1f} times as many images as {smallest}, "
                "so judge a model by its balanced accuracy."
            )
        sizes = format_count(max_count, "image")
        if min_count != max_count:
            sizes = f"{min_count:,} to {max_count:,} images"
        return True, f"The {len(counts)} classes have {sizes} each."

    def describe_caveats(self) -> Iterator[str]:
        metrics = self.metrics
        if metrics["accuracy"]["low"] <= metrics["majority_baseline"]["value"]:
            yield "Its accuracy is not clearly above that of the commonest class."
        if absent := [name for name in metrics["per_class"] if name not in self.scored_classes]:
            names = format_list(absent)
            yield f"No image of {names} was scored; averages are over the other classes."
        yield from self._describe_shifted_sites()
        yield from self.describe_few_cases()
        yield from super().describe_caveats()

    def _describe_shifted_sites(self) -> Iterator[str]:
        for site in self.metrics.get("sites", []) if self.metrics.get("positive") else []:
            scores = [site[key] for key in ("auroc", "sensitivity", "specificity")]
            if has_shifted_threshold(*scores):
                auroc, sensitivity, specificity = (f"{score['value']:.1%}" for score in scores)
                yield (
                    f"At {site['value']} the threshold is shifted: AUROC is {auroc}, but "
                    f"sensitivity is {sensitivity} and specificity {specificity}."
                )

    def build_task_tables(self) -> list[Table]:
        keys = ("recall", "specificity", "precision", "f1", "auroc", "average_precision")
        rows = self.metrics["per_class"]
        by_class = self.build_table("By class", "Class", rows, keys, "Images")
        by_class.plotted_column, by_class.terminal_column_count = None, 5
        by_class.headers[-1] = self.titles["average_precision"]
        if not (point := self.metrics.get("operating_point")):
            return [by_class]
        rule = f"{point['positive']} from a probability of {format_threshold(point)}"
        note = self.describe_threshold_source()
        return [by_class, *self.build_operating_point_tables(rule, note)]

    def format_chart_note(self) -> str:
        if positive := self.metrics.get("positive"):
            subject = f"The curves and the calibration refer to {positive}."
        else:
            subject = (
                "Each class against the rest. Calibration sets the probability of the likeliest "
                "class against how often that class was right."
            )
        return f"{subject} {super().format_chart_note()}"

    def build_charts(self, predictions: Predictions) -> list[AnyChart]:
        outputs, names = predictions.outputs, self.metrics["classes"]
        # With two classes, a shift towards one would cancel out in the likeliest class's curve.
        positive = self.metrics.get("positive")
        columns = names.index(positive) if positive else outputs.argmax(axis=1)
        cells = range(len(outputs)), columns
        calibration = build_calibration_chart(
            "Present, %" if positive else "Right, %",
            outputs[cells],
            predictions.targets[cells] == 1,
            predictions.groups,
        )
        confusion = ConfusionMatrix("Confusion matrix", names, self.metrics["confusion_matrix"])
        return [*self.build_curve_charts(predictions, calibration), confusion]

    def build_forest_plots(self) -> list[ForestPlot]:
        plots = super().build_forest_plots()
        if self.metrics.get("positive"):
            return plots
        return [self.build_forest_plot("By class", self.metrics["per_class"], "auroc"), *plots]

    def describe_statistics(self) -> Iterator[str]:
        if positive := self.metrics.get("positive"):
            yield (
                f"Sensitivity, specificity and average precision take {positive} as the positive "
                "class."
            )
        elif "classes" in self.metrics:
            yield "AUROC and average precision are means over classes, each against the rest."
        yield from super().describe_statistics()
        if patients := self.metrics.get("per_patient"):
            yield "Per-patient scores average the probabilities of all of a patient's images."
            if count := patients["with_several_labels"]:
                yield (
                    f"The {count:,} patients with several labels count as positive if a positive "
                    "class was named or evident, and otherwise as their commonest label."
                )
