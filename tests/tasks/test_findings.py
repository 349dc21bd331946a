"""Label parsing: the table formats of public data sets, and free-text labels."""

from pathlib import Path

import numpy as np
import pytest

from xrayfuse.data.manifest import read_manifest
from xrayfuse.data.options import DataOptions
from xrayfuse.errors import XrayfuseError

CHEXPERT = """Path,Sex,Frontal/Lateral,AP/PA,No Finding,Cardiomegaly,Edema,Pleural Effusion
a,Female,Frontal,AP,1.0,,,
b,Male,Frontal,PA,,-1.0,0.0,1.0
c,Male,Lateral,,,,1.0,
d,Male,Frontal,PA,,1.0,-1.0,
"""
VINDR = """image_id,class_name,class_id,rad_id,x_min
a,Cardiomegaly,3,R1,690
a,Cardiomegaly,3,R2,690
a,Nodule/Mass,8,R2,200
a,Nodule/Mass,8,R2,400
a,No finding,14,R3,
b,No finding,14,R1,
"""
PADCHEST = """ImageID,PatientID,Projection,Labels
a,17,PA,"['cardiomegaly', ' pleural effusion']"
b,18,PA,['normal']
c,18,L,['cardiomegaly']
d,19,PA,nan
e,19,AP,"['air, trapping', 'Pleural effusion', '']"
"""
NIH = "Image Index,Finding Labels\na,Mass|Edema\nb,No Finding\nc,edema\nd,\n"


@pytest.fixture(autouse=True)
def image_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abcdefghijklmnopqrst":
        Path(f"{name}.png").touch()


def read_table(table, task=None, **options):
    Path("t.csv").write_text(table)
    return read_manifest("t.csv", DataOptions(**options), task=task)


def read_labels(table, task=None, **options):
    rows = read_table(table, task, **options).table
    return dict(zip(rows["path"].str.removesuffix(".png"), rows["label"], strict=True))


def make_table(*cells):
    return "path,label\n" + "".join(
        f'{chr(97 + index)},"{cell}"\n' for index, cell in enumerate(cells)
    )


@pytest.mark.parametrize(
    ("table", "options", "expected"),
    [
        (NIH, {}, ["Edema|Mass", "No Finding", "Edema"]),
        (CHEXPERT, {}, ["No Finding", "Cardiomegaly?|Pleural Effusion", "Cardiomegaly|Edema?"]),
        (
            CHEXPERT,
            {"label_column": ["edema", "Cardiomegaly"], "uncertain": "positive"},
            ["No selected finding", "Cardiomegaly", "Edema|Cardiomegaly"],
        ),
        (
            CHEXPERT,
            {"blank": "ignore", "uncertain": "negative"},
            ["No Finding", "Pleural Effusion", "Cardiomegaly|Pleural Effusion?"],
        ),
        (VINDR, {}, ["Cardiomegaly|Nodule/Mass", "No Finding"]),
        (VINDR, {"readers": "majority"}, ["Cardiomegaly", "No Finding"]),
        (
            PADCHEST,
            {},
            ["cardiomegaly|pleural effusion", "No Finding", "air, trapping|pleural effusion"],
        ),
    ],
)
def test_each_table_format_is_inferred_as_multilabel(table, options, expected):
    manifest = read_table(table, **options)
    assert manifest.task.kind == "multilabel"
    assert manifest.table["label"].tolist() == expected


def test_uncertain_labels_are_masked_and_the_policy_is_printed(capsys):
    manifest = read_table(CHEXPERT)
    targets = manifest.task.labels.encode_targets(manifest.table["label"])
    np.testing.assert_array_equal(targets, [[0, 0, 0], [np.nan, 0, 1], [1, np.nan, 0]])
    assert (
        "blank finding was counted as absent. An uncertain finding (-1) was ignored"
        in capsys.readouterr().err
    )
    [excluded] = manifest.exclusions.records
    assert (excluded.path, excluded.kind) == ("c.png", "not_frontal")


