"""Decides whether equal patient ids in different sources identify the same patient."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from xrayfuse.console import print_note
from xrayfuse.data.columns import get_named_cells
from xrayfuse.data.directories import parse_split_name
from xrayfuse.data.sources import Source
from xrayfuse.errors import XrayfuseError
from xrayfuse.splits.near_duplicates import find_connected_components

MIN_SEX_COMPARISONS, MAX_SEX_MISMATCH_RATE = 12, 0.2
# Longer numbers do not collide by chance.
MAX_SERIAL_DIGITS = 5
# Sequential ids cover at least this fraction of the range from 1 to their maximum.
MIN_SERIAL_DENSITY = 0.7


def assign_id_namespaces(
    sources: Sequence[Source],
    table: pd.DataFrame,
    source_indices: np.ndarray,
    duplicates: np.ndarray,
) -> np.ndarray:
    """Return a namespace index for each source. Equal ids match only within one namespace.

    Args:
        duplicates: A group index for each row, which duplicate images share.
    """
    sexes = get_named_cells(table, "sex")
    rows = table[["path", "patient"]].assign(sex=sexes, duplicate=duplicates)
    rows = rows[rows["patient"] != ""]
    source_rows = [rows[source_indices[rows.index] == index] for index in range(len(sources))]
    pairs = [
        (first, second)
        for first, second in combinations(range(len(sources)), 2)
        if _has_shared_namespace(
            sources[first], sources[second], source_rows[first], source_rows[second]
        )
    ]
    return find_connected_components(np.array(pairs, int).reshape(-1, 2), len(sources))


def _has_shared_namespace(
    first: Source, second: Source, first_rows: pd.DataFrame, second_rows: pd.DataFrame
) -> bool:
    if first.numbering is not None or second.numbering is not None:
        return first.numbering == second.numbering
    if not (shared_ids := set(first_rows["patient"]) & set(second_rows["patient"])):
        return False
    summary = f"{len(shared_ids):,} patient ids are in both {first.name} and {second.name}"
    is_separately_stored = _get_source_directory_key(first) != _get_source_directory_key(second)
    evidence = _find_evidence(first_rows, second_rows, shared_ids, is_separately_stored)
    if evidence is None:
        raise XrayfuseError(
            f"{summary}, and nothing shows whether they are the same people. If they are, pass "
            "--match_patients true. If each numbers its own patients, pass --match_patients false"
        )
    is_shared, reason = evidence
    conclusion = "the same people" if is_shared else "different people"
    print_note(
        f"{summary}. They are treated as {conclusion}, since {reason}. "
        "--match_patients overrides this."
    )
    return is_shared


def _find_evidence(
    first_rows: pd.DataFrame,
    second_rows: pd.DataFrame,
    shared_ids: set[str],
    is_separately_stored: bool,
) -> tuple[bool, str] | None:
    if len(first_rows.merge(second_rows, on=["patient", "duplicate"])):
        return True, "both have the same image under one id"
    tables = (first_rows, second_rows)
    sexes = [rows[rows["sex"] != ""].groupby("patient")["sex"].first() for rows in tables]
    comparable_ids = sexes[0].index.intersection(sexes[1].index)
    if len(comparable_ids) >= MIN_SEX_COMPARISONS:
        if (sexes[0][comparable_ids] != sexes[1][comparable_ids]).mean() > MAX_SEX_MISMATCH_RATE:
            return False, "their sex often differs"
        if sexes[0][comparable_ids].value_counts(normalize=True).max() < 1 - MAX_SEX_MISMATCH_RATE:
            return True, "their sex agrees"
    if _collect_directory_keys(first_rows) & _collect_directory_keys(second_rows):
        return True, "their images are in the same folder, or in folders for its splits"
    if _parse_serial_numbers(pd.Series(list(shared_ids))) is None:
        return True, "such ids do not coincide by chance"
    if is_separately_stored and all(_is_sequential(rows["patient"]) for rows in tables):
        return False, "both number their patients from 1, in different folders"
    return None


def _collect_directory_keys(rows: pd.DataFrame) -> set[tuple[str, ...]]:
    return set(map(_get_directory_key, {Path(path).parent for path in rows["path"]}))


def _get_source_directory_key(source: Source) -> tuple[str, ...]:
    path = Path(source.path)
    return _get_directory_key(path if path.is_dir() else path.parent)


def _get_directory_key(directory: Path) -> tuple[str, ...]:
    """Return the components of `directory`, without split names such as `train`."""
    return tuple(name for name in directory.resolve().parts if not parse_split_name(name))


def _parse_serial_numbers(ids: pd.Series) -> pd.Series | None:
    """Parse ids such as `17` and `patient_017`. Return None if any has another format."""
    digits = ids.str.extract(rf"^\D*(\d{{1,{MAX_SERIAL_DIGITS}}}|0+\d{{1,4}})$")[0]
    return None if digits.isna().any() else digits.astype(int)


def _is_sequential(ids: pd.Series) -> bool:
    if (numbers := _parse_serial_numbers(ids)) is None:
        return False
    return numbers.min() <= 1 and numbers.nunique() >= MIN_SERIAL_DENSITY * numbers.max()
