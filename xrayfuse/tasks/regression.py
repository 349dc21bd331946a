"""Regression: one number for each image, such as an age or a severity score."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from xrayfuse.errors import XrayfuseError
from xrayfuse.io.column_types import ColumnType, bin_by_quantile, parse_column
from xrayfuse.matching import EMPTY_CELLS, MAX_AGE, parse_numbers
from xrayfuse.stats.intervals import Estimate, estimate_mean, estimate_proportion
from xrayfuse.stats.losses import estimate_mean_loss, estimate_r_squared
from xrayfuse.tasks.base import (
    LabelEncoder,
    Metrics,
    OutputFormatter,
    Predictions,
    Stratifier,
    Task,
)
from xrayfuse.tasks.calibration import ConformalInterval
from xrayfuse.tasks.labels import NO_LABEL, LabelCells, LabelRules, Labels, is_unlabelled

if TYPE_CHECKING:
    from xrayfuse.tasks.objectives import Objective

STRATUM_COUNT = 5


class RegressionLabelEncoder(LabelEncoder["Regression"]):
    dtype = float

    @staticmethod
    def read_labels(cells: LabelCells, rules: LabelRules) -> Labels:
        if cells.columns.shape[1] > 1:
            raise XrayfuseError("regression predicts one column. Name it with --data.label_column")
        if rules.classes or rules.positive is not None:
            raise XrayfuseError("--data.classes and --data.positive do not apply to regression")
        name = str(cells.text.name)
        labels = Labels(cells.text, [name], is_other_target=cells.is_other_target)
        labels = labels.exclude_rows(is_unlabelled(cells.text, EMPTY_CELLS), NO_LABEL)
        if labels.is_other_target:
            return labels
        column = parse_column(labels.text, ColumnType.NUMBER)
        is_implausible = parse_numbers(labels.text).notna() & column.numbers.isna()
        labels = labels.exclude_rows(
            is_implausible, f"its {name} is not between 0 and {MAX_AGE} years"
        )
        column = parse_column(labels.text, ColumnType.NUMBER)
        column.require_valid("Correct those cells, or name another column with --data.label_column")
        return replace(labels, text=column.numbers.map("{:.10g}".format).astype(str))

    def align_labels(self, labels: Labels) -> Labels:
        if labels.is_other_target:
            raise XrayfuseError(
                f"the model predicts '{self.names[0]}', and nothing shows that the column "
                f"'{labels.names[0]}' is that quantity. Name its column with --data.label_column"
            )
        return labels

    def encode_targets(self, text: pd.Series) -> np.ndarray:
        return pd.to_numeric(text, errors="coerce").to_numpy(float)[:, None]

    def validate_targets(self, targets: np.ndarray, is_task_given: bool) -> None:
        if not np.ptp(targets):
            raise XrayfuseError(f"there is nothing to learn: every label is {targets[0, 0]:g}")

    def aggregate_patient_targets(self, targets: np.ndarray, patients: np.ndarray) -> np.ndarray:
        return pd.DataFrame(targets).groupby(patients).mean().to_numpy()


class RegressionStratifier(Stratifier["Regression"]):
    def build_masks(self, targets: np.ndarray) -> pd.DataFrame:
        bins = bin_by_quantile(pd.Series(targets[:, 0]), STRATUM_COUNT)
        return pd.DataFrame({name: bins == name for name in bins.cat.categories})


class RegressionFormatter(OutputFormatter["Regression"]):
    @property
    def output_columns(self) -> list[str]:
        return ["prediction", "low", "high"]

    def format_caption(
        self, outputs: np.ndarray, thresholds: np.ndarray, target: int | None = None
    ) -> str:
        interval = "" if np.isnan(outputs[1:]).any() else " (90% interval {:.4g} to {:.4g})"
        return ("{:.4g}" + interval).format(*outputs)

    def get_probabilities(self, outputs: np.ndarray) -> dict[str, float]:
        return {}


class RegressionMetrics(Metrics["Regression"]):
    control_scores = ("r2", "mae")

    @property
    def main_score(self) -> str:
        return "mae"

    def compute_all_metrics(self, predictions: Predictions) -> dict[str, Any]:
        truth, groups = predictions.targets[:, 0], predictions.groups
        predicted, low, high = predictions.outputs.T
        has_interval = ~np.isnan(high - low)  # Another model's predictions may have none.
        is_covered = (low <= truth) & (truth <= high)
        return self.compute_summary_metrics(predictions) | {
            "coverage": estimate_proportion(is_covered, groups, has_interval).score,
            "interval_width": float(np.nanmean(high - low)) if has_interval.any() else None,
            "error_sd": float((predicted - truth).std()),
            "median_baseline": estimate_mean_loss(abs(truth - np.median(truth)), groups).score,
            "target": self.names[0],
        }

    def compute_summary_metrics(self, predictions: Predictions) -> dict[str, Any]:
        truth, predicted = predictions.targets[:, 0], predictions.outputs[:, 0]
        errors, groups = predicted - truth, predictions.groups
        return {
            "mae": self.estimate_main_score(predictions).score,
            "rmse": estimate_mean_loss(np.square(errors), groups).apply_monotonic(math.sqrt).score,
            "r2": estimate_r_squared(truth, predicted, groups).score,
            "bias": estimate_mean(errors, groups).score,
        }

    def estimate_main_score(self, predictions: Predictions) -> Estimate:
        return estimate_mean_loss(self.compute_errors(predictions), predictions.groups)

    def get_ranking_key(self, metrics: dict[str, Any]) -> tuple[float, ...]:
        return -metrics["mae"]["value"], -metrics["rmse"]["value"]

    def get_metric_arguments(self, predictions: Predictions) -> tuple[np.ndarray, ...]:
        return predictions.targets[:, 0], predictions.outputs[:, 0], predictions.outputs[:, 0]

    def compute_errors(self, predictions: Predictions) -> np.ndarray:
        outputs, targets = predictions.outputs[:, 0], predictions.targets[:, 0]
        return abs(outputs - targets)

    def flag_suspect_labels(self, predictions: Predictions) -> np.ndarray:
        """Flag the errors that exceed the full width of the 90% interval."""
        _, low, high = predictions.outputs.T
        return self.compute_errors(predictions) > high - low


@dataclass
class Regression(Task):
    """The targets have one column. The outputs are the prediction and its 90% interval."""

    kind = "regression"
    target_type = "continuous"
    skill_score = "r2"
    chance_level = 0.0
    evidence_unit = "the prediction"
    calibrator = ConformalInterval
    labels_class = RegressionLabelEncoder
    strata_class = RegressionStratifier
    formatter_class = RegressionFormatter
    metrics_class = RegressionMetrics

    @classmethod
    def from_labels(cls, sources: Sequence[Labels]) -> Self:
        return cls(sources[0].names)

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, Any]) -> Self:
        return cls([metrics["target"]])

    def to_y(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, 0]

    def build_objective(self, targets: np.ndarray, balance: bool) -> "Objective":
        from xrayfuse.tasks.objectives import Huber

        return Huber(targets)

    def compute_tuning_loss(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        return float(np.square(outputs[:, :1] - targets).mean())
