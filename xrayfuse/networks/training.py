"""Builds Lightning's Trainer, fits a learner with it, and launches the ranks."""

import copy
import logging
import signal
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import gettempdir
from typing import Any
from uuid import uuid4

import torch
from pytorch_lightning import Callback, LightningDataModule, Trainer
from pytorch_lightning.callbacks import Checkpoint, ModelCheckpoint, ProgressBar
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException
from pytorch_lightning.utilities.warnings import PossibleUserWarning
from torchmetrics import Metric

from xrayfuse.console import console
from xrayfuse.errors import XrayfuseError
from xrayfuse.networks.cluster import check_slurm_layout, get_slurm_arguments
from xrayfuse.networks.early_stopping import BestWeightsCallback
from xrayfuse.networks.interpolation import WeightInterpolation
from xrayfuse.networks.learner import Learner
from xrayfuse.networks.monitors import add_monitor_modes, check_monitors
from xrayfuse.networks.options import HARDWARE_OPTIONS, set_default_max_epochs
from xrayfuse.networks.probe import find_unused_weights
from xrayfuse.networks.sync_batchnorm import TimmSyncBatchNorm
from xrayfuse.networks.trainer_checks import check_trainer
from xrayfuse.options import format_one_line, validate_options
from xrayfuse.runtime.devices import choose_device
from xrayfuse.runtime.ranks import is_connected

TRUE_PRECISIONS = {"bf16-true": torch.bfloat16, "64-true": torch.float64, "64": torch.float64}


class _ResumeCheckpoint(ModelCheckpoint):
    """The checkpoint for --resume. Lightning tells it from the user's by its class."""


def make_trainer(
    options: Mapping[str, Any], *callbacks: Callback, scratch: Path | None = None, **settings: Any
) -> Trainer:
    """Build a Trainer from `options`, the recipe's `trainer` section. It defaults to one device."""
    device = choose_device(options)
    user_options = validate_options(Trainer, add_monitor_modes(options), "trainer")
    # A callback with a state would carry it from one fold into the next.
    all_callbacks = [*callbacks] + [
        copy.deepcopy(callback) if callback.state_dict() else callback
        for callback in _as_list(user_options.get("callbacks"))
    ]
    has_progress_bar = any(isinstance(callback, ProgressBar) for callback in all_callbacks)
    arguments: dict[str, Any] = {
        "accelerator": "cpu" if device.type == "cpu" else "auto",
        "devices": 1,
        "precision": _choose_precision(device),
        "logger": False,
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in all_callbacks),
        "enable_model_summary": False,
        "enable_progress_bar": console.is_terminal or has_progress_bar,
        "num_sanity_val_steps": 0,
        **settings,
        **user_options,
        "callbacks": all_callbacks,
        # Under SLURM, Lightning resumes from any hpc_ckpt_*.ckpt there, so it is always new.
        "default_root_dir": Path(scratch or gettempdir(), f"trainer-{uuid4().hex}"),
    }
    layer_sync = [TimmSyncBatchNorm()] if user_options.get("sync_batchnorm") else []
    arguments["plugins"] = _as_list(user_options.get("plugins")) + layer_sync
    try:
        with _suppress_tips():
            return Trainer(**arguments | get_slurm_arguments(arguments, device))
    except (MisconfigurationException, TypeError, ValueError, RuntimeError, ImportError) as error:
        raise XrayfuseError(f"trainer: {format_one_line(error)}") from error


def count_processes(options: Mapping[str, Any]) -> int:
    """Validate the Trainer `options`, and return their number of ranks."""
    trainer = make_trainer(options)
    check_trainer(trainer, bool(options.get("sync_batchnorm")))
    check_slurm_layout(trainer)
    if is_connected() and trainer.world_size not in (1, torch.distributed.get_world_size()):
        raise XrayfuseError(
            f"the trainer options give {trainer.world_size} ranks, but an earlier job started "
            f"{torch.distributed.get_world_size()}. Use the same devices for a script's jobs"
        )
    if trainer.world_size > 1 and getattr(trainer.strategy, "_start_method", "popen") != "popen":
        raise XrayfuseError("several devices need a script or the command line, and strategy ddp")
    return trainer.world_size


