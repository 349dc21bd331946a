"""Overwrite protection and atomic publication of results.

`--overwrite` replaces only files that the same command wrote, and never an input.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from xrayfuse.console import is_rank_zero
from xrayfuse.data.sources import StrPath
from xrayfuse.errors import XrayfuseError
from xrayfuse.matching import format_truncated_list
from xrayfuse.report.formatting import CARD_FILE
from xrayfuse.results.detection import (
    OutputLayout,
    detect_layout,
    detect_writing_command,
    list_figure_files,
)
from xrayfuse.results.writing import write_atomically, write_json

UNFINISHED, STAGING = ".unfinished", "staging"


@dataclass(frozen=True)
class Workspace:
    """The directories of an unfinished job: one for staged results, and one for checkpoints."""

    staging_directory: Path
    progress_directory: Path
    resume: bool

    @property
    def has_progress(self) -> bool:
        return any(file.is_file() for file in self.progress_directory.rglob("*"))

    def require_same_job(self, job: Mapping[str, Any]) -> None:
        """Raise if an interrupted job had different settings, otherwise record `job`."""
        file = self.progress_directory.with_name("job.json")
        if not is_rank_zero():
            return
        if self.has_progress and file.exists():
            description = f"the interrupted run in {file.parents[1]}"
            require_same_settings(json.loads(file.read_text()), job, description)
        write_json(job, file)


@contextmanager
def open_temporary_workspace() -> Iterator[Workspace]:
    """Yield a workspace for a job that keeps no files and cannot be resumed."""
    with TemporaryDirectory() as directory:
        yield Workspace(Path(directory), Path(directory), resume=False)


def require_same_settings(
    previous: Mapping[str, Any], current: Mapping[str, Any], description: str
) -> None:
    serialize = partial(json.dumps, sort_keys=True)
    changed = [key for key in current if serialize(current[key]) != serialize(previous.get(key))]
    if changed:
        raise XrayfuseError(
            f"--resume: {description} differs in its {format_truncated_list(changed, 10)}. Repeat "
            "its command on the same data to continue, or start again with --overwrite or another "
            "--out"
        )


@contextmanager
def open_output_directory(
    out: StrPath, layout: OutputLayout, inputs: Any, overwrite: bool = False, resume: bool = False
) -> Iterator[Workspace]:
    """Yield a workspace, and move its staged files to `out` if the block raises no exception.

    Args:
        inputs: Arbitrarily nested settings. Files whose paths occur in them are never replaced.
    """
    out = Path(out)
    work_directory = out / UNFINISHED
    workspace = Workspace(work_directory / STAGING, work_directory / "progress", resume)
    if not is_rank_zero():
        yield workspace
        return
    require_directory(out)
    was_move_interrupted = (work_directory / f"moving-{layout.command}").exists()
    _require_replaceable_directory(out, layout, inputs, overwrite, was_move_interrupted)

    is_new = not out.exists()
    work_directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(work_directory / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise XrayfuseError(f"another job is writing to {out}") from None
    try:
        _prepare_workspace(workspace, layout, overwrite)
        yield workspace
        _require_replaceable_directory(out, layout, inputs, overwrite, was_move_interrupted)
        (work_directory / f"moving-{layout.command}").touch()
        _publish_files(workspace.staging_directory, out, layout)
        shutil.rmtree(workspace.progress_directory)
    except (OSError, SafetensorError) as error:  # On a full disk, these have no filename.
        if getattr(error, "filename", None):
            raise
        raise XrayfuseError(f"cannot write to {out}: {error}") from error
    finally:
        lock.release()
        if not workspace.has_progress:
            shutil.rmtree(work_directory, ignore_errors=True)
            if is_new:
                with suppress(OSError):
                    out.rmdir()


@contextmanager
def open_output_file(
    out: StrPath, command: str, inputs: Any, overwrite: bool = False
) -> Iterator[Path]:
    """Yield a temporary path that replaces `out` if the block raises no exception."""
    if not is_rank_zero():  # Other ranks write nothing.
        yield Path(out)
        return
    require_replaceable([Path(out)], command, inputs, overwrite)
    with write_atomically(Path(out)) as temporary_file:
        yield temporary_file


def require_directory(out: StrPath) -> None:
    if Path(out).exists() and not Path(out).is_dir():
        raise XrayfuseError(f"--out {out} is a file, but a folder is needed")


def require_replaceable(files: Sequence[Path], command: str, inputs: Any, overwrite: bool) -> None:
    """Raise unless each of `files` is absent, or may be overwritten by `command`."""
    existing_paths = [file for file in files if file.exists()]
    _require_no_input(existing_paths, inputs)
    for file in existing_paths:
        if file.is_dir():
            raise XrayfuseError(f"{file} is a folder")
        # An empty file may be replaced, because scripts create one to reserve a name.
        if file.stat().st_size and (writer := detect_writing_command(file)) != command:
            raise _make_foreign_file_error(file, command, writer)
        if not overwrite:
            raise XrayfuseError(f"{file} exists. Choose another --out, or --overwrite")


def require_replaceable_figures(out: Path, files: Sequence[Path], overwrite: bool) -> list[Path]:
    """Raise unless `figures` may write `files`. Return its previous files in `out`."""
    require_directory(out)
    previous_files = list_figure_files(out)
    for file in files:
        if os.path.lexists(file) and file not in previous_files:
            raise _make_foreign_file_error(file, "figures", None)
    if previous_files and not overwrite:
        raise XrayfuseError(f"{out} already holds figures. Choose another --out, or --overwrite")
    return previous_files


def _require_replaceable_directory(
    out: Path, layout: OutputLayout, inputs: Any, overwrite: bool, was_move_interrupted: bool
) -> None:
    if not (existing_paths := [out / name for name in layout.names if os.path.lexists(out / name)]):
        return
    _require_no_input(own_files := layout.list_files(out), inputs)
    card = out / "model" / CARD_FILE
    if "model" in layout.names and card.exists() and card not in own_files:
        raise _make_foreign_file_error(card, layout.command, None)
    if link := next(filter(Path.is_symlink, existing_paths), None):
        raise _make_foreign_file_error(link, layout.command, None)
    if was_move_interrupted:
        return
    if (existing_layout := detect_layout(out)) != layout:
        writer = existing_layout.command if existing_layout else None
        raise _make_foreign_file_error(existing_paths[-1], layout.command, writer)
    if not overwrite:
        raise XrayfuseError(
            f"{out} already holds {existing_paths[-1].name}. Choose another --out, or --overwrite"
        )


def _require_no_input(files: Sequence[Path], inputs: Any) -> None:
    if not files:
        return
    protected = {_get_file_id(path) for path in _iterate_strings(inputs) if os.path.isfile(path)}  # noqa: PTH113
    if input_file := next((file for file in files if _get_file_id(file) in protected), None):
        raise XrayfuseError(
            f"{input_file} is an input, and is never replaced. Choose another --out"
        )


def _make_foreign_file_error(file: Path, command: str, writer: str | None) -> XrayfuseError:
    origin = f"`{writer}` wrote it" if writer else f"it was not written by `{command}`"
    return XrayfuseError(
        f"{file} exists, and {origin}, so not even --overwrite replaces it. Choose another --out"
    )


def _prepare_workspace(workspace: Workspace, layout: OutputLayout, overwrite: bool) -> None:
    """Delete an earlier job's files, except its checkpoints and logs when resuming."""
    work_directory = workspace.progress_directory.parent
    command_file = work_directory / "command"
    if workspace.has_progress:
        if command_file.exists() and command_file.read_text() != layout.command:
            raise _make_foreign_file_error(work_directory, layout.command, command_file.read_text())
        if not (workspace.resume or overwrite):
            raise XrayfuseError(
                f"{work_directory.parent} holds an interrupted run. Pass --resume, or --overwrite"
            )
    command_file.write_text(layout.command)
    for directory in (workspace.staging_directory, workspace.progress_directory):
        if not workspace.resume:
            shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(exist_ok=True)
    for entry in workspace.staging_directory.iterdir():
        if entry.is_file():
            entry.unlink()
        elif entry.name != "logs":
            shutil.rmtree(entry)


