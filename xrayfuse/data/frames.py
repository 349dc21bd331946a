"""A DataFrame or a Parquet file, as the table of text that a CSV file of it would give."""

import os
import re
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from PIL import Image

from xrayfuse.errors import XrayfuseError
from xrayfuse.io.arrays import list_images, to_image_paths
from xrayfuse.io.cache import hash_values
from xrayfuse.io.scan import InMemoryImage
from xrayfuse.references import Reference

TABLE_NAME = re.compile(r"DataFrame-[0-9a-f]{8}")


class InMemoryTable(Reference[pd.DataFrame]):
    """A DataFrame as a table of text. It is accepted wherever a table's path is."""

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Self:
        """Name `frame` after its content, so that `resume` recognises it."""
        table = to_text_table(frame)
        row_hashes = pd.util.hash_pandas_object(table.astype(str)).tolist()
        return cls(f"DataFrame-{hash_values(table.columns.tolist(), row_hashes)[:8]}", table)


def make_image_frame(images: Any) -> pd.DataFrame:
    return pd.DataFrame({"path": pd.Series(list_images(images), dtype=object)})


def make_text_column(cells: Sequence[str], index: pd.Index | None = None) -> pd.Series:
    """Use the object dtype if a cell is an `InMemoryImage`, whose pixels `str` would drop."""
    has_images = any(isinstance(cell, InMemoryImage) for cell in cells)
    return pd.Series(cells, index, dtype=object if has_images else str)


def to_text_table(frame: pd.DataFrame) -> pd.DataFrame:
    """Index by position. A named index becomes a column, and an image an `InMemoryImage`."""
    if frame.empty:
        raise XrayfuseError("the table has no rows")
    if levels := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(levels)
    headers = pd.Index([str(header).strip() for header in frame.columns])
    if headers.has_duplicates:
        raise XrayfuseError(f"several columns are called '{headers[headers.duplicated()][0]}'")
    columns = (make_text_column(_format_column(column)) for _, column in frame.items())
    return pd.DataFrame(dict(zip(headers, columns, strict=True)))


def _format_column(column: pd.Series) -> list[str]:
    if column.dtype.kind in "biuf":  # Format each distinct value once.
        codes, values = pd.factorize(column)
        return np.array([*map(format_cell, values.to_numpy()), ""], object)[codes].tolist()
    cells = column.tolist()
    if column.dtype == object and any(map(_has_pixels, cells)):
        return to_image_paths(cells)
    return list(map(format_cell, cells))


def _has_pixels(cell: Any) -> bool:
    return isinstance(cell, Image.Image | InMemoryImage) or getattr(cell, "ndim", 0) > 1


def format_cell(cell: Any) -> str:
    if isinstance(cell, str | os.PathLike):
        return str(cell).strip()
    if isinstance(cell, set | frozenset):
        cell = sorted(cell, key=str)
    if isinstance(cell, list | tuple | np.ndarray):
        return "[" + ", ".join(f'"{format_cell(item)}"' for item in cell) + "]"
    if cell is None or pd.isna(cell):
        return ""
    # One missing value turns a column of integers into floats, which round the longest ids.
    is_integer = isinstance(cell, float | np.floating) and abs(float(cell)) < 1e16 and cell % 1 == 0
    return str(int(cell) if is_integer else cell)
