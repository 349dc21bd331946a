"""Parses a table column of text into one type: identifier, number, flag or category."""

import re
from dataclasses import dataclass, replace
from enum import StrEnum, auto

import numpy as np
import pandas as pd

from xrayfuse.errors import XrayfuseError
from xrayfuse.matching import (
    AMBIGUOUS_NUMBER,
    EMPTY_CELLS,
    MAX_AGE,
    format_truncated_list,
    get_alias,
    normalize_text,
    parse_boolean,
    parse_numbers,
)

# Spreadsheets' formula errors. `#N/A` is not among them, since it means a missing value.
ERROR_CELL = re.compile(r"#(?!N/A)[A-Z][A-Z/0_]+[!?]|#{3,}|Err:\d{3}")
# A long numeric id that was rounded to scientific notation.
ROUNDED_IDENTIFIER = re.compile(r"\d([.,]\d+)?[eE]\+\d+")
IDENTIFIER_HEADER = re.compile(
    r"(?i:(^|[\W_])(u?id|unnamed|mrn)($|[\W_])|accession|^index$)|[a-z]U?I[Dd]$"
    r"|(?i:^(patient|subject|study|series|image|dicom|case|class|rad|site)u?id$)"
)
MAX_INVALID_SHARE = 0.1
# Fewer distinct numbers than this are codes, not measurements.
MIN_MEASUREMENT_VALUES = 7
MIN_IDENTIFIER_VALUES, MIN_IDENTIFIER_DIGITS = 10, 7


class ColumnType(StrEnum):
    IDENTIFIER = auto()
    NUMBER = auto()
    FLAG = auto()
    CATEGORY = auto()


class Flag(StrEnum):
    PRESENT = auto()
    ABSENT = auto()
    UNCERTAIN = auto()
    UNKNOWN = auto()
    BLANK = auto()


FLAG_WORDS = {
    **dict.fromkeys(EMPTY_CELLS, Flag.BLANK),
    **dict.fromkeys(("-1", "u", "uncertain"), Flag.UNCERTAIN),
    **dict.fromkeys(("?", "unknown", "n/a", "#n/a"), Flag.UNKNOWN),
}
EXPECTED_CELLS = {
    ColumnType.IDENTIFIER: "whole ids, not formula errors or rounded numbers",
    ColumnType.NUMBER: "numbers",
    ColumnType.FLAG: "1, 0, -1 (uncertain) or a blank",
}


@dataclass(frozen=True)
class Column:
    """A parsed column. Every Series is indexed by row number.

    Attributes:
        cells: The text, with "" for a missing value.
        numbers: NaN where a cell is missing or invalid, and in a category column.
        invalid: The cells that do not fit `type`.
    """

    type: ColumnType
    cells: pd.Series
    numbers: pd.Series
    invalid: pd.Series

    @property
    def is_measurement(self) -> bool:
        return self.numbers.nunique() >= MIN_MEASUREMENT_VALUES

    @property
    def invalid_share(self) -> float:
        """The invalid fraction of the non-empty cells, not counting formula errors."""
        error_count = len(_select_matches(self.invalid, ERROR_CELL))
        filled_count = (self.cells != "").sum() - error_count
        return (len(self.invalid) - error_count) / max(filled_count, 1)

    @property
    def typos(self) -> pd.Series:
        """The invalid cells whose value is too rare to be a category."""
        counts = self.invalid.map(self.invalid.value_counts())
        is_error = self.invalid.isin(_select_matches(self.invalid, ERROR_CELL))
        return self.invalid[is_error | (counts <= max(2, len(self.cells) / 100))]

    def describe_invalid(self) -> str:
        expected = EXPECTED_CELLS.get(self.type, "values, not formula errors")
        actual = format_cells(self.invalid)
        return f"the column '{self.cells.name}' should hold {expected}, but holds {actual}"

    def require_valid(self, advice: str = "Correct those cells") -> None:
        self.require_unambiguous()
        if len(self.invalid):
            raise XrayfuseError(f"{self.describe_invalid()}. {advice}")

    def require_no_typos(self, advice: str = "Correct those cells") -> None:
        """Reject rare invalid values, each of which would otherwise become a category."""
        replace(self, invalid=self.typos).require_valid(advice)

    def require_unambiguous(self) -> None:
        if self.type is ColumnType.NUMBER and len(
            ambiguous := _select_matches(self.invalid, AMBIGUOUS_NUMBER)
        ):
            raise XrayfuseError(
                f"the column '{self.cells.name}' holds {format_cells(ambiguous)}, where the comma "
                "may separate thousands or decimals. Write the numbers as 1025 or 1.025"
            )


def parse_column(
    cells: pd.Series, column_type: ColumnType | None = None, patients: np.ndarray | None = None
) -> Column:
    """Parse `cells` as `column_type`, or else as the type that nearly all of them fit.

    Args:
        patients: A patient index for each cell, to detect a column that identifies patients.
    """
    if column_type:
        return _parse_as(cells, column_type)
    column = _infer_type(cells)
    return (
        replace(column, type=ColumnType.IDENTIFIER) if _is_identifier(column, patients) else column
    )


def parse_flag(cell: str) -> Flag | None:
    if (boolean := parse_boolean(cell)) is not None:
        return Flag.PRESENT if boolean else Flag.ABSENT
    return FLAG_WORDS.get(normalize_text(cell))


def parse_values(cells: pd.Series) -> pd.Series:
    """Return each cell's number, 1 or 0 for a boolean word, and NaN for any other text."""
    booleans = cells.map({cell: parse_boolean(cell) for cell in cells.unique()}).astype(float)
    return parse_numbers(cells).fillna(booleans)


