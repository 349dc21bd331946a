"""Parses the table formats of findings into one matrix: 1 present, 0 absent, NaN unknown."""

import csv
import math
import re
from collections.abc import Callable
from itertools import filterfalse

import numpy as np
import pandas as pd

from xrayfuse.errors import XrayfuseError
from xrayfuse.io.column_types import ColumnType, Flag, parse_column, parse_flag
from xrayfuse.matching import EMPTY_CELLS, get_spelling_key
from xrayfuse.tasks.labels import LabelCells, LabelRules, is_unlabelled

NO_FINDING = "No Finding"
# Where a table has more findings than were selected, an image with none of them may be abnormal.
NO_SELECTED_FINDING = "No selected finding"
NO_FINDING_KEYS = ("no finding", "no findings", "normal", "healthy", "none")
LIST_PATTERN = re.compile(r"\[(.*)\]", re.S)
# PadChest's lists for a report without a usable statement, and for an image not to be used.
UNLABELLED_LIST = re.compile(r"""\[\s*(['"]\s*['"][,\s]*)+\]|\[.*['"]\s*exclude['"].*\]""", re.S)
POLICY_VALUES = {"negative": 0.0, "positive": 1.0, "ignore": math.nan}
POLICY_DESCRIPTIONS = {
    "negative": "counted as absent",
    "positive": "counted as present",
    "ignore": "ignored",
}


def is_no_finding(name: str) -> bool:
    return get_spelling_key(name) in NO_FINDING_KEYS


def merge_findings(
    matrix: pd.DataFrame, reduce: Callable[[pd.DataFrame], pd.DataFrame]
) -> pd.DataFrame:
    """Apply `reduce` with unknown ranked between absent and present, as 0.5.

    So under a maximum, a finding is present if any value is, and absent only if all are.
    """
    merged = reduce(matrix.fillna(0.5))
    return merged.mask(merged == 0.5)


def get_negative_label(has_other_findings: bool) -> str:
    return NO_SELECTED_FINDING if has_other_findings else NO_FINDING


def lists_findings(cells: LabelCells) -> bool:
    """Whether an image's findings are spread over columns or rows, or listed in brackets."""
    if cells.are_flags or any(map(LIST_PATTERN.fullmatch, cells.text.unique())):
        return True
    return cells.readers is not None and (cells.text.groupby(cells.files).nunique() > 1).any()


def build_finding_matrix(cells: LabelCells, rules: LabelRules) -> pd.DataFrame:
    """Return a row for each table row whose image has a label. Rows of one image are equal."""
    if cells.are_flags:
        matrix = _parse_flag_columns(cells.columns, rules)
    else:
        matrix = _parse_text_column(cells.text, rules)
    files = cells.files[matrix.index]
    if not cells.files.duplicated().any():
        return matrix
    if rules.readers == "majority" and (cells.readers is None or (cells.readers == "").all()):
        raise XrayfuseError("--data.readers majority needs a column such as rad_id or reader")

    def reduce(ranks: pd.DataFrame) -> pd.DataFrame:
        if cells.readers is None or rules.readers != "majority":
            return ranks.groupby(files).max()
        by_reader = ranks.groupby([files, cells.readers[matrix.index]]).max()
        return np.sign(by_reader.groupby(level=0).mean() - 0.5) / 2 + 0.5

    merged = merge_findings(matrix, reduce)
    labelled = cells.files[cells.files.isin(merged.index)]
    return merged.loc[labelled].set_axis(labelled.index)


def describe_policies(cells: LabelCells, rules: LabelRules) -> list[str]:
    """Describe how `build_finding_matrix` treats blank, uncertain and repeated labels."""
    sentences = []
    if cells.are_flags:
        columns = (column for name, column in cells.columns.items() if not is_no_finding(name))
        flags = {parse_flag(cell) for column in columns for cell in column.unique()}
        if Flag.BLANK in flags:
            policy = POLICY_DESCRIPTIONS[rules.blank or "negative"]
            sentences.append(f"A blank finding was {policy}.")
        if Flag.UNCERTAIN in flags:
            policy = POLICY_DESCRIPTIONS[rules.uncertain or "ignore"]
            sentences.append(f"An uncertain finding (-1) was {policy}.")
    if cells.files.duplicated().any():
        is_majority = rules.readers == "majority"
        criterion = "most of its readers (a tie was ignored)" if is_majority else "any of its rows"
        sentences.append(f"An image had a finding if it was named by {criterion}.")
    return sentences


