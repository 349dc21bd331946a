"""A shard of the cache: a file of rows, and an Arrow file that lists their keys.

Both are immutable, and a shard is visible only once its index exists. Writers therefore need no
file locks, which are unreliable on network file systems.
"""

import json
import os
import time
import uuid
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from xrayfuse.errors import XrayfuseError
from xrayfuse.io.cache_space import INDEX_SUFFIX, ROWS_SUFFIX

CHUNK_BYTES = 2**20  # A chunk fits in the CPU cache.
CRC_BYTES = 4


@dataclass(frozen=True, eq=False)
class Shard:
    """`seconds_per_row` is the mean time to compute a row, and `crc` is the file's CRC-32."""

    file: Path
    keys: pa.Array
    dtype: np.dtype
    row_shape: tuple[int, ...]
    seconds_per_row: float
    crc: int

    @cached_property
    def has_valid_checksum(self) -> bool:
        crc = 0
        with self.file.open("rb") as stream:
            while chunk := stream.read(CHUNK_BYTES):
                crc = zlib.crc32(chunk, crc)
        return crc == self.crc

    def open(self) -> np.ndarray:
        """Memory-map the rows. The checksum is verified on the first call in each process."""
        with suppress(FileNotFoundError, ValueError):
            if self.has_valid_checksum:
                shape = (len(self.keys), *self.row_shape)
                return np.asarray(np.memmap(self.file, self.dtype, "r", shape=shape))
        _delete_shard(self.file)
        raise make_corrupt_shard_error(self.file.parent)


class ShardWriter:
    """Appends rows to a new shard, which becomes visible to readers on `close`."""

    def __init__(self, directory: Path, time_fraction: float) -> None:
        self.time_fraction = time_fraction
        self.file = directory / f"{uuid.uuid4().hex}{ROWS_SUFFIX}"
        self.keys: list[str] = []
        self.size, self.crc, self.start_time = 0, 0, time.perf_counter()

    def add(self, keys: Sequence[str], rows: np.ndarray) -> None:
        if not len(keys):
            return
        content = np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data
        with self.file.open("ab") as stream:
            stream.write(content)
        self.keys += keys
        self.size, self.crc = self.size + rows.nbytes, zlib.crc32(content, self.crc)
        self.layout = {"dtype": dtype_to_descr(rows.dtype), "row_shape": rows.shape[1:]}

    def close(self) -> None:
        if not self.keys:
            return
        metadata = self.layout | {"crc": self.crc, "version": get_file_version(self.file)}
        seconds = self.time_fraction * (time.perf_counter() - self.start_time)
        metadata |= {"seconds_each": seconds / len(self.keys)}
        table = pa.table({"key": self.keys}, metadata={"facts": json.dumps(metadata)})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write(table)
        content, temporary_file = sink.getvalue().to_pybytes(), self.file.with_suffix(".draft")
        temporary_file.write_bytes(content + _compute_index_checksum(content, self.file.parent))
        temporary_file.replace(self.file.with_suffix(INDEX_SUFFIX))
        self.keys = []

    def abandon(self) -> None:
        """Delete the rows, unless `close` has committed them."""
        if not self.file.with_suffix(INDEX_SUFFIX).exists():
            self.file.unlink(missing_ok=True)


def list_shards(directory: Path) -> list[Shard]:
    """Return the valid shards, and delete corrupt ones so that their rows are recomputed."""
    shards = []
    for index_file in sorted(directory.glob(f"*{INDEX_SUFFIX}")):
        file = index_file.with_suffix(ROWS_SUFFIX)
        try:
            shards.append(_read_index(file, get_file_version(file), get_file_version(index_file)))
        except (FileNotFoundError, ValueError):
            _delete_shard(file)
        except OSError:  # A transient error: the files may be valid, and in use by another process.
            continue
    return shards


def get_file_version(file: str | Path) -> tuple[int, ...]:
    """Return (inode, size, mtime, ctime), which changes on every write or replacement."""
    stat_result = os.stat(file)
    return stat_result.st_ino, stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns


def make_corrupt_shard_error(directory: Path) -> XrayfuseError:
    return XrayfuseError(f"the cache {directory} was damaged or changed. Run the command again")


@lru_cache(maxsize=2**14)
def _read_index(file: Path, version: tuple[int, ...], index_version: tuple[int, ...]) -> Shard:
    """Parse a shard's index. The versions invalidate the `lru_cache` entry."""
    content = file.with_suffix(INDEX_SUFFIX).read_bytes()
    if content[-CRC_BYTES:] != _compute_index_checksum(content[:-CRC_BYTES], file.parent):
        raise ValueError("the index is damaged")
    table = pa.ipc.open_stream(content[:-CRC_BYTES]).read_all()
    metadata: dict[str, Any] = json.loads(table.schema.metadata[b"facts"])
    dtype = metadata["dtype"]
    dtype = descr_to_dtype(dtype if isinstance(dtype, str) else list(map(tuple, dtype)))
    keys, row_shape = table["key"].combine_chunks(), tuple(metadata["row_shape"])
    shard = Shard(file, keys, dtype, row_shape, metadata["seconds_each"], metadata["crc"])
    if version != tuple(metadata["version"]) and not shard.has_valid_checksum:
        raise ValueError("the rows are damaged")
    return shard


def _compute_index_checksum(content: bytes, directory: Path) -> bytes:
    """Include the store's name, so that a shard is invalid in any other store."""
    return zlib.crc32(content, zlib.crc32(directory.name.encode())).to_bytes(CRC_BYTES)


def _delete_shard(file: Path) -> None:
    with suppress(OSError):
        file.with_suffix(INDEX_SUFFIX).unlink()
        file.unlink()
