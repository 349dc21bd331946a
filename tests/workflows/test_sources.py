"""Several sources: matching their patient ids, and accounting for every file."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image
from pydicom import Dataset, uid

import xrayfuse
from xrayfuse.data.cohort import Cohort
from xrayfuse.data.manifest import read_manifest
from xrayfuse.data.plan import make_inner_folds, plan_splits
from xrayfuse.errors import XrayfuseError
from xrayfuse.model.recipe import Recipe

QUICK_SETTINGS = {"features": [{"name": "lbp", "regions": 1}], "size": 32}


@pytest.fixture(autouse=True)
def _change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_noise(name):
    return np.random.default_rng(list(str(name).encode())).integers(0, 256, (32, 32), np.uint8)


def write_site(table, images, patients=range(1, 21), labels="ab", **columns):
    """Write a table whose rows name files in the directory `images`."""
    names = [Path(images, f"{Path(table).stem}{index}.png") for index in range(len(patients))]
    Path(images).mkdir(parents=True, exist_ok=True)
    Path(table).parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.fromarray(make_noise(name)).save(name)
    paths = [name.resolve() for name in names]
    rows = {"path": paths, "label": np.resize(list(labels), len(names)), "patient": list(patients)}
    pd.DataFrame(rows | columns).to_csv(table, index=False)
    return table


def build_cohort(sources, **settings):
    return Cohort(
        read_manifest(Recipe.from_settings({"source": sources}, settings).build_sources())
    ).decode()


def write_dicom(path, **tags):
    scan = Dataset()
    scan.SOPClassUID = uid.ComputedRadiographyImageStorage
    scan.set_pixel_data(make_noise(path), "MONOCHROME2", 8)
    scan.update(tags)
    if tags.get("Modality") == "SR":
        scan.SOPClassUID = uid.BasicTextSRStorage
        del scan.PixelData, scan.Rows, scan.Columns
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    scan.save_as(path, enforce_file_format=True)


SEXES = list("FMMFF" * 4)
LONG_IDS = range(7304150, 7304170)


@pytest.mark.parametrize(
    ("first", "second", "patients"),
    [
        (("a/t.csv", "a/img"), ("b/t.csv", "b/img"), 40),
        (("one.csv", "img"), ("two.csv", "img"), 20),
        (("train/t.csv", "train/img"), ("test/t.csv", "test/img"), 20),
        (("a/t.csv", "a/img", LONG_IDS), ("b/t.csv", "b/img", LONG_IDS), 20),
        (("one.csv", "early"), ("two.csv", "late"), None),
        (("a/t.csv", "a/img"), ("b/t.csv", "b/img", [3, 9, 17, 40]), None),
    ],
)
def test_evidence_decides_whether_equal_ids_are_one_patient(first, second, patients):
    sources = [write_site(*first), write_site(*second)]
    if patients:
        assert len(set(build_cohort(sources).groups)) == patients
        return
    with pytest.raises(XrayfuseError, match="--match_patients"):
        _ = build_cohort(sources).groups
    merged, separate = (build_cohort(sources, match_patients=choice) for choice in (True, False))
    assert len(set(merged.groups)) < len(set(separate.groups)) == len(separate)


@pytest.mark.parametrize(("sexes", "patients"), [(SEXES, 20), (sorted(SEXES), 40)])
def test_sex_decides_whether_equal_ids_are_one_patient(sexes, patients):
    sources = [
        write_site("a/t.csv", "a/img", sex=SEXES),
        write_site("b/t.csv", "b/img", Gender=sexes),
    ]
    assert len(set(build_cohort(sources).groups)) == patients


def test_duplicates_are_grouped_across_separately_numbered_sources():
    sources = [write_site("a/t.csv", "a/img"), write_site("b/t.csv", "b/img")]
    shutil.copy("a/img/t0.png", "b/img/t4.png")
    groups = build_cohort(sources).groups
    assert (groups[0] == groups[24], len(set(groups))) == (True, 39)


def test_serial_dicom_ids_in_two_sources_are_different_patients():
    for hospital in "ab":
        for index in range(1, 9):
            write_dicom(f"{hospital}/{'xy'[index % 2]}/{index}.dcm", PatientID=f"{index:03}")
    assert len(set(build_cohort(["a", "b"]).groups)) == 16


def test_held_out_source_keeps_its_images_and_patients():
    for name in "ab":
        rows = pd.read_csv(write_site(f"{name}/t.csv", f"{name}/img"))
        rows.assign(path=rows["path"].map(lambda path: Path(path).name)).to_csv(
            f"{name}/t.csv", index=False
        )
    run = xrayfuse.train("a/t.csv", "run", test="b/t.csv", data={"root": "a/img"}, **QUICK_SETTINGS)
    assert run.predictions["path"].str.startswith("b/img").tolist() == [True] * 20
    assert run.metrics["fits"][0]["training_images"] == 20
    assert "the test source b (20)" in Path("run/report.html").read_text("utf-8")


def test_leave_one_site_out_from_one_recipe(cli, metrics_of):
    write_site("north/t.csv", "north/img", range(30), ["No Finding", "Mass|Edema", "No Finding"])
    write_site("south.csv", "south", range(100, 130), ["x"], dx=list("0111111111") * 3)
    for index in range(30):
        Path("east").mkdir(exist_ok=True)
        Image.fromarray(make_noise(index)).save(
            f"east/{index}_{'Normal' if index % 6 else 'Abnormal'}.png"
        )
    sources = [
        {
            "path": "north/t.csv",
            "name": "north",
            "data": {"classes": "normal=No Finding;abnormal=*"},
        },
        {
            "path": "south.csv",
            "data": {"label_column": "dx", "classes": {"normal": 0, "abnormal": 1}},
        },
        {"path": "east", "data": {"pattern": r"_(?P<label>\w+)\."}},
    ]
    Path("study.yaml").write_text(
        yaml.safe_dump({"sources": sources, "folds": "site", **QUICK_SETTINGS})
    )
    outcome = cli("train", "--config", "study.yaml", "--out", "run")
    metrics = metrics_of(Path("run"))
    assert [(row["value"], row["n"]) for row in metrics["sites"]] == [
        ("east", 30),
        ("north", 30),
        ("south", 30),
    ]
    assert metrics["controls"]["site"]["auroc"]["value"] > 0.75
    assert "Site and class are confounded" in outcome.out

    cohort = build_cohort(sources)
    for split in plan_splits(cohort, "site").scored:
        held_out = [split.test, *make_inner_folds(cohort, split)]
        assert sorted(cohort.table["site"][rows].unique().item() for rows in held_out) == [
            "east",
            "north",
            "south",
        ]
    cli("train", "--config", "run/config.yaml", "--out", "again")
    assert metrics_of(Path("again"))["auroc"] == metrics["auroc"]
    assert (
        "Site and class are confounded"
        in cli("audit", "--config", "study.yaml", "--out", "audit").out
    )


def test_finding_absent_from_a_source_is_unknown_there():
    sources = [
        write_site("a.csv", "a", range(4), ["Mass|Edema", "No Finding"]),
        write_site("b.csv", "b", range(4, 6), ["mass", "Normal"]),
    ]
    np.testing.assert_array_equal(
        build_cohort(sources).targets[-3:], [[0, 0], [np.nan, 1], [np.nan, 0]]
    )


@pytest.mark.parametrize(
    "layout", ["patient_{}/film{}", "{}/film{}", "data/left/{}/film{}", "p{}/film{}"]
)
def test_patient_directories_apply_when_file_names_give_labels(layout):
    for index in range(30):
        file = Path("xrays", layout.format(index // 3, f"{index}_{index // 3 % 2}.png"))
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_noise(file)).save(file)
    assert len(set(build_cohort("xrays", data={"pattern": r"_(?P<label>[01])\.png"}).groups)) == 10


def test_pacs_export_accounts_for_every_file(cli, metrics_of):
    rows = pd.read_csv(write_site("t.csv", "img", labels=["a", "b", "a", "b", "c"], keep="y")).drop(
        columns="patient"
    )
    study = uid.generate_uid()
    extras = {
        "lateral": {"ViewPosition": "LL"},
        "hand": {"BodyPartExamined": "HAND"},
        "report": {"Modality": "SR"},
        "first": {"StudyInstanceUID": study, "PatientID": "A"},
        "second": {"StudyInstanceUID": study},
    }
    for name, tags in extras.items():
        write_dicom(f"img/{name}.dcm", **tags)
    Path("img/broken.png").write_bytes(b"\x89PNG")
    shutil.copy("img/t0.png", "img/unlisted.png")
    extra_rows = [
        (f"img/{name}", "a", "y")
        for name in [*(f"{name}.dcm" for name in extras), "broken.png", "gone.png"]
    ]
    rows = pd.concat([rows, pd.DataFrame(extra_rows, columns=rows.columns)], ignore_index=True)
    rows.loc[0, "keep"], rows.loc[1, "label"] = "n", ""
    rows.to_csv("t.csv", index=False)
    data = {"where": "keep=y", "classes": "a,b"}
    run = xrayfuse.train("t.csv", "run", data=data, skip_unreadable=True, **QUICK_SETTINGS)

    excluded, splits = pd.read_csv("run/exclusions.csv"), pd.read_csv("run/splits.csv")
    assert sorted([*excluded["path"], *splits["path"]]) == sorted(rows["path"])
    page = Path("run/report.html").read_text("utf-8")
    assert all(page.count(reason) >= 2 for reason in excluded["reason"])
    assert "a lateral view" in excluded.set_index("path")["reason"]["img/lateral.dcm"]
    assert splits["group"].iloc[-1] == splits["group"].iloc[-2]
    counts = run.metrics["data"]
    assert (counts["unlisted"], counts["patients"], counts["images_without_patient"]) == (1, 1, 15)
    assert "per_patient" not in run.metrics

    outcome = cli("predict", "run", *(f"img/{name}.dcm" for name in extras), "--out", "p.csv")
    predicted = pd.read_csv("p.csv").set_index("path")
    assert "img/report.dcm" not in predicted.index
    assert (
        predicted["unusual_reason"]["img/hand.dcm"] == "DICOM says that it is of the body part HAND"
    )
    assert "No diagnosis: DICOM says that it is a lateral view" in outcome.out
