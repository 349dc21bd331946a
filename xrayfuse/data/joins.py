"""Joins the tables of `--data.join` on the id columns that they share."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from xrayfuse.console import print_note
from xrayfuse.data.options import DataOptions
from xrayfuse.data.tables import has_path_column, match_role_headers, read_table
from xrayfuse.errors import XrayfuseError
from xrayfuse.io.column_types import IDENTIFIER_HEADER
from xrayfuse.matching import format_truncated_list, normalize_header, normalize_identifier


class JoinedTable(NamedTuple):
    """The table that lists the images, with the columns of all others.

    Attributes:
        path: Of the table that lists the images.
        unmatched: For each row that another table lacks, the reason to exclude it.
        notes: A sentence for each join.
    """

    table: pd.DataFrame
    path: str
    unmatched: pd.Series
    notes: list[str]


def read_joined_tables(source: str, options: DataOptions) -> JoinedTable:
    paths = [options.join] if isinstance(options.join, str) else options.join or []
    tables = {
        path: read_table(path, options.path_column, options.encoding)
        for path in [source, *(str(Path(path).expanduser()) for path in paths)]
    }
    main_path = max(
        tables, key=lambda path: has_path_column(list(tables[path]), options.path_column)
    )
    table, notes = tables.pop(main_path), []
    reasons = pd.Series("", table.index)
    while tables:
        path, matches, keys = _match_next_table(table, main_path, tables, options)
        other, name = tables.pop(path), Path(path).name
        if (is_unmatched := matches.isna()).all():
            raise XrayfuseError(
                f"--data.join: no row of {path} matches a row of {main_path} on {', '.join(keys)}"
            )
        reasons = reasons.mask(is_unmatched & (reasons == ""), f"it has no row in {name}")
        kept = matches[reasons == ""]
        table = _add_columns(table, other.loc[kept].set_axis(kept.index), path)
        unused = other.drop_duplicates().index.difference(matches.dropna())
        notes.append(
            f"{name} was joined to {Path(main_path).name} on {', '.join(keys)}. Unmatched rows: "
            f"{len(unused):,} of {len(other):,} in the former, and {is_unmatched.sum():,} of "
            f"{len(table):,} in the latter."
        )
        examples = f" Unused rows of {name}: {format_truncated_list(map(str, unused))}."
        print_note(notes[-1] + (examples if len(unused) else ""))
    if notes:
        print_note(f"In later messages, row numbers refer to {main_path}.")
    return JoinedTable(table, main_path, reasons[reasons != ""], notes)


def _match_next_table(
    table: pd.DataFrame, main_path: str, others: dict[str, pd.DataFrame], options: DataOptions
) -> tuple[str, pd.Series, list[str]]:
    """Return the first unambiguous table's path, its row for each row of `table`, and the keys."""
    errors = []
    for path, other in others.items():
        id_columns = _find_id_columns(other, options)
        pairs = _pair_columns(table, other)
        keys = {ours: theirs for theirs, ours in pairs.items() if theirs in id_columns}
        if not keys:
            errors.append(
                f"{path} shares no id column with {main_path}; its columns are "
                f"{format_truncated_list(other, 10)}. Give the id the same header in both. If the "
                f"join is meant for another source, give this one as "
                f"'{{path: {main_path}, data: {{join: null}}}}'"
            )
            continue
        other_keys = _build_keys(other.drop_duplicates()[list(keys.values())])
        repeated = other_keys[other_keys.duplicated(keep=False)]
        if repeated.empty:
            row_by_key = pd.Series(other_keys.index, other_keys)
            matches = _build_keys(table[list(keys)]).map(row_by_key).reindex(table.index)
            return path, matches, list(keys)
        rows = repeated.index[repeated == repeated.iloc[0]]
        errors.append(
            f"the join is ambiguous: rows {format_truncated_list(map(str, rows))} of {path} "
            f"differ, but have the same {', '.join(keys)}. Keep one row for each, or add an id "
            "column that tells them apart"
        )
    raise XrayfuseError(f"--data.join: {errors[0]}")


def _find_id_columns(table: pd.DataFrame, options: DataOptions) -> list[str]:
    named = [
        normalize_header(name) for name in (options.path_column, options.patient_column) if name
    ]
    return [
        column
        for column in table
        # pandas writes its row numbers as `Unnamed: 0`.
        if (IDENTIFIER_HEADER.search(column) and not column.startswith("Unnamed"))
        or normalize_header(column) in named
        or any(match_role_headers(role, [column]) for role in ("path", "patient"))
    ]


def _pair_columns(table: pd.DataFrame, other: pd.DataFrame) -> dict[str, str]:
    """Map each column of `other` to that of `table` with the same header."""
    by_header = {normalize_header(column): column for column in table}
    return {
        column: by_header[key] for column in other if (key := normalize_header(column)) in by_header
    }


def _normalize_ids(cells: pd.Series) -> pd.Series:
    return cells.map({cell: normalize_identifier(cell) for cell in cells.unique()})


def _build_keys(ids: pd.DataFrame) -> pd.Series:
    """Return a key for each row that has any id."""
    first, *others = (_normalize_ids(cells) for _, cells in ids.items())
    if not others:
        return first[first != ""]
    return first.str.cat(others, sep="\n")[(ids != "").any(axis=1)]


def _add_columns(table: pd.DataFrame, matched: pd.DataFrame, path: str) -> pd.DataFrame:
    """`matched` holds the other table's rows, indexed like `table`. Shared columns must agree."""
    shared = _pair_columns(table, matched)
    for theirs, ours in shared.items():
        cells = table[ours][matched.index]
        pairs = pd.DataFrame({"ours": cells, "theirs": matched[theirs]})[cells != matched[theirs]]
        conflicts = pairs[_normalize_ids(pairs["ours"]) != _normalize_ids(pairs["theirs"])]
        if len(conflicts) and not theirs.startswith("Unnamed"):
            raise XrayfuseError(
                f"--data.join: the column '{theirs}' of {path} contradicts another table's in "
                f"{len(conflicts):,} rows, as in {' and '.join(map(repr, conflicts.iloc[0]))}. "
                "Rename or remove one"
            )
    return table.join(matched.drop(columns=list(shared))).fillna("")
