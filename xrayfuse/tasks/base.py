"""`Task`, and the interfaces of its five components.

Targets have shape (N, K), with NaN for unknown. Outputs are probabilities (N, K), or whatever else
the task's calibrator returns. Thresholds have the targets' shape, with NaN where none applies.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd

from xrayfuse.errors import XrayfuseError
from xrayfuse.stats.intervals import Estimate
from xrayfuse.stats.paired import run_paired_t_test
from xrayfuse.tasks.calibration import Calibrator
from xrayfuse.tasks.labels import LabelCells, LabelRules, Labels

if TYPE_CHECKING:
    from torch import Tensor

    from xrayfuse.tasks.objectives import Objective

# The type of an estimator's `y`, as scikit-learn's `type_of_target` names it.
TargetType = Literal["multiclass", "multilabel-indicator", "continuous"]


@dataclass(frozen=True)
class Predictions:
    """One row per image. `thresholds` are those of the model that scored the image.

    Attributes:
        rankings: What orders the images for the ranking scores, if `outputs` do not. Outputs that
            are pooled from several calibrations of one model are in a worse order than its own.
    """

    targets: np.ndarray
    outputs: np.ndarray
    thresholds: np.ndarray
    groups: np.ndarray
    rankings: np.ndarray | None = None

    def get_rankings(self) -> np.ndarray:
        return self.outputs if self.rankings is None else self.rankings

    def select_rows(self, rows: np.ndarray) -> Self:
        return type(self)(*(array[rows] for array in vars(self).values() if array is not None))


class Component[T: Task]:
    """One job of a task. It has no state but the task's fields."""

    def __init__(self, task: T) -> None:
        self.task, self.names = task, task.names


class LabelEncoder[T: Task](Component[T]):
    """Parses a source's labels, and encodes them as targets."""

    dtype: ClassVar[type] = str

    @staticmethod
    def matches_label_format(cells: LabelCells, rules: LabelRules) -> bool:
        """Whether the table's format implies this task, if `--task` is not given."""
        return False

    @staticmethod
    def read_labels(cells: LabelCells, rules: LabelRules) -> Labels:
        raise NotImplementedError

    def align_labels(self, labels: Labels) -> Labels:
        """Map `labels` to the task's names, and exclude the rows that match none."""
        raise NotImplementedError

    def encode_targets(self, text: pd.Series) -> np.ndarray:
        """Return the targets of aligned labels. An empty label is unknown."""
        raise NotImplementedError

    def validate_targets(self, targets: np.ndarray, is_task_given: bool) -> None:
        """Reject constant targets and, unless `is_task_given`, those that suggest another task."""

    def aggregate_patient_targets(self, targets: np.ndarray, patients: np.ndarray) -> np.ndarray:
        """Return one row per patient, sorted by patient index."""
        raise NotImplementedError


class Stratifier[T: Task](Component[T]):
    """Defines the strata that splits and samples balance."""

    def build_masks(self, targets: np.ndarray) -> pd.DataFrame:
        """Return a bool column for each stratum."""
        raise NotImplementedError

    def build_required_masks(self, targets: np.ndarray) -> pd.DataFrame:
        """Return a bool column for each stratum that every training set must contain."""
        return pd.DataFrame({"the data set": np.ones(len(targets), bool)})

    def count_images(self, targets: np.ndarray) -> dict[str, int]:
        return {name: int(mask.sum()) for name, mask in self.build_masks(targets).items()}

    def count_labelled_images(self, targets: np.ndarray) -> dict[str, int]:
        """Return `count_images` without the targets that are unknown in every row."""
        unlabelled = self.list_unlabelled_targets(targets)
        counts = self.count_images(targets)
        return {name: count for name, count in counts.items() if name not in unlabelled}

    def list_unlabelled_targets(self, targets: np.ndarray) -> list[str]:
        return list(compress(self.names, np.isnan(targets).all(axis=0)))

    def sample_rows(
        self, targets: np.ndarray, rows: np.ndarray, max_count: int, seed: int = 0
    ) -> np.ndarray:
        return np.sort(np.random.default_rng(seed).permutation(rows)[:max_count])


