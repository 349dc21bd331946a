"""Arrays that spill to disk when they are large relative to the memory limit."""

import math
from collections.abc import Sequence
from tempfile import TemporaryFile
from typing import Any, Protocol

import numpy as np

from xrayfuse.io.cache_space import get_cache_directory, require_space
from xrayfuse.runtime.memory import get_memory_limit

MAX_MEMORY_FRACTION = 1 / 50  # A fit holds several such arrays at once.
MIN_SPILL_BYTES = 2**24
CHUNK_BYTES = 2**24


class RowSource(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, rows: np.ndarray | slice, /) -> np.ndarray:
        """Return a copy if `rows` is an index array."""


def allocate_zeros(
    shape: Sequence[int], dtype: Any = np.float32, spill: bool = False
) -> np.ndarray:
    """Return zeros, backed by a temporary file if large. `spill` ignores the memory limit."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if byte_count <= MIN_SPILL_BYTES or not (
        spill or byte_count > MAX_MEMORY_FRACTION * get_memory_limit()
    ):
        return np.zeros(shape, dtype)
    get_cache_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    require_space(byte_count, "the arrays that do not fit in memory")
    with TemporaryFile(dir=get_cache_directory()) as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=tuple(shape)))


def take_rows(source: RowSource, rows: np.ndarray, spill: bool = False) -> np.ndarray:
    first_row = source[rows[:1]]
    output = allocate_zeros((len(rows), *first_row.shape[1:]), first_row.dtype, spill)
    for chunk in list_row_chunks(output):
        output[chunk] = source[rows[chunk]]
    return output


def list_row_chunks(X: np.ndarray) -> list[slice]:
    chunk_rows = max(1, CHUNK_BYTES // max(1, X[:1].nbytes))
    return [slice(start, start + chunk_rows) for start in range(0, len(X), chunk_rows)]