def fit_learner(
    learner: Learner,
    data: LightningDataModule,
    options: Mapping[str, Any],
    logs: Path,
    checkpoint: Path,
    resume: bool = False,
) -> BestWeightsCallback:
    """Train, and leave the learner on the CPU with its best weights."""
    process_count = count_processes(options)
    training, options = learner.options, _move_options_to_learner(options, learner)
    metric = learner.objective.main_score if training.monitor == "score" else "loss"
    metric = f"val_{metric}" if f"val_{metric}" in learner.scores else "val_loss"
    best_weights = BestWeightsCallback(training.patience, training.freeze_epochs, metric)
    resume_checkpoint = _ResumeCheckpoint(
        checkpoint.parent,
        checkpoint.stem,
        save_on_train_epoch_end=True,
        enable_version_counter=False,
    )
    logs = Path(options.get("default_root_dir") or logs.parent, logs.name)
    settings: dict[str, Any] = {
        "scratch": checkpoint.parent,
        "logger": CSVLogger(logs.parent, logs.name),
        "reload_dataloaders_every_n_epochs": 1,  # So that a resumed loader knows its epoch.
    }
    if process_count > 1:
        has_unused = training.freeze_epochs or find_unused_weights(learner.network)
        settings["strategy"] = "ddp_find_unused_parameters_true" if has_unused else "ddp"
    elif is_connected():  # Otherwise torchmetrics would wait for an earlier job's idle ranks.
        for module in learner.modules():
            if isinstance(module, Metric):
                module.distributed_available_fn = partial(bool, False)
    if choose_device(options).type == "cuda":
        torch.backends.cudnn.deterministic = True
    checkpoint_callbacks = [resume_checkpoint] if options.get("enable_checkpointing", True) else []
    trainer = make_trainer(options, best_weights, *checkpoint_callbacks, **settings)
    check_monitors(trainer, learner.scores)
    interpolation = WeightInterpolation(learner, trainer, metric)
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint) and not (callback.dirpath or trainer.loggers):
            callback.dirpath = logs / "checkpoints"  # Not the temporary root directory.
    learner.to(memory_format=torch.channels_last)
    resume_path = checkpoint if resume and checkpoint.exists() else None
    try:
        with _suppress_tips():
            trainer.fit(learner, data, ckpt_path=resume_path)
    except (MisconfigurationException, ValueError) as error:
        if trainer.global_step:  # Only before the first step are the options the likely cause.
            raise
        raise XrayfuseError(f"trainer: {format_one_line(error)}") from error
    if not all(weight.isfinite().all() for weight in learner.parameters()):
        raise XrayfuseError("training diverged; lower --training.learning_rate")
    if trainer.world_size > 1:  # Each rank has updated its own batch norm statistics.
        learner.load_state_dict(trainer.strategy.broadcast(learner.cpu().state_dict()))
    validate = partial(_validate_weights, learner, data, options, checkpoint.parent)
    interpolation.choose_weights(best_weights, validate)
    learner.cast_layers(torch.float32)
    learner.cpu().eval()
    return best_weights


def launch_ranks(options: Mapping[str, Any]) -> None:
    """Start the other ranks unless a scheduler has, and create the default process group."""
    hardware = {name: options[name] for name in HARDWARE_OPTIONS if name in options}
    trainer = make_trainer(hardware, precision="32-true")
    assert trainer.strategy.launcher
    with _suppress_tips():
        trainer.strategy.launcher.launch(trainer.strategy.setup_environment, trainer=trainer)


def _validate_weights(
    learner: Learner, data: LightningDataModule, options: Mapping[str, Any], scratch: Path
) -> dict[str, float]:
    """Validate outside a fit, without its callbacks and loggers."""
    names = (*HARDWARE_OPTIONS, "precision", "limit_val_batches")
    kept = {name: options[name] for name in names if name in options}
    # In inference mode, the weights that Lightning moves between devices would become read-only.
    trainer = make_trainer(kept, scratch=scratch, enable_progress_bar=False, inference_mode=False)
    with _suppress_tips():
        return dict(trainer.validate(learner, data, verbose=False)[0])


def _move_options_to_learner(options: Mapping[str, Any], learner: Learner) -> dict[str, Any]:
    """Apply the options that the learner implements itself, and return the others."""
    remaining = set_default_max_epochs(options)
    # Lightning would round the metrics too, and convert the weights only after a resume.
    if dtype := TRUE_PRECISIONS.get(str(remaining.get("precision"))):
        learner.cast_layers(dtype)
        remaining["precision"] = "32-true"
    # With this limit, Lightning would skip an epoch's shuffle when it resumes.
    if (steps := int(remaining.pop("max_steps", -1))) != -1:
        learner.max_steps = steps
    if remaining.get("logger") is True:
        del remaining["logger"]
    return remaining


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _choose_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "32-true"
    has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    return "bf16-mixed" if has_bfloat16 else "16-mixed"


@contextmanager
def _suppress_tips() -> Iterator[None]:
    """Suppress Lightning's tips on options that the user did not set, and keep exit codes."""
    with warnings.catch_warnings(), ExitStack() as stack:
        for logger in map(logging.getLogger, ("pytorch_lightning", "lightning_fabric")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", message=".*(LeafSpec|not empty|to overfit)")
        try:
            yield
        except SIGTERMException:  # Lightning would exit with 0.
            raise SystemExit(128 + signal.SIGTERM) from None
        except SystemExit as system_exit:  # On Ctrl-C, Lightning exits and ignores SIGINT.
            if isinstance(system_exit.__context__, KeyboardInterrupt):
                signal.signal(signal.SIGINT, signal.default_int_handler)
                raise KeyboardInterrupt from None
            raise
