"""Multiclass classification: one class for each image."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from scipy.special import softmax

from xrayfuse.errors import XrayfuseError
from xrayfuse.matching import get_spelling_key, match_spellings, parse_numbers, sort_naturally
from xrayfuse.stats.intervals import Estimate, estimate_proportion
from xrayfuse.stats.losses import estimate_mean_loss
from xrayfuse.stats.paired import run_sign_flip_test
from xrayfuse.tasks import binary
from xrayfuse.tasks.base import (
    DecisionRule,
    LabelEncoder,
    Metrics,
    OutputFormatter,
    Predictions,
    Stratifier,
    Task,
)
from xrayfuse.tasks.binary import Estimates
from xrayfuse.tasks.calibration import Calibration
from xrayfuse.tasks.classes import read_classes
from xrayfuse.tasks.labels import NO_SUCH_CLASS, LabelCells, LabelRules, Labels
from xrayfuse.tasks.thresholds import OperatingPoint

if TYPE_CHECKING:
    from torch import Tensor

    from xrayfuse.tasks.objectives import Objective

# Patterns for the negative class, by priority: of 'Normal' and 'other', 'Normal' is negative.
NEGATIVE_PATTERNS = (
    "False|normal|negative|neg|healthy|controls?|none|absent|no findings?",
    "others?|rest|(no|not|non) .+",
)
# With more distinct integer (or decimal) labels than this, the target is probably continuous.
MAX_INTEGER_CLASSES, MAX_DECIMAL_CLASSES = 15, 8
# `sample_rows` undersamples each class to the size of the smallest, but never below this.
MIN_CLASS_SAMPLE = 100


class MulticlassLabelEncoder(LabelEncoder["Multiclass"]):
    @staticmethod
    def read_labels(cells: LabelCells, rules: LabelRules) -> Labels:
        return read_classes(cells, rules)

    def align_labels(self, labels: Labels) -> Labels:
        labels = self.rename_positive(labels)
        text = labels.text.map(match_spellings(labels.text.unique(), self.names))
        labels = replace(labels, text=text)
        for name in set(text.unique()) - set(self.names):
            reason = f"{NO_SUCH_CLASS} '{name}'"
            labels = labels.exclude_rows(labels.text == name, reason, "other_class")
        return labels

    def rename_positive(self, labels: Labels) -> Labels:
        """Rename a binary source's classes, since each source may name the finding differently."""
        if labels.positive is None or not self.task.positive or self.task.is_positive_guessed:
            return labels
        positive = match_spellings([labels.positive], self.names)[labels.positive]
        positive = positive if positive in self.names else self.task.positive
        negative = next(name for name in self.names if name != positive)
        text = (labels.text == labels.positive).map({True: positive, False: negative})
        return replace(labels, text=text)

    def encode_targets(self, text: pd.Series) -> np.ndarray:
        indices = pd.Index(self.names).get_indexer(text)[:, None]
        return np.where(indices < 0, np.nan, indices == np.arange(len(self.names))).astype("f4")

    def validate_targets(self, targets: np.ndarray, is_task_given: bool) -> None:
        if len(self.names) < 2:
            raise XrayfuseError(f"two classes are needed, but every image is '{self.names[0]}'")
        numbers = parse_numbers(pd.Series(self.names))
        are_integers = (numbers.dropna() % 1 == 0).all()
        max_count = MAX_INTEGER_CLASSES if are_integers else MAX_DECIMAL_CLASSES
        if not is_task_given and numbers.count() > max(max_count, 0.8 * len(numbers)):
            raise XrayfuseError(
                f"the labels are {numbers.count()} different numbers. To predict a number, pass "
                "--task regression. If each is a class, pass --task multiclass"
            )

    def aggregate_patient_targets(self, targets: np.ndarray, patients: np.ndarray) -> np.ndarray:
        """A patient is positive if any image is. Without a known positive class, use the mode."""
        counts = pd.DataFrame(targets).groupby(patients).sum().to_numpy(copy=True)
        if self.task.positive and not self.task.is_positive_guessed:
            k = self.task.positive_index
            counts[counts[:, k] > 0, 1 - k] = 0
        first = pd.DataFrame(targets).groupby(patients).first().to_numpy()
        return np.eye(len(self.names), dtype=np.float32)[(counts + first / 2).argmax(axis=1)]


