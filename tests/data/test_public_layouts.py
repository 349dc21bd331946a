"""MIMIC-CXR-JPG's three tables and NIH's test list, on mock-ups with the published headers."""

import shutil
from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from xrayfuse.cli.repeated_flags import combine_repeated_flags
from xrayfuse.data.cohort import Cohort
from xrayfuse.data.manifest import read_manifest
from xrayfuse.data.options import DataOptions
from xrayfuse.data.sources import build_sources
from xrayfuse.errors import XrayfuseError

FINDINGS = [
    "Atelectasis",
    "Cardiomegaly",
    "Consolidation",
    "Edema",
    "Enlarged Cardiomediastinum",
    "Fracture",
    "Lung Lesion",
    "Lung Opacity",
    "No Finding",
    "Pleural Effusion",
    "Pleural Other",
    "Pneumonia",
    "Pneumothorax",
    "Support Devices",
]
METADATA_HEADERS = [
    "dicom_id",
    "subject_id",
    "study_id",
    "PerformedProcedureStepDescription",
    "ViewPosition",
    "Rows",
    "Columns",
    "StudyDate",
    "StudyTime",
    "ProcedureCodeSequence_CodeMeaning",
    "ViewCodeSequence_CodeMeaning",
    "PatientOrientationCodeSequence_CodeMeaning",
]
LBP = ["--features", "[{name: lbp, regions: 1, size: 32}]", "--head", "naive-bayes"]