def blank_missing(cells: pd.Series) -> pd.Series:
    """Replace the spellings of a missing value, such as `NA`, with ""."""
    return cells.mask(cells.str.strip().str.lower().isin(EMPTY_CELLS), "")


def resolve_separators(cells: pd.Series) -> pd.Series:
    """Rewrite numbers such as `1,025` and `1.025`, if other cells show the decimal separator."""
    is_grouped = cells.str.fullmatch(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
    if not is_grouped.any():
        return cells
    others = cells[~is_grouped]
    separators = [
        decimal
        for decimal, thousands in (".,", ",.")
        if others.str.fullmatch(
            rf"[-+−]?([\d{thousands}]+[{decimal}]\d+|\d{{1,3}}([{thousands}]\d{{3}}){{2,}})"
        ).any()
    ]
    if len(separators) != 1:
        return cells
    thousands = "," if separators == ["."] else "."
    return cells.mask(is_grouped, cells.str.replace(thousands, "").str.replace(",", "."))


def bin_by_quantile(numbers: pd.Series, bin_count: int) -> pd.Series:
    """Return each number's bin, named as in `18 to 40`, as ordered categories."""
    valid_numbers = numbers.dropna()
    edges = valid_numbers.quantile(np.arange(1, bin_count) / bin_count)
    bins = valid_numbers.groupby(np.searchsorted(edges, valid_numbers))
    names = [f"{values.min():g} to {values.max():g}" for _, values in bins]
    bin_names = bins.ngroup().map(dict(enumerate(names))).reindex(numbers.index)
    return bin_names.astype(pd.CategoricalDtype(list(dict.fromkeys(names))))


def format_cells(cells: pd.Series) -> str:
    return format_truncated_list(f"'{cell}' (row {row})" for row, cell in cells.items())


def _infer_type(cells: pd.Series) -> Column:
    candidates = [
        _parse_as(cells, column_type) for column_type in (ColumnType.FLAG, ColumnType.NUMBER)
    ]
    column = min(candidates, key=lambda candidate: len(candidate.invalid))
    ambiguous = _select_matches(column.invalid, AMBIGUOUS_NUMBER)
    if len(ambiguous):
        column = candidates[1]
    # An ambiguous number is still evidence that the column is numeric.
    unambiguous = replace(column, invalid=column.invalid[~column.invalid.isin(ambiguous)])
    is_only_typos = len(unambiguous.typos) == len(unambiguous.invalid)
    max_share = 0.25 if len(unambiguous.invalid) == 1 else MAX_INVALID_SHARE
    has_many_values = column.numbers.nunique() + ambiguous.nunique() >= MIN_MEASUREMENT_VALUES
    if (is_only_typos and unambiguous.invalid_share <= max_share) or (
        has_many_values and unambiguous.invalid_share < 0.5
    ):
        return column
    return _parse_as(cells, ColumnType.CATEGORY)


def _parse_as(cells: pd.Series, column_type: ColumnType) -> Column:
    cells = blank_missing(cells)
    numbers = pd.Series(np.nan, cells.index)
    if column_type is ColumnType.NUMBER:
        numbers = parse_numbers(cells)
        is_implausible = (numbers < 0) | (numbers > MAX_AGE)
        # Where most ages exceed MAX_AGE, their unit is not years.
        if get_alias(str(cells.name)) == "age" and is_implausible.mean() <= MAX_INVALID_SHARE:
            numbers = numbers.mask(is_implausible)
        invalid = cells[numbers.isna() & (cells != "")]
    elif column_type is ColumnType.FLAG:
        is_valid = cells.isin(list(filter(parse_flag, cells.unique())))
        numbers = parse_values(cells.where(is_valid, ""))
        invalid = cells[~is_valid]
    elif column_type is ColumnType.IDENTIFIER:
        invalid = pd.concat(
            [_select_matches(cells, ERROR_CELL), _select_matches(cells, ROUNDED_IDENTIFIER)]
        )
    else:
        invalid = _select_matches(cells, ERROR_CELL)
    return Column(column_type, cells, numbers, invalid)


def _is_identifier(column: Column, patients: np.ndarray | None) -> bool:
    """Return whether the column's values are nearly unique per image or patient.

    So are measurements, so a numeric column also needs an identifier's header, many digits, leading
    zeros or a consecutive range.
    """
    is_filled = (column.cells != "").to_numpy()
    cells = column.cells[is_filled]
    # One patient's repeats of a value count once.
    use_count = len(
        cells if patients is None else set(zip(cells, patients[is_filled], strict=True))
    )
    if cells.nunique() < max(MIN_IDENTIFIER_VALUES, use_count / 2):
        return False
    if column.type is not ColumnType.NUMBER or IDENTIFIER_HEADER.search(str(cells.name)):
        return True
    numbers = column.numbers.dropna()
    if get_alias(str(cells.name)) or numbers.empty or (numbers % 1 != 0).any():
        return False
    is_long = numbers.min() >= 10 ** (MIN_IDENTIFIER_DIGITS - 1)
    is_consecutive = numbers.nunique() >= 0.9 * max(np.ptp(numbers) + 1, use_count)
    return bool(is_long or is_consecutive or cells.str.fullmatch(r"0\d{3,}").any())


def _select_matches(cells: pd.Series, pattern: re.Pattern[str]) -> pd.Series:
    return cells[cells.isin(list(filter(pattern.fullmatch, cells.unique())))]