class MulticlassStratifier(Stratifier["Multiclass"]):
    def build_masks(self, targets: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(targets == 1, columns=self.names)

    def build_required_masks(self, targets: np.ndarray) -> pd.DataFrame:
        return self.build_masks(targets).rename(columns="class '{}'".format)

    def sample_rows(
        self, targets: np.ndarray, rows: np.ndarray, max_count: int, seed: int = 0
    ) -> np.ndarray:
        """Balance the classes; otherwise a control predicts the majority and misses shortcuts."""
        shuffled = pd.Series(np.random.default_rng(seed).permutation(rows))
        by_class = shuffled.groupby(self.task.to_y(targets[shuffled]))
        class_size = max(by_class.size().min(), MIN_CLASS_SAMPLE)
        return np.sort(by_class.head(np.clip(max_count // len(self.names), 1, class_size)))


class MulticlassDecisionRule(DecisionRule["Multiclass"]):
    @property
    def needs_score_quantiles(self) -> bool:
        return bool(self.task.goal)

    def fit_thresholds(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        thresholds = super().fit_thresholds(outputs, targets)
        if self.task.goal:
            k, point = self.task.positive_index, OperatingPoint.parse(self.task.goal)
            thresholds[k] = point.find_threshold(targets[:, k], outputs[:, k])
        return thresholds

    def apply_thresholds(self, outputs: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """Predict by the positive class's threshold if there is one, else by the argmax."""
        classes = outputs.argmax(axis=-1)
        if not np.isnan(thresholds).all():
            k = self.task.positive_index
            is_positive = outputs[..., k] >= thresholds[..., k]
            classes = np.where(is_positive, k, 1 - k)
        return np.eye(len(self.names), dtype=bool)[classes]

    def select_explanation_targets(self, outputs: np.ndarray, thresholds: np.ndarray) -> list[int]:
        return [int(self.apply_thresholds(outputs, thresholds).argmax())]


class MulticlassFormatter(OutputFormatter["Multiclass"]):
    def build_table(self, outputs: np.ndarray, thresholds: np.ndarray) -> pd.DataFrame:
        is_predicted = self.task.decisions.apply_thresholds(outputs, thresholds)
        classes = np.array(self.names)[is_predicted.argmax(axis=1)]
        table = super().build_table(outputs, thresholds)
        is_missing = np.isnan(outputs[:, 0])
        table.insert(0, "prediction", np.where(is_missing, "", classes))
        if self.task.goal:
            table["threshold"] = thresholds[:, self.task.positive_index]
        return table

    def read_thresholds(self, table: pd.DataFrame) -> np.ndarray:
        thresholds = np.full((len(table), len(self.names)), np.nan)
        if self.task.goal:
            thresholds[:, self.task.positive_index] = table["threshold"]
        return thresholds

    def format_caption(
        self, outputs: np.ndarray, thresholds: np.ndarray, target: int | None = None
    ) -> str:
        if target is None:
            target = int(self.task.decisions.apply_thresholds(outputs, thresholds).argmax())
        if not self.task.goal:
            return f"{self.names[target]} {outputs[target]:.1%}"
        k = self.task.positive_index
        prefix = "" if target == k else f"{self.task.positive} "
        return f"{self.names[target]} ({prefix}{outputs[k]:.1%}, threshold {thresholds[k]:.1%})"


class MulticlassMetrics(Metrics["Multiclass"]):
    control_scores = ("auroc", "accuracy", "balanced_accuracy")

    @property
    def main_score(self) -> str:
        return "auroc" if self.task.positive else "accuracy"

    @property
    def auroc_names(self) -> list[str]:
        return [self.task.positive] if self.task.positive else self.names

    def compute_all_metrics(self, predictions: Predictions) -> dict[str, Any]:
        targets, outputs, thresholds, groups, _ = vars(predictions).values()
        columns, y = self._estimate_per_class(predictions, binary.MEASURES), self.task.to_y(targets)
        present, main = self._select_columns(columns, targets)
        estimates = self._estimate_overall(predictions, columns)
        for measure in ("precision", "recall", "specificity", "f1"):
            estimates[f"macro_{measure}"] = binary.compute_macro_average(present, measure, groups)
        for measure in ("average_precision", "specificity_at_90_sensitivity", "calibration_slope"):
            estimates[measure] = binary.compute_macro_average(main, measure, groups)
        # As in scikit-learn: the sum over the classes, or the positive class's in a binary task.
        errors = np.square(outputs - targets).sum(axis=1)
        estimates["brier"] = (
            main[0]["brier"] if self.task.positive else estimate_mean_loss(errors, groups, 2)
        )
        estimates["majority_baseline"] = estimate_proportion(y == np.bincount(y).argmax(), groups)

        is_predicted = self.apply_thresholds(predictions)
        counts = self.task.strata.count_images(targets)
        metrics = binary.to_scores(estimates) | {
            "log_loss": self.task.compute_tuning_loss(outputs, targets),
            "per_class": {
                name: binary.to_scores(column) | {"n": count}
                for (name, count), column in zip(counts.items(), columns, strict=True)
            },
            "classes": self.names,
            "positive": self.task.positive,
            "confusion_matrix": (targets.T.astype(int) @ is_predicted).tolist(),
        }
        if self.task.goal:
            metrics["operating_point"] = {
                **{"goal": self.task.goal, "positive": self.task.positive},
                **binary.summarize_thresholds(thresholds[:, self.task.positive_index]),
                **binary.get_operating_point(main[0]),
            }
        return metrics

    def compute_summary_metrics(self, predictions: Predictions) -> dict[str, Any]:
        columns = self._estimate_per_class(predictions, binary.SUMMARY_MEASURES)
        counts = self.task.strata.count_images(predictions.targets)
        return binary.to_scores(self._estimate_overall(predictions, columns)) | {"counts": counts}

    def estimate_main_score(self, predictions: Predictions) -> Estimate:
        columns = self._estimate_per_class(predictions, binary.SUMMARY_MEASURES)
        return self._estimate_overall(predictions, columns)[self.main_score]

    def compute_paired_p_value(self, first: Predictions, second: Predictions) -> float:
        if self.task.positive:
            return super().compute_paired_p_value(first, second)
        return run_sign_flip_test(self._is_correct(first), self._is_correct(second), first.groups)

    def get_metric_arguments(self, predictions: Predictions) -> tuple[np.ndarray, ...]:
        """In a binary task the positive class is 1. Otherwise a class is its index in `names`."""
        targets, outputs = predictions.targets, predictions.outputs
        is_predicted = self.apply_thresholds(predictions)
        if not self.task.positive:
            return self.task.to_y(targets), is_predicted.argmax(axis=1), outputs
        k = self.task.positive_index
        return targets[:, k].astype(int), is_predicted[:, k].astype(int), outputs[:, k]

    def get_baselines(self) -> dict[str, float]:
        return {"chance": 1 / len(self.names)}

    def compute_errors(self, predictions: Predictions) -> np.ndarray:
        return ~self._is_correct(predictions) * (1 - predictions.outputs[predictions.targets == 1])

    def flag_suspect_labels(self, predictions: Predictions) -> np.ndarray:
        return binary.is_label_improbable(predictions.outputs, predictions.targets == 1).any(axis=1)

    def _is_correct(self, predictions: Predictions) -> np.ndarray:
        predicted = self.apply_thresholds(predictions).argmax(axis=1)
        return predicted == self.task.to_y(predictions.targets)

    def _estimate_per_class(
        self, predictions: Predictions, measures: Sequence[str]
    ) -> list[Estimates]:
        targets, outputs, groups = predictions.targets, predictions.outputs, predictions.groups
        is_predicted, rankings = self.apply_thresholds(predictions), predictions.get_rankings()
        columns = [
            binary.compute_one_vs_rest(
                targets[:, k], outputs[:, k], is_predicted[:, k], groups, measures, rankings[:, k]
            )
            for k in range(targets.shape[1])
        ]
        if self.task.positive:  # Equal for both classes, except for rounding errors.
            k = self.task.positive_index
            for measure in {"auroc", "brier", "calibration_slope"}.intersection(measures):
                columns[1 - k][measure] = columns[k][measure]
        return columns

    def _select_columns(
        self, columns: list[Estimates], targets: np.ndarray
    ) -> tuple[list[Estimates], list[Estimates]]:
        """Return the columns of the classes in `targets`, and those that the AUROC averages."""
        present = [columns[k] for k in np.flatnonzero(targets.any(axis=0))]
        return present, [columns[self.task.positive_index]] if self.task.positive else present

    def _estimate_overall(self, predictions: Predictions, columns: list[Estimates]) -> Estimates:
        groups = predictions.groups
        present, main = self._select_columns(columns, predictions.targets)
        return {
            "accuracy": estimate_proportion(self._is_correct(predictions), groups),
            "balanced_accuracy": binary.compute_macro_average(present, "recall", groups),
            "auroc": binary.compute_macro_average(main, "auroc", groups),
            "sensitivity": binary.compute_macro_average(main, "recall", groups),
            "specificity": binary.compute_macro_average(main, "specificity", groups),
        }


@dataclass
class Multiclass(Task):
    """The targets are one-hot.

    Attributes:
        positive: The positive class of a binary task, else None.
        is_positive_guessed: `positive` was chosen only because it is the rarer class.
        goal: The operating point that the threshold on `positive` aims at.
    """

    positive: str | None = None
    is_positive_guessed: bool = False
    goal: str | None = None

    kind = "multiclass"
    target_type = "multiclass"
    calibrator = Calibration
    labels_class = MulticlassLabelEncoder
    strata_class = MulticlassStratifier
    decisions_class = MulticlassDecisionRule
    formatter_class = MulticlassFormatter
    metrics_class = MulticlassMetrics

    @classmethod
    def from_labels(cls, sources: Sequence[Labels]) -> Self:
        positives = (labels.positive for labels in sources if labels.positive is not None)
        if positive := next(positives, None):
            encoder = MulticlassLabelEncoder(cls([positive, f"not {positive}"], positive))
            sources = list(map(encoder.rename_positive, sources))
        names: list[str] = []
        for labels in sources:
            names += match_spellings(labels.text.unique(), names).values()
        counts = pd.concat([labels.text for labels in sources]).value_counts()
        return cls.from_classes(sort_naturally(names), positive, counts)

    @classmethod
    def from_classes(
        cls, names: list[str], positive: str | None = None, counts: pd.Series | None = None
    ) -> Self:
        """Of two classes, the positive is `positive`, else the non-normal one, else the rarer."""
        if len(names) != 2:
            return cls(names)
        if positive in names:
            return cls(names, positive)
        for pattern in NEGATIVE_PATTERNS:
            others = [name for name in names if not re.fullmatch(pattern, get_spelling_key(name))]
            if len(others) == 1:
                return cls(names, others[0])
        rarer = min(reversed(names), key=lambda name: 0 if counts is None else counts.get(name, 0))
        return cls(names, rarer, is_positive_guessed=True)

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, Any]) -> Self:
        point = metrics.get("operating_point") or {}
        task = cls.from_classes(metrics["classes"], metrics.get("positive", point.get("positive")))
        return replace(task, goal=point.get("goal"))

    def restrict_to_targets(self, targets: np.ndarray) -> Self:
        counts = pd.Series(self.strata.count_images(targets))
        positive = None if self.is_positive_guessed else self.positive
        return self.from_classes(counts.index[counts > 0].tolist(), positive, counts)

    def to_y(self, targets: np.ndarray) -> np.ndarray:
        return targets.argmax(axis=1)

    def build_objective(self, targets: np.ndarray, balance: bool) -> "Objective":
        from xrayfuse.tasks.objectives import CrossEntropy

        return CrossEntropy(targets.sum(axis=0).tolist(), balance)

    def apply_link_function(self, scores: np.ndarray) -> np.ndarray:
        return softmax(scores.astype(float), axis=1)

    def balance_outputs(self, outputs: np.ndarray, priors: np.ndarray) -> np.ndarray:
        odds = outputs / priors.clip(min=1e-12)
        return odds / odds.sum(axis=1, keepdims=True)

    def compute_tuning_loss(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        return float(-np.log(outputs[targets == 1].clip(min=1e-12)).mean())

    def with_goal(self, goal: str | None) -> Self:
        point = goal and str(OperatingPoint.parse(goal))
        if goal and (self.positive is None or self.is_positive_guessed):
            raise XrayfuseError(
                f"--threshold needs to know which of {', '.join(self.names)} is the positive "
                "class. Name it with --data.positive"
            )
        return replace(self, goal=point)

    def compute_evidence(self, logits: "Tensor", target: int) -> "Tensor":
        others = [index for index in range(logits.shape[1]) if index != target]
        return logits[:, target] - logits[:, others].logsumexp(dim=1)

    @property
    def positive_index(self) -> int:
        return self.names.index(str(self.positive))
