"""Atomic writes, and JSON, CSV and Parquet output."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

# Also matches text that is already escaped, so that removing one prefix always restores the text.
FORMULA_PATTERN = r"'*[=+\-@\t\r]."


@contextmanager
def write_atomically(file: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `file` if the block raises no exception."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary_file = file.with_name(f".unfinished-{os.getpid()}-{file.name}")
    try:
        temporary_file.touch()  # Fail early if the directory is not writable.
        yield temporary_file
        temporary_file.replace(file)
    finally:
        temporary_file.unlink(missing_ok=True)


def write_json(content: Any, file: Path) -> None:
    with write_atomically(file) as temporary_file:
        temporary_file.write_text(json.dumps(content, indent=1, allow_nan=False))


def write_table(table: pd.DataFrame, file: Path) -> None:
    """Write Parquet if `file` has that suffix, otherwise CSV."""
    if file.suffix.lower() != ".parquet":
        write_csv(table, file)
        return
    import pyarrow as pa
    from pyarrow import parquet

    # Omit pandas' schema metadata, by which `detection` recognises a file that the user saved.
    parquet.write_table(pa.table(table.reset_index(drop=True)).replace_schema_metadata(), file)


def write_csv(table: pd.DataFrame, file: Path, append: bool = False) -> None:
    """Write `table`, escaping text that a spreadsheet would evaluate as a formula."""
    table = table.copy(deep=False)
    for name in table.select_dtypes(include=["object", "string"]):
        table[name] = _escape_formulas(table[name], "./" if name == "path" else "'")
    header = False if append else _escape_formulas(table.columns.to_series(), "'").tolist()
    table.to_csv(file, index=False, mode="a" if append else "w", header=header)


def read_csv(file: Path, **options: Any) -> pd.DataFrame:
    """Read a file from `write_csv`, and remove its formula escapes."""
    table = pd.read_csv(file, keep_default_na=False, **options)
    for name in table.select_dtypes(include=["object", "string"]):
        prefix = r"\./" if name == "path" else "'"
        table[name] = table[name].str.replace(f"^{prefix}({FORMULA_PATTERN})", r"\1", regex=True)
    return table


def _escape_formulas(cells: pd.Series, prefix: str) -> pd.Series:
    text = cells.fillna("").astype(str)
    if not (is_match := text.str.match(FORMULA_PATTERN)).any():
        return text
    return text.mask(is_match & pd.to_numeric(text, errors="coerce").isna(), prefix + text)
