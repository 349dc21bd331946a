"""Matches rows against `--data.where` and `--data.test_where`, and assigns their splits."""

import pandas as pd

from xrayfuse.console import print_note
from xrayfuse.data.columns import find_named_column, normalize_sex
from xrayfuse.data.directories import parse_split_name
from xrayfuse.data.options import Rules
from xrayfuse.errors import XrayfuseError
from xrayfuse.io.column_types import ColumnType, parse_column, parse_values
from xrayfuse.matching import (
    format_truncated_list,
    format_value_counts,
    get_alias,
    matches_any,
    normalize_identifier,
    parse_rules,
)


def match_rules(table: pd.DataFrame, rules: Rules, option: str) -> pd.Series:
    """Return whether each row matches all `rules`."""
    selected = pd.Series(True, index=table.index)
    for name, patterns in parse_rules(rules).items():
        if not patterns:
            raise XrayfuseError(f"{option}: expected COLUMN=VALUE, not '{name}'")
        if name.endswith(("<", ">")):
            raise XrayfuseError(f"{option}: expected COLUMN=VALUE or COLUMN!=VALUE, not '{name}='")
        values = table[find_named_column(table, name.removesuffix("!"), option)]
        parse_column(values, ColumnType.CATEGORY).require_valid(f"Correct those cells for {option}")
        distinct, is_match = values.drop_duplicates(), pd.Series(False, table.index)
        for pattern in patterns:
            if (matched := _match_values(distinct, pattern)).empty:
                print_note(f"{option}: no row has '{pattern}' in the column '{values.name}'.")
            is_match |= values.isin(matched)
        selected &= ~is_match if name.endswith("!") else is_match
        if not selected.any():
            raise XrayfuseError(
                f"{option} matches no row; '{values.name}' holds {format_value_counts(values)}"
            )
    return selected


def assign_splits(
    source: str, rows: pd.DataFrame, rule_columns: pd.DataFrame, test_rules: Rules | None
) -> pd.Series:
    names = {value: parse_split_name(value) for value in rows["split"].unique()}
    splits = rows["split"].map(names)
    if test_rules:
        is_test = match_rules(rule_columns.loc[rows.index], test_rules, "--data.test_where")
        if is_test.all():
            raise XrayfuseError("--data.test_where matches every row, so none is left to train on")
        return splits.where(splits == "val", "train").mask(is_test, "test")
    if invalid_names := [f"'{value}'" for value, name in names.items() if value and not name]:
        raise XrayfuseError(
            f"{source}: a split must be train, val or test, not "
            f"{format_truncated_list(invalid_names)}"
        )
    return splits


def _match_values(values: pd.Series, pattern: str) -> pd.Series:
    """Return the values that match `pattern` as text, or are another spelling of its value."""
    normalize = normalize_sex if get_alias(str(values.name)) == "sex" else normalize_identifier
    is_equal = values.map(normalize) == normalize(pattern)
    # Floats cannot tell long ids apart.
    if abs(number := parse_values(pd.Series([pattern]))[0]) < 1e15:
        is_equal |= parse_values(values) == number
    return values[is_equal | values.map(lambda value: matches_any(value, [pattern]))]
