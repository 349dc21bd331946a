"""Worker processes for decoding. They avoid the GIL, and isolate a decoder that crashes.

`multiprocessing` would re-run a script without a `__main__` guard, and its pools, like loky's, lose
every pending task when one worker crashes.
"""

import atexit
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from threading import Thread, Timer
from typing import IO, Any, cast

TIMEOUT_SECONDS = 120  # Corrupt data can send a decoder into an infinite loop.
WORKER_SCRIPT = Path(__file__).with_name("worker_process.py")
SINGLE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"], "1"
)


class WorkerStartError(ChildProcessError):
    """The worker process did not start."""


class WorkerPool:
    """Thread-safe. Each worker imports `module_name`, and exits at the latest with its parent."""

    def __init__(self, module_name: str) -> None:
        self.module_name = module_name
        self.workers: list[Popen[bytes]] = []
        self.idle_workers: list[Popen[bytes]] = []

    def start_workers(self, count: int) -> None:
        """Return at once. Each worker joins `idle_workers` when it has finished its imports."""

        def add_when_ready(worker: Popen[bytes]) -> None:
            with suppress(WorkerStartError):
                self.idle_workers.append(_wait_until_ready(worker))

        with suppress(WorkerStartError):
            for _ in range(count):
                Thread(target=add_when_ready, args=[self._spawn_worker()], daemon=True).start()

    def call[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return `function(*arguments)` from an idle worker, or else from a new one.

        Raises:
            ChildProcessError: The worker crashed or timed out, or `function` raised.
        """
        try:
            worker = self.idle_workers.pop()
        except IndexError:
            worker = _wait_until_ready(self._spawn_worker())
        requests, responses = cast(IO[bytes], worker.stdin), cast(IO[bytes], worker.stdout)
        watchdog = Timer(TIMEOUT_SECONDS, worker.kill)
        watchdog.start()
        try:
            pickle.dump((function, arguments), requests)
            requests.flush()
            result = pickle.load(responses)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError) as error:
            _stop_worker(worker)
            raise ChildProcessError("the worker process crashed") from error
        finally:
            watchdog.cancel()
        self.idle_workers.append(worker)
        return result

    def close(self) -> None:
        while self.workers:
            _stop_worker(self.workers.pop())

    def _spawn_worker(self) -> Popen[bytes]:
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        environment = os.environ | SINGLE_THREAD | {"PYTHONPATH": search_path}
        command = [sys.executable, "-P", str(WORKER_SCRIPT), self.module_name]
        try:
            worker = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=environment)
        except OSError as error:
            raise WorkerStartError from error
        self.workers.append(worker)
        return worker


@cache
def get_shared_pool(module_name: str, process_id: int) -> WorkerPool:
    """Return a pool that is closed at exit. A forked process must not use its parent's pipes."""
    pool = WorkerPool(module_name)
    atexit.register(lambda: pool.close() if os.getpid() == process_id else None)
    return pool


def _wait_until_ready(worker: Popen[bytes]) -> Popen[bytes]:
    with suppress(ValueError):  # `close` was called meanwhile.
        if b"ready\n" in cast(IO[bytes], worker.stdout):  # Start-up hooks may print other lines.
            return worker
    raise WorkerStartError


def _stop_worker(worker: Popen[bytes]) -> None:
    with suppress(OSError), worker:  # `__exit__` closes the pipes and reaps the process.
        worker.kill()
