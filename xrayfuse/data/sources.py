"""The directories and tables of a study, each with its own options."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xrayfuse.data.options import DataOptions
from xrayfuse.errors import XrayfuseError, make_unknown_name_error
from xrayfuse.options import validate_options
from xrayfuse.references import Reference

if TYPE_CHECKING:
    import pandas as pd

StrPath = str | os.PathLike[str]
# A path, or {"path": ..., "name": ..., "data": {...}, "numbering": ...}.
SourceEntry = str | dict[str, Any]
type Sources = StrPath | pd.DataFrame | Sequence[Any]

SOURCE_KEYS = ("path", "name", "data", "numbering")


@dataclass
class Source:
    """A directory or a table.

    Attributes:
        path: For a DataFrame, an `InMemoryTable`.
        name: The site of its images.
        numbering: Sources with the same one share their patient ids, and others do not. Without
            one, this is inferred from the data.
        has_explicit_root: `data.root` was given for this source, and not for the whole study.
    """

    path: str
    data: DataOptions = field(default_factory=DataOptions)
    name: str = ""
    numbering: str | None = None
    is_test: bool = False
    has_explicit_root: bool = True


def build_sources(
    entries: Sequence[SourceEntry],
    test: SourceEntry | None,
    shared_options: DataOptions,
    match_patients: bool | None = None,
) -> list[Source]:
    """Each source takes the shared options, unless it gives its own."""
    if not entries:
        raise XrayfuseError("no data is given: name a folder of class subfolders, or a table")
    all_entries = [*entries, test] if test else entries
    sources = [_build_source(entry, shared_options) for entry in all_entries]
    sources[0].has_explicit_root = True
    sources[-1].is_test = bool(test)
    _assign_names(sources)
    for source in sources:
        if source.numbering is None and match_patients is not None:
            source.numbering = "" if match_patients else source.name
    return sources


def _build_source(entry: SourceEntry, shared_options: DataOptions) -> Source:
    fields = {"path": entry} if isinstance(entry, str) else entry
    if not isinstance(fields, dict) or "path" not in fields:
        raise XrayfuseError(
            f"a source is a path, or {{path: PATH, name: NAME, data: ...}}: {entry}"
        )
    if unknown_keys := set(fields) - set(SOURCE_KEYS):
        raise make_unknown_name_error("key of a source", str(min(unknown_keys)), SOURCE_KEYS)
    options, numbering = fields.get("data") or {}, fields.get("numbering")
    if not isinstance(options, dict):
        raise XrayfuseError(f"{fields['path']}: `data` must hold options, as in {{root: images}}")
    return Source(
        path if isinstance(path := fields["path"], Reference) else str(path),
        DataOptions(**asdict(shared_options) | validate_options(DataOptions, options, "data")),
        str(fields.get("name") or ""),
        None if numbering is None else str(numbering),
        has_explicit_root="root" in options,
    )


def _assign_names(sources: list[Source]) -> None:
    """Name each source after its file or directory, or else the nearest parent that differs."""
    unnamed = [source for source in sources if not source.name]
    paths = [Path(os.path.abspath(source.path)) for source in unnamed]  # noqa: PTH100 (keeps links)
    components = [
        [path.name.partition(".")[0] if path.is_file() else path.name, *path.parts[-2::-1]]
        for path in paths
    ]
    for index, (source, path_names) in enumerate(zip(unnamed, components, strict=True)):
        namesakes = [
            other for other in components if other is not path_names and other[0] == path_names[0]
        ]
        unique_names = (
            name
            for depth, name in enumerate(path_names)
            if all(other[depth : depth + 1] != [name] for other in namesakes)
        )
        source.name = next(unique_names, f"{path_names[0]}-{index + 1}")
    names = [source.name for source in sources]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise XrayfuseError(f"two sources are called '{repeated[0]}'. Give each its own `name`")
