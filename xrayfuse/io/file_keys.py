"""Key files by their content, and read them again only if they may have changed."""

import hashlib
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from joblib import cpu_count
from xxhash import xxh3_128, xxh3_128_hexdigest

from xrayfuse.io.arrays import hash_scan
from xrayfuse.io.cache import Store
from xrayfuse.io.scan import InMemoryImage
from xrayfuse.io.shards import get_file_version

MAX_CHUNK_FILES = 256
# Timestamps are coarse, so a younger file could change without changing its version.
MIN_AGE_NS = 3 * 10**9
KEY_DTYPE = np.dtype("S32")


def get_file_keys(paths: Sequence[str]) -> list[str]:
    """Return each file's content hash, which is cached by its path, inode, size and times."""
    keys = np.zeros(len(paths), KEY_DTYPE)
    directory, max_ctime_ns = os.getcwd(), time.time_ns() - MIN_AGE_NS
    versions = np.array([_hash_version(directory, path, max_ctime_ns) for path in paths], object)
    if len(cacheable := np.flatnonzero(versions != "")):
        store = Store("hashes", "xxh3")
        keys[cacheable] = store.get_or_compute(
            versions[cacheable].tolist(), lambda rows: _hash_files(paths, cacheable[rows]), 2**14
        )[:]
    remaining = np.flatnonzero(keys == b"")
    keys[remaining] = _hash_files(paths, remaining)
    # No store has such a key, so decoding opens the file and reports the cause.
    return [
        key.decode() or f"unopened {path}" for key, path in zip(keys.tolist(), paths, strict=True)
    ]


def hash_content(path: str) -> str:
    """Hash a file 30 times as fast as SHA-256 does. A cache key need not be cryptographic."""
    with Path(path).open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def _hash_version(directory: str, path: str, max_ctime_ns: int) -> str:
    """Return "" if it is unreliable. Any program can set the mtime back, but none the ctime."""
    if sys.platform == "win32":  # There the ctime is that of the file's creation.
        return ""
    try:
        version = get_file_version(path)
    except OSError:
        return ""
    if version[-1] > max_ctime_ns:
        return ""
    absolute_path = os.path.join(directory, path)
    return xxh3_128_hexdigest(f"{version}{absolute_path!a}".encode())


def _hash_files(paths: Sequence[str], rows: np.ndarray) -> np.ndarray:
    """Hash `paths` at the indices `rows`. An unreadable file gets an empty key."""

    def hash_row(row: int) -> str:
        if isinstance(path := paths[row], InMemoryImage):
            return hash_scan(path.value)
        try:
            return hash_content(path)
        except OSError:
            return ""

    chunks = np.array_split(rows, max(cpu_count(), len(rows) // MAX_CHUNK_FILES))
    with ThreadPoolExecutor(cpu_count()) as pool:
        hashes = pool.map(lambda chunk: np.array(list(map(hash_row, chunk)), KEY_DTYPE), chunks)
        return np.concatenate(list(hashes))
