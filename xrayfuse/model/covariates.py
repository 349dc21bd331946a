"""Reads a fitted model's covariates from a table or from DICOM headers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from xrayfuse.data.columns import find_named_columns, get_dicom_values, get_named_cells, is_alias
from xrayfuse.errors import XrayfuseError
from xrayfuse.fusion.covariates import CovariateEncoder
from xrayfuse.io.column_types import ColumnType, parse_column
from xrayfuse.io.readers import is_dicom_file


def require_covariates(names: Sequence[str], rows: pd.DataFrame) -> None:
    for name in names:
        if find_named_columns(rows.columns, name):
            continue
        if not (is_alias(name) and any(map(is_dicom_file, rows["path"]))):
            raise XrayfuseError(
                f"the model also needs each image's {name}. Give a table with the columns "
                f"path, {', '.join(names)}"
            )


def encode_covariates(
    encoder: CovariateEncoder | None, rows: pd.DataFrame, metadata: np.ndarray
) -> tuple[list[np.ndarray], Any]:
    """Return the covariate block, if there is an encoder, and each row's imputed columns."""
    if not encoder:
        return [], ""
    cells = collect_covariate_cells(encoder, rows, metadata)
    for name, encoding in encoder.encodings.items():
        if "median" in encoding:
            cells_by_path = cells[name].set_axis("of " + rows["path"])
            parse_column(cells_by_path, ColumnType.NUMBER).require_unambiguous()
    return [encoder.transform(cells)], encoder.list_imputed_columns(cells)


def add_covariate_reasons(
    reasons: np.ndarray, encoder: CovariateEncoder | None, rows: pd.DataFrame, metadata: np.ndarray
) -> np.ndarray:
    """Fill the empty `reasons` of the rows that have an implausible covariate."""
    if not encoder:
        return reasons
    implausible = encoder.describe_implausible(collect_covariate_cells(encoder, rows, metadata))
    return np.where(reasons == "", implausible, reasons)


def collect_covariate_cells(
    encoder: CovariateEncoder, rows: pd.DataFrame, metadata: np.ndarray
) -> pd.DataFrame:
    return pd.DataFrame(
        {
            name: get_named_cells(rows, name, get_dicom_values(metadata, name))
            for name in encoder.encodings
        }
    )