class DecisionRule[T: Task](Component[T]):
    """Fits and applies thresholds. By default there are none."""

    @property
    def needs_score_quantiles(self) -> bool:
        """Whether thresholds or intervals depend on the tails of the held-out scores."""
        return True

    def fit_thresholds(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return thresholds of shape (K,), from held-out `outputs`."""
        return np.full(len(self.names), np.nan)

    def can_refit_thresholds(self, targets: np.ndarray) -> np.ndarray:
        """Return a mask (K,) of the targets with enough cases to refit their threshold."""
        return np.ones(len(self.names), bool)

    def apply_thresholds(self, outputs: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """Return a mask (N, K) of the predicted classes or findings."""
        raise NotImplementedError

    def select_explanation_targets(self, outputs: np.ndarray, thresholds: np.ndarray) -> list[int]:
        """Return the indices of the targets to explain, for one image."""
        return [0]


class OutputFormatter[T: Task](Component[T]):
    """Converts outputs to prediction tables and captions."""

    @property
    def output_columns(self) -> list[str]:
        return [f"p_{name}" for name in self.names]

    @property
    def ranking_columns(self) -> list[str]:
        return [f"ranking_{name}" for name in self.names]

    def build_table(self, outputs: np.ndarray, thresholds: np.ndarray) -> pd.DataFrame:
        """Return the columns of a prediction file. An unreadable image has NaN `outputs`."""
        return pd.DataFrame(outputs, columns=self.output_columns)

    def read_thresholds(self, table: pd.DataFrame) -> np.ndarray:
        """Return the thresholds (N, K) that `build_table` wrote to `table`."""
        return table.reindex(columns=[f"threshold_{name}" for name in self.names]).to_numpy(float)

    def format_caption(
        self, outputs: np.ndarray, thresholds: np.ndarray, target: int | None = None
    ) -> str:
        """Describe one image's prediction, or only that for the index `target`."""
        raise NotImplementedError

    def get_probabilities(self, outputs: np.ndarray) -> dict[str, float]:
        """Return one image's probabilities by name."""
        return dict(zip(self.names, outputs.tolist(), strict=True))


class Metrics[T: Task](Component[T]):
    """Scores predictions, and compares models.

    Attributes:
        control_scores: The summary metrics that are meaningful without calibration.
    """

    control_scores: ClassVar[tuple[str, ...]]

    @property
    def main_score(self) -> str:
        """The name of the metric that ranks models."""
        return self.task.skill_score

    @property
    def auroc_names(self) -> list[str]:
        """The classes or findings that the AUROC is averaged over."""
        return []

    def compute_all_metrics(self, predictions: Predictions) -> dict[str, Any]:
        """Return every metric, in the layout of `metrics.json`."""
        raise NotImplementedError

    def compute_summary_metrics(self, predictions: Predictions) -> dict[str, Any]:
        """Return the metrics that are reported for a subgroup, a site or a control."""
        raise NotImplementedError

    def estimate_main_score(self, predictions: Predictions) -> Estimate:
        raise NotImplementedError

    def compute_paired_p_value(self, first: Predictions, second: Predictions) -> float:
        """Test the difference in the main score of two models on the same images."""
        first_estimate, second_estimate = map(self.estimate_main_score, (first, second))
        return run_paired_t_test(first_estimate, second_estimate, first.groups)

    def get_ranking_key(self, metrics: dict[str, Any]) -> tuple[float, ...]:
        """Return a sort key that is higher for a better model."""
        return metrics[self.main_score]["value"] or 0, -metrics["log_loss"]

    def get_metric_arguments(self, predictions: Predictions) -> tuple[np.ndarray, ...]:
        """Return `y_true`, `y_pred` and `y_score` for a scikit-learn metric."""
        raise NotImplementedError

    def get_baselines(self) -> dict[str, float]:
        """Return the chance levels that depend on the data."""
        return {}

    def apply_thresholds(self, predictions: Predictions) -> np.ndarray:
        return self.task.decisions.apply_thresholds(predictions.outputs, predictions.thresholds)

    def compute_errors(self, predictions: Predictions) -> np.ndarray:
        """Return the size of each image's error, or 0 for a correct prediction."""
        raise NotImplementedError

    def flag_suspect_labels(self, predictions: Predictions) -> np.ndarray:
        """Return a mask (N,) of the labels that the predictions strongly contradict."""
        raise NotImplementedError


@dataclass
class Task:
    """A kind of target: the fields that a model saves, the fitting hooks and five components.

    Attributes:
        names: The names of the K target columns.
        target_type: The type of the `y` that `to_y` returns.
        skill_score: The metric that compares a model with its controls and with `chance_level`.
        evidence_unit: The unit of `compute_evidence`.
    """

    names: list[str]

    kind: ClassVar[str]
    target_type: ClassVar[TargetType]
    is_multilabel: ClassVar[bool] = False
    skill_score: ClassVar[str] = "auroc"
    chance_level: ClassVar[float] = 0.5
    evidence_unit: ClassVar[str] = "log-odds"
    calibrator: ClassVar[type[Calibrator]]
    labels_class: ClassVar[type[LabelEncoder]]
    strata_class: ClassVar[type[Stratifier]]
    decisions_class: ClassVar[type[DecisionRule]] = DecisionRule
    formatter_class: ClassVar[type[OutputFormatter]]
    metrics_class: ClassVar[type[Metrics]]

    def __post_init__(self) -> None:
        self.labels = self.labels_class(self)
        self.strata = self.strata_class(self)
        self.decisions = self.decisions_class(self)
        self.formatter = self.formatter_class(self)
        self.metrics = self.metrics_class(self)

    @classmethod
    def from_labels(cls, sources: Sequence[Labels]) -> Self:
        """Create the task from the labels of all training sources."""
        raise NotImplementedError

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, Any]) -> Self:
        """Recreate the task from the result of `Metrics.compute_all_metrics`."""
        raise NotImplementedError

    def with_goal(self, goal: str | None) -> Self:
        """Return a copy whose thresholds aim at an operating point such as `sensitivity=0.9`."""
        if goal:
            raise XrayfuseError(f"--threshold does not apply to a {self.kind} task")
        return self

    def fit_to_targets(self, targets: np.ndarray, groups: np.ndarray) -> Self:
        """Return a copy with the fields that depend on each target's prevalence."""
        return self

    def restrict_to_targets(self, targets: np.ndarray) -> Self:
        """Return a copy without the classes that are absent from `targets`."""
        return self

    def to_y(self, targets: np.ndarray) -> np.ndarray:
        """Convert `targets` to the `y` of estimators and losses."""
        return targets

    def build_objective(self, targets: np.ndarray, balance: bool) -> "Objective":
        """Return the loss for training a network on `targets`."""
        raise NotImplementedError

    def apply_link_function(self, scores: np.ndarray) -> np.ndarray:
        """Convert a head's `scores` to uncalibrated outputs."""
        return scores

    def balance_outputs(self, outputs: np.ndarray, priors: np.ndarray) -> np.ndarray:
        """Correct `outputs` for class imbalance. `priors` is the mean of the training targets."""
        return outputs

    def compute_tuning_loss(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        raise NotImplementedError

    def compute_evidence(self, logits: "Tensor", target: int) -> "Tensor":
        """Return the quantity that an explanation attributes to the image, of shape (B,)."""
        return logits[:, target]
