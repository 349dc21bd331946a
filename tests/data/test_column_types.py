"""Column type inference, and the errors for cells that do not match the type."""

from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xrayfuse.data.inputs import read_inputs
from xrayfuse.data.manifest import read_manifest
from xrayfuse.data.options import DataOptions
from xrayfuse.errors import XrayfuseError
from xrayfuse.evaluation.breakdown import assign_subgroups
from xrayfuse.io.column_types import parse_column, resolve_separators
from xrayfuse.matching import parse_numbers
from xrayfuse.tasks.regression import Regression

ROW_COUNT = 24
ROWS = range(ROW_COUNT)
PATHS = [f"scan{row}.png" for row in ROWS]


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in PATHS:
        Path(path).touch()


def read_columns(columns, task=None, suffix=".csv", **options):
    table = pd.DataFrame({"path": PATHS, **columns})
    if suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for row in [table.columns, *table.to_numpy()]:
            workbook.active.append(list(row))
        workbook.save("t.xlsx")
    elif suffix == ".parquet":
        table.to_parquet("t.parquet")
    else:
        table.to_csv("t.csv", index=False)
    return read_manifest(f"t{suffix}", DataOptions(**options), task=task)


def make_flags(period, **replaced):
    return [replaced.get(f"row{row}", str(int(row % period == 0))) for row in ROWS]


@pytest.mark.parametrize(
    ("name", "cells", "expected_type", "expected_invalid"),
    [
        ("smoker", ["yes", "no", "1", "FALSE", "", "NA"] * 4, "flag", []),
        ("smoker", ["yes", "no", "former"] * 8, "category", []),
        ("smoker", make_flags(2, row3="1?"), "flag", ["1?"]),
        ("grade", ["0", "1", "2"] * 8, "number", []),
        ("ward", ["1", "2", "ICU"] * 8, "category", []),
        ("ward", ["east", "west", "#REF!"], "category", ["#REF!"]),
        ("crp", [*(str(row**2) for row in ROWS), "<5", "#DIV/0!"], "number", ["<5", "#DIV/0!"]),
        ("weight", [f"{50 + 3 * row} kg" for row in ROWS] + ["150 lb"], "number", ["150 lb"]),
        ("platelets", [str(150_000 + 7919 * row) for row in ROWS], "number", []),
        ("Patient Age", [*(str(20 + row) for row in ROWS), "412"], "number", ["412"]),
        ("body mass index", [str(20 + row / 3) for row in ROWS], "number", []),
        ("code", [f"{5_100_000 + row}A" for row in ROWS], "identifier", []),
        ("code", [str(5_100_000 + 37 * row) for row in ROWS], "identifier", []),
        ("code", [f"{37 * row:05}" for row in ROWS], "identifier", []),
        ("code", [str(100 + row) for row in ROWS], "identifier", []),
        ("Accession No", [str(37 * row) for row in ROWS], "identifier", []),
        ("site_id", ["1", "2", "3"] * 8, "number", []),
    ],
)
def test_type_inference(name, cells, expected_type, expected_invalid):
    column = parse_column(pd.Series(cells, name=name))
    assert (column.type, column.invalid.tolist()) == (expected_type, expected_invalid)


def test_column_unique_per_patient_is_identifier():
    patients = np.arange(60) // 5
    cells = pd.Series([f"name {patient}" for patient in patients])
    assert parse_column(cells).type == "category"
    assert parse_column(cells, patients=patients).type == "identifier"


@given(
    st.lists(st.integers(-(10**9), 10**9), max_size=4), st.sampled_from([",.", ".,", " ,", "'."])
)
def test_formatted_numbers_round_trip(hundredths, separators):
    expected = [number / 100 for number in hundredths] + [1025, 0.5]
    translation = str.maketrans(",.-", separators + "−")
    cells = [f"{number:,.2f}".removesuffix(".00").translate(translation) for number in expected]
    assert parse_numbers(resolve_separators(pd.Series(cells))).tolist() == expected


def test_ambiguous_comma_is_rejected():
    column = parse_column(pd.Series(["850", "1,025", "2,300", "990"], name="ddimer"))
    with pytest.raises(XrayfuseError, match=r"'1,025' \(row 1\).*thousands or decimals"):
        column.require_unambiguous()


