"""Background tasks whose results are discarded when their inputs change."""

import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from xrayfuse.errors import XrayfuseError, format_os_error
from xrayfuse.options import format_one_line

# A task that finishes within this timeout is shown without a progress bar.
INITIAL_WAIT_SECONDS = 0.1


@dataclass(frozen=True)
class TaskResult[T]:
    value: T | None = None
    error: str = ""
    is_pending: bool = False


def capture_errors[T](function: Callable[..., T], *inputs: Any) -> TaskResult[T]:
    """Return the value of `function(*inputs)`, or its error message."""
    try:
        return TaskResult(function(*inputs))
    except XrayfuseError as error:
        return TaskResult(error=str(error))
    except OSError as error:
        return TaskResult(error=format_os_error(error))
    except Exception as error:  # The page must report unexpected errors too.
        traceback.print_exc()
        return TaskResult(error=f"unexpected error: {format_one_line(error)}")


class BackgroundTask[T]:
    """Runs a function in a worker thread, and caches the result for the latest inputs."""

    def __init__(self, function: Callable[..., T]) -> None:
        self._function, self._executor = function, ThreadPoolExecutor(1)
        self._inputs: tuple[Any, ...] = ()
        self._future: Future[TaskResult[T]] | None = None

    def __call__(self, *inputs: Any) -> TaskResult[T]:
        if not self._future or inputs != self._inputs:
            if self._future:
                self._future.cancel()
            self._inputs = inputs
            self._future = self._executor.submit(capture_errors, self._function, *inputs)
            wait([self._future], INITIAL_WAIT_SECONDS)
        return self._future.result() if self._future.done() else TaskResult(is_pending=True)