@pytest.fixture(scope="module")
def mimic(tmp_path_factory, phantoms):
    """60 images in 30 studies. Each test patient has two studies. Images 1 and 3 are lateral."""
    root, index = tmp_path_factory.mktemp("mimic"), np.arange(60)
    images = pd.DataFrame(
        {
            "dicom_id": [f"{i:08x}-bde0afdd-112c0b34-7bc16630-4e384014" for i in index],
            "study_id": 50_000_000 + index // 2,
            "subject_id": 10_000_000 + np.where(index // 4 % 5 == 2, index // 4 * 2, index // 2),
            "split": np.array(["train", "train", "test", "train", "validate"])[index // 4 % 5],
        }
    )
    for row, phantom in zip(images.itertuples(), sorted(phantoms.rglob("*.png")), strict=True):
        directory = root / f"files/p10/p{row.subject_id}/s{row.study_id}"
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(phantom, directory / f"{row.dicom_id}.jpg")
    metadata = images.assign(ViewPosition="PA", ViewCodeSequence_CodeMeaning="postero-anterior")
    metadata.loc[[1, 3], ["ViewPosition", "ViewCodeSequence_CodeMeaning"]] = [
        ["LL", ""],
        ["", "left lateral"],
    ]
    metadata = metadata.assign(Rows=3056, Columns=2544, StudyDate=21800506, StudyTime=213014.531)
    labels = images[["subject_id", "study_id"]][::2].reset_index(drop=True)
    labels = labels.assign(**dict.fromkeys(FINDINGS, np.nan))
    labels.loc[:9, "No Finding"] = labels.loc[10:19, "Edema"] = labels.loc[20:, "Pneumonia"] = 1
    labels.loc[10, ["Pneumonia", "Fracture"]] = -1, 0
    labels.loc[0, "Support Devices"] = 1
    tables = {
        "chexpert": labels,
        "split": images,
        "metadata": metadata.reindex(columns=METADATA_HEADERS),
    }
    paths = {name: root / f"mimic-cxr-2.0.0-{name}.csv.gz" for name in tables}
    for name, table in tables.items():
        table.sample(frac=1, random_state=len(name)).to_csv(paths[name], index=False)
    return paths


def read_joined(source, *tables, **options):
    return read_manifest(source, DataOptions(join=list(map(str, tables)), **options))


def write_variant(table, directory, change):
    change(pd.read_csv(table, dtype=str)).to_csv(directory / "variant.csv", index=False)
    return directory / "variant.csv"


def test_tables_join_in_any_order(mimic):
    tables = [
        read_joined(*order).table.set_index("path").sort_index().sort_index(axis=1)
        for order in list(permutations(mimic.values()))[1::2]
    ]
    assert all(table.equals(tables[0]) for table in tables)
    assert tables[0]["split"].value_counts().to_dict() == {"train": 34, "test": 12, "val": 12}
    assert tables[0]["label"].value_counts().to_dict() == {
        "Pneumonia": 20,
        "Edema": 18,
        "No Finding": 17,
        "Edema|Pneumonia?": 2,
        "Support Devices": 1,
    }
    for path, row in tables[0].iterrows():
        assert f"p{row['patient']}/s{row['study_id']}/" in path.replace("\\", "/")


def test_train_scores_each_study(mimic, cli, metrics_of, tmp_path):
    joins = ["--data.join", mimic["split"], "--data.join", mimic["metadata"]]
    cli("train", mimic["chexpert"], *joins, *LBP, "--out", tmp_path / "run")
    metrics = metrics_of(tmp_path / "run")
    assert [metrics["n"], metrics["per_study"]["n"], metrics["per_patient"]["n"]] == [12, 6, 3]
    assert metrics["data"]["excluded_by_kind"] == {"not_frontal": 2}


def test_several_view_columns_give_one_note(tmp_path, capsys):
    views = {"ViewPosition": ["LL", "", "PA", "AP"], "ViewCodeSequence_CodeMeaning": ""}
    table = pd.DataFrame({"path": [f"{name}.jpg" for name in "abcd"], "label": [0, 1] * 2} | views)
    table.loc[1, "ViewCodeSequence_CodeMeaning"] = "lateral"
    table.to_csv(tmp_path / "labels.csv", index=False)
    sources = build_sources([str(tmp_path / "labels.csv")], None, DataOptions(), None)
    assert len(read_manifest(sources, require_files=False).table) == 2
    assert capsys.readouterr().err.count("Left out") == 1


def test_unmatched_rows_are_reported_on_both_sides(mimic, tmp_path):
    labels = write_variant(
        mimic["chexpert"], tmp_path, lambda table: table.replace("50000029", "59999999")
    )
    manifest = read_joined(labels, mimic["split"])
    assert len(manifest.table) == 58
    assert manifest.exclusions.count_by_reason() == {"it has no row in variant.csv": 2}
    assert "1 of 30 in the former, and 2 of 60 in the latter" in manifest.policies[0]
    assert manifest.unlisted == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda table: table.rename(columns={"study_id": "note"}),
            "ambiguous: rows .* same subject_id",
        ),
        (lambda table: table[FINDINGS], "shares no id column"),
        (lambda table: table.assign(study_id="s" + table["study_id"]), "no row of .* matches"),
        (lambda table: table.assign(split="train"), "'split' .* contradicts .* 24 rows"),
    ],
)
def test_invalid_join_is_refused(change, message, mimic, tmp_path):
    with pytest.raises(XrayfuseError, match=message):
        read_joined(mimic["split"], write_variant(mimic["chexpert"], tmp_path, change))


def test_join_ignores_id_spelling_and_repeated_rows(mimic, tmp_path):
    def change(table):
        table = table.assign(study_id=table["study_id"] + ".0")
        return pd.concat([table, table]).rename(columns={"study_id": "Study ID"})

    labels = write_variant(mimic["chexpert"], tmp_path, change)
    expected = read_joined(mimic["split"], mimic["chexpert"]).table
    assert read_joined(mimic["split"], labels).table.equals(expected)


def test_repeated_join_flag_keeps_commas():
    arguments = combine_repeated_flags(["--data.join", "a,b.csv", "--data.join=c.csv"] * 2)
    assert arguments[-1] == '--data.join=["a,b.csv", "c.csv", "a,b.csv", "c.csv"]'