@pytest.mark.parametrize(
    ("table", "options", "expected"),
    [
        (NIH, {"positive": "Mass"}, {"a": "Mass", "b": "not Mass", "c": "not Mass"}),
        (CHEXPERT, {"positive": "Cardiomegaly"}, {"a": "not Cardiomegaly", "d": "Cardiomegaly"}),
        (
            CHEXPERT,
            {"label_column": "Cardiomegaly"},
            {"a": "not Cardiomegaly", "d": "Cardiomegaly"},
        ),
        (CHEXPERT, {"classes": "normal=No Finding;ill=*"}, {"a": "normal", "b": "ill", "d": "ill"}),
        (VINDR, {"positive": "Cardiomegaly"}, {"a": "Cardiomegaly", "b": "not Cardiomegaly"}),
        (
            PADCHEST,
            {"positive": "cardiomegaly"},
            {"a": "cardiomegaly", "b": "not cardiomegaly", "e": "not cardiomegaly"},
        ),
    ],
)
def test_finding_tables_convert_to_binary_labels(table, options, expected):
    assert read_labels(table, **options) == expected


def test_lateral_views_are_kept_on_request():
    assert "c" in read_labels(CHEXPERT, frontal_only=False)
    assert list(read_labels(PADCHEST, where="view=L")) == ["c"]


def test_findings_can_be_renamed_and_merged():
    actual = read_labels(NIH, "multilabel", classes="Fluid=Edema;*")
    assert actual == {"a": "Fluid|Mass", "b": "No Finding", "c": "Fluid"}


def test_conflicting_rows_require_explicit_multilabel_task():
    table = "path,label\na,Edema\na,Mass\nb,Mass\n"
    with pytest.raises(XrayfuseError, match="--task multilabel"):
        read_table(table)
    assert read_labels(table, "multilabel") == {"a": "Edema|Mass", "b": "Mass"}


@pytest.mark.parametrize(
    ("positive", "expected"),
    [(None, "1010"), (1, ["1", "not 1"] * 2), ("true", ["true", "not true"] * 2)],
)
def test_booleans_are_two_classes(positive, expected):
    table = make_table("1", "0.0", "TRUE", "No", "N/A", "NA")
    assert list(read_labels(table, positive=positive).values()) == list(expected)


@pytest.mark.parametrize(
    "label",
    [
        "No edema/effusion",
        "no edema, effusion",
        "Without edema and effusion",
        "Effusion/edema absent",
        "Rule out edema + effusion",
    ],
)
@pytest.mark.parametrize("options", [{"positive": "Effusion"}, {"classes": "a=Effusion;b=*"}])
def test_negation_with_ambiguous_scope_is_rejected(label, options):
    with pytest.raises(XrayfuseError, match="a case of 'Effusion'"):
        read_table(make_table("Effusion", label), **options)
    classes = {"a": ["Effusion"], "b": [label]}
    assert read_labels(make_table("Effusion", label), classes=classes) == {"a": "a", "b": "b"}


def test_negation_does_not_apply_to_earlier_parts():
    actual = read_labels(
        make_table("Effusion, no edema", "No edema|Effusion", "No effusion"), positive="Effusion"
    )
    assert list(actual.values()) == ["Effusion", "Effusion", "not Effusion"]


def test_numeric_classes_sort_numerically_and_many_suggest_regression():
    assert read_table(make_table("10", "9", "-1", "2")).task.names == ["-1", "2", "9", "10"]
    manifest = read_table(make_table(*range(20)))
    targets = manifest.task.labels.encode_targets(manifest.table["label"])
    with pytest.raises(XrayfuseError, match="--task regression"):
        manifest.task.labels.validate_targets(targets, is_task_given=False)


def test_regression_parses_units_and_decimal_commas():
    actual = read_labels(make_table("058Y", "006M", "2,5", "", "NA", "1e1"), "regression")
    assert actual == {"a": "58", "b": "0.5", "c": "2.5", "f": "10"}
    for cell in ("1,234", ">89"):
        with pytest.raises(XrayfuseError, match=f"'{cell}' .row 3"):
            read_table(make_table("3", cell), "regression")