def _publish_files(staging_directory: Path, out: Path, layout: OutputLayout) -> None:
    """Replace the files in `out`. The completion marker is deleted first and written last."""
    # Figures of the replaced results would be mistaken for figures of the new results.
    stale_figures = list_figure_files(out) if (out / layout.patterns[-1]).exists() else []
    for file in reversed([*stale_figures, *layout.list_files(out)]):
        file.unlink()
        for directory in file.relative_to(out).parents[:-1]:
            with suppress(OSError):  # The directory is not empty.
                (out / directory).rmdir()
    files = [file for file in staging_directory.rglob("*") if file.is_file()]
    for file in sorted(files, key=lambda file: file == staging_directory / layout.patterns[-1]):
        target = out / file.relative_to(staging_directory)
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)


def _iterate_strings(settings: Any) -> Iterator[str]:
    if isinstance(settings, str | os.PathLike):
        yield os.fspath(settings)
    elif isinstance(settings, Mapping | list | tuple):
        items: Iterable[Any] = settings.values() if isinstance(settings, Mapping) else settings
        for item in items:
            yield from _iterate_strings(item)


def _get_file_id(path: StrPath) -> tuple[int, int]:
    """Return (device, inode), which is equal for all links to a file."""
    status = Path(path).stat()
    return status.st_dev, status.st_ino
