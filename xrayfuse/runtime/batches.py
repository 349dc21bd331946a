"""The extraction pipeline, which overlaps reading, computing and writing of batches."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from xrayfuse.errors import XrayfuseError
from xrayfuse.runtime.precision import use_full_precision

CPU_BATCH_SIZE, MAX_BATCH_SIZE = 64, 256
BYTES_PER_PIXEL = 1024  # Approximate peak activation memory of a CNN.
PREFETCH_BATCHES = 2

# Maps a batch's inputs, as floats on the device, to its outputs. Each has one row per image.
type Step = Callable[[list[Tensor]], list[Tensor]]


class PendingOutputs(NamedTuple):
    """Host tensors that an asynchronous device copy may still be writing to."""

    outputs: list[Tensor]
    copy_event: torch.cuda.Event | None

    @classmethod
    def copy_to_host(cls, tensors: Sequence[Tensor]) -> Self:
        """Start the copies. On CUDA, they go to pinned memory and do not block the host."""
        is_cuda = tensors[0].is_cuda
        outputs = [tensor.to("cpu", non_blocking=is_cuda) for tensor in tensors]
        stream = torch.cuda.current_stream(tensors[0].device) if is_cuda else None
        return cls(outputs, stream.record_event() if stream else None)

    def wait_for_arrays(self) -> list[np.ndarray]:
        if self.copy_event:
            self.copy_event.synchronize()
        return [output.numpy() for output in self.outputs]


def run_batches[Tag](
    step: Step, batches: Iterable[tuple[Tag, Sequence[np.ndarray]]], device: torch.device
) -> Generator[tuple[Tag, list[np.ndarray]]]:
    """Yield each batch's tag and outputs, in order. Inputs pass through `to_float_images`."""
    staged = _prefetch((tag, _stage_inputs(inputs, device)) for tag, inputs in batches)
    launched = _prefetch((tag, _launch_step(step, inputs, device)) for tag, inputs in staged)
    with closing(staged), closing(launched):
        for tag, batch in launched:
            yield tag, batch.wait_for_arrays()


def run_batch(step: Step, inputs: Sequence[np.ndarray], device: torch.device) -> list[np.ndarray]:
    return _launch_step(step, _stage_inputs(inputs, device), device).wait_for_arrays()


def choose_batch_size(side: int, device: torch.device) -> int:
    """Return a batch size for images of `side` × `side` pixels, from the free GPU memory."""
    if device.type != "cuda":
        return CPU_BATCH_SIZE
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return int(np.clip(free_bytes // (BYTES_PER_PIXEL * side**2), 1, MAX_BATCH_SIZE))


def to_float_images(values: Tensor) -> Tensor:
    """Convert uint16 (B, H, W) to (B, 1, H, W) in [0, 1]. Other dtypes are only cast."""
    if values.dtype != torch.uint16:
        return values.float()
    # A GPU divides by a Python scalar through its reciprocal, which rounds differently.
    white = torch.full((), np.iinfo(np.uint16).max, dtype=torch.float32, device=values.device)
    return values[:, None].float().div_(white)


def _stage_inputs(inputs: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Return tensors, in pinned memory for a GPU so that the copy does not block the host."""
    tensors = list(map(torch.from_numpy, inputs))
    with _select_device(device):
        return [tensor.pin_memory() for tensor in tensors] if device.type == "cuda" else tensors


def _launch_step(step: Step, inputs: list[Tensor], device: torch.device) -> PendingOutputs:
    is_cuda = device.type == "cuda"
    with torch.inference_mode(), use_full_precision(device), _select_device(device):
        device_inputs = [
            to_float_images(tensor.to(device, non_blocking=is_cuda)) for tensor in inputs
        ]
        return PendingOutputs.copy_to_host(run_with_oom_retry(step, device_inputs))


def run_with_oom_retry(step: Step, inputs: list[Any]) -> list[Tensor]:
    """Call `step`, and halve the batch for as long as the GPU runs out of memory."""
    try:
        return step(inputs)
    except torch.OutOfMemoryError as error:
        if len(inputs[0]) == 1:
            raise XrayfuseError(
                "a single image needs more memory than the GPU has free. Use a smaller --size, or "
                "use the CPU"
            ) from error
    middle = math.ceil(len(inputs[0]) / 2)
    halves = ([part[rows] for part in inputs] for rows in (slice(middle), slice(middle, None)))
    outputs = zip(*(run_with_oom_retry(step, half) for half in halves), strict=True)
    return list(map(torch.cat, outputs))


def _select_device(device: torch.device) -> AbstractContextManager:
    """Set this thread's CUDA device; otherwise it would also create a context on GPU 0."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _prefetch[Item](items: Iterator[Item]) -> Generator[Item]:
    """Yield `items`, which a background thread produces in advance. No item may be None."""
    executor = ThreadPoolExecutor(1)
    try:
        pending = deque(executor.submit(next, items, None) for _ in range(PREFETCH_BATCHES))
        while (item := pending.popleft().result()) is not None:
            pending.append(executor.submit(next, items, None))
            yield item
    finally:
        executor.shutdown(cancel_futures=True)
