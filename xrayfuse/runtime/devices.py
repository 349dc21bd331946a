"""The device for work outside a Trainer."""

from collections.abc import Mapping
from typing import Any

import torch

from xrayfuse.errors import XrayfuseError
from xrayfuse.runtime.ranks import get_local_rank


def choose_device(trainer_options: Mapping[str, Any]) -> torch.device:
    """Return the device that a Trainer with these options would give this rank."""
    accelerator, devices = trainer_options.get("accelerator"), trainer_options.get("devices")
    if accelerator == "mps":
        if not torch.backends.mps.is_available():
            raise XrayfuseError("trainer.accelerator is mps, but no Apple GPU is available")
        return torch.device("mps")
    count = torch.cuda.device_count() if accelerator != "cpu" and torch.cuda.is_available() else 0
    indices = _parse_gpu_indices(devices)
    if not all(0 <= index < count for index in indices):
        usable = f"this machine's are numbered 0 to {count - 1}" if count else "no GPU is in use"
        raise XrayfuseError(f"trainer.devices {devices} names GPUs, but {usable}")
    if accelerator == "cuda" and not count:
        raise XrayfuseError("trainer.accelerator is cuda, but no GPU is available")
    if not count:
        return torch.device("cpu")
    indices = indices or list(range(count))
    # A scheduler may show each rank only its own GPU.
    return torch.device("cuda", indices[get_local_rank() % len(indices)])


def _parse_gpu_indices(devices: Any) -> list[int]:
    """Lightning reads `2,3`, `2,` and `[2, 3]` as GPU indices, but `2` as a count."""
    items = devices.split(",") if isinstance(devices, str) and "," in devices else devices
    if not isinstance(items, list | tuple):
        return []
    try:
        return [int(item) for item in items if item != ""]
    except (TypeError, ValueError):
        raise XrayfuseError(
            f"trainer.devices must be a count or GPUs' numbers, as in 2 or 2,3, not {devices}"
        ) from None


def parse_device(name: str | None) -> torch.device:
    """Parse a name such as `cpu` or `cuda:1`. Without one, return a GPU if there is one."""
    try:
        return torch.empty(0, device=name).device if name else choose_device({})
    except (RuntimeError, AssertionError) as error:
        raise XrayfuseError(f"--device {name} is not available") from error
