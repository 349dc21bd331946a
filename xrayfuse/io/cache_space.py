"""The cache's directory, size limit and least-recently-used eviction."""

import gc
import math
import os
import re
import shutil
import socket
import time
import uuid
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from platformdirs import user_cache_path

from xrayfuse.errors import XrayfuseError

GB = 10**9
DEFAULT_LIMIT_GB = 20
ROWS_SUFFIX, INDEX_SUFFIX = ".rows", ".arrow"
SHARD_FILE_GLOB = "[0-9a-f]" * 32 + ".*"
# Only directories that match are deleted, since XRAYFUSE_CACHE may hold other files.
STORE_NAME = re.compile(r"[a-z]+-[0-9a-f]{32}")
# A process on another host cannot be polled, so its lock expires instead.
REMOTE_LOCK_TIMEOUT_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class StoreUsage:
    directory: Path
    size: int
    last_used: float
    is_in_use: bool


def get_cache_directory() -> Path:
    return Path(os.environ.get("XRAYFUSE_CACHE") or user_cache_path("xrayfuse")).expanduser()


def has_explicit_limit() -> bool:
    return bool(os.environ.get("XRAYFUSE_CACHE_GB"))


def get_cache_limit() -> float:
    text = os.environ.get("XRAYFUSE_CACHE_GB") or DEFAULT_LIMIT_GB
    try:
        return float(text) * GB
    except ValueError:
        raise XrayfuseError(f"XRAYFUSE_CACHE_GB must be a number, got '{text}'") from None


def lock_store(directory: Path, owner: object) -> None:
    """Create a store's directory, and protect it from eviction for the lifetime of `owner`."""
    # Mode 700, since it holds patient images or features derived from them.
    directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory.mkdir(mode=0o700, exist_ok=True)
    lock_file = directory / f"{uuid.uuid4().hex}@{socket.gethostname()}@{os.getpid()}.claim"
    lock_file.touch()
    weakref.finalize(owner, lock_file.unlink, missing_ok=True)


def list_store_usage() -> list[StoreUsage]:
    """Return the usage of each store, the least recently used first."""
    stores = []
    for directory in get_cache_directory().glob("*"):
        with suppress(FileNotFoundError):  # A concurrent run may be evicting it.
            if STORE_NAME.fullmatch(directory.name):
                size = sum(file.stat().st_size for file in directory.glob(SHARD_FILE_GLOB))
                is_in_use = any(map(_is_lock_active, directory.glob("*.claim")))
                stores.append(StoreUsage(directory, size, directory.stat().st_mtime, is_in_use))
    return sorted(stores, key=lambda store: store.last_used)


def evict_stores(limit: float, keep_since: float = math.inf) -> None:
    """Delete unlocked stores, the least recently used first, down to `limit` bytes.

    Args:
        keep_since: A timestamp. Stores that were used since then are never deleted.
    """
    stores = list_store_usage()
    excess_bytes = sum(store.size for store in stores) - limit
    if excess_bytes > 0:
        gc.collect()  # A traceback that a library retains can keep a finished job's locks alive.
        stores = list_store_usage()
    for store in stores:
        is_protected = store.is_in_use or store.last_used >= keep_since
        if (excess_bytes > 0 or limit == 0) and not is_protected:
            # Indices go first, so that no reader finds an index without its rows.
            for index_file in store.directory.glob(f"*{INDEX_SUFFIX}"):
                index_file.unlink(missing_ok=True)
            shutil.rmtree(store.directory, ignore_errors=True)
            excess_bytes -= store.size


def require_space(size: int, description: str) -> None:
    free_bytes = shutil.disk_usage(get_cache_directory()).free
    if size > free_bytes:
        raise XrayfuseError(
            f"{description} need {size / GB:,.1f} GB in the cache, but {get_cache_directory()} has "
            f"{free_bytes / GB:,.1f} GB free. Set XRAYFUSE_CACHE to a larger disk, run "
            "`xrayfuse cache --clear`, or use a smaller --size or fewer --features"
        )


def _is_lock_active(lock_file: Path) -> bool:
    owner = re.fullmatch(r"\w+@(?P<host>.*)@(?P<process>\d+)", lock_file.stem)
    if not owner:
        return False
    if owner["host"] == socket.gethostname():
        return psutil.pid_exists(int(owner["process"]))
    return (
        lock_file.exists() and time.time() - lock_file.stat().st_mtime < REMOTE_LOCK_TIMEOUT_SECONDS
    )
