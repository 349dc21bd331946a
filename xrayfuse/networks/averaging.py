"""The exponential moving average (EMA) of a network's weights."""

from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

EMA_KEY = "weights_before_averaging"


class ExponentialMovingAverage(Callback):
    """Validates, saves and ends with a moving average of the weights.

    Lightning's `EMAWeightAveraging` also averages the frozen weights, one tensor at a time, and
    waits for the device in each step. Here the decay also warms up, which suits short runs.
    """

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.averages: dict[str, Tensor] = {}
        self._weights: dict[str, Tensor] = {}
        self._last_step = 0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        frozen = {name for name, weight in module.named_parameters() if not weight.requires_grad}
        self._weights = {
            name: weight
            for name, weight in module.state_dict().items()
            if weight.is_floating_point() and name not in frozen
        }
        resumed = self.averages if trainer.global_step else {}
        # At least float32, in which small updates do not round to zero.
        self.averages = {
            name: resumed.get(name, weight).to(
                weight.device, torch.promote_types(weight.dtype, torch.float32), copy=True
            )
            for name, weight in self._weights.items()
        }
        self._last_step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if (step := trainer.global_step) > self._last_step:  # Gradients may be accumulated.
            self._last_step = step
            averages = list(self.averages.values())
            weights = list(map(Tensor.type_as, self._weights.values(), averages))
            get_ema_multi_avg_fn(min(self.decay, step / (step + 9)))(averages, weights, None)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._trained = {name: weight.clone() for name, weight in self._weights.items()}
        self._load_weights(self.averages)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._load_weights(self._trained)
        self._trained = {}

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._load_weights(self.averages)
        self._weights = {}

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._weights:
            checkpoint[EMA_KEY] = self._weights
            checkpoint["state_dict"] = checkpoint["state_dict"] | self.averages

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit" and (weights := checkpoint.get(EMA_KEY)):
            self.averages = {name: checkpoint["state_dict"][name] for name in weights}
            module.load_state_dict(checkpoint["state_dict"] | weights)

    def _load_weights(self, source: Mapping[str, Tensor]) -> None:
        for name, weight in self._weights.items():
            weight.copy_(source[name])
