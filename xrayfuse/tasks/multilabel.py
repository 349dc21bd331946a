"""Multilabel classification: any number of findings for each image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit

from xrayfuse.console import print_note
from xrayfuse.errors import XrayfuseError, make_unknown_name_error
from xrayfuse.matching import format_truncated_list, match_spellings, matches_any, parse_rules
from xrayfuse.stats.intervals import Estimate
from xrayfuse.stats.ranking import compute_mean_auroc
from xrayfuse.tasks import binary, findings
from xrayfuse.tasks.base import (
    DecisionRule,
    LabelEncoder,
    Metrics,
    OutputFormatter,
    Predictions,
    Stratifier,
    Task,
)
from xrayfuse.tasks.calibration import FindingCalibration, has_enough_cases
from xrayfuse.tasks.findings import NO_FINDING
from xrayfuse.tasks.labels import NO_LABEL, LabelCells, LabelRules, Labels
from xrayfuse.tasks.thresholds import OperatingPoint, find_best_f1_threshold

if TYPE_CHECKING:
    from xrayfuse.tasks.objectives import Objective

# The minimum number of groups with a finding, and without it.
MIN_GROUPS = 5
MAX_CAPTION_FINDINGS = 3
METRIC_KEYS = {"recall": "sensitivity", "precision": "macro_precision", "f1": "macro_f1"}


class MultilabelLabelEncoder(LabelEncoder["Multilabel"]):
    @staticmethod
    def matches_label_format(cells: LabelCells, rules: LabelRules) -> bool:
        if rules.classes or rules.positive is not None:
            return False
        if cells.are_flags:
            return cells.columns.shape[1] > 1
        return findings.lists_findings(cells) or any("|" in label for label in cells.text.unique())

    @staticmethod
    def read_labels(cells: LabelCells, rules: LabelRules) -> Labels:
        matrix = findings.build_finding_matrix(cells, rules)
        merged: dict[str, list[str]] = {}
        has_other_findings = cells.has_other_findings
        positive = None if rules.positive is None else [str(rules.positive)]
        for rule_text in filter(None, [rules.classes, positive]):
            mapping = _resolve_class_rules(matrix.columns.tolist(), parse_rules(rule_text))
            has_other_findings |= bool(set(matrix.columns).difference(*mapping.values()))
            matrix = findings.merge_findings(matrix, partial(_merge_columns, mapping))
            merged |= {name: sources for name, sources in mapping.items() if sources != [name]}
        labelled = matrix[matrix.notna().any(axis=1) | matrix.empty]
        text = findings.format_findings(labelled).reindex(cells.files.index, fill_value="")
        labels = Labels(
            text,
            matrix.columns.tolist(),
            merged=merged,
            policies=findings.describe_policies(cells, rules),
            has_other_findings=has_other_findings,
        )
        return labels.exclude_rows(text == "", NO_LABEL)

    def align_labels(self, labels: Labels) -> Labels:
        """A finding that a source never mentions is unknown there, not absent."""
        names = list(match_spellings(labels.names, self.names).values())
        if not set(names) & set(self.names):
            raise XrayfuseError(
                f"it has the findings {format_truncated_list(names, 12) or 'none'}, but the model "
                f"knows {format_truncated_list(self.names, 20)}. --data.classes can rename findings"
            )
        if missing := format_truncated_list([name for name in self.names if name not in names], 20):
            print_note(f"These findings are not labelled there, and count as unknown: {missing}.")
        if extra := format_truncated_list([name for name in names if name not in self.names], 20):
            print_note(f"The model does not know these findings, so they are ignored: {extra}.")
        targets = findings.parse_findings(labels.text, labels.names)
        matrix = pd.DataFrame(targets, labels.text.index, names).reindex(columns=self.names)
        negative_label = findings.get_negative_label(labels.has_other_findings or bool(extra))
        text = findings.format_findings(matrix, negative_label)
        aligned = replace(labels, text=text, names=self.names)
        return aligned.exclude_rows(matrix.isna().all(axis=1), NO_LABEL)

    def encode_targets(self, text: pd.Series) -> np.ndarray:
        targets = findings.parse_findings(text, self.names)
        targets[(text == "").to_numpy()] = np.nan
        return targets

    def aggregate_patient_targets(self, targets: np.ndarray, patients: np.ndarray) -> np.ndarray:
        """A finding is present if it is in any image, and absent only if it is absent in all."""
        merged = findings.merge_findings(
            pd.DataFrame(targets), lambda ranks: ranks.groupby(patients).max()
        )
        return merged.to_numpy()


class MultilabelStratifier(Stratifier["Multilabel"]):
    def build_masks(self, targets: np.ndarray) -> pd.DataFrame:
        present = pd.DataFrame(targets == 1, columns=self.names)
        return present.assign(**{self.task.negative_label: ~present.any(axis=1)})


class MultilabelDecisionRule(DecisionRule["Multilabel"]):
    def fit_thresholds(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        goal = self.task.goal
        optimize = OperatingPoint.parse(goal).find_threshold if goal else find_best_f1_threshold
        thresholds = np.array(list(map(optimize, targets.T, outputs.T)))
        return np.where(np.isin(self.names, self.task.too_rare), np.nan, thresholds)

    def can_refit_thresholds(self, targets: np.ndarray) -> np.ndarray:
        return has_enough_cases(targets) & ~np.isin(self.names, self.task.too_rare)

    def apply_thresholds(self, outputs: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        return outputs >= thresholds

    def select_explanation_targets(self, outputs: np.ndarray, thresholds: np.ndarray) -> list[int]:
        """Return the predicted findings or, if there are none, the nearest to its threshold."""
        nearest = int(np.nan_to_num(outputs / thresholds).argmax())
        return np.flatnonzero(self.apply_thresholds(outputs, thresholds)).tolist() or [nearest]


class MultilabelFormatter(OutputFormatter["Multilabel"]):
    def build_table(self, outputs: np.ndarray, thresholds: np.ndarray) -> pd.DataFrame:
        is_predicted = self.task.decisions.apply_thresholds(outputs, thresholds)
        matrix = pd.DataFrame(is_predicted, columns=self.names)
        text = findings.format_findings(matrix, self.task.negative_label)
        columns = [
            text.mask(np.isnan(outputs[:, 0]), "").rename("prediction"),
            super().build_table(outputs, thresholds),
            pd.DataFrame(thresholds, columns=self.names).add_prefix("threshold_"),
        ]
        return pd.concat(columns, axis=1)

    def format_caption(
        self, outputs: np.ndarray, thresholds: np.ndarray, target: int | None = None
    ) -> str:
        def format_finding(k: int) -> str:
            is_too_rare = np.isnan(thresholds[k])
            rule = "too rare to predict" if is_too_rare else f"threshold {thresholds[k]:.0%}"
            name = self.names[k] if outputs[k] >= thresholds[k] else f"No {self.names[k]}"
            return f"{name} ({outputs[k]:.0%}, {rule})"

        if target is not None:
            return format_finding(target)
        captions = [format_finding(k) for k in np.argsort(-outputs) if outputs[k] >= thresholds[k]]
        return format_truncated_list(captions, MAX_CAPTION_FINDINGS) or self.task.negative_label


class MultilabelMetrics(Metrics["Multilabel"]):
    control_scores = ("auroc", "auroc_by_finding")

    @property
    def auroc_names(self) -> list[str]:
        return [name for name in self.names if name not in self.task.too_rare]

    def compute_all_metrics(self, predictions: Predictions) -> dict[str, Any]:
        targets, outputs, thresholds, groups, _ = vars(predictions).values()
        columns = self._estimate_per_finding(predictions, binary.MEASURES)
        means = {
            key: binary.compute_macro_average(columns.values(), key, groups)
            for key in binary.MEASURES
        }
        undefined = dict.fromkeys(binary.MEASURES, Estimate())
        metrics = {METRIC_KEYS.get(key, key): mean.score for key, mean in means.items()} | {
            "log_loss": _compute_log_loss(outputs, targets),
            "per_class": {
                name: binary.to_scores(columns.get(name, undefined))
                | binary.summarize_thresholds(thresholds[:, k])
                | {
                    "n": int((targets[:, k] == 1).sum()),
                    "unknown": int(np.isnan(targets[:, k]).sum()),
                }
                for k, name in enumerate(self.names)
            },
            "classes": self.names,
            "negative_label": self.task.negative_label,
            "too_rare": [name for name in self.names if name not in columns],
        }
        if self.task.goal:
            achieved = binary.get_operating_point(means)
            metrics["operating_point"] = {"goal": self.task.goal, **achieved}
        return metrics

    def compute_summary_metrics(self, predictions: Predictions) -> dict[str, Any]:
        columns = self._estimate_per_finding(predictions, binary.SUMMARY_MEASURES)
        metrics: dict[str, Any] = {}
        by_finding = {}
        for measure in binary.SUMMARY_MEASURES:
            key = METRIC_KEYS.get(measure, measure)
            mean = binary.compute_macro_average(columns.values(), measure, predictions.groups)
            metrics[key] = mean.score
            by_finding[f"{key}_by_finding"] = {
                name: columns[name][measure].score for name in columns
            }
        return metrics | by_finding | {"counts": self.task.strata.count_images(predictions.targets)}

    def estimate_main_score(self, predictions: Predictions) -> Estimate:
        columns = self._estimate_per_finding(predictions, ["auroc"])
        return binary.compute_macro_average(columns.values(), "auroc", predictions.groups)

    def get_metric_arguments(self, predictions: Predictions) -> tuple[np.ndarray, ...]:
        """Return matrices of shape (N, K). An unknown label is NaN."""
        is_predicted = self.apply_thresholds(predictions)
        return predictions.targets, is_predicted.astype(int), predictions.outputs

    def compute_errors(self, predictions: Predictions) -> np.ndarray:
        targets, outputs, thresholds, *_ = vars(predictions).values()
        is_wrong = self.apply_thresholds(predictions) != (targets == 1)
        return np.nan_to_num(is_wrong * abs(outputs - thresholds) + 0 * targets).max(axis=1)

    def flag_suspect_labels(self, predictions: Predictions) -> np.ndarray:
        targets, outputs = predictions.targets, predictions.outputs
        is_suspect = binary.is_label_improbable(outputs, targets == 1)
        return (is_suspect | binary.is_label_improbable(1 - outputs, targets == 0)).any(axis=1)

    def _estimate_per_finding(
        self, predictions: Predictions, measures: Sequence[str]
    ) -> dict[str, binary.Estimates]:
        """Return the estimates of each finding that has both cases and controls."""
        targets, outputs, groups = predictions.targets, predictions.outputs, predictions.groups
        is_predicted, rankings = self.apply_thresholds(predictions), predictions.get_rankings()
        return {
            name: binary.compute_one_vs_rest(
                targets[:, k], outputs[:, k], is_predicted[:, k], groups, measures, rankings[:, k]
            )
            for k, name in enumerate(self.names)
            if name not in self.task.too_rare
            and (targets[:, k] == 1).any()
            and (targets[:, k] == 0).any()
        }


@dataclass
class Multilabel(Task):
    """The targets are 1 for present, 0 for absent and NaN for unknown.

    Attributes:
        too_rare: Findings that get a probability, but are never predicted or scored.
        goal: The operating point of every finding's threshold. By default, its best F1.
        negative_label: The label and the prediction of an image with none of the findings.
    """

    too_rare: list[str] = field(default_factory=list)
    goal: str | None = None
    negative_label: str = NO_FINDING

    kind = "multilabel"
    target_type = "multilabel-indicator"
    is_multilabel = True
    calibrator = FindingCalibration
    labels_class = MultilabelLabelEncoder
    strata_class = MultilabelStratifier
    decisions_class = MultilabelDecisionRule
    formatter_class = MultilabelFormatter
    metrics_class = MultilabelMetrics

    @classmethod
    def from_labels(cls, sources: Sequence[Labels]) -> Self:
        names: dict[str, None] = {}
        for labels in sources:
            names |= dict.fromkeys(match_spellings(labels.names, names).values())
        has_other_findings = any(labels.has_other_findings for labels in sources)
        return cls(list(names), negative_label=findings.get_negative_label(has_other_findings))

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, Any]) -> Self:
        goal = metrics.get("operating_point", {}).get("goal")
        negative_label = metrics.get("negative_label", NO_FINDING)
        return cls(metrics["classes"], metrics["too_rare"], goal, negative_label)

    def fit_to_targets(self, targets: np.ndarray, groups: np.ndarray) -> Self:
        too_rare = [
            name
            for name, truth in zip(self.names, targets.T, strict=True)
            if min(len(np.unique(groups[truth == value])) for value in (0, 1)) < MIN_GROUPS
        ]
        requirement = f"{MIN_GROUPS} patients or distinct images with it, and as many without"
        if too_rare == self.names:
            raise XrayfuseError(f"no finding can be learnt: one needs {requirement}")
        if too_rare:
            names = format_truncated_list(too_rare, 20)
            print_note(f"Too rare to learn or score: {names}. A finding needs {requirement}.")
        return replace(self, too_rare=too_rare)

    def build_objective(self, targets: np.ndarray, balance: bool) -> "Objective":
        from xrayfuse.tasks.objectives import BinaryCrossEntropy

        scored_columns = [self.names.index(name) for name in self.metrics.auroc_names]
        return BinaryCrossEntropy(targets, balance, scored_columns)

    def apply_link_function(self, scores: np.ndarray) -> np.ndarray:
        return expit(scores.astype(float))

    def compute_tuning_loss(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        """Return 1 − AUROC. Log loss, which is insensitive to rare findings, only breaks ties."""
        is_scored = ~np.isin(self.names, self.too_rare)
        auroc = compute_mean_auroc(targets[:, is_scored], outputs[:, is_scored])
        return 1 - auroc + 1e-3 * _compute_log_loss(outputs, targets)

    def with_goal(self, goal: str | None) -> Self:
        return replace(self, goal=goal and str(OperatingPoint.parse(goal)))


def _compute_log_loss(outputs: np.ndarray, targets: np.ndarray) -> float:
    likelihoods = np.where(targets == 1, outputs, 1 - outputs)[~np.isnan(targets)]
    return float(-np.log(likelihoods.clip(min=1e-12)).mean())


def _merge_columns(mapping: dict[str, list[str]], ranks: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame({name: ranks[sources].max(axis=1) for name, sources in mapping.items()})


def _resolve_class_rules(names: list[str], rules: dict[str, list[str]]) -> dict[str, list[str]]:
    """Keep, rename and merge findings. A bare `*` keeps all others under their own names."""
    mapping = {
        name: [
            finding for finding in names if matches_any(finding, set(patterns) - {"*"} or [name])
        ]
        for name, patterns in rules.items()
        if name != "*" and not findings.is_no_finding(name)
    }
    unmatched = [name for name in names if not any(name in sources for sources in mapping.values())]
    mapping = {
        name: sources + unmatched if "*" in rules[name] else sources
        for name, sources in mapping.items()
    }
    mapping |= {name: [name] for name in unmatched if "*" in rules}
    if not any(mapping.values()):
        raise make_unknown_name_error("finding", next(iter(rules)), names)
    for name, sources in mapping.items():
        if sources != [name]:
            names_text = format_truncated_list(sources, 12) or "nothing in this table"
            print_note(f"Finding '{name}' comes from {names_text}.")
    return {name: sources for name, sources in mapping.items() if sources}
