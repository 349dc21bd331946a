"""A content-addressed disk cache that holds one array row per image."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow.compute import index_in

from xrayfuse.errors import XrayfuseError
from xrayfuse.io.cache_space import get_cache_directory, lock_store
from xrayfuse.io.shards import (
    CHUNK_BYTES,
    Shard,
    ShardWriter,
    list_shards,
    make_corrupt_shard_error,
)
from xrayfuse.runtime.ranks import iterate_partitions

SHARD_BYTES = 256 * 2**20
MAX_OPEN_SHARDS = 64  # Each uses a file descriptor, and the limit can be as low as 256.
PACKAGE_DIRECTORY = Path(__file__).parents[1]


def hash_values(*settings: Any) -> str:
    """Return a 32-digit hash of JSON-serialisable values."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:32]


def hash_file(path: str | Path) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


@cache
def hash_source_files(*patterns: str) -> str:
    """Hash the package's files that match the glob `patterns`."""
    files = sorted(file for pattern in patterns for file in PACKAGE_DIRECTORY.glob(pattern))
    return hash_values(*map(hash_file, files))


@dataclass
class ShardedArray:
    """A memory-mapped array that is spread over shards. Indexing gives a fresh copy.

    Attributes:
        keys: The cache key of each row.
    """

    store: "Store"
    keys: Sequence[str]
    shards: list[Shard]
    shard_indices: np.ndarray
    row_indices: np.ndarray
    _open_arrays: dict[int, np.ndarray] = field(default_factory=dict, repr=False)

    @property
    def seconds(self) -> float:
        """The time that the rows originally took to compute."""
        return float(
            np.array([shard.seconds_per_row for shard in self.shards])[self.shard_indices].sum()
        )

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, index: np.ndarray | Sequence[int] | slice) -> np.ndarray:
        shard_indices, row_indices = self.shard_indices[index], self.row_indices[index]
        output = np.empty((len(row_indices), *self.shards[0].row_shape), self.shards[0].dtype)
        chunk_rows = max(1, CHUNK_BYTES // (output.itemsize * math.prod(output.shape[1:])))
        for shard in np.unique(shard_indices):
            rows, output_indices = self._open_shard(shard), np.flatnonzero(shard_indices == shard)
            for chunk in np.split(
                output_indices, range(chunk_rows, len(output_indices), chunk_rows)
            ):
                shard_rows: np.ndarray = row_indices[chunk]
                output[chunk] = rows[shard_rows]
        return output

    def __getstate__(self) -> dict[str, Any]:
        """Omit the memory maps, which each data loader worker opens for itself."""
        return vars(self) | {"_open_arrays": {}}

    def open(self) -> None:
        """Verify the shards' checksums once, before data loader workers are started."""
        for shard in range(len(self.shards)):
            self._open_shard(shard)

    def _open_shard(self, shard: int) -> np.ndarray:
        if (rows := self._open_arrays.get(shard)) is None:
            rows = self.shards[shard].open()
            if len(self._open_arrays) < MAX_OPEN_SHARDS:
                self._open_arrays[shard] = rows
        return rows


class Store:
    """The cached rows for one set of settings. Several processes can write concurrently."""

    def __init__(self, kind: str, *settings: Any) -> None:
        self.name = f"{kind}-{hash_values(*settings)}"
        self.directory = get_cache_directory() / self.name
        lock_store(self.directory, self)

    def find_missing_indices(self, keys: Sequence[str]) -> np.ndarray:
        """Return the index of the first occurrence of each key that is not cached."""
        key_array = pa.array(keys, pa.string())
        missing_indices = np.flatnonzero(
            _find_row_indices(key_array, list_shards(self.directory)) < 0
        )
        missing_keys = key_array.take(missing_indices)
        return missing_indices[index_in(missing_keys.unique(), missing_keys).to_numpy()]

    def iterate_partitions(self, keys: Sequence[str]) -> Iterator[tuple[int, int]]:
        """Yield the partitions of `keys` that this rank computes; see `iterate_partitions`."""
        return iterate_partitions(lambda: self.directory / hash_values(keys))

    def get_rows(self, keys: Sequence[str]) -> ShardedArray:
        shards = list_shards(self.directory)
        row_indices = _find_row_indices(pa.array(keys, pa.string()), shards)
        pa.default_memory_pool().release_unused()  # Arrow would retain 0.6 GB per million keys.
        if (row_indices < 0).any():
            raise make_corrupt_shard_error(self.directory)
        starts = np.cumsum([0, *(len(shard.keys) for shard in shards)])
        shard_numbers = starts.searchsorted(row_indices, "right") - 1
        used_shards, shard_indices = np.unique(shard_numbers, return_inverse=True)
        return ShardedArray(
            self,
            keys,
            [shards[i] for i in used_shards],
            shard_indices,
            row_indices - starts[shard_numbers],
        )

    def get_or_compute(
        self, keys: Sequence[str], compute: Callable[[np.ndarray], np.ndarray], batch_size: int
    ) -> ShardedArray:
        """Return the rows of `keys`. `compute` maps indices of uncached keys to their rows."""
        for partition, partition_count in self.iterate_partitions(keys):
            if not len(pending_indices := self.find_missing_indices(keys)):
                break
            pending_indices = pending_indices[pending_indices % partition_count == partition]
            with self.open_writer() as append_rows:
                for start in range(0, len(pending_indices), batch_size):
                    batch_indices = pending_indices[start : start + batch_size]
                    append_rows([keys[index] for index in batch_indices], compute(batch_indices))
        return self.get_rows(keys)

    @contextmanager
    def open_writer(
        self, time_fraction: float = 1
    ) -> Iterator[Callable[[Sequence[str], np.ndarray], None]]:
        """Yield a function that appends a batch of rows under their keys.

        Args:
            time_fraction: The fraction of the elapsed time to attribute to this store's rows.
        """
        shard = ShardWriter(self.directory, time_fraction)

        def append_rows(keys: Sequence[str], rows: np.ndarray) -> None:
            nonlocal shard
            with self._translate_os_errors():
                shard.add(keys, rows)
                if shard.size >= SHARD_BYTES:
                    shard.close()
                    shard = ShardWriter(self.directory, time_fraction)

        try:
            yield append_rows
            with self._translate_os_errors():
                shard.close()
        finally:
            shard.abandon()

    @contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise XrayfuseError(
                f"cannot write to the cache {self.directory.parent}: {error}"
            ) from error


def _find_row_indices(keys: pa.Array, shards: Sequence[Shard]) -> np.ndarray:
    """Return each key's row index in the concatenated `shards`, or -1."""
    stored_keys = pa.chunked_array([shard.keys for shard in shards], pa.string())
    return index_in(keys, stored_keys).fill_null(-1).to_numpy()
