"""Finds the sex, age, view and image id columns under any of their header aliases."""

import re
from collections.abc import Callable, Iterable
from os.path import basename

import numpy as np
import pandas as pd

from xrayfuse.data.tables import find_column
from xrayfuse.io.column_types import blank_missing
from xrayfuse.io.files import IMAGE_SUFFIX
from xrayfuse.matching import get_alias, normalize_header, normalize_identifier, normalize_text

SEXES = {"f": "F", "female": "F", "woman": "F", "m": "M", "male": "M", "man": "M"}
IMAGE_ID_HEADER = re.compile(r"(image|img|file|dicom|sopinstance)(u?id|index|no|number)")
# As in 12a and 12b, which are two images of patient 12.
IMAGE_LETTER = re.compile(r"(?<=\d)[a-z]$")
MIN_IMAGE_ID_FRACTION = 0.9
VIEW_HEADERS = ("view", "Frontal/Lateral", "ViewCodeSequence_CodeMeaning")


def is_alias(name: str) -> bool:
    return get_alias(name) is not None


def find_named_columns(columns: Iterable[str], name: str) -> list[str]:
    """Return the columns with this name, and then those with another spelling of its alias."""
    key, alias = normalize_header(name), get_alias(name)
    matches = [
        column
        for column in columns
        if normalize_header(column) == key or (alias and get_alias(column) == alias)
    ]
    return sorted(matches, key=lambda column: normalize_header(column) != key)


def find_view_columns(columns: Iterable[str]) -> list[str]:
    """Return all view columns. CheXpert and MIMIC-CXR have two each."""
    columns = list(columns)
    return [column for name in VIEW_HEADERS for column in find_named_columns(columns, name)]


def find_named_column(columns: Iterable[str], name: str, option: str) -> str:
    """Extend `find_column` to match aliases."""
    columns = list(columns)
    matches = find_named_columns(columns, name)
    is_alias_match = matches and normalize_header(matches[0]) != normalize_header(name)
    return matches[0] if is_alias_match else find_column(columns, name, option)


def get_named_cells(
    table: pd.DataFrame, name: str, dicom_values: pd.Series | None = None
) -> pd.Series:
    """Return each row's first non-empty value in the columns matching `name`, or else DICOM's."""
    cells = pd.Series("", table.index, dtype=str)
    candidates = [table[column] for column in find_named_columns(table.columns, name)]
    for column in candidates if dicom_values is None else [*candidates, dicom_values]:
        cells = cells.mask(cells == "", blank_missing(column))
    if get_alias(name) == "sex":
        cells = cells.map({cell: normalize_sex(cell) for cell in cells.unique()})
    return cells.rename(name)


def normalize_sex(cell: str) -> str:
    return SEXES.get(normalize_text(cell), cell)


def get_dicom_values(metadata: np.ndarray, name: str) -> pd.Series | None:
    """Return the DICOM values of `name` as text, or None unless it is sex, age or view."""
    if not (alias := get_alias(name)):
        return None
    values = pd.Series(metadata[alias])
    if values.dtype.kind == "f":
        return values.map("{:g}".format).mask(values.isna(), "")
    return pd.Series(metadata[alias].astype(str))


def are_image_ids(ids: pd.Series, rows: pd.DataFrame, encode: Callable[[str], str] = str) -> bool:
    """Whether patient `ids` only repeat each image's file name or id, as RSNA's do.

    Args:
        ids: For each of the `rows`, `encode` of its normalised patient id, or "".
    """
    rows, ids = rows[ids != ""], ids[ids != ""]
    if ids.empty or ids.nunique() < MIN_IMAGE_ID_FRACTION * len(ids):
        return False
    files = rows["path"].map(basename)
    stems = files.map(lambda file: IMAGE_SUFFIX.sub("", file))
    names = [files, stems, stems.map(lambda stem: IMAGE_LETTER.sub("", stem))]
    names += [
        rows[column] for column in rows if IMAGE_ID_HEADER.fullmatch(normalize_header(column))
    ]
    is_repeated = [ids == name.map(normalize_identifier).map(encode) for name in names]
    return bool(np.any(is_repeated, axis=0).mean() >= MIN_IMAGE_ID_FRACTION)
