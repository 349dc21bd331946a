"""The processes of a multi-device job: their communication, and the partitioning of work."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from xrayfuse.errors import XrayfuseError

# The other ranks wait while the first fits heads, which may take days. If a rank dies, its
# sockets close, and so the others fail at once.
GATHER_TIMEOUT = timedelta(days=365)
SHARED_NOTE = "The job stopped on all ranks."


class _Failure(NamedTuple):
    message: str


@dataclass
class _Connection:
    """A gloo group beside Lightning's. Like that one, it lasts as long as the process.

    Attributes:
        is_broken: Whether the ranks are no longer at the same collective.
    """

    group: Any = None
    is_broken: bool = False


_connection = _Connection()


def is_connected() -> bool:
    """Return whether this process has joined the other ranks, in this job or an earlier one."""
    return _connection.group is not None


@dataclass(frozen=True)
class Ranks:
    """The `count` processes that run one job. All must call the same methods in the same order.

    Attributes:
        launch: Starts the other processes if no scheduler has, and creates the default process
            group. It is called on first use, so that invalid input fails before that.
    """

    count: int = 1
    launch: Callable[[], object] = lambda: None

    def map[Result](self, work: Callable[[int, int], Result]) -> list[Result]:
        """Return every rank's `work(rank, rank_count)`. If it fails on any rank, all raise."""
        if self.count == 1:
            return [work(0, 1)]
        rank = self._connect()
        with share_failures():
            return gather(work(rank, self.count))

    @contextmanager
    def guard_collectives(self) -> Iterator[None]:
        """Wrap a block that has collectives of its own, such as DDP training.

        After an unexpected exception, the other ranks may be waiting in one of them.
        """
        try:
            yield
        except Exception as error:
            _connection.is_broken |= self.count > 1 and not isinstance(error, XrayfuseError)
            raise

    def _connect(self) -> int:
        """Join the other ranks, and return this one's index."""
        from torch import distributed

        if not distributed.is_initialized():
            self.launch()
            atexit.register(_destroy_process_group)
        if not is_connected():
            _connection.group = distributed.new_group(backend="gloo", timeout=GATHER_TIMEOUT)
        rank = distributed.get_rank()
        # For `iterate_partitions`. Lightning's launcher sets no RANK, and deletes WORLD_SIZE.
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(self.count))
        return rank


def _destroy_process_group() -> None:
    from torch import distributed

    if distributed.is_initialized():
        distributed.destroy_process_group()


def gather[Value](value: Value) -> list[Value]:
    """Return every connected rank's `value`. Raise if one of them has failed instead."""
    values = _exchange(value)
    for rank, item in enumerate(values):
        if isinstance(item, _Failure):
            raise _mark_as_shared(XrayfuseError(f"rank {rank}: {item.message}"))
    return values


@contextmanager
def share_failures() -> Iterator[None]:
    """If the block raises, make the other ranks raise too, in their next `gather`."""
    try:
        yield
    except Exception as error:
        if is_connected() and not _is_shared(error):
            kind = "" if isinstance(error, XrayfuseError) else f"{type(error).__name__}: "
            with suppress(XrayfuseError):
                _exchange(_Failure(f"{kind}{error}"))
            _mark_as_shared(error)
        raise


def _mark_as_shared(error: Exception) -> Exception:
    error.add_note(SHARED_NOTE)
    return error


def _is_shared(error: BaseException | None) -> bool:
    if error is None:
        return False
    return SHARED_NOTE in getattr(error, "__notes__", ()) or _is_shared(error.__cause__)


def _exchange(value: Any) -> list[Any]:
    from torch import distributed

    if _connection.is_broken:
        raise XrayfuseError("the ranks lost their connection after an earlier error")
    values = [None] * distributed.get_world_size()
    try:
        distributed.all_gather_object(values, value, _connection.group)
    except RuntimeError as error:
        _connection.is_broken = True
        raise XrayfuseError("another rank ended before the job was finished") from error
    return values


def get_local_rank() -> int:
    """Return this process's index among those on its node."""
    return int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)


def iterate_partitions(get_lock_stem: Callable[[], Path]) -> Iterator[tuple[int, int]]:
    """Yield each partition of some work as (index, count), while holding its file lock.

    A rank starts with its own partition, and then completes whatever the others have left. So
    nothing is computed twice, and no rank depends on one that is late or has another disk. This
    needs no connection between the ranks.
    """
    rank = int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)
    count = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS") or 1)
    if count == 1:
        yield 0, 1
        return
    stem = get_lock_stem()
    for index in ((rank + offset) % count for offset in range(count)):
        with FileLock(f"{stem}-{index}.lock"):
            yield index, count
