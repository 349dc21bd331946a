"""The images of a study, from all its sources, with their labels and exclusions."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from xrayfuse.data.columns import find_named_columns, get_named_cells
from xrayfuse.data.exclusions import Exclusions
from xrayfuse.data.file_lookup import count_unlisted
from xrayfuse.data.listing import COLUMNS, Listing, list_source
from xrayfuse.data.name_lists import match_test_names, read_name_list
from xrayfuse.data.options import DataOptions
from xrayfuse.data.source_labels import print_summary, read_labels, select_labelled_rows
from xrayfuse.data.sources import Source, StrPath
from xrayfuse.data.tables import is_text_table
from xrayfuse.errors import XrayfuseError
from xrayfuse.tasks.base import Task
from xrayfuse.tasks.findings import lists_findings
from xrayfuse.tasks.kinds import get_task_class, infer_task_class
from xrayfuse.tasks.labels import Labels

SITE = "site"
# The index of each row's source. No table has such a header, since those are stripped.
SOURCE = " source"


@dataclass
class Manifest:
    """One row for each image: `path`, `label`, `patient`, `split`, then any other columns.

    All cells are text, and "" where unknown.

    Attributes:
        label_columns: The headers of the label columns.
        merged_labels: For each class that took labels of other names, those labels.
        positive: The label that the first source set against the rest.
        policies: Sentences on joins, a test list, and blank, uncertain and repeated labels.
        unlisted: The number of images beside a table's own that it does not list.
        row_numbers: For each path, the row of its table, for messages.
        inapplicable_options: For each `DataOptions` field that no source can use, the reason.
    """

    table: pd.DataFrame
    task: Task
    sources: list[Source]
    exclusions: Exclusions = field(default_factory=Exclusions)
    label_columns: list[str] = field(default_factory=list)
    merged_labels: dict[str, list[str]] = field(default_factory=dict)
    policies: list[str] = field(default_factory=list)
    unlisted: int = 0
    positive: str | None = None
    row_numbers: dict[str, str] = field(default_factory=dict)
    inapplicable_options: dict[str, str] = field(default_factory=dict)

    @property
    def other_columns(self) -> pd.DataFrame:
        return self.table.drop(columns=[*COLUMNS, SOURCE], errors="ignore")

    @property
    def source_indices(self) -> pd.Series:
        numbers = self.table.get(SOURCE, "0")
        return pd.Series(numbers, self.table.index).astype(int)

    def index_by_row(self, cells: pd.Series) -> pd.Series:
        """Return a column of `table`, indexed by the row numbers that the user sees."""
        return cells.set_axis(self.table["path"][cells.index].map(self.row_numbers))

    def require_learnable(self, is_named: bool) -> None:
        targets = self.task.labels.encode_targets(self.table["label"])
        self.task.labels.validate_targets(targets, is_named)


def read_manifest(
    sources: Sequence[Source] | StrPath,
    options: DataOptions | None = None,
    *,
    task: Task | str | None = None,
    labelled: bool = True,
    keep_missing: bool = False,
    require_files: bool = True,
) -> Manifest:
    """Read the sources, or one path with its `options`.

    Args:
        task: A kind of task, or a model's task, whose names the labels must then take. By default
            the shape of the labels decides.
        labelled: If not, rows without a label are kept.
        keep_missing: A missing file is no error here, and is left for decoding to report.
        require_files: If not, all files may be missing, and no unlisted images are counted.
    """
    if isinstance(sources, str | os.PathLike):
        sources = [Source(os.fspath(sources), options or DataOptions())]
    test_source = sources[-1]
    if test_names := read_name_list(test_source) if test_source.is_test else []:
        sources = sources[:-1]
    exclusions, known_labels = Exclusions(), task.names if isinstance(task, Task) else []
    listings = [
        list_source(source, sources[0], exclusions, labelled, known_labels) for source in sources
    ]

    if isinstance(task, Task):
        task_class = type(task)
    elif task:
        task_class = get_task_class(task)
    else:
        task_class = infer_task_class((listing.cells, listing.rules) for listing in listings)
    all_labels = [read_labels(listing, task_class, labelled) for listing in listings]
    training_labels = [
        labels for source, labels in zip(sources, all_labels, strict=True) if not source.is_test
    ]
    task = task if isinstance(task, Task) else task_class.from_labels(training_labels)

    tables = []
    row_numbers: dict[str, str] = {}
    for listing, labels in zip(listings, all_labels, strict=True):
        rows = select_labelled_rows(listing, labels, task, exclusions, labelled)
        tables.append(listing.finalize_rows(rows, keep_missing, require_files))
        origin = f" of {listing.source.name}" if len(listings) > 1 else ""
        row_numbers |= {path: f"{row}{origin}" for row, path in rows["path"][::-1].items()}
        print_summary(listing, tables[-1], task)
        has_test_split = "test" in tables[-1]["split"].array
        if has_test_split and test_source.is_test and not listing.source.is_test:
            raise XrayfuseError(
                f"--test is given, but {listing.source.path} has a test split of its own"
            )
    table = _concatenate_tables(sources, tables)
    policies = [note for listing in listings for note in listing.join_notes]
    if test_names:
        all_paths = [path for listing in listings for path in listing.all_paths]
        is_test, note = match_test_names(test_source.path, test_names, table["path"], all_paths)
        table["split"] = table["split"].mask(is_test, "test")
        policies.append(note)
    policies += [policy for labels in all_labels for policy in labels.policies]
    exclusions.reconcile(table["path"])
    return Manifest(
        table,
        task,
        [listing.source for listing in listings],
        exclusions,
        [name for listing in listings for name in listing.cells.columns],
        _collect_merged_labels(all_labels),
        list(dict.fromkeys(policies)),
        count_unlisted(
            [(listing.finder, listing.all_paths) for listing in listings if require_files]
        ),
        all_labels[0].positive,
        row_numbers,
        _find_inapplicable_options(listings, task),
    )


def _find_inapplicable_options(listings: Sequence[Listing], task: Task) -> dict[str, str]:
    paths = [Path(listing.source.path) for listing in listings]
    has_table = not all(path.is_dir() for path in paths)
    has_findings = task.is_multilabel or any(lists_findings(listing.cells) for listing in listings)
    has_flags = any(listing.cells.are_flags for listing in listings)
    has_repeats = any(listing.cells.files.duplicated().any() for listing in listings)
    requirements = {
        "blank": (has_flags, "has a column for each finding"),
        "uncertain": (has_findings, "lists findings"),
        "readers": (has_repeats, "has several rows for one image"),
        "path_column": (has_table, "is a table"),
        "join": (has_table, "is a table"),
        "root": (has_table, "is a table"),
        "encoding": (any(map(is_text_table, paths)), "is a text file"),
    }
    return {
        name: f"no source {requirement}"
        for name, (is_met, requirement) in requirements.items()
        if not is_met
    }


def _concatenate_tables(sources: Sequence[Source], tables: list[pd.DataFrame]) -> pd.DataFrame:
    if len(tables) == 1:
        return tables[0]
    for index, (source, table) in enumerate(zip(sources, tables, strict=True)):
        if source.is_test:
            table["split"] = "test"
        site = get_named_cells(table, SITE).replace("", source.name)
        tables[index] = table.drop(columns=find_named_columns(table.columns, SITE)).assign(
            **{SITE: site, SOURCE: str(index)}
        )
        if source.data.root and not source.has_explicit_root:
            _require_distinct_files(source, table, tables[0])
    return pd.concat(tables, ignore_index=True).fillna("")


def _require_distinct_files(source: Source, table: pd.DataFrame, first_table: pd.DataFrame) -> None:
    if table["path"].isin(first_table["path"]).mean() > 0.5:
        raise XrayfuseError(
            f"with --data.root, {source.path} names the same files as the first source. Give it "
            f"its own folder, as in '{{path: {source.path}, data: {{root: FOLDER}}}}'"
        )


def _collect_merged_labels(all_labels: Sequence[Labels]) -> dict[str, list[str]]:
    merged: dict[str, list[str]] = {}
    for labels in all_labels:
        for name, spellings in labels.merged.items():
            merged[name] = list(dict.fromkeys(merged.get(name, []) + spellings))
    return merged
