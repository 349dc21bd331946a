"""A recipe's training options, and helpers for its Trainer options."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal, Self

from xrayfuse.errors import XrayfuseError

DEFAULT_EPOCHS = 20
# The Trainer arguments that also apply to feature extraction and prediction.
HARDWARE_OPTIONS = ("accelerator", "devices", "num_nodes", "strategy", "plugins")
LOW_RATE_DEFAULTS = {"learning_rate": 1e-4, "layer_decay": 0.8, "frozen_batch_norm": True}
HIGH_RATE_DEFAULTS = {"learning_rate": 1e-3, "layer_decay": 1.0, "frozen_batch_norm": False}
# At 1e-4, a few steps move a transformer's features too far for the output layer fitted to them.
FITTED_LOW_RATE = 1e-5

RANGES: dict[str, Callable[[float], bool]] = {
    "positive": lambda value: 0 < value < math.inf,
    "at least 0": lambda value: 0 <= value < math.inf,
    "at least 0 and below 1": lambda value: 0 <= value < 1,
    "above 0 and below 1": lambda value: 0 < value < 1,
    "above 0 and at most 1": lambda value: 0 < value <= 1,
}
# Any other number must be at least 0.
OPTION_RANGES = {
    **dict.fromkeys(("learning_rate", "batch_size", "patience"), "positive"),
    **dict.fromkeys(
        ("warmup", "drop_path", "patch_dropout", "ema_decay", "label_smoothing"),
        "at least 0 and below 1",
    ),
    "interpolation": "above 0 and below 1",
    "layer_decay": "above 0 and at most 1",
}


@dataclass
class TrainingOptions:
    """Training of the network. For epochs, devices and loggers, see --trainer.

    Args:
        learning_rate: AdamW's peak learning rate. By default, 1e-4 for a fitted start or a
            pretrained backbone without batch normalisation, 1e-5 for both together, and otherwise
            1e-3.
        backbone_rate: The learning rate of a pretrained backbone's own layers, as a fraction of
            `learning_rate`.
        weight_decay: AdamW's weight decay. It does not apply to biases or normalisation layers.
        schedule: `cosine` is a warm-up followed by a cosine decay to zero, and `constant` keeps the
            learning rate fixed. Training with no limit on epochs or steps is always constant.
        batch_size: The number of images in a batch, on each device.
        freeze_epochs: Keep the backbone frozen for this many epochs, and train only the new layers.
        balance: Weight the loss so that every class counts equally.
        patience: Stop after this many epochs without a better validation result.
        workers: The number of data loader processes for each device. By default, a few with a GPU
            and none without.
        warmup: The fraction of the steps in which the `cosine` schedule raises the learning rate.
        layer_decay: Each block's learning rate, as a fraction of the next block's. By default, 0.8
            where the default learning rate is below 1e-3, and otherwise 1.
        frozen_blocks: Never train this many first blocks, nor the stem before them.
        frozen_batch_norm: Keep the running statistics of batch normalisation fixed. By default,
            true where the default learning rate is below 1e-3.
        drop_path: The probability of skipping the last residual block for an image. It falls
            linearly to 0 at the first block.
        patch_dropout: The fraction of each training image's patches that a vision transformer
            skips.
        lora_rank: Train low-rank adapters of this rank instead of the blocks' own weights. They
            are merged into those weights afterwards. It needs the hf extra.
        gradient_checkpointing: Recompute each block's activations in the backward pass, which
            saves memory and takes longer.
        compile: Run the training steps through torch.compile.
        ema_decay: Validate and save an exponential moving average of the weights, with this decay
            for each step, such as 0.99. With 0, there is no average.
        interpolation: Fractions such as [0.5, 0.75]. Each gives a weighted mean of the trained and
            the initial weights, with that fraction of the trained ones. Validation chooses
            among these and the trained weights.
        asymmetric_loss: For findings, use the asymmetric loss instead of binary cross-entropy.
        label_smoothing: The fraction of each label that is replaced by a uniform distribution.
        mixup: Train on blends of two images, in a ratio drawn from Beta(mixup, mixup).
        monitor: Keep the weights with the best validation `score`, which is the task's main score
            with ties broken by the loss, or those with the lowest validation `loss`.
        start: With `fitted`, the output layer starts from a fit to the frozen features, and with
            `random` from random weights. By default, `fitted` for a pretrained backbone only.
        ensemble: Save the folds' networks as one model, instead of training one more on all folds.
        parallel_folds: With several devices, train each fold's network on one of them, instead of
            one network after the other on all. The result is that of a single device.

    Examples:
        >>> from xrayfuse.networks.options import TrainingOptions
        >>> options = TrainingOptions(learning_rate=3e-4)  # train(..., training=options)
        >>> options.batch_size
        32
    """

    learning_rate: float | None = None
    backbone_rate: float = 1.0
    weight_decay: float = 0.01
    schedule: Literal["cosine", "constant"] = "cosine"
    batch_size: int = 32
    freeze_epochs: int = 0
    balance: bool = True
    patience: int = 5
    workers: int | None = None
    warmup: float = 0.1
    layer_decay: float | None = None
    frozen_blocks: int = 0
    frozen_batch_norm: bool | None = None
    drop_path: float = 0.0
    patch_dropout: float = 0.0
    lora_rank: int = 0
    gradient_checkpointing: bool = False
    compile: bool = False
    ema_decay: float = 0.0
    interpolation: list[float] = field(default_factory=list)
    asymmetric_loss: bool = False
    label_smoothing: float = 0.0
    mixup: float = 0.0
    monitor: Literal["score", "loss"] = "score"
    start: Literal["fitted", "random"] | None = None
    ensemble: bool = False
    parallel_folds: bool = False

    def __post_init__(self) -> None:
        for name, values in vars(self).items():
            expected = OPTION_RANGES.get(name, "at least 0")
            for value in values if isinstance(values, list | tuple) else [values]:
                if isinstance(value, int | float) and not RANGES[expected](value):
                    raise XrayfuseError(f"training.{name} must be {expected}, got {value}")

    def resolve_defaults(self, is_low_rate: bool, trainer: Mapping[str, Any] | None = None) -> Self:
        """Return a copy with the defaults that depend on the network and the Trainer options."""
        is_fitted = self.start == "fitted"
        defaults: dict[str, Any] = dict(HIGH_RATE_DEFAULTS)
        if is_low_rate or is_fitted:
            defaults |= LOW_RATE_DEFAULTS
        if is_low_rate and is_fitted:
            defaults["learning_rate"] = FITTED_LOW_RATE
        if has_callback(trainer or {}, "StochasticWeightAveraging"):
            defaults["frozen_batch_norm"] = False  # It estimates the statistics anew.
        changes = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        if is_endless(trainer or {}):
            changes["schedule"] = "constant"
        return replace(self, **changes)


def is_pretrained_backbone(network: Mapping[str, Any]) -> bool:
    """Whether a recipe's resolved `network` starts from a published model's or a run's weights."""
    if "source_run" in network:
        return network["name"] != "attention"  # Its trainable layers cannot start fitted.
    return network.get("model") == network["name"] and network.get("weights") != "random"


