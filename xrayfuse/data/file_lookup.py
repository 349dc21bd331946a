"""Finds the files that a table names, and the images beside them that it omits."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import batched
from pathlib import Path

import pandas as pd

from xrayfuse.console import print_note, show_progress
from xrayfuse.data.frames import make_text_column
from xrayfuse.data.sources import Source
from xrayfuse.errors import XrayfuseError
from xrayfuse.io.files import FileFinder, list_images_recursively
from xrayfuse.matching import format_truncated_list

MISSING = "is missing"
CHUNK_ROWS = 4096  # A table with more rows reports its progress.


def locate_from_root(
    source: Source, first_source: Source, names: pd.Series, directory: Path
) -> tuple[FileFinder, pd.Series, dict[int, str]]:
    """A table in another directory than the first uses their shared root only if it needs it."""
    if not (root_option := source.data.root):
        return _locate_files(names, directory)
    if not (root := Path(root_option).expanduser()).is_dir():
        raise XrayfuseError(f"--data.root: {root_option} is not a folder")
    if not (source.has_explicit_root or directory.samefile(Path(first_source.path).parent)):
        finder, paths, file_errors = _locate_files(names, directory)
        if len(file_errors) < len(names) / 2:
            print_note(
                f"{source.path} has its images in its own folder, so --data.root does not apply "
                "to it."
            )
            return finder, paths, file_errors
    return _locate_files(names, root)


def resolve_mask_paths(table: pd.DataFrame, root: Path) -> pd.DataFrame:
    """Rename a column of mask files to `mask`, and resolve its paths against `root`."""
    for column in table:
        if re.fullmatch(r"mask([ _-]?(path|file))?", column, re.IGNORECASE):
            paths = [name and str(root / name.replace("\\", "/")) for name in table[column]]
            return table.drop(columns=column).assign(mask=paths)
    return table


def count_unlisted(listings: Sequence[tuple[FileFinder | None, list[str]]]) -> int:
    """Count the images that no source lists, given each source's finder and absolute paths."""
    listed = {path for _, paths in listings for path in paths}
    on_disk = {
        path
        for finder, paths in listings
        if finder
        for path in _list_neighbouring_images(finder, paths)
    }
    if unlisted := sorted(on_disk - listed):
        print_note(
            f"{len(unlisted):,} images on disk are not in any table, and are not used: "
            f"{format_truncated_list(unlisted, 2)}."
        )
    return len(unlisted)


def _list_neighbouring_images(finder: FileFinder, paths: list[str]) -> Iterator[str]:
    """Search only the directories with listed images, since a table may be stored anywhere."""
    parents = {path.rpartition(os.sep)[0] + os.sep for path in paths}
    directories = set(filter(os.path.isdir, parents))
    root = os.path.join(os.path.abspath(finder.root), "")  # noqa: PTH100
    if directories and all(directory.startswith(root) for directory in directories):
        directories = {common := os.path.join(os.path.commonpath(list(directories)), "")}
        walked = map(os.path.abspath, finder.images or ())
        if images := [path for path in walked if path.startswith(common)]:
            yield from images
            return
    for directory in directories:
        with suppress(XrayfuseError):  # The user did not ask for this directory to be read.
            yield from list_images_recursively(directory, report=False)


def _locate_files(names: pd.Series, root: Path) -> tuple[FileFinder, pd.Series, dict[int, str]]:
    """Return the finder, each row's file, and an error for each row without exactly one."""
    finder, paths, file_errors = FileFinder(root), [], {}
    find_candidates = cache(finder.find_candidates)
    with show_progress("Finding files", len(names) if len(names) > CHUNK_ROWS else 0) as advance:
        for chunk in batched(names.items(), CHUNK_ROWS):
            for row, name in chunk:
                matches = find_candidates(name) if name else []
                if len(matches) == 1:
                    paths.append(matches[0])
                else:
                    paths.append(str(root / (name or f"row {row}")))
                    cause = f"could be {' or '.join(matches[:2])}" if matches else MISSING
                    file_errors[row] = f"'{name}' (row {row}) {cause}"
            advance(len(chunk))
    return finder, make_text_column(paths, names.index), file_errors
