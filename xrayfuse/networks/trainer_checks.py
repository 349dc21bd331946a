"""Rejects Trainer options that are contradictory or would have no effect."""

from collections.abc import Sequence

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import (
    EarlyStopping,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
    Timer,
)
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from xrayfuse.data.datamodule import is_overfitting
from xrayfuse.errors import XrayfuseError
from xrayfuse.networks.monitors import find_callbacks, has_custom_callback, list_monitors
from xrayfuse.networks.options import TrainingOptions


def check_trainer(trainer: Trainer, sync_batchnorm: bool) -> None:
    if trainer.precision == "16-true":
        raise XrayfuseError(
            "trainer.precision 16-true cannot train: AdamW's small numbers round to zero in "
            "float16. Use 16-mixed or bf16-true"
        )
    if trainer.limit_train_batches == 0 or trainer.max_steps == 0:
        raise XrayfuseError(
            "trainer.limit_train_batches and max_steps cannot be 0: nothing would be trained"
        )
    if find_callbacks(trainer, OnExceptionCheckpoint):
        raise XrayfuseError(
            "trainer.callbacks: OnExceptionCheckpoint would start one fold from another's weights. "
            "Leave it out; --resume continues after an interruption"
        )
    for name, _ in list_monitors(trainer):
        if name.startswith("val_") and trainer.limit_val_batches == 0:
            raise XrayfuseError(
                f"trainer.callbacks monitors {name}, but limit_val_batches 0 turns validation off"
            )
    strategy = trainer.strategy
    if sync_batchnorm and isinstance(strategy, DDPStrategy) and strategy.root_device.type == "cpu":
        raise XrayfuseError("trainer.sync_batchnorm needs GPUs: torch has no CPU implementation")
    may_be_stopped = any(find_callbacks(trainer, kind) for kind in (EarlyStopping, Timer))
    may_end_early = may_be_stopped or trainer.max_steps != -1 or trainer.max_epochs == -1
    if may_end_early and find_callbacks(trainer, StochasticWeightAveraging):
        raise XrayfuseError(
            "trainer.callbacks: StochasticWeightAveraging applies its average after the last of "
            "max_epochs, so it cannot be combined with EarlyStopping, max_steps, max_time or "
            "max_epochs -1. EMAWeightAveraging can"
        )
    is_endless = trainer.max_epochs == trainer.max_steps == -1
    has_patience = trainer.limit_val_batches != 0 and not is_overfitting(trainer)
    if is_endless and not (has_patience or may_be_stopped or has_custom_callback(trainer)):
        raise XrayfuseError(
            "trainer.max_epochs -1 would never end, since limit_val_batches 0 and overfit_batches "
            "turn early stopping off. Give max_epochs, max_steps or max_time"
        )


def check_callbacks(
    trainer: Trainer, options: TrainingOptions, frozen_modules: Sequence[nn.Module]
) -> None:
    """Refuse the callbacks that contradict the training `options`."""
    names = [type(callback).__name__ for callback in find_callbacks(trainer, Callback)]
    if options.ema_decay and any(name.endswith("WeightAveraging") for name in names):
        raise XrayfuseError(
            "training.ema_decay cannot be combined with a callback that also averages the weights"
        )
    has_frozen_statistics = any(isinstance(module, _BatchNorm) for module in frozen_modules)
    if has_frozen_statistics and find_callbacks(trainer, StochasticWeightAveraging):
        raise XrayfuseError(
            "StochasticWeightAveraging resets the statistics of batch normalisation, so it needs "
            "training.frozen_batch_norm false and training.frozen_blocks 0"
        )
    if options.interpolation and "BestWeightsCallback" not in names:
        raise XrayfuseError(
            "training.interpolation is chosen after the fit, by `xrayfuse.train`. With your own "
            "Trainer, call xrayfuse.networks.interpolation.interpolate_weights"
        )