def needs_low_rate(network: Mapping[str, Any]) -> bool:
    """Whether a resolved `network` needs the low-rate defaults even under a random output layer.

    With batch normalisation, a pretrained backbone tolerates the high rate, and learns faster.
    """
    name = network.get("model", "")
    return is_pretrained_backbone(network) and not (
        name.startswith("xrv:") or _has_batch_norm(name)
    )


@cache
def _has_batch_norm(name: str) -> bool:
    """Whether `name` is a timm architecture that has it."""
    import timm
    import torch

    if ":" in name or not timm.is_model(name):
        return False
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        model = timm.create_model(name, pretrained=False)
    return any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules())


def is_endless(trainer: Mapping[str, Any]) -> bool:
    """Whether the Trainer options limit neither the epochs nor the steps."""
    return trainer.get("max_epochs") == -1 and trainer.get("max_steps", -1) == -1


def list_callbacks(trainer: Mapping[str, Any]) -> list[Any]:
    """Return the `callbacks` option as a list of instances, class paths or mappings."""
    callbacks = trainer.get("callbacks") or []
    return callbacks if isinstance(callbacks, list) else [callbacks]


def has_callback(trainer: Mapping[str, Any], class_name: str) -> bool:
    """Compare by class name, since importing Lightning takes seconds."""
    for callback in list_callbacks(trainer):
        spec = callback.get("class_path") if isinstance(callback, Mapping) else callback
        path = spec if isinstance(spec, str) else type(spec).__name__
        if path.rpartition(".")[2] == class_name:
            return True
    return False


def has_validation_monitor(trainer: Mapping[str, Any]) -> bool:
    """Whether a callback monitors a validation metric, which then chooses the saved weights."""
    monitors = (
        (callback.get("init_args") or {}).get("monitor")
        if isinstance(callback, Mapping)
        else getattr(callback, "monitor", None)
        for callback in list_callbacks(trainer)
    )
    return any(str(monitor).startswith("val_") for monitor in monitors)


def set_default_max_epochs(trainer: Mapping[str, Any]) -> dict[str, Any]:
    """Return `trainer` with a default `max_epochs` that respects `max_steps` and `min_epochs`."""
    if trainer.get("max_epochs") is not None:
        return dict(trainer)
    if trainer.get("max_steps", -1) != -1:
        return {**trainer, "max_epochs": -1}
    min_epochs = trainer.get("min_epochs")
    is_longer = isinstance(min_epochs, int) and min_epochs > DEFAULT_EPOCHS
    return {**trainer, "max_epochs": min_epochs if is_longer else DEFAULT_EPOCHS}
