import shutil

import numpy as np
import pytest
from PIL import Image

import xrayfuse
from xrayfuse.preprocess.custom_masks import find_custom_masks
from xrayfuse.preprocess.lungs import find_lungs
from xrayfuse.results.image_files import make_png_names


@pytest.fixture
def scan(phantoms, tmp_path):
    (tmp_path / "scans").mkdir()
    file = tmp_path / "scans" / "a.png"
    Image.open(min(phantoms.glob("clear/*"))).resize((150, 120)).save(file)
    return file


def test_mask_is_binary_and_has_the_image_size(cli, scan, tmp_path):
    assert "1 of 1 masks" in cli("segment", scan.parent, "--out", tmp_path / "out").out
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["a.png"]
    mask = np.asarray(Image.open(tmp_path / "out" / "a.png"))
    assert (mask == 255 * find_lungs(xrayfuse.read_image(scan))).all()
    assert mask[55, [5, 45, 105, 145]].tolist() == [0, 255, 255, 0]


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["x/a.jpg", "y/b.dcm"], ["a.png", "b.png"]),
        (["d/x/a.jpg", "d/y/z/a.png", "d/x/b.png"], ["x/a.png", "y/z/a.png", "b.png"]),
        (["../a.png", "../x/A.png"], ["a.png", "x/A.png"]),
        (["a.jpg", "A.png", "a-2.png"], ["a.png", "A-3.png", "a-2.png"]),
    ],
)
def test_output_names_are_unique(paths, names):
    assert [name.replace("\\", "/") for name in make_png_names(paths)] == names


def test_masks_with_equal_stems_work_as_custom_masks(phantoms, tmp_path):
    for name in ("clear", "diffuse"):
        (tmp_path / "in" / name).mkdir(parents=True)
        shutil.copy(min(phantoms.glob(f"{name}/*")), tmp_path / "in" / name / "1.png")
    table = xrayfuse.segment(tmp_path / "in", tmp_path / "out")
    assert list(table) == ["path", "mask", "area"]
    assert list(find_custom_masks(table, str(tmp_path / "out")).values()) == table["mask"].tolist()
    assert table["area"].nunique() == 2


def test_implausible_mask_is_reported_with_its_reason(cli, scan, tmp_path):
    Image.new("L", (40, 40)).save(scan.with_name("blank.png"))
    (line,) = cli("segment", scan.parent, "--out", tmp_path / "out").err.splitlines()
    assert "blank.png: the lung mask is implausible: " in line
    assert "lungs" in line.rpartition(": ")[2]


def test_unreadable_file_fails_after_the_rest_are_segmented(cli, scan, tmp_path):
    scan.with_name("0.png").touch()
    outcome = cli("segment", scan.parent, "--out", tmp_path / "out", check=False)
    assert "0.png (empty file)" in outcome.error
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["a.png"]


def test_replacing_a_mask_requires_overwrite(cli, scan, tmp_path):
    cli("segment", scan, "--out", tmp_path)
    assert "--overwrite" in cli("segment", scan, "--out", tmp_path, check=False).error
    cli("segment", scan, "--out", tmp_path, "--overwrite")
    assert Image.open(tmp_path / "a.png").size == (150, 120)
    assert "is a file" in cli("segment", scan, "--out", scan, check=False).error


@pytest.mark.parametrize("out", ["scans", "link"])
def test_input_is_never_overwritten(cli, scan, tmp_path, out):
    (tmp_path / "link").symlink_to(scan.parent)
    before = scan.read_bytes()
    outcome = cli("segment", scan, "--out", tmp_path / out, "--overwrite", check=False)
    assert "is an input" in outcome.error
    assert scan.read_bytes() == before
