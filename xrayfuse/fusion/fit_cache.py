"""A cache of fitting results, shared by models with the same features and rows."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MAX_CACHE_BYTES = 2 * 2**30


class Entry(NamedTuple):
    result: Any
    seconds: float
    byte_count: int


@dataclass
class FitCache:
    """Stores results while their arrays total at most `max_bytes`; by default, no arrays."""

    max_bytes: int = 0
    seconds_saved: float = 0.0
    entries: dict[Hashable, Entry] = field(default_factory=dict)

    def get[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        if entry := self.entries.get(key):
            self.seconds_saved += entry.seconds
            return entry.result
        start_time = time.perf_counter()
        result = compute()
        parts = result if isinstance(result, tuple) else [result]
        byte_count = sum(getattr(part, "nbytes", 0) for part in parts)
        if byte_count + sum(entry.byte_count for entry in self.entries.values()) <= self.max_bytes:
            self.entries[key] = Entry(result, time.perf_counter() - start_time, byte_count)
        return result

    def evict_arrays(self, max_bytes: int) -> None:
        """Remove the results that hold arrays, and set a new limit."""
        self.entries = {key: entry for key, entry in self.entries.items() if not entry.byte_count}
        self.max_bytes = max_bytes
