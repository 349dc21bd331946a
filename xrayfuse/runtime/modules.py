"""The base class of fitted steps, and the bridge between NumPy arrays and torch modules."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

CPU = torch.device("cpu")
CHUNK_ROWS = 512


class FittedModule(nn.Module):
    """A module whose state is its constructor's arguments, kept in attributes of the same names.

    An array or tensor that is assigned to an attribute becomes a buffer, and a list of modules
    becomes a `ModuleList`. A subclass can be a dataclass, if no such field has a default.

    Attributes:
        chunk_values: The maximum number of input values in one chunk of `transform`.
    """

    chunk_values = 2**23

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        nn.Module.__init__(module)  # The `__init__` of a dataclass does not call it.
        return module

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, np.ndarray):
            value = as_tensor(value)
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter | nn.Buffer):
            value = nn.Buffer(value)
        elif isinstance(value, list) and value and isinstance(value[0], nn.Module):
            value = nn.ModuleList(value)
        super().__setattr__(name, value)

    def transform(self, X: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Apply `forward` to the rows of an array, in float32. `out` may be `X` itself."""
        inputs = [X.astype(np.float32, copy=False)]
        return apply_in_chunks(self, inputs, get_device(self), out, self.chunk_values)


def as_tensor(array: np.ndarray) -> Tensor:
    """Convert floats to float32. A contiguous, writable array of that type is not copied."""
    return torch.from_numpy(
        np.require(array, "f4" if array.dtype.kind == "f" else None, ["C", "W"])
    )


def get_device(module: nn.Module) -> torch.device:
    return next((buffer.device for buffer in module.buffers()), CPU)


@torch.no_grad()
def apply_in_chunks(
    function: Callable[..., Tensor],
    arrays: Sequence[np.ndarray],
    device: torch.device = CPU,
    out: np.ndarray | None = None,
    chunk_values: int = FittedModule.chunk_values,
) -> np.ndarray:
    """Call `function` with a chunk of rows of each array, which may be memory-mapped."""
    row_count, row_values = len(arrays[0]), sum(array[:1].size for array in arrays)
    chunk_rows = min(max(chunk_values // max(row_values, 1), 1), CHUNK_ROWS)
    for start in range(0, max(row_count, 1), chunk_rows):
        rows = slice(start, start + chunk_rows)
        chunks = (torch.from_numpy(np.require(array[rows], None, ["C", "W"])) for array in arrays)
        result = function(*(chunk.to(device) for chunk in chunks)).cpu().numpy()
        if out is None:
            out = np.empty((row_count, *result.shape[1:]), result.dtype)
        out[rows] = result
    assert out is not None
    return out
