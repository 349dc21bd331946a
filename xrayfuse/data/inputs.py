"""The inputs of a prediction: images, directories, and tables that list images."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from xrayfuse.data.exclusions import Exclusions
from xrayfuse.data.frames import InMemoryTable, make_text_column
from xrayfuse.data.listing import list_source
from xrayfuse.data.options import DataOptions
from xrayfuse.data.sources import Source
from xrayfuse.errors import XrayfuseError
from xrayfuse.io.arrays import list_images, to_image_paths
from xrayfuse.io.files import Inputs, find_images

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".gz", ".parquet")


def normalize_inputs(inputs: Any) -> list[str]:
    """Return paths and references for a DataFrame, or for paths, arrays, tensors and PIL images."""
    if isinstance(inputs, pd.DataFrame):
        return [InMemoryTable.from_frame(inputs)]
    return to_image_paths(list_images(inputs))


def list_input_paths(inputs: Inputs) -> list[str]:
    entries = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    return [os.fspath(entry) for entry in entries]


def read_inputs(inputs: Inputs, options: DataOptions | None = None) -> pd.DataFrame:
    """Return a row for each image or table row, in order: `path`, then any other columns."""
    names = list_input_paths(inputs)
    if not any(map(is_table, names)):
        if options not in (None, DataOptions()):
            raise XrayfuseError("--data options apply only to tables, and no input is a table")
        paths = find_images(names)
        # A list of files keeps its repeats, so that the rows line up with it.
        return pd.DataFrame(
            {"path": make_text_column(names if set(names) == set(paths) else paths)}
        )
    # Other views get a row too, since a prediction flags them.
    options = replace(options or DataOptions(), frontal_only=False)
    tables = [
        _read_input_table(name, options) if is_table(name) else read_inputs(name) for name in names
    ]
    return pd.concat(tables).fillna("").reset_index(drop=True)


def is_table(name: str) -> bool:
    is_file = name.lower().endswith(TABLE_SUFFIXES) and Path(name).is_file()
    return is_file or isinstance(name, InMemoryTable)


def _read_input_table(name: str, options: DataOptions) -> pd.DataFrame:
    source = Source(name, options)
    listing = list_source(source, source, Exclusions(), labelled=False)
    return listing.rows.join(
        listing.cells.columns.drop(columns=listing.rows.columns, errors="ignore")
    )
