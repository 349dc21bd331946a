import gzip
from pathlib import Path

import openpyxl
import pytest

from xrayfuse.data.manifest import read_manifest
from xrayfuse.data.options import DataOptions
from xrayfuse.errors import XrayfuseError

CLEAN_CSV = (
    "path,label,patient\nimages/é 1.png,Sévère,007\nimages/1.2.png,NA,7\nimages/003.png,None,0\n"
)
ROWS = [
    ["images/é 1.png", "Sévère", "007", ""],
    ["images/1.2.png", "NA", "7", ""],
    ["images/003.png", "None", "0", ""],
]


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [row[0] for row in ROWS] + [f"more/{name}.png" for name in "abcdef"]:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()


def read_content(content, name="t.csv", labelled=True, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_manifest(name, DataOptions(**options), labelled=labelled).table


def map_labels(labels, **options):
    rows = "".join(f'{name},"{label}"\n' for name, label in zip("abcdef", labels, strict=False))
    return read_content(f"path,label\n{rows}", **options)["label"].tolist()


FILE_VARIANTS = {
    "clean": CLEAN_CSV,
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "tabs in UTF-16": CLEAN_CSV.replace(",", "\t").encode("utf-16"),
    "BOM": CLEAN_CSV.encode("utf-8-sig"),
    "Windows": CLEAN_CSV.replace("/", "\\").replace("\n", "\r\n"),
    "title and empty rows": "Image\nMade in May, by us\n\n" + CLEAN_CSV.replace("\n", "\n,,\n"),
    "title over semicolons": "Labels, final\n" + CLEAN_CSV.replace(",", ";"),
    "spaces": CLEAN_CSV.replace(",", " , "),
    "other headers": CLEAN_CSV.replace("path,label,patient", "File Name,FINDING,Patient_ID"),
    "header twice": CLEAN_CSV + "path,label,patient\n",
    "bare names": CLEAN_CSV.replace("images/", "").replace(".png", ""),
    "other extension": CLEAN_CSV.replace(".png", ".DCM"),
    "other machine": CLEAN_CSV.replace("images/", "C:\\study\\Images\\"),
    "decomposed accents": CLEAN_CSV.replace("é", "e\u0301"),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variants_parse_like_clean_csv(variant):
    assert read_content(FILE_VARIANTS[variant]).to_numpy().tolist() == ROWS


@pytest.mark.parametrize("label", ["Edema|Effusion|Mass", "COVID-19, ARDS"])
def test_separators_within_labels_are_not_delimiters(label):
    table = "Labels, final\npath;label\n" + "".join(f"{name};{label}\n" for name in "abcdef")
    assert read_content(table)["label"].tolist() == [label] * 6


def test_gzip():
    assert read_content(gzip.compress(CLEAN_CSV.encode()), "t.csv.gz").to_numpy().tolist() == ROWS


def test_xlsx_with_a_cover_sheet_and_numbers():
    workbook = openpyxl.Workbook()
    workbook.active.append(["About this study"])
    sheet = workbook.create_sheet()
    for row in (["Labels"], [], ["path", "label", "patient"], ROWS[0], ROWS[1], [3, "None", 0]):
        sheet.append(row)
    workbook.save("t.xlsx")
    assert read_manifest("t.xlsx", DataOptions()).table.to_numpy().tolist() == ROWS


def test_named_columns_root_and_other_columns():
    manifest = read_content(
        "id,dx,label,who,age\na,x,old,1,040\n",
        path_column="ID",
        label_column="dx",
        patient_column="who",
        root="more",
    )
    standard = {"path": "more/a.png", "label": "x", "patient": "1", "split": ""}
    assert manifest.to_dict("records") == [standard | {"original_label": "old", "age": "040"}]


def test_patient_ids_that_name_files():
    for name in ("C-1a.png", "C-1b.jpg"):
        Path(name).touch()
    manifest = read_content("patientid,finding\nC-1a,x\nC-1b,y\n", path_column="patientid")
    assert manifest["patient"].tolist() == ["C-1", "C-1"]


def test_rows_of_bounding_boxes_are_merged_per_image():
    manifest = read_content("image,x,Target\na,1,1\na.png,2,1\nb,,0\n")
    assert manifest["path"].tolist() == ["more/a.png", "more/b.png"]


def test_unlabelled_rows_and_tables():
    assert read_content("path\na\nb\n", labelled=False)["label"].tolist() == ["", ""]
    assert map_labels(["x", "", "todo"], labelled=False, positive="x") == ["x", "", ""]


@pytest.mark.parametrize(
    "where",
    [
        "view=pa,AP*;modality!=CT",
        "View=PA,AP*,modality=X-ray",
        ["view=PA,AP*", "modality=X-ray"],
        {"view": ["PA", "AP Supine"], "modality": "X-ray"},
    ],
)
def test_where_filters_rows_before_file_lookup(where, capsys):
    table = "path,label,view,modality\na,x,PA,X-ray\nb,y,AP Supine,X-ray\nc,x,L,X-ray\nz,x,PA,CT\n"
    assert read_content(table, where=where)["path"].tolist() == ["more/a.png", "more/b.png"]
    assert "Left out 2 files" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        (["Normal", "normal ", "Normal", "007", "7"], {}, ["Normal"] * 3 + ["007", "7"]),
        (["A", "a, ARDS", "B|A", "Viral/A", "todo", "B"], {"positive": "A"}, ["A"] * 4 + ["not A"]),
        (["TB", "non-TB", "No TB", "LTBI"], {"positive": "TB"}, ["TB"] + ["not TB"] * 3),
        (["1.0", "0.0", "1", "-1"], {"positive": 1}, ["1", "not 1", "1", "not 1"]),
        (["A", "B", "C", "A|B", "A|C"], {"classes": "a,B"}, ["a", "B", "a"]),
        (["A1", "A2, B", "C"], {"classes": "rest=*;a=A*"}, ["a", "a", "rest"]),
        (
            ["A", "A, B", "B"],
            {"classes": {"both": "A, B", "one": ["A", "B"]}},
            ["one", "both", "one"],
        ),
        (["Yes", "no.", "maybe"], {"classes": {"a": True, "b": [False]}}, ["a", "b"]),
        (["A", "B", "C"], {"classes": "x=A;y=B", "positive": "x"}, ["x", "not x"]),
    ],
)
def test_classes(labels, options, expected):
    assert map_labels(labels, **options) == expected


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("", {}, "no rows"),
        ("path,label\na,\0x\n", {}, "not text"),
        ("a,b\n1,2\n", {}, "no path column among a, b.*--data.path_column"),
        ("more/a.png,x\nmore/b.png,y\n", {}, "no header row"),
        ("more/a.png,x\nmore/b.png,y\n", {"path_column": "more/a.png"}, "no header row"),
        ("a,x\nb,y\nc,x\n", {}, "no header row"),
        ("path,label\na,x\n", {"encoding": "nonsense"}, "unknown encoding"),
        ("path,label,age\na,x,18\n", {"where": "age>=18"}, "COLUMN!=VALUE"),
        ("path,label,site\na,x,#REF!\n", {"where": "site!=A"}, r"'#REF!' .row 2"),
        ("path,age\na,2\n", {}, "--data.label_column"),
        ("path,class,finding\na,x,y\n", {}, "class, finding.*--data.label_column"),
        ("path,dx,dx\na,x,y\n", {"label_column": "dx"}, "several columns"),
        ("path,label\na,x\n", {"patient_column": "lable"}, "Did you mean 'label'"),
        ("path,label\na,x\nb,COVID, ARDS\nc,x\n", {}, "row 3 has more cells"),
        ('path,label\na,"x\nb,y\n', {}, "cannot be read as a table"),
        ("path,label\nx.png,x\ny.png,y\n", {}, "2 rows.*'x.png' .row 2. is missing"),
        ("path,label\nimages/a.png,x\n", {}, "is missing"),
        ("path,label\na,x\na.png,y\n", {}, "conflicting labels for more/a.png: rows 2, 3"),
        ("path,label,split\na,x,train\na,x,test\n", {}, "conflicting splits"),
        ("path,label,split\na,x,tset\n", {}, "not 'tset'"),
        ("path,label\na,x\n", {"root": "nowhere"}, "--data.root"),
        ("path,label\na,x\n", {"where": "label=y"}, "--data.where matches no row"),
        ("path,label\na,x\n", {"where": "label"}, "COLUMN=VALUE"),
        ("path,label\na,x\n", {"test_where": "label=x"}, "none is left to train on"),
        ("path,label\na,x\n", {"classes": "y,z"}, "matches none"),
        ("path,label\na,x\n", {"pattern": "(a)"}, "named group"),
        ("path,label\na,x\n", {"pattern": "(?P<"}, "not a regular expression"),
        ("path,label\na,COVID-19\n", {"positive": "COVID19"}, "Did you mean 'COVID-19'"),
        ("path,label\na,TB\nb,old TB\n", {"positive": "TB"}, "'old TB'.*--data.classes"),
    ],
)
def test_invalid_table_raises_one_line_error(table, options, message):
    with pytest.raises(XrayfuseError, match=message) as error_info:
        read_content(table, **options)
    assert "\n" not in str(error_info.value)


def test_ambiguous_file_name_is_rejected():
    Path("images/a.jpg").touch()
    with pytest.raises(XrayfuseError, match=r"could be images/a\.jpg or more/a\.png"):
        read_content("path,label\na,x\n")
