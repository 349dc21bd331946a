"""The report section for regression."""

import math
from collections.abc import Iterator

import numpy as np

from xrayfuse.report.charts import AnyChart, Axis, Chart
from xrayfuse.report.sections.base import Section
from xrayfuse.report.sections.scores import Scores
from xrayfuse.report.tables import FormattedScore
from xrayfuse.tasks.base import Predictions
from xrayfuse.tasks.calibration import COVERAGE

MAX_POINTS = 1500
AGREEMENT_Z = 1.96  # The 95% limits of agreement, in standard deviations of the error.

TITLES = {
    "mae": "Mean absolute error",
    "rmse": "Root mean squared error",
    "r2": "R²",
    "bias": "Mean error",
    "coverage": "Labels within their 90% interval, %",
    "median_baseline": "Mean absolute error of the median",
}


class RegressionSection(Section):
    summary_keys = ("mae", "rmse", "r2", "bias", "coverage", "median_baseline")
    leaderboard_keys = ("mae", "rmse", "r2")
    subgroup_keys = ("mae", "bias", "r2")
    control_keys = ("mae", "r2")
    calibration_keys = ("mae", "bias", "coverage")
    stratum, strata = "Label", "ranges"
    loss = balanced_loss = "the Huber loss of the standardised label"
    svm_description = "It was a least-squares SVM, which is kernel ridge regression."
    tuning_objective = "lowest squared error"
    calibration_template = (
        "Conformal 90% prediction intervals were set from the errors on {validation_data}."
    )
    chart_note = (
        f"Each dot is an image; at most {MAX_POINTS:,} are drawn. In the Bland–Altman plot, the "
        "dashed lines are the mean error and the 95% limits of agreement."
    )
    titles = TITLES

    def format_score(self, scores: Scores, key: str) -> FormattedScore:
        if key in ("coverage", "r2"):
            return FormattedScore(scores[key], 2 if key == "r2" else None)
        # About three significant digits of the mean absolute error, in any unit.
        scale = self.metrics.get("mae", scores.get("mae", scores[key]))["value"] or 1
        return FormattedScore(scores[key], max(0, 2 - math.floor(math.log10(abs(scale)))))

    def describe_result(self, subject: str, images: str) -> str:
        metrics = self.metrics
        return (
            f"{subject} predicts {metrics['target']} with a mean absolute error of "
            f"{self.format_score(metrics, 'mae')} on {images}. Always naming the median "
            f"would be off by {self.format_score(metrics, 'median_baseline').value}."
        )

    def needs_calibration(self) -> bool:
        if (bias := self.metrics["bias"])["value"] is None:
            return False
        is_biased = max(bias["low"], -bias["high"]) > self.metrics["mae"]["value"] / 4
        return is_biased or self.metrics["coverage"]["high"] < COVERAGE

    def describe_caveats(self) -> Iterator[str]:
        coverage = self.metrics["coverage"]
        if coverage["value"] is not None and coverage["high"] < COVERAGE:
            formatted = FormattedScore(coverage).format_inline()
            yield f"The 90% intervals are too narrow: they hold {formatted} of the labels."
        yield from super().describe_caveats()

    def build_charts(self, predictions: Predictions) -> list[AnyChart]:
        indices = np.random.default_rng(0).permutation(len(predictions.groups))[:MAX_POINTS]
        targets, predicted = predictions.targets[indices, 0], predictions.outputs[indices, 0]
        low, high = min(targets.min(), predicted.min()), max(targets.max(), predicted.max())
        scatter = Chart(
            "Prediction against label",
            Axis.from_range("Label", low, high),
            Axis.from_range("Prediction", low, high),
            scatter_points=np.c_[targets, predicted].tolist(),
            has_diagonal=True,
        )
        errors, half_width = predicted - targets, AGREEMENT_Z * self.metrics["error_sd"]
        bias = self.metrics["bias"]["value"]
        reference_levels = [bias - half_width, bias, bias + half_width]
        y_values = [*errors, *reference_levels]
        agreement = Chart(
            "Bland–Altman",
            Axis.from_range("Mean of label and prediction", low, high),
            Axis.from_range("Prediction − label", min(y_values), max(y_values)),
            scatter_points=np.c_[(targets + predicted) / 2, errors].tolist(),
            reference_levels=reference_levels,
        )
        return [scatter, agreement]

    def describe_statistics(self) -> Iterator[str]:
        yield (
            "Intervals of scores are 95% and take groups as the units: gamma intervals for the "
            "errors, Student's for the mean error and for log(1 − R²), and Clopper–Pearson for "
            "the coverage."
        )
        if "per_patient" in self.metrics:
            yield "Per-patient scores average the predictions and the labels of a patient's images."
