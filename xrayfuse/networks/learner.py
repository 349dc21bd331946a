"""The LightningModule that trains any network."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import asdict
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from xrayfuse.data.datamodule import XrayDataModule
from xrayfuse.data.training_index import TrainingIndex
from xrayfuse.networks.adaptation import Adaptation
from xrayfuse.networks.averaging import ExponentialMovingAverage
from xrayfuse.networks.lora import has_adapters, merge_adapters
from xrayfuse.networks.optimizer import build_optimizer, build_scheduler
from xrayfuse.networks.options import TrainingOptions
from xrayfuse.networks.origin import (
    find_initial_origin,
    read_checkpoint_origin,
    write_checkpoint_origin,
)
from xrayfuse.networks.probe import get_input_size, infer_output_width
from xrayfuse.networks.rebuilding import build_module, describe_module
from xrayfuse.networks.trainer_checks import check_callbacks
from xrayfuse.tasks.objectives import CrossEntropy, Objective, Score

Description = Mapping[str, Any]
UNMERGED_KEY = "unmerged_state_dict"


class EpochScore(Metric):
    """Scores once per epoch. torchmetrics' own metrics synchronise with the GPU in each step."""

    outputs: list[Tensor]
    targets: list[Tensor]

    def __init__(self, score: Score) -> None:
        super().__init__()
        self.score = score
        self.add_state("outputs", [], "cat")
        self.add_state("targets", [], "cat")

    def update(self, outputs: Tensor, targets: Tensor) -> None:
        self.outputs.append(outputs)
        self.targets.append(targets)

    def compute(self) -> Tensor:
        return self.score(dim_zero_cat(self.outputs), dim_zero_cat(self.targets))


