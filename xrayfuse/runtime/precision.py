"""Numeric precision: float32 for handcrafted features, and mixed for frozen backbones."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import Lock
from typing import Any, Literal

import torch
from torch import nn

Precision = Literal["mixed", "float32"]

# The fraction of a network's convolutions, from its input, that stay in float32. Their rounding
# errors grow through all later layers.
FLOAT32_CONVOLUTION_FRACTION = 0.25


def get_compute_dtype(
    network: nn.Module, precision: Precision, device: torch.device
) -> torch.dtype:
    """Return the dtype for matrix products and convolutions.

    A GPU uses float16, which is as fast as bfloat16 and has three more mantissa bits. A
    convolutional network needs those bits, so on a CPU it stays in float32.
    """
    if precision == "mixed" and device.type == "cuda":
        return torch.float16
    if precision == "mixed" and device.type == "cpu" and has_cpu_bfloat16():
        return torch.float32 if is_convolutional(network) else torch.bfloat16
    return torch.float32


def use_mixed_precision(
    network: nn.Module, device: torch.device, dtype: torch.dtype
) -> AbstractContextManager:
    """Autocast `network` to `dtype`, except for the first layers of a convolutional one."""
    if not is_convolutional(network):
        return torch.autocast(device.type, dtype)
    convolutions = _list_convolutions(network)
    float32_count = math.ceil(FLOAT32_CONVOLUTION_FRACTION * len(convolutions))
    return _autocast_from_layer(convolutions[float32_count], device, dtype)


def is_convolutional(network: nn.Module) -> bool:
    """A vision transformer has only one convolution, which embeds the patches."""
    return len(_list_convolutions(network)) > 1


def _list_convolutions(network: nn.Module) -> list[nn.Conv2d]:
    return [module for module in network.modules() if isinstance(module, nn.Conv2d)]


@contextmanager
def _autocast_from_layer(
    layer: nn.Module, device: torch.device, dtype: torch.dtype
) -> Iterator[None]:
    with (
        torch.autocast(device.type, dtype, enabled=False),  # Restores the setting on exit.
        layer.register_forward_pre_hook(lambda *_: torch.set_autocast_enabled(device.type, True)),
    ):
        yield


def has_cpu_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions. Emulation is far slower than float32."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class _TF32Guard:
    """Disables TF32. The setting is process-wide, so the last thread to exit restores it."""

    def __init__(self) -> None:
        self.lock, self.reference_count = Lock(), 0
        self.saved_precisions: list[tuple[Any, str]] = []

    def __enter__(self) -> None:
        backends: list[Any] = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
        with self.lock:
            if not self.reference_count:
                self.saved_precisions = [(backend, backend.fp32_precision) for backend in backends]
                for backend in backends:
                    backend.fp32_precision = "ieee"
            self.reference_count += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.reference_count -= 1
            for backend, precision in () if self.reference_count else self.saved_precisions:
                backend.fp32_precision = precision


_tf32_guard = _TF32Guard()


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Disable autocast and TF32, so that GPU results match CPU results."""
    tf32_guard = _tf32_guard if device.type == "cuda" else nullcontext()
    has_autocast = (
        torch.amp.is_autocast_available(device.type) and not torch.compiler.is_exporting()
    )
    with tf32_guard, torch.autocast(device.type, enabled=False) if has_autocast else nullcontext():
        yield
