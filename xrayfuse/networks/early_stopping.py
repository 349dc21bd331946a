"""Early stopping that ends with the best weights.

Lightning's `EarlyStopping` restores no weights, and cannot wait until a backbone is unfrozen.
"""

import math
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import StochasticWeightAveraging
from torch import Tensor, nn

from xrayfuse.console import console, print_note
from xrayfuse.data.datamodule import is_overfitting
from xrayfuse.errors import XrayfuseError
from xrayfuse.networks.monitors import Monitor, choose_monitor, find_callbacks


class BestWeightsCallback(Callback):
    """Stop when the monitored metric no longer improves, and restore the weights at its best.

    The metric is that of a `ModelCheckpoint` or `EarlyStopping`, or else `metric`, and the
    validation loss breaks ties.
    `patience` counts epochs from `first_epoch` on, and an `EarlyStopping` replaces it. Without
    validation, with `overfit_batches`, or with `StochasticWeightAveraging`, the final weights are
    kept and `best_epoch` is 0.

    Attributes:
        history: The metrics logged in each epoch, with its best validation if it had any.
        start: The validation metrics of the initial weights, if they were a candidate.
        interpolation: The fraction of the trained weights in their mean with the initial ones.
    """

    def __init__(self, patience: int, first_epoch: int = 0, metric: str = "val_loss") -> None:
        self.patience, self.first_epoch, self.metric = patience, first_epoch, metric
        self.monitor = Monitor()
        self.averaging: str | None = None
        self.start: dict[str, float] | None = None
        self.interpolation = 1.0
        self.best_metrics: dict[str, float] = {}
        self.best_epoch = 0
        self.best_weights: dict[str, Tensor] = {}
        self.history: list[dict[str, float]] = []
        self._validations: list[dict[str, float]] = []
        self._validated_weights: dict[str, Tensor] = {}

    @property
    def best_score(self) -> float | None:
        return self.best_metrics.get(self.monitor.name)

    def is_improvement(self, metrics: dict[str, float]) -> bool:
        return self._get_sort_key(metrics) < self._get_sort_key(self.best_metrics)

    def build_record(self) -> dict[str, Any]:
        """Return how the weights were chosen. `averaging` is a callback's class name, or None."""
        return {
            "history": self.history,
            "best_epoch": self.best_epoch,
            "monitor": self.monitor.name,
            "averaging": self.averaging,
            "start": self.start,
            "is_start_kept": self.interpolation == 0,
            "interpolation": self.interpolation,
        }

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.monitor = choose_monitor(trainer, self.metric)
        names = (type(callback).__name__ for callback in find_callbacks(trainer, Callback))
        self.averaging = next((name for name in names if name.endswith("WeightAveraging")), None)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        last_step = min(trainer.estimated_stepping_batches, getattr(module, "max_steps", math.inf))
        swa = find_callbacks(trainer, StochasticWeightAveraging)
        if _get_averaging_start(trainer) >= last_step or (
            swa and swa[0].swa_start > swa[0].swa_end
        ):
            raise XrayfuseError(
                f"trainer.callbacks: {self.averaging} would start after the last of "
                f"{last_step:,} steps"
            )

    def on_validation_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        # `WeightAveraging` swaps its average in for validation, and out before the metrics exist.
        if batch_idx == 0 and _selects_weights(trainer):
            self._validated_weights = copy_weights(module)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        weights, self._validated_weights = self._validated_weights, {}
        logged = _get_logged_metrics(trainer, validation=True)
        if trainer.sanity_checking or trainer.state.fn != "fit" or self.monitor.name not in logged:
            return
        self._validations.append(logged)
        if weights and self.is_improvement(logged):
            self.best_metrics, self.best_epoch = logged, len(self.history) + 1
            self.best_weights = weights

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        validation = min(self._validations, key=self._get_sort_key, default={})
        self._validations.clear()
        self.history.append(_get_logged_metrics(trainer, validation=False) | validation)
        if not validation:
            return
        if not console.is_terminal:
            metrics = (
                f"{name.removeprefix('val_').replace('_', ' ')} {value:.3f}"
                for name, value in validation.items()
            )
            print_note(f"Epoch {len(self.history)}: validation {', '.join(metrics)}")
        has_plateaued = len(self.history) - max(self.best_epoch, self.first_epoch) >= self.patience
        if has_plateaued and _selects_weights(trainer) and not trainer.early_stopping_callbacks:
            trainer.should_stop = True

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.best_weights:
            module.load_state_dict(self.best_weights)

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["should_stop"] = trainer.should_stop  # Lightning does not save this flag.

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        trainer.should_stop = checkpoint.get("should_stop", False)

    def state_dict(self) -> dict[str, Any]:
        names = ("best_metrics", "best_epoch", "best_weights", "history")
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def _get_sort_key(self, metrics: dict[str, float]) -> list[float]:
        """Return a key that is lower for better `metrics`. An undefined value is worst."""
        sign = 1 if self.monitor.mode == "min" else -1
        score, loss = (metrics.get(name, math.nan) for name in (self.monitor.name, "val_loss"))
        if not math.isfinite(loss):  # Diverged weights still have an accuracy.
            return [math.inf, math.inf]
        return [math.inf if math.isnan(score) else sign * score, loss]


def copy_weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: value.to("cpu", copy=True) for name, value in module.state_dict().items()}


def keeps_last_weights(trainer: Trainer) -> bool:
    """Whether the Trainer's options leave validation no say in the result."""
    has_swa = bool(find_callbacks(trainer, StochasticWeightAveraging))
    return has_swa or is_overfitting(trainer) or trainer.limit_val_batches == 0


def _selects_weights(trainer: Trainer) -> bool:
    """Whether the weights of a validation at this step can be the result of the training."""
    return trainer.global_step > _get_averaging_start(trainer) and not keeps_last_weights(trainer)


def _get_averaging_start(trainer: Trainer) -> int:
    """Return the step until which `EMAWeightAveraging` validates the untrained weights."""
    return max(
        getattr(callback, "update_starting_at_step", None) or 0
        for callback in find_callbacks(trainer, Callback)
    )


def _get_logged_metrics(trainer: Trainer, validation: bool) -> dict[str, float]:
    metrics = trainer.callback_metrics
    return {name: float(metrics[name]) for name in metrics if name.startswith("val_") == validation}
