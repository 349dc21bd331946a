"""The metrics that the user's `ModelCheckpoint` and `EarlyStopping` callbacks monitor."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint

from xrayfuse.errors import XrayfuseError, make_unknown_name_error
from xrayfuse.networks.options import list_callbacks

# A callback from any other package may log its own metrics, or end the training.
KNOWN_PACKAGES = ("pytorch_lightning.", "xrayfuse.")
ERROR_METRICS = ("loss", "mae")
SCORE_METRICS = ("accuracy", "balanced_accuracy", "auroc")
MODES = {
    f"{stage}_{name}": "min" if name in ERROR_METRICS else "max"
    for stage in ("train", "val")
    for name in (*ERROR_METRICS, *SCORE_METRICS)
}


class Monitor(NamedTuple):
    """A logged metric, and whether its "min" or its "max" is best."""

    name: str = "val_loss"
    mode: str = "min"


def find_callbacks[Kind: Callback](trainer: Trainer, kind: type[Kind]) -> list[Kind]:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return [callback for callback in callbacks if isinstance(callback, kind)]


def has_custom_callback(trainer: Trainer) -> bool:
    modules = (type(callback).__module__ for callback in find_callbacks(trainer, Callback))
    return any(not module.startswith(KNOWN_PACKAGES) for module in modules)


def list_monitors(trainer: Trainer) -> list[Monitor]:
    """Return the monitors of the `ModelCheckpoint`s, then those of the `EarlyStopping`s."""
    callbacks: list[ModelCheckpoint | EarlyStopping] = [
        *find_callbacks(trainer, ModelCheckpoint),
        *find_callbacks(trainer, EarlyStopping),
    ]
    return [Monitor(callback.monitor, callback.mode) for callback in callbacks if callback.monitor]


def choose_monitor(trainer: Trainer, default: str) -> Monitor:
    """Return the first validation metric that a callback monitors, or else `default`."""
    monitors = (monitor for monitor in list_monitors(trainer) if monitor.name.startswith("val_"))
    return next(monitors, Monitor(default, MODES.get(default, "max")))


def add_monitor_modes(options: Mapping[str, Any]) -> dict[str, Any]:
    """Add `mode` to each callback that omits it. Lightning would minimise even an AUROC."""

    def add_mode(callback: Any) -> Any:
        match callback:
            case {"class_path": str(path), "init_args": {"monitor": str(name)} as arguments}:
                if name in MODES and path.endswith(("ModelCheckpoint", "EarlyStopping")):
                    return callback | {"init_args": {"mode": MODES[name]} | arguments}
        return callback

    callbacks = list(map(add_mode, list_callbacks(options)))
    return {**options, "callbacks": callbacks} if callbacks else dict(options)


def check_monitors(trainer: Trainer, score_names: Iterable[str]) -> None:
    """Refuse an unknown metric or a wrong mode. Lightning checks only after the first epoch."""
    logged = {"epoch", "step", *(name for name in score_names if not name.startswith("test_"))}
    for name, mode in list_monitors(trainer):
        if name not in logged and not has_custom_callback(trainer):
            raise make_unknown_name_error("metric to monitor", name, logged)
        if mode != MODES.get(name, mode):
            raise XrayfuseError(
                f"trainer.callbacks: mode must be '{MODES[name]}' to monitor {name}, got '{mode}'"
            )
