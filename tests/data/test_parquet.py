"""A small Parquet file must not decode to a huge table."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from xrayfuse.data import parquet, table_limits
from xrayfuse.data.tables import read_table
from xrayfuse.errors import XrayfuseError

REPEATED_STRINGS = pa.DictionaryArray.from_arrays(np.zeros(2000, "i4"), ["x" * 10_000])
PREFIX_ENCODING = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    for module in (parquet, table_limits):
        monkeypatch.setattr(module, "MAX_UNPACKED_BYTES", 10**6)
    monkeypatch.setattr(table_limits, "MAX_ROWS", 10**4)
    monkeypatch.setattr(table_limits, "MAX_CELLS", 10**5)
    monkeypatch.setattr(table_limits, "MAX_COLUMNS", 100)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"path": np.zeros(10**5, bool)}, {}, "rows"),
        ({f"c{index}": [0] for index in range(101)}, {}, "columns"),
        ({"path": [np.zeros(10**6, bool)]}, {}, "cells"),
        ({"path": ["x" * 2 * 10**6]}, {}, "unpacks"),
        ({"path": REPEATED_STRINGS}, {}, "unpacks"),
        ({"path": REPEATED_STRINGS}, {"store_schema": False}, "unpacks"),
        ({"path": pa.ListArray.from_arrays([0, 2000], REPEATED_STRINGS)}, {}, "unpacks"),
        ({"path": pa.StructArray.from_arrays([REPEATED_STRINGS], ["name"])}, {}, "unpacks"),
        ({"path": ["x" * 10_000] * 2000}, PREFIX_ENCODING, "unpacks"),
        ({"path": pa.array([b"x" * 10_000] * 2000, pa.binary(10_000))}, {}, "unpacks"),
    ],
)
def test_oversized_table_is_rejected_before_loading(
    tmp_path, monkeypatch, columns, options, message
):
    pq.write_table(pa.table(columns), tmp_path / "t.parquet", **options)
    monkeypatch.delattr(pd, "read_parquet")
    with pytest.raises(XrayfuseError, match=message):
        read_table(str(tmp_path / "t.parquet"), None)


def test_each_column_type_is_read_as_text(tmp_path):
    columns = {"path": ["a", "b"], "labels": [["x", "y"], []], "site": pd.Categorical(["A", None])}
    columns |= {"age": [40, np.nan], "size": np.float32([0.1, 2]), "flag": [True, False]}
    pd.DataFrame(columns).to_parquet(tmp_path / "t.parquet")
    assert read_table(str(tmp_path / "t.parquet"), None).to_numpy().tolist() == [
        ["a", '["x", "y"]', "A", "40", "0.1", "True"],
        ["b", "[]", "", "", "2", "False"],
    ]
