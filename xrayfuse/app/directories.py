"""The directories that the app may read and write. Validates every path from the client."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count, islice
from pathlib import Path
from tempfile import mkdtemp

from xrayfuse.data.inputs import is_table
from xrayfuse.errors import XrayfuseError
from xrayfuse.io.cache import hash_values
from xrayfuse.io.shards import get_file_version

MAX_SUGGESTIONS = 100
MAX_SEARCHED_ENTRIES = 2000


@dataclass
class Directories:
    """`scratch` is deleted when the app exits."""

    readable: list[Path]
    runs: Path
    scratch: Path

    def __post_init__(self) -> None:
        for directory in [*self.readable, *filter(Path.exists, [self.runs])]:
            if not directory.is_dir():
                raise XrayfuseError(f"{directory} is not a folder")

    @property
    def served(self) -> Path:
        """The directory for uploads and downloads."""
        return self.scratch / "served"

    def create_served_directory(self) -> Path:
        self.served.mkdir(exist_ok=True)  # No parents: `scratch` must stay deleted after exit.
        return Path(mkdtemp(dir=self.served))

    def is_allowed(self, path: str | Path) -> bool:
        """Whether `path`, with its symbolic links resolved, is within an allowed directory."""
        return "\0" not in str(path) and any(map(_resolve_links(path).is_relative_to, self._roots))

    def resolve_path(self, text_input: str) -> str:
        """Resolve a relative path against the readable directories, unless it exists as given."""
        path = os.path.expanduser(text_input.strip())  # noqa: PTH111 (Path raises on an unknown user)
        if len(matches := self._find_matches(path)) == 1:
            path = str(matches[0])
        return f"./{path}" if path.startswith("-") else path

    def require_allowed(self, path: str | Path) -> Path:
        path = Path(os.path.expanduser(path))  # noqa: PTH111
        if self.is_allowed(path):
            return path
        raise XrayfuseError(
            f"{path} leads outside the folders that the app may read "
            f"({', '.join(map(str, self.readable))}), and names nothing in them. "
            "Name its folder when you start the app: xrayfuse app FOLDER"
        )

    def require_unambiguous(self, path: str) -> None:
        if len(matches := self._find_matches(path)) > 1:
            raise XrayfuseError(f"'{path}' could be {' or '.join(map(str, matches))}. Type one")

    def get_run_directory(self, name: str) -> Path:
        if not re.fullmatch(r"\w[\w .+-]{0,99}", name):
            raise XrayfuseError(f"'{name}' cannot name a run. Use letters, digits and dashes")
        if not _resolve_links(self.runs / name).is_relative_to(_resolve_links(self.runs)):
            raise XrayfuseError(f"{self.runs / name} leads outside {self.runs}")
        return self.runs / name

    def find_unused_name(self, stem: str = "run") -> str:
        names = (f"{stem}-{suffix}" for suffix in count(1))
        return next(name for name in names if not (self.runs / name).exists())

    def list_finished_runs(self) -> dict[str, Path]:
        """Return the finished runs by name, newest first."""
        mtimes = {}
        for run in filter(self._is_finished, self.runs.glob("*")):
            with suppress(OSError):  # It is being replaced.
                mtimes[run] = (run / "metrics.json").stat().st_mtime
        return {run.name: run for run in sorted(mtimes, key=lambda run: -mtimes[run])}

    def get_finished_run(self, name: str) -> Path:
        if not name:
            raise XrayfuseError(f"no run is in {self.runs} yet. Train a model first")
        if (run := self.runs / name).parent != self.runs or not self._is_finished(run):
            raise XrayfuseError(f"the run '{name}' is no longer in {self.runs}. Choose another")
        return run

    def require_source_run(self, path: str) -> Path:
        if not self._is_finished(run := self.require_allowed(path)):
            raise XrayfuseError(f"'{path}' is not a finished run within the app's folders")
        return run

    def suggest_paths(self) -> list[str]:
        """Return the readable directories, their subdirectories, and the tables in both."""
        subdirectories = [
            path for root in self.readable for path in self._list_entries(root, os.path.isdir)
        ]
        directories = [*self.readable, *subdirectories][:MAX_SUGGESTIONS]
        tables = [path for parent in directories for path in self._list_entries(parent, is_table)]
        # The limits are separate, so that directories cannot displace tables.
        return [str(path) for path in sorted({*directories, *tables[:MAX_SUGGESTIONS]})]

    def _find_matches(self, path: str) -> list[Path]:
        """Match `path` within each readable directory, and with that directory's own name."""
        if not path or Path(path).is_absolute() or self._can_read(path):
            return []
        bases = [base for root in self.readable for base in (root, _resolve_links(root).parent)]
        matches = filter(self._can_read, [base / path for base in bases])
        return list({_resolve_links(match): match for match in matches}.values())

    def _can_read(self, path: str | Path) -> bool:
        return self.is_allowed(path) and os.path.exists(path)  # noqa: PTH110 (Path raises on long names)

    def _is_finished(self, run: Path) -> bool:
        """Whether `run` is complete, and has no link out of the allowed directories."""
        files = (run / "metrics.json", run / "model/model.json")
        links = filter(Path.is_symlink, run.glob("**/*"))
        return all(map(os.path.isfile, files)) and all(map(self.is_allowed, chain([run], links)))

    def _list_entries(self, directory: Path, predicate: Callable[[str], bool]) -> list[Path]:
        with suppress(OSError), os.scandir(directory) as entries:
            names = sorted(entry.name for entry in islice(entries, MAX_SEARCHED_ENTRIES))
            paths = [directory / name for name in names if not name.startswith((".", "_"))]
            allowed = [path for path in paths if predicate(str(path)) and self.is_allowed(path)]
            return [path for path in allowed if _resolve_links(path) != _resolve_links(self.runs)]
        return []

    @cached_property
    def _roots(self) -> list[Path]:
        return [_resolve_links(directory) for directory in (*self.readable, self.runs)]


def hash_file_versions(files: Iterable[str | Path]) -> str:
    """Return a hash that changes when any of `files` is written, replaced or deleted."""
    versions = []
    for file in files:
        with suppress(OSError):
            versions.append([str(file), *get_file_version(file)])
    return hash_values(versions)


def _resolve_links(path: str | Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links.