def test_studies_are_groups_without_patient_ids(mimic):
    manifest = read_joined(mimic["split"], mimic["chexpert"])
    manifest.table["patient"] = ""
    cohort, rows = Cohort(manifest), np.arange(60)
    assert pd.Series(cohort.groups).groupby(cohort.table["study_id"]).nunique().eq(1).all()
    assert len(set(cohort.find_labelled_studies(rows))) == 30
    cohort.table.loc[0, "label"] = "Fracture"
    assert cohort.find_labelled_studies(rows) is None


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        (
            "Edema,Fracture",
            {"classes": "normal=No Finding;edema=Edema"},
            {"normal": 20, "edema": 20},
        ),
        ("Edema", {"classes": "other=No selected finding;edema=Edema"}, {"other": 40, "edema": 20}),
        ("Edema", {"classes": "normal=No Finding;other=*"}, {"normal": 20, "other": 40}),
        ("Edema,No Finding", {"positive": "No Finding"}, {"No Finding": 20, "not No Finding": 40}),
    ],
)
def test_unselected_finding_is_not_normal(columns, options, expected, mimic):
    manifest = read_joined(
        mimic["split"], mimic["chexpert"], label_column=columns, blank="negative", **options
    )
    assert manifest.table["label"].value_counts().to_dict() == expected


@pytest.fixture
def nih(tmp_path, phantoms):
    """60 rows of 30 patients. The last image is not on disk."""
    names = [f"{index // 2 + 1:08}_{index % 2:03}.png" for index in range(60)]
    (tmp_path / "images_001/images").mkdir(parents=True)
    for name, phantom in zip(names[:-1], sorted(phantoms.rglob("*.png")), strict=False):
        shutil.copy(phantom, tmp_path / "images_001/images" / name)
    table = {
        "Image Index": names,
        "Finding Labels": np.repeat(["No Finding", "Edema|Mass", "Nodule"], 20),
        "Follow-up #": np.arange(60) % 2,
        "Patient ID": np.arange(60) // 2 + 1,
        "View Position": "PA",
    }
    pd.DataFrame(table).to_csv(tmp_path / "Data_Entry_2017.csv", index=False)
    return tmp_path / "Data_Entry_2017.csv", names


def read_with_list(table, text, **options):
    (file := table.with_name("test_list.txt")).write_bytes(text.encode())
    sources = build_sources([str(table)], str(file), DataOptions(**options))
    return read_manifest(sources, keep_missing=True)


def test_train_accounts_for_every_listed_name(nih, cli, metrics_of, tmp_path):
    table, names = nih
    listed = [*names[:5], *names[20:24], *names[56:], "00099999_000.png"]
    (tmp_path / "test_list.txt").write_text("\n".join(listed))
    arguments = ["train", table, "--test", tmp_path / "test_list.txt", *LBP]
    cli(*arguments, "--skip_unreadable", "--out", tmp_path / "run")
    splits = pd.read_csv(tmp_path / "run/splits.csv")
    tested = splits["path"][splits["split"] == "test"].str[-16:]
    assert tested.tolist() == listed[:-2]
    data = metrics_of(tmp_path / "run")["data"]
    assert data["excluded_by_kind"] == {"unreadable": 1, "split_overlap": 1}
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert "14 names in test_list.txt, of which 1 are not in the data and 1 are missing" in page


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff00000001_000.png\r\n\r\n00000002_001.png \r\n00000001_000.png",
        "00000001_000\n00000002_001\n",
        "Image Index\nimages/00000001_000.png\nimages\\00000002_001.PNG\n",
    ],
)
def test_list_is_read_as_users_save_it(text, nih):
    manifest = read_with_list(nih[0], text)
    assert np.flatnonzero(manifest.table["split"] == "test").tolist() == [0, 3]
    assert manifest.policies == ["The test set was taken from the 2 names in test_list.txt."]


def test_invalid_list_is_refused(nih):
    table, names = nih
    with pytest.raises(XrayfuseError, match="none of its 2 names is a usable image"):
        read_with_list(table, f"other.png\n{names[-1]}")
    with pytest.raises(XrayfuseError, match="names every image"):
        read_with_list(table, "\n".join(names))
    with pytest.raises(XrayfuseError, match="test split of its own"):
        read_with_list(table, names[0], test_where="patient=3")


def test_ambiguous_listed_name_is_refused(write_noise, tmp_path):
    write_noise(tmp_path / "data", {"a": 2, "b": 2})
    with pytest.raises(XrayfuseError, match=r"'scan0\.png' could be"):
        read_with_list(tmp_path / "data", "a/scan1.png\nscan0.png")
