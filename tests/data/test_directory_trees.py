from pathlib import Path

import pytest

from xrayfuse.data.manifest import read_manifest
from xrayfuse.data.options import DataOptions
from xrayfuse.errors import XrayfuseError
from xrayfuse.io.files import find_images


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_files(*names):
    for name in names:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).touch()


def list_files(*names, labelled=True, **options):
    create_files(*names)
    return read_manifest("data", DataOptions(**options), labelled=labelled).table


def test_class_directories_ignore_system_files_and_masks():
    system_files = [
        "__MACOSX/A/1.png",
        "A/._1.png",
        "A/Thumbs.db",
        "DICOMDIR",
        "README.txt",
        ".git/a.png",
    ]
    masks = ["A/masks/1.png", "Lung masks/1.png", "Bé c/2_mask.png"]
    manifest = list_files("Bé c/2.JPG", "A/images/1.png", *system_files, *masks)
    assert manifest.to_dict("split") == {
        "index": [0, 1],
        "columns": ["path", "label", "patient", "split"],
        "data": [["data/A/images/1.png", "A", "", ""], ["data/Bé c/2.JPG", "Bé c", "", ""]],
    }


@pytest.mark.parametrize(
    "layout", ["{split}/{label}", "archive/xrays/{split}/{label}/images", "{label}/{split}"]
)
def test_split_directories_are_detected(layout):
    splits = ("Testing set", "train", "valid")
    manifest = list_files(
        *(
            f"{layout.format(split=split_name, label=class_name)}/1.png"
            for split_name in splits
            for class_name in "AB"
        )
    )
    assert set(zip(manifest["split"], manifest["label"], manifest["patient"], strict=True)) == {
        (split, label, "") for split in ("train", "val", "test") for label in "AB"
    }


def test_nested_copy_of_splits_is_ignored():
    names = ["train/A/1.png", "test/B/2.png"]
    assert len(list_files(*names, *(f"chest_xray/{name}" for name in names))) == 2


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/A/1.png", "extra/A/1.png"], "beside them .extra"),
        (["north/train/A/1.png", "south/train/B/1.png"], "which folder"),
        (["1.png", "2.png"], "no image has a label"),
        (["notes.txt"], "no images"),
    ],
)
def test_ambiguous_layout_is_rejected(names, message):
    with pytest.raises(XrayfuseError, match=message):
        list_files(*names)


def test_patient_id_is_shared_across_classes_and_splits():
    manifest = list_files("test/A/p1/study1/1.png", "train/A/p2/1.png", "train/B/images/P1/1.png")
    assert manifest["patient"].tolist() == ["P1", "p2", "P1"]


def test_subtype_directories_are_not_patients():
    manifest = list_files(
        *(f"{subtype}/{index}.png" for subtype in ("A/viral", "A/bact", "B") for index in range(9))
    )
    assert set(manifest["patient"]) == {""}


def test_patients_are_found_within_subtypes():
    names = [
        f"A/{subtype}/{subtype[0]}{index}/1.png"
        for subtype in ("viral", "bact")
        for index in range(9)
    ]
    assert list_files(*names, "B/smith/1.png")["patient"].nunique() == 19


def test_images_outside_class_directories_are_reported(capsys):
    assert len(list_files("A/1.png", "B/1.png", "preview.png")) == 2
    assert "1 file because it has no label" in capsys.readouterr().err


def test_unlabelled_input():
    assert list_files("1.png", "2.png", labelled=False)["label"].tolist() == ["", ""]
    single = read_manifest("data/1.png", DataOptions(positive="A"), labelled=False).table
    assert single.to_numpy().tolist() == [["data/1.png", "", "", ""]]


def test_site_and_label_from_file_names():
    manifest = list_files(
        "China/CXR_png/CHNCXR_0001_0.png",
        "China/CXR_png/CHNCXR_0002_1.png",
        "Montgomery/CXR_png/MCUCXR_0001_1.png",
        "Montgomery/ManualMask/leftMask/MCUCXR_0001_1.png",
        pattern=r"(?P<site>[A-Z]+)_\d+_(?P<label>\d)",
        classes="normal=0;tb=1",
        test_where="site=MCUCXR",
    )
    assert manifest[["label", "split", "site"]].to_numpy().tolist() == [
        ["normal", "train", "CHNCXR"],
        ["tb", "train", "CHNCXR"],
        ["tb", "test", "MCUCXR"],
    ]


def test_partially_matching_patient_pattern_keeps_all_images():
    manifest = list_files("A/person1_a.png", "B/IM-1.png", pattern=r"(?P<patient>person\d+)")
    assert manifest["patient"].tolist() == ["person1", ""]


def test_find_images_keeps_order_and_named_files():
    create_files("b/2.png", "b/deep/1.png", "b/masks/2.png", "a.txt")
    Path("data/b/loop").symlink_to(Path("data/b").resolve())
    paths = find_images(["./data/b", Path("data/a.txt"), "data/b/masks/2.png"])
    assert paths == ["./data/b/2.png", "./data/b/deep/1.png", "data/a.txt", "data/b/masks/2.png"]
    with pytest.raises(XrayfuseError, match="nowhere: no such"):
        find_images(["data", "nowhere"])