class Learner(LightningModule):
    """Puts an output layer on a network that gives an embedding, and trains both.

    A batch is `(images, labels)`, or `(images, labels, offsets)` with offsets to add to the logits.
    Under DDP, `freeze_epochs` needs the strategy `ddp_find_unused_parameters_true`.

    Args:
        network: Maps (B, 1, H, W) to (B, D).
        objective: A DataModule's `objective()`, or the number of training images of each class.
        output: A fitted layer from (B, D) to the logits. By default, a new linear layer.

    Attributes:
        max_steps: Like the Trainer's, but the last steps are validated, and a resume is exact.
        weights_origin: Includes the images and patients of each `XrayDataModule` that trained it.
            As another model's feature or network, it is never scored on those.
    """

    max_steps: float = math.inf

    def __init__(
        self,
        network: nn.Module | Description,
        objective: Objective | Sequence[int] | Description,
        options: TrainingOptions | Description | None = None,
        output: nn.Module | Description | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(options, TrainingOptions):
            options = TrainingOptions(**options or {})
        self.network: nn.Module = _build_if_described(network, "network")
        self.network.train()
        self.weights_origin = find_initial_origin(self.network)
        is_pretrained = hasattr(self.network, "backbone") and bool(self.weights_origin.name)
        has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in self.network.modules())
        is_low_rate = is_pretrained and (output is not None or not has_batch_norm)
        self.options = options.resolve_defaults(is_low_rate)
        loss = _build_if_described(objective, "objective")
        loss = loss if isinstance(loss, Objective) else CrossEntropy(loss, options.balance)
        self.objective = loss.with_options(options.label_smoothing, options.asymmetric_loss)
        self.has_fitted_output = output is not None
        self.output: nn.Module = (
            self._build_output() if output is None else _build_if_described(output, "output")
        )
        scores = {"loss": self.objective.compute_mean_loss} | self.objective.get_metrics()
        self.scores = nn.ModuleDict(
            {
                f"{stage}_{name}": EpochScore(score)
                for stage in ("train", "val", "test")
                for name, score in scores.items()
            }
        )
        self.adaptation = Adaptation(self.network, self.options)
        self.adaptation.freeze_parameters()  # Before a callback copies the module.
        self.register_load_state_dict_pre_hook(_match_adapters)
        self._modifications = ExitStack()
        self._compiled_forward: Callable[[Tensor], Tensor] | None = None
        self._compiled_batch_size = 0
        self._world_size = 1

    def forward(self, images: Tensor) -> Tensor:
        embed = None
        if self.training and self._compiled_forward:
            # An epoch's smaller last batch is not worth another compilation.
            self._compiled_batch_size = self._compiled_batch_size or len(images)
            embed = self._compiled_forward if len(images) == self._compiled_batch_size else None
        dtype = next(self.output.parameters(), images).dtype
        embeddings = (embed or self.network)(images.to(dtype))
        # A fitted layer's large terms cancel, which 16 bits would not survive.
        with _disable_autocast(images.device):
            return self.output(embeddings.to(dtype))

    def cast_layers(self, dtype: torch.dtype) -> None:
        """Cast the layers to `dtype`. The loss and the metrics stay in float32."""
        self.network.to(dtype)
        self.output.to(dtype)

    def configure_callbacks(self) -> list[Callback]:
        decay = self.options.ema_decay
        return [ExponentialMovingAverage(decay)] if decay else []

    def setup(self, stage: str) -> None:
        if stage == "fit":
            check_callbacks(self.trainer, self.options, self.adaptation.list_frozen_modules())
            self.adaptation.freeze_parameters()  # An earlier fit has merged its adapters.

    def configure_optimizers(self) -> Any:
        # Lightning cannot clip in a fused step.
        optimizer = build_optimizer(self, self.adaptation, not self.trainer.gradient_clip_val)
        step_count = min(self.trainer.estimated_stepping_batches, self.max_steps)
        if self.options.schedule == "constant" or math.isinf(step_count):
            return optimizer
        scheduler = build_scheduler(optimizer, step_count, self.options.warmup)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_fit_start(self) -> None:
        if isinstance(data := getattr(self.trainer, "datamodule", None), XrayDataModule):
            record = TrainingIndex.from_cohort(data.cohort, data.split)
            self.weights_origin = self.weights_origin.add_records([record])

    def on_train_start(self) -> None:
        self._modifications.close()  # An earlier fit may have been interrupted.
        self._modifications.enter_context(self.adaptation.modify_blocks())
        self._world_size = self.trainer.world_size
        if self.options.compile:
            self._compiled_forward = torch.compile(self.network.forward, dynamic=False)
        trunk_weights = self.adaptation.trunk.parameters()
        self._trained_weights = [weight for weight in trunk_weights if weight.requires_grad]

    def on_train_epoch_start(self) -> None:
        self.train()  # Lightning leaves the mode as it finds it.
        if self.options.freeze_epochs:
            self._set_backbone_trainable(self.current_epoch >= self.options.freeze_epochs)
        for module in self.adaptation.list_frozen_modules():
            module.training = False

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self.global_step >= self.max_steps:
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        self._modifications.close()
        self._compiled_forward, self._compiled_batch_size = None, 0

    def on_fit_end(self) -> None:
        self.adaptation.restore_network()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        write_checkpoint_origin(self.weights_origin, checkpoint)
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = {
            "network": describe_module(self.network),
            "objective": describe_module(self.objective),
            "options": asdict(self.options),
            "output": describe_module(self.output) if self.has_fitted_output else None,
        }
        if has_adapters(self.network):  # Merged, it also serves as a backbone's `weights`.
            checkpoint[UNMERGED_KEY] = checkpoint["state_dict"]
            checkpoint["state_dict"] = self._merge_state(checkpoint["state_dict"])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.weights_origin = read_checkpoint_origin(checkpoint) or self.weights_origin
        if has_adapters(self.network):
            checkpoint["state_dict"] = checkpoint.get(UNMERGED_KEY, checkpoint["state_dict"])

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        images, labels, *offsets = batch
        fraction = 1.0
        if alpha := self.options.mixup:  # Drawn on the host, which then need not wait.
            sample = float(torch.distributions.Beta(alpha, alpha).sample())
            fraction = max(sample, 1 - sample)
            images, *offsets = (x.roll(1, 0).lerp(x, fraction) for x in (images, *offsets))
        logits = self._run_step("train_", images, labels, *offsets)
        loss = self._compute_loss(logits, labels)
        if alpha:
            loss = self._compute_loss(logits, labels.roll(1, 0)).lerp(loss, fraction)
        return loss

    def validation_step(self, batch: Sequence[Tensor]) -> None:
        self._run_step("val_", *batch)

    def test_step(self, batch: Sequence[Tensor]) -> None:
        self._run_step("test_", *batch)

    def predict_step(self, batch: Sequence[Tensor]) -> Tensor:
        """Return uncalibrated probabilities (B, K), or regression outputs (B, 1)."""
        return self.objective.compute_predictions(self._compute_logits(batch[0], *batch[2:]))

    def _build_output(self) -> nn.Module:
        width = infer_output_width(self.network, get_input_size(self.network))
        output = nn.Linear(width, self.objective.width)
        if self.objective.initial_biases is not None:
            output.bias.data.copy_(torch.from_numpy(self.objective.initial_biases))
        return output

    def _compute_logits(self, images: Tensor, offsets: Tensor | None = None) -> Tensor:
        logits = self(images).float()
        return logits if offsets is None else logits + _repeat_for_members(offsets, logits)

    def _run_step(self, prefix: str, images: Tensor, labels: Tensor, *offsets: Tensor) -> Tensor:
        logits = self._compute_logits(images, *offsets)
        for name, score in self.scores.items():
            if name.startswith(prefix) and isinstance(score, EpochScore):
                score.update(logits.detach(), _repeat_for_members(labels, logits))
                self.log(name, score, on_step=False, on_epoch=True, prog_bar=name.endswith("loss"))
        return logits

    def _compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        total, count = self.objective(logits, _repeat_for_members(labels, logits))
        # DDP averages over ranks, whose batches may have different numbers of known labels.
        if self._world_size > 1:
            torch.distributed.all_reduce(count)  # The strategy's `reduce` would block the host.
        return total * self._world_size / count.clamp(min=1)

    def _set_backbone_trainable(self, is_trainable: bool) -> None:
        self.adaptation.trunk.train(is_trainable)
        for weight in self._trained_weights:
            weight.requires_grad_(is_trainable)

    def _merge_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return `state`, a state of this module, with its adapters merged."""
        layers = nn.ModuleDict({"network": copy.deepcopy(self.network)})
        layers.load_state_dict(state, strict=False)
        merge_adapters(layers)
        others = {name: state[name] for name in state if not name.startswith("network.")}
        return layers.state_dict() | others


FineTuner = Learner


def _build_if_described(value: Any, name: str) -> Any:
    return build_module(value, name) if isinstance(value, Mapping) else value


def _match_adapters(learner: Learner, state: Mapping[str, Tensor], *_: Any) -> None:
    """Remove the adapters before loading weights into which they were merged."""
    if has_adapters(learner.network) and not any(".lora_" in name for name in state):
        learner.adaptation.restore_network()


def _disable_autocast(device: torch.device) -> AbstractContextManager:
    is_available = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if is_available else nullcontext()


def _repeat_for_members(values: Tensor, logits: Tensor) -> Tensor:
    """In training, an ensemble gives a row of `logits` for each of its members."""
    return values.repeat_interleave(len(logits) // len(values), dim=0)