def format_findings(matrix: pd.DataFrame, negative_label: str = NO_FINDING) -> pd.Series:
    """Join each row's findings with `|`. An unknown finding gets the suffix `?`."""
    names, states = matrix.columns.tolist(), matrix.fillna(2).to_numpy(np.uint8)
    codes, distinct = pd.factorize(np.array([row.tobytes() for row in states], object))

    def format_row(row: bytes) -> str:
        pairs = zip(names, row, strict=True)
        items = [name if state == 1 else f"{name}?" for name, state in pairs if state]
        return "|".join(items) or negative_label

    labels = np.array(list(map(format_row, distinct)), object)
    return pd.Series(labels[codes], matrix.index, dtype=str)


def parse_findings(text: pd.Series, names: list[str]) -> np.ndarray:
    """Invert `format_findings`."""
    codes, distinct = pd.factorize(text)
    return _build_matrix([label.split("|") for label in distinct], names, math.nan)[codes]


def _parse_flag_columns(columns: pd.DataFrame, rules: LabelRules) -> pd.DataFrame:
    flag_values = {
        Flag.PRESENT: 1.0,
        Flag.ABSENT: 0.0,
        Flag.UNKNOWN: math.nan,
        Flag.UNCERTAIN: POLICY_VALUES[rules.uncertain or "ignore"],
    }
    for _, cells in columns.items():
        parse_column(cells, ColumnType.FLAG).require_valid(
            "Correct those cells, or list the findings' columns with --data.label_column"
        )

    def parse_values(name: str, blank_value: float) -> pd.Series:
        flags = {cell: parse_flag(cell) or Flag.BLANK for cell in columns[name].unique()}
        values = {cell: flag_values.get(flag, blank_value) for cell, flag in flags.items()}
        return columns[name].map(values)

    has_no_finding = pd.Series(False, columns.index)
    for name in filter(is_no_finding, columns):
        has_no_finding |= parse_values(name, 0) == 1
    findings = {}
    for name in filterfalse(is_no_finding, columns):
        values = parse_values(name, POLICY_VALUES[rules.blank or "negative"])
        values = values.mask(has_no_finding, parse_values(name, 0))
        findings[name.replace("|", "/").rstrip("?")] = values
    return pd.DataFrame(findings, columns.index, dtype=np.float32)


def _parse_text_column(text: pd.Series, rules: LabelRules) -> pd.DataFrame:
    parse_column(text, ColumnType.CATEGORY).require_valid()
    is_unusable = text.isin(list(filter(UNLABELLED_LIST.fullmatch, text.unique())))
    text = text[~is_unlabelled(text, EMPTY_CELLS) & ~is_unusable]
    codes, distinct = pd.factorize(text)
    separator = r"\|" if any("|" in label for label in distinct) else "[,;]"
    item_lists = [_split_items(label, separator) for label in distinct]
    first_spelling: dict[str, str] = {}

    def unify_spelling(item: str) -> str:
        name = item.rstrip("? ")
        name = first_spelling.setdefault(get_spelling_key(name), name)
        return f"{name}?" if item.endswith("?") else name

    item_lists = [
        [unify_spelling(item) for item in items if not is_no_finding(item)] for items in item_lists
    ]
    names = sorted(first_spelling.values())
    matrix = _build_matrix(item_lists, names, POLICY_VALUES[rules.uncertain or "ignore"])
    return pd.DataFrame(matrix[codes], text.index, names)


def _split_items(label: str, separator: str) -> list[str]:
    if match := LIST_PATTERN.fullmatch(label):
        content = " ".join(match[1].split())
        quote = '"' if content.startswith('"') else "'"
        items = next(csv.reader([content], quotechar=quote, skipinitialspace=True), [])
    else:
        items = re.split(separator, label)
    stripped = (" ".join(item.replace("|", "/").strip("'\"").split()) for item in items)
    return [item for item in stripped if item.strip("?")]


def _build_matrix(
    item_lists: list[list[str]], names: list[str], uncertain_value: float
) -> np.ndarray:
    column_by_name = {name: column for column, name in enumerate(names)}
    matrix = np.zeros((len(item_lists), len(names)), np.float32)
    for row, items in zip(matrix, item_lists, strict=True):
        for item in items:
            if (column := column_by_name.get(item.rstrip("?"))) is not None:
                row[column] = uncertain_value if item.endswith("?") else 1
    return matrix
