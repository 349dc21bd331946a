"""Runs commands in subprocesses that outlive the page that started them."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import Any, Literal

import psutil

from xrayfuse.console import PROGRESS_LINE, PROGRESS_VARIABLE

TERMINATE_TIMEOUT_SECONDS = 15

State = Literal["idle", "running", "finished", "cancelled", "failed"]


@dataclass
class Status:
    """`progress` holds the `description`, `done` and `total` of the current progress bar."""

    state: State
    notes: list[str] = field(default_factory=list)
    progress: dict[str, str] | None = None
    error: str = ""


class Job:
    """Runs one command at a time.

    Attributes:
        output_path: The output of the latest command.
        inputs_key: Identifies the inputs of the latest command.
        result: A snapshot of the output at completion, which the caller sets.
    """

    def __init__(self, log_file: Path) -> None:
        self.log_file, self.output_path = log_file, Path()
        self.inputs_key: Any = None
        self.result: Any = None
        self._process: subprocess.Popen[bytes] | None = None
        self._is_cancelled = False
        self._lock = Lock()

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def has_finished(self) -> bool:
        return self._process is not None and self._process.poll() == 0

    def start(self, arguments: Sequence[str], output_path: Path, inputs_key: Any = None) -> None:
        """Replace a running command if `inputs_key` differs, and otherwise leave it running."""
        if inputs_key != self.inputs_key:
            self.cancel()
        with self._lock:
            if self.is_running:
                return
            with self.log_file.open("wb") as log_file:
                self._process = subprocess.Popen(
                    # -P keeps the working directory off sys.path.
                    [sys.executable, "-P", "-m", "xrayfuse", *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=log_file,
                    env=os.environ | {PROGRESS_VARIABLE: "1", "PYTHONIOENCODING": "utf-8"},
                )
            self.output_path, self.inputs_key = output_path, inputs_key
            self.result, self._is_cancelled = None, False

    def cancel(self) -> None:
        """Terminate the process and wait for it, then kill its ranks and workers."""
        with self._lock, suppress(psutil.NoSuchProcess):
            if not (self._process and self.is_running):
                return
            self._is_cancelled = True
            children = psutil.Process(self._process.pid).children(recursive=True)
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(TERMINATE_TIMEOUT_SECONDS)
            self._process.kill()
            self._process.wait()
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()

    def get_status_for(self, inputs_key: Any) -> Status:
        """Return an idle status unless the job was started with `inputs_key`."""
        return self.get_status() if inputs_key == self.inputs_key else Status("idle")

    def get_status(self) -> Status:
        if self._process is None:
            return Status("idle")
        exit_code = self._process.poll()  # Poll first, so that an exited job's log is complete.
        lines = list(filter(str.strip, self.log_file.read_text("utf-8", "replace").splitlines()))
        notes = [line for line in lines if not PROGRESS_LINE.fullmatch(line)]
        if exit_code is None:
            progress = PROGRESS_LINE.fullmatch(lines[-1]) if lines else None
            return Status("running", notes, progress.groupdict() if progress else None)
        if exit_code == 0 or self._is_cancelled:
            return Status("cancelled" if exit_code else "finished", notes)
        if notes and notes[-1].startswith("error: "):
            return Status("failed", notes[:-1], error=notes[-1].removeprefix("error: "))
        cause = "it was killed, possibly for lack of memory" if exit_code < 0 else "see the log"
        return Status("failed", notes, error=f"the job stopped unexpectedly: {cause}")
