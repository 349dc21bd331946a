"""Each task's loss and validation metrics, for training a network."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics.functional.classification import (
    binary_auroc,
    multiclass_accuracy,
    multiclass_auroc,
)

from xrayfuse.errors import XrayfuseError

# The class index of a row that only pads the ranks' shards to equal length. Other targets get NaN.
PADDING = -100
MAX_POSITIVE_WEIGHT = 10
OPTION_TASKS = {"label_smoothing": "classes and findings", "asymmetric_loss": "findings"}

# Maps an epoch's outputs and targets to a scalar.
type Score = Callable[[Tensor, Tensor], Tensor]


def mask_padding(y: np.ndarray, is_padding: np.ndarray) -> np.ndarray:
    """Return a copy of `y` in which the rows of `is_padding` are unknown."""
    y = y.astype(np.int64 if y.dtype.kind == "i" else np.float32)
    y[is_padding] = PADDING if y.dtype.kind == "i" else np.nan
    return y


class Objective(nn.Module):
    """Returns the summed loss of a batch, and the number of known targets in it.

    Attributes:
        width: The number of units in the output layer.
        scale, offset: The affine map from that layer's outputs to the task's scores.
        initial_biases: That layer's initial biases, or None for the default initialisation.
        main_score: The metric that chooses among weights.
        init_arguments: Rebuild the objective from a checkpoint, which also holds its buffers.
    """

    supported_options: ClassVar[tuple[str, ...]] = ()
    init_arguments: dict[str, Any]
    main_score = "loss"
    label_smoothing, asymmetric_loss = 0.0, False
    width: int
    scale: float = 1.0
    offset: float = 0.0
    initial_biases: np.ndarray | None = None

    def forward(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    @property
    def logit_shifts(self) -> Tensor | float:
        """What class balancing adds to calibrated logits, at the loss's optimum."""
        weights = getattr(self, "weights", None)
        return 0.0 if weights is None else weights.log()

    def with_options(self, label_smoothing: float = 0.0, asymmetric_loss: bool = False) -> Self:
        """Return a copy with these training options, or refuse one that the task lacks."""
        objective = copy.deepcopy(self)
        options = {"label_smoothing": label_smoothing, "asymmetric_loss": asymmetric_loss}
        for name, value in options.items():
            if value and name not in self.supported_options:
                raise XrayfuseError(f"training.{name} applies only to {OPTION_TASKS[name]}")
            setattr(objective, name, value)
        return objective

    def compute_mean_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        total, count = self(outputs, y)
        return total / count.clamp(min=1)

    def compute_predictions(self, outputs: Tensor) -> Tensor:
        """Return probabilities, or numbers in the label's unit."""
        raise NotImplementedError

    def get_metrics(self) -> dict[str, Score]:
        raise NotImplementedError


class CrossEntropy(Objective):
    supported_options = ("label_smoothing",)
    main_score = "accuracy"
    weights: Tensor

    def __init__(self, class_counts: Sequence[float], balance: bool = True) -> None:
        super().__init__()
        counts = torch.tensor(class_counts, dtype=torch.float32)
        self.width = len(counts)
        self.init_arguments = {"class_counts": counts.tolist()}
        self.register_buffer(
            "weights", counts.mean() / counts if balance else torch.ones_like(counts)
        )

    def forward(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        losses = functional.cross_entropy(
            outputs, y, ignore_index=PADDING, reduction="none", label_smoothing=self.label_smoothing
        )
        # By the true class. torch weights each smoothed term, which favours the rare classes.
        return (losses * self.weights.to(outputs)[y.clamp(min=0)]).sum(), (y != PADDING).sum()

    def compute_predictions(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=1)

    def get_metrics(self) -> dict[str, Score]:
        accuracy = partial(multiclass_accuracy, num_classes=self.width, ignore_index=PADDING)
        return {
            "accuracy": partial(accuracy, average="micro"),
            "balanced_accuracy": partial(accuracy, average="macro"),
            "auroc": self._compute_auroc,
        }

    def _compute_auroc(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return the mean one-vs-rest AUROC of the classes that occur in `y`."""
        with warnings.catch_warnings(action="ignore"):  # It warns about absent classes.
            aurocs = multiclass_auroc(
                self.compute_predictions(outputs), y, self.width, None, None, PADDING
            )
        return aurocs[y[y != PADDING].unique()].mean()


class BinaryCrossEntropy(Objective):
    """`scored_columns` are the findings in the validation AUROC. By default, all are."""

    supported_options = ("label_smoothing", "asymmetric_loss")
    main_score = "auroc"
    weights: Tensor

    def __init__(
        self, targets: ArrayLike, balance: bool = True, scored_columns: Sequence[int] | None = None
    ) -> None:
        super().__init__()
        targets = np.asarray(targets)
        self.width = targets.shape[1]
        self.scored_columns = list(scored_columns or range(self.width))
        self.init_arguments = {"targets": [[0] * self.width], "scored_columns": self.scored_columns}
        odds = (targets == 0).sum(axis=0).clip(min=1) / (targets == 1).sum(axis=0).clip(min=1)
        # Cap the weights; otherwise one case of a rare finding dominates its batch's gradient.
        weights = odds.clip(max=MAX_POSITIVE_WEIGHT) if balance else np.ones(self.width)
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float32))
        self.initial_biases = np.log(weights / odds)

    def forward(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        is_known, truth = ~y.isnan(), y.nan_to_num().to(outputs)
        weights = torch.where(truth > 0, self.weights.to(outputs), 1) * is_known
        truth = truth * (1 - self.label_smoothing) + self.label_smoothing / 2
        if self.asymmetric_loss:
            from timm.loss import AsymmetricLossMultiLabel

            losses = AsymmetricLossMultiLabel(reduction="none")(outputs, truth)
        else:
            losses = functional.binary_cross_entropy_with_logits(outputs, truth, reduction="none")
        return (losses * weights).sum(), is_known.sum()

    def compute_predictions(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def get_metrics(self) -> dict[str, Score]:
        return {"auroc": self._compute_auroc}

    def _compute_auroc(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return the mean AUROC of the scored findings that have both outcomes in `y`."""
        aurocs = [
            binary_auroc(logits[~truth.isnan()].sigmoid(), truth[~truth.isnan()].long())
            for logits, truth in ((outputs[:, index], y[:, index]) for index in self.scored_columns)
            if (truth == 0).any() and (truth == 1).any()
        ]
        return torch.stack(aurocs).mean() if aurocs else outputs.new_tensor(0.5)


class Huber(Objective):
    """The network predicts in standard deviations from the mean, whatever the label's unit."""

    main_score = "mae"
    width = 1

    def __init__(self, targets: ArrayLike) -> None:
        super().__init__()
        targets = np.asarray(targets)
        self.scale, self.offset = float(targets.std()) or 1.0, float(targets.mean())
        self.init_arguments = {"targets": [self.offset - self.scale, self.offset + self.scale]}

    def forward(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        is_known, standardized = ~y.isnan(), ((y - self.offset) / self.scale).nan_to_num()
        losses = functional.huber_loss(outputs[:, 0], standardized.to(outputs), reduction="none")
        return (losses * is_known).sum(), is_known.sum()

    def compute_predictions(self, outputs: Tensor) -> Tensor:
        return outputs * self.scale + self.offset

    def get_metrics(self) -> dict[str, Score]:
        return {"mae": self._compute_mae}

    def _compute_mae(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (self.compute_predictions(outputs)[:, 0] - y).abs().nanmean()
