"""The rows of one directory or table, before a task parses the labels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from xrayfuse.console import print_note
from xrayfuse.data.columns import IMAGE_LETTER, find_named_column, find_view_columns
from xrayfuse.data.directories import (
    find_patient_directories,
    parse_split_name,
    read_directory_tree,
)
from xrayfuse.data.exclusions import ExclusionKind, Exclusions
from xrayfuse.data.file_lookup import CHUNK_ROWS, MISSING, locate_from_root, resolve_mask_paths
from xrayfuse.data.frames import TABLE_NAME, InMemoryTable
from xrayfuse.data.frontal import FRONTAL_ONLY_HINT
from xrayfuse.data.joins import read_joined_tables
from xrayfuse.data.label_columns import (
    find_label_columns,
    find_reader_column,
    find_unselected_findings,
    has_other_findings,
    is_other_target,
)
from xrayfuse.data.options import DataOptions
from xrayfuse.data.patterns import add_pattern_columns, compile_pattern
from xrayfuse.data.row_rules import assign_splits, match_rules
from xrayfuse.data.sources import Source
from xrayfuse.data.tables import find_role_column
from xrayfuse.errors import NoLabelsError, XrayfuseError
from xrayfuse.io.column_types import ColumnType, blank_missing, parse_column, resolve_separators
from xrayfuse.io.files import FileFinder, is_image
from xrayfuse.io.views import describe_non_frontal_view
from xrayfuse.matching import format_truncated_list, parse_rules, unify_spellings
from xrayfuse.tasks.labels import LabelCells, LabelRules

COLUMNS = ["path", "label", "patient", "split"]


@dataclass
class Listing:
    """The rows that the filters keep, indexed by their number in the table.

    Attributes:
        rows: `COLUMNS`, with the label still empty, then the table's others.
        rule_columns: Every column under both its header and its role, for filter rules.
        file_errors: By row, for a missing or ambiguous file. Raised only if the row is used.
        all_paths: The absolute path of every row, including those that were filtered out.
        finder: Resolved the names in a table's file. None for a directory or a DataFrame.
        join_notes: Sentences that account for the rows of joined tables.
    """

    source: Source
    rows: pd.DataFrame
    cells: LabelCells
    rule_columns: pd.DataFrame
    file_errors: dict[int, str]
    all_paths: list[str]
    finder: FileFinder | None
    join_notes: list[str]

    @property
    def row_count(self) -> int:
        return len(self.all_paths)

    @property
    def rules(self) -> LabelRules:
        return LabelRules(*(getattr(self.source.data, name) for name in LabelRules._fields))

    def finalize_rows(
        self, rows: pd.DataFrame, keep_missing: bool, require_files: bool
    ) -> pd.DataFrame:
        """Validate the labelled `rows`, assign their splits, and merge those of one file."""
        path = self.source.path
        if rows.empty:
            raise XrayfuseError(f"{path}: no labelled rows are left")
        errors = [self.file_errors[number] for number in rows.index if number in self.file_errors]
        if not require_files or (keep_missing and len(errors) < len(rows)):
            errors = [error for error in errors if not error.endswith(MISSING)]
        if errors:
            raise XrayfuseError(
                f"{path}: {len(errors):,} rows do not match exactly one file: "
                f"{format_truncated_list(errors)}. Correct them, name their folder with "
                "--data.root, or pass --skip_unreadable"
            )
        parse_column(rows["patient"], ColumnType.IDENTIFIER).require_valid(
            f"Restore the ids in {path}, and format the column as text"
        )
        splits = assign_splits(path, rows, self.rule_columns, self.source.data.test_where)
        rows = _merge_repeated_files(path, rows.assign(split=splits)).reset_index(drop=True)
        return rows.astype(dict.fromkeys(rows.columns.drop("path"), str))


def list_source(
    source: Source,
    first_source: Source,
    exclusions: Exclusions,
    labelled: bool,
    known_labels: Sequence[str] = (),
) -> Listing:
    """Read `source`. `known_labels` are those of the model, if there is one."""
    options, pattern, finder = source.data, compile_pattern(source.data.pattern), None
    is_frame = isinstance(source.path, InMemoryTable)
    if not is_frame and TABLE_NAME.fullmatch(source.path):
        raise XrayfuseError(
            "the recipe's data were a DataFrame, which no file holds. Name the data"
        )
    if is_frame or (Path(source.path).is_file() and not is_image(source.path)):
        table, table_path, unmatched, join_notes = read_joined_tables(source.path, options)
        path_column = _require_path_column(source.path, table, options.path_column)
        if len(table) > CHUNK_ROWS:
            print_note(f"Reading the {len(table):,} rows of {source.path}.")
        finder, paths, file_errors = locate_from_root(
            source, first_source, table[path_column], Path(table_path).parent
        )
        table = resolve_mask_paths(table.astype(str).apply(resolve_separators), finder.root)
    else:
        has_other_labels = bool(options.label_column) or "label" in pattern.groupindex
        table = read_directory_tree(
            source.path,
            need_classes=labelled and not has_other_labels,
            has_other_labels=has_other_labels,
        )
        path_column, paths, file_errors = "path", table["path"], {}
        unmatched, join_notes = pd.Series(dtype=str), []
    table = add_pattern_columns(table, paths, pattern)
    all_paths = paths.map(os.path.abspath)
    if len(unmatched):
        reasons = unmatched.groupby(paths[unmatched.index], sort=False).first()
        exclusions.add(reasons.index, reasons, kind=ExclusionKind.NOT_JOINED)
        table, paths = table.drop(index=unmatched.index), paths.drop(index=unmatched.index)
    label_columns, are_flags = find_label_columns(table, options, known_labels, path_column)
    if labelled and not label_columns:
        raise NoLabelsError(
            f"{source.path}: no label column among {format_truncated_list(table, 15)}. "
            "Name it with --data.label_column"
        )
    rows = _assign_roles(table, paths, path_column, label_columns, options)
    if finder and (rows["patient"] == "").all():
        rows["patient"] = find_patient_directories(paths, finder.root)
    labels = table[label_columns] if label_columns else rows[["label"]]

    # Rules may name a column by its header or by its role.
    roles = rows[COLUMNS].assign(label=labels.iloc[:, 0])
    rule_columns = table.assign(**{role: roles[role] for role in COLUMNS if role not in table})
    rows, frontal_only = _filter_rows(rows, rule_columns, label_columns, options, exclusions)
    if rows.empty:
        raise XrayfuseError(f"{source.path}: no frontal view is left. {FRONTAL_ONLY_HINT}")
    source = replace(source, data=replace(options, frontal_only=frontal_only))

    readers = find_reader_column(table)
    unselected = find_unselected_findings(table, label_columns, options) if are_flags else None
    cells = LabelCells(
        labels.loc[rows.index],
        all_paths[rows.index],
        are_flags,
        None if readers is None else readers[rows.index],
        has_other_findings=len(label_columns) > 1 and has_other_findings(table, label_columns),
        has_unselected_finding=None if unselected is None else unselected[rows.index],
        is_other_target=is_other_target(labels.iloc[:, 0], options, known_labels),
    )
    finder = None if is_frame else finder
    return Listing(
        source, rows, cells, rule_columns, file_errors, all_paths.tolist(), finder, join_notes
    )


def _filter_rows(
    rows: pd.DataFrame,
    table: pd.DataFrame,
    label_columns: list[str],
    options: DataOptions,
    exclusions: Exclusions,
) -> tuple[pd.DataFrame, bool]:
    """Apply `options.where` and the view columns. Also return the effective `frontal_only`."""

    def keep_rows(
        is_kept: pd.Series, reason: str, advice: str, kind: ExclusionKind
    ) -> pd.DataFrame:
        kept = rows[is_kept[rows.index]]
        dropped_paths = rows["path"][~rows["path"].isin(kept["path"])].unique()
        exclusions.add(dropped_paths, reason, advice, kind=kind)
        return kept

    if options.where:
        is_match = match_rules(table, options.where, "--data.where")
        rows = keep_rows(is_match, "it does not match --data.where", "", ExclusionKind.FILTERED)
    views = find_view_columns(table.columns)
    rules = [rule for rule in parse_rules(options.where or {}) if not rule.endswith("!")]
    named_columns = {*label_columns, *(find_named_column(table, rule, "") for rule in rules)}
    frontal_only = options.frontal_only and named_columns.isdisjoint(views)
    if frontal_only and views:
        other_views = list(filter(describe_non_frontal_view, table[views].stack().unique()))
        is_other = table[views].isin(other_views).any(axis=1)
        reason = "the table says that it is not a frontal view"
        rows = keep_rows(~is_other, reason, FRONTAL_ONLY_HINT, ExclusionKind.NOT_FRONTAL)
    return rows, frontal_only


def _require_path_column(source: str, table: pd.DataFrame, name: str | None) -> str:
    if column := find_role_column("path", table, name):
        return column
    raise XrayfuseError(
        f"{source}: no path column among {format_truncated_list(table, 15)}. "
        "Name it with --data.path_column"
    )


def _assign_roles(
    table: pd.DataFrame,
    paths: pd.Series,
    path_column: str,
    label_columns: list[str],
    options: DataOptions,
) -> pd.DataFrame:
    """Return `COLUMNS`, followed by the table's other columns."""
    role_columns = {
        "patient": find_role_column("patient", table, options.patient_column),
        "split": find_role_column("split", table, None),
    }
    if (split := role_columns["split"]) and "split" not in split.lower():
        # A column such as `set` may as well name a collection.
        role_columns["split"] = split if any(map(parse_split_name, table[split].unique())) else None
    role_columns = {role: column for role, column in role_columns.items() if column}
    if label_columns not in ([], ["label"]):
        columns = format_truncated_list(map(repr, label_columns), 20)
        print_note(f"Taking the label from the column{'s' if label_columns[1:] else ''} {columns}.")
    for role, column in role_columns.items():
        if column != role:
            print_note(f"Taking the {role} from the column '{column}'.")
    rows = pd.DataFrame({"path": paths, "label": "", "patient": "", "split": ""})
    rows = rows.assign(**{role: table[column] for role, column in role_columns.items()})
    if role_columns.get("patient") == path_column:
        rows["patient"] = rows["patient"].map(lambda patient: IMAGE_LETTER.sub("", patient))
    rows["patient"] = unify_spellings(blank_missing(rows["patient"]))
    others = table.drop(columns=[path_column, *label_columns, *role_columns.values()])
    return rows.join(others.rename(columns={role: f"original_{role}" for role in COLUMNS}))


def _merge_repeated_files(source: str, rows: pd.DataFrame) -> pd.DataFrame:
    """Merge the rows that repeat a file, as in a table with a row for each box."""
    files = rows["path"].map(os.path.abspath)
    is_repeat = files.duplicated()
    if not is_repeat.any():
        return rows
    for role in COLUMNS[1:]:
        values = rows[role].mask(rows[role] == "").groupby(files)
        if (conflicts := values.transform("nunique") > 1).any():
            first_conflict = rows[files == files[conflicts].iloc[0]]
            advice = (
                ". If each row is one finding, pass --task multilabel" if role == "label" else ""
            )
            paths = format_truncated_list(rows["path"][conflicts].unique())
            raise XrayfuseError(
                f"{source}: conflicting {role}s for {paths}: "
                f"rows {format_truncated_list(map(str, first_conflict.index))} say "
                f"{format_truncated_list(first_conflict[role].unique())}{advice}"
            )
        rows = rows.assign(**{role: values.transform("first").fillna("")})
    print_note(f"Merged {is_repeat.sum():,} rows that repeat a file.")
    return rows[~is_repeat]
