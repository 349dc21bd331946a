"""Finds a table's label columns and their format."""

import re
from collections.abc import Sequence
from functools import cache

import pandas as pd

from xrayfuse.data.columns import find_named_column, find_named_columns, is_alias
from xrayfuse.data.options import DataOptions
from xrayfuse.data.tables import find_role_column
from xrayfuse.io.column_types import (
    IDENTIFIER_HEADER,
    MAX_INVALID_SHARE,
    ColumnType,
    Flag,
    parse_column,
    parse_flag,
)
from xrayfuse.matching import normalize_header, parse_boolean, parse_numbers
from xrayfuse.tasks.findings import is_no_finding

READER_HEADER = re.compile(r"(rad|radiologist|reader|annotator|rater)(id|name|no)?")
BOX_HEADER = re.compile(r"(bbox)?(x|xmin|x1)|bbox(es)?")
STUDY_COLUMNS = ("fold", "split", "set", "site", "patient")


def find_label_columns(
    table: pd.DataFrame, options: DataOptions, target_names: Sequence[str], path_column: str
) -> tuple[list[str], bool]:
    """Return the label columns, and whether each is a binary indicator of one finding.

    Args:
        target_names: A fitted model's target names, which may match headers of `table`.
    """
    has_no_finding = any(is_no_finding(name) and _is_flag_column(table[name]) for name in table)
    if names := options.label_column:
        if isinstance(names, str):
            names = [names] if find_named_columns(table.columns, names) else names.split(",")
        columns = [find_named_column(table, name.strip(), "--data.label_column") for name in names]
        if len(columns) > 1:
            return columns, True
        has_policy = bool(options.blank or options.uncertain)
        is_finding = has_policy or (has_no_finding and not options.classes)
        is_finding = is_finding and not is_no_finding(columns[0])
        return columns, is_finding and _is_flag_column(table[columns[0]])
    if len(target_names) == 1 and (columns := find_named_columns(table.columns, target_names[0])):
        return columns[:1], _is_flag_column(table[columns[0]])
    if column := find_role_column("label", table, None):
        return [column], False
    flag_columns = _find_flag_columns(table.drop(columns=path_column))
    informative = [name for name in flag_columns if _is_informative(table[name])]
    if len(informative) < 2:
        return [], False
    return flag_columns if has_no_finding else informative, True


def has_other_findings(table: pd.DataFrame, label_columns: list[str]) -> bool:
    """Whether a column besides `label_columns` marks a finding as present."""
    names = _find_flag_columns(table.drop(columns=label_columns))
    return any(_has_positive_cell(table[name]) and not is_no_finding(name) for name in names)


def find_unselected_findings(
    table: pd.DataFrame, label_columns: list[str], options: DataOptions
) -> pd.Series | None:
    """Return whether each row may have a finding outside `label_columns`, if any rule needs it."""
    if not options.classes and options.positive is None:
        return None
    positive_flags = {Flag.PRESENT}
    if options.uncertain != "negative":
        positive_flags.add(Flag.UNCERTAIN)
    has_finding = is_normal = pd.Series(False, table.index)
    for name in _find_flag_columns(table):
        flags = table[name].map(cache(parse_flag))
        if is_no_finding(name):
            is_normal = is_normal | (flags == Flag.PRESENT)
        elif name not in label_columns:
            has_finding = has_finding | flags.isin(positive_flags)
    # CheXpert marks an image with only support devices as `No Finding`.
    return has_finding & ~is_normal


def is_other_target(labels: pd.Series, options: DataOptions, target_names: Sequence[str]) -> bool:
    """Whether `labels` cannot be confirmed as the single target in `target_names`."""
    if len(target_names) != 1 or options.label_column or "(?P<label>" in (options.pattern or ""):
        return False
    header, target = str(labels.name), target_names[0]
    are_generic = all(find_role_column("label", [name], None) for name in (header, target))
    is_binary = _is_flag_column(labels) and labels.nunique() > 1
    return is_binary if are_generic else not find_named_columns([header], target)


def find_reader_column(table: pd.DataFrame) -> pd.Series | None:
    """Return each row's reader, or "" for rows of boxes. None if the table has neither."""
    for name in table:
        if READER_HEADER.fullmatch(normalize_header(name)):
            return table[name]
    has_boxes = any(BOX_HEADER.fullmatch(normalize_header(name)) for name in table)
    return pd.Series("", table.index) if has_boxes else None


def _find_flag_columns(table: pd.DataFrame) -> list[str]:
    return [
        name
        for name in table
        if not (is_alias(name) or IDENTIFIER_HEADER.search(name))
        and normalize_header(name) not in STUDY_COLUMNS
        and _is_flag_column(table[name])
    ]


def _is_flag_column(cells: pd.Series) -> bool:
    """Tolerate invalid cells, so that label parsing can report them."""
    column = parse_column(cells, ColumnType.FLAG)
    if column.invalid_share > 0.5 or (column.invalid_share and not column.numbers.count()):
        return False
    # Many other numbers make the column a count.
    max_invalid_count = max(1, MAX_INVALID_SHARE * column.numbers.count())
    return parse_numbers(column.invalid).count() <= max_invalid_count


def _has_positive_cell(cells: pd.Series) -> bool:
    return any(map(parse_boolean, cells.unique()))


def _is_informative(cells: pd.Series) -> bool:
    return _has_positive_cell(cells) or not parse_column(cells, ColumnType.FLAG).invalid.empty
