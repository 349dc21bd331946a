import gzip
import tracemalloc
import zipfile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xrayfuse.data import table_limits, tables
from xrayfuse.data.tables import read_table
from xrayfuse.errors import XrayfuseError


@pytest.fixture(scope="module")
def round_trip_label(tmp_path_factory):
    file = tmp_path_factory.mktemp("tables") / "t.csv"

    def round_trip(label, encoding, option=None):
        file.write_bytes(f'path,label\na.png,"{label}"\nb.png,<65\n'.encode(encoding))
        return read_table(str(file), None, option)["label"].iloc[0]

    return round_trip


@given(label=st.text(st.characters(min_codepoint=0xA1, categories=["L", "S", "N"]), max_size=9))
def test_utf8_is_never_misread(round_trip_label, label):
    assert round_trip_label(label, "utf-8") == label


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("label", ["≥65", "Норма", "Ã©", "charset=cp1252 é", "['a', 'b']"])
def test_unicode_round_trips(round_trip_label, label, encoding):
    assert round_trip_label(label, encoding) == label


@pytest.mark.parametrize(
    "label", ["Größe", "Ödem", "vähäinen", "neumonía", "2 µm ± 1°", "séquelle"]
)
def test_text_that_is_equal_in_both_code_pages_is_read(round_trip_label, label):
    assert round_trip_label(label, "cp1252") == label


@pytest.mark.parametrize(
    ("label", "encoding"),
    [
        ("těžký", "cp1250"),
        ("ciężki", "cp1250"),
        ("Sévère", "cp1252"),
        ("Норма", "cp1251"),
        ("Ж", "cp1251"),
        ("肺炎", "gbk"),
        ("Υγιής", "cp1253"),
    ],
)
def test_ambiguous_code_page_needs_the_encoding_option(round_trip_label, label, encoding):
    with pytest.raises(XrayfuseError, match=r"save it as UTF-8, or pass --data\.encoding"):
        round_trip_label(label, encoding)
    assert round_trip_label(label, encoding, encoding) == label


def write_workbook(directory, rows, merged=(), **cells):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell, value in cells.items():
        workbook.active[cell] = value
    for cell_range in merged:
        workbook.active.merge_cells(cell_range)
    workbook.save(directory / "t.xlsx")
    return str(directory / "t.xlsx")


def test_merged_cells_are_expanded_below_merged_title(tmp_path):
    rows = [["Image"], ["path", "label", "patient"], ["a", "x", 1], ["b"], ["c", "y"], ["d", "y"]]
    table = read_table(write_workbook(tmp_path, rows, ["A1:F1", "B3:B4", "C3:C5"]), None)
    assert table.to_dict("list") == {
        "path": ["a", "b", "c", "d"],
        "label": ["x", "x", "y", "y"],
        "patient": ["1", "1", "1", ""],
    }


def test_merged_headers(tmp_path):
    rows = [["path", "label", None, "Person"], [None, None, None, "age", "sex"]]
    rows.append(["a", "x", None, 40.0, "#N/A"])
    table = read_table(write_workbook(tmp_path, rows, ["A1:A2", "B1:C2", "D1:E1", "B3:C3"]), None)
    assert table.to_dict("records") == [{"path": "a", "label": "x", "age": "40", "sex": "#N/A"}]


def test_sparse_sheet_uses_little_memory(tmp_path):
    file = write_workbook(tmp_path, [["path", "label"]], XFD50000="x")
    tracemalloc.start()
    with pytest.raises(XrayfuseError, match="row 50000 has more cells"):
        read_table(file, None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def test_merged_range_is_clipped_to_data(tmp_path):
    small_file = write_workbook(tmp_path, [["path", "label"], ["a", "x"], ["b"]], ["B2:B3"])
    with (
        zipfile.ZipFile(small_file) as source,
        zipfile.ZipFile(tmp_path / "huge.xlsx", "w") as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"B2:B3", b"B2:XFD1048576"))
    assert read_table(str(tmp_path / "huge.xlsx"), None)["label"].tolist() == ["x", "x"]


def test_oversized_decompressed_file_is_rejected(tmp_path, monkeypatch):
    for module in (tables, table_limits):
        monkeypatch.setattr(module, "MAX_UNPACKED_BYTES", 1000)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"path,label\n" + b"a,x\n" * 1000))
    for file in (tmp_path / "t.csv.gz", write_workbook(tmp_path, [["path"], ["a"]])):
        with pytest.raises(XrayfuseError, match="unpacks to over"):
            read_table(str(file), None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path\n" + b"\n" * 4_000_000, "rows"),
        (b"path\n" + b"a" * 2_000_000, "a line of over"),
        (b"path" + b",x" * 10_000 + b"\na" * 10_000, "cells"),
    ],
    ids=["rows", "line", "cells"],
)
def test_table_size_limits_are_enforced(tmp_path, content, message):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(content))
    with pytest.raises(XrayfuseError, match=message):
        read_table(str(tmp_path / "t.csv.gz"), None)