@pytest.mark.parametrize(
    ("cell", "suffix", "row"),
    [
        *[(cell, ".csv", 7) for cell in ("#DIV/0!", "1?", "(1)", "2", "O")],
        ("#VALUE!", ".xlsx", 7),
        ("1?", ".parquet", 5),
    ],
)
def test_invalid_finding_cell_is_reported(cell, suffix, row):
    columns = {"Edema": make_flags(2), "Mass": make_flags(3, row5=cell), "Nodule": make_flags(4)}
    with pytest.raises(XrayfuseError) as error_info:
        read_columns(columns, suffix=suffix)
    assert "'Mass'" in str(error_info.value)
    assert f"'{cell}' (row {row})" in str(error_info.value)


def test_flag_columns_become_findings():
    columns = {"COVID": make_flags(2, row1="−1", row3="#N/A"), "Sarcoid": make_flags(3)}
    columns |= {"visit": [row % 4 for row in ROWS], "site_id": make_flags(2), "note": "ok"}
    manifest = read_columns(columns)
    assert manifest.table["label"][:4].tolist() == [
        "COVID|Sarcoid",
        "COVID?",
        "COVID",
        "COVID?|Sarcoid",
    ]


@pytest.mark.parametrize("options", [{}, {"positive": 1}])
@pytest.mark.parametrize("cell", ["1?", "#REF!"])
def test_invalid_cell_does_not_become_a_class(cell, options):
    with pytest.raises(XrayfuseError, match=r"\(row 7\)"):
        read_columns({"label": make_flags(2, row5=cell)}, **options)


@pytest.mark.parametrize(
    "options", [{"label_column": "Edema,Mass"}, {"classes": "Edema,Mass", "task": "multilabel"}]
)
def test_unselected_finding_is_not_labelled_normal(options):
    columns = {"Edema": make_flags(2), "Mass": make_flags(3), "Fracture": make_flags(5)}
    manifest = read_columns(columns, **options)
    task = manifest.task
    assert manifest.table["label"][5] == "No selected finding"
    assert "No Finding" not in task.strata.count_images(
        task.labels.encode_targets(manifest.table["label"])
    )
    predictions = task.formatter.build_table(np.zeros((1, 2)), np.ones((1, 2)))
    assert predictions["prediction"][0] == "No selected finding"
    assert read_columns(columns).table["label"][1] == "No Finding"


def test_padchest_rows_without_usable_label_are_excluded():
    labels = ["['']", "['exclude']", "['mass', ' exclude']", "[]", "['normal']", "['mass', '']"]
    manifest = read_columns({"Labels": labels * 4})
    assert manifest.task.names == ["mass"]
    assert manifest.table["label"].tolist() == ["No Finding", "No Finding", "mass"] * 4


def test_regression_requires_matching_target_column():
    ages = [str(20 + row) for row in ROWS]
    for target, labels in [("age", ages), ("age", make_flags(2)), ("label", make_flags(2))]:
        with pytest.raises(XrayfuseError, match=f"predicts '{target}'.*--data.label_column"):
            read_columns({"label": labels}, Regression([target]))
    explicit = read_columns({"label": ages}, Regression(["age"]), label_column="label")
    by_alias = read_columns({"label": "tb", "age": ages}, Regression(["Patient Age"]))
    assert explicit.table["label"].tolist() == by_alias.table["label"].tolist() == ages


def test_implausible_age_is_excluded_from_regression():
    manifest = read_columns({"age": [412, *range(21, 44)]}, "regression", label_column="age")
    assert manifest.table["path"].tolist() == PATHS[1:]


@pytest.mark.parametrize(
    "where", ["sex=F", "Patient Gender=female", "smoker=1", "ward=7", "age=40", "patient=12"]
)
def test_where_matches_other_spellings_of_a_value(where):
    pairs = {"Sex": ["Female", "M"], "smoker": ["TRUE", "no"], "ward": ["007", "70"]}
    pairs |= {"Patient Age": ["040Y", "4"], "patient": ["0012", "120"], "label": ["a", "b"]}
    manifest = read_columns({name: pair * 12 for name, pair in pairs.items()}, where=where)
    assert manifest.table["path"].tolist() == PATHS[::2]


def test_spellings_of_a_flag_are_one_subgroup():
    members = assign_subgroups(pd.Series(["1", "TRUE", "0", "no", "NA"]))
    assert members.tolist() == ["1", "1", "0", "0", "(missing)"]


def test_repeated_path_keeps_its_row_at_prediction():
    expected = [PATHS[0], PATHS[1], PATHS[0]]
    pd.DataFrame({"path": expected, "age": [1, 2, 3]}).to_csv("t.csv", index=False)
    assert read_inputs("t.csv")["age"].tolist() == ["1", "2", "3"]
    assert read_inputs(expected)["path"].tolist() == expected
