import os
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

from xrayfuse.console import PROGRESS_VARIABLE
from xrayfuse.data import file_lookup
from xrayfuse.data.manifest import read_manifest
from xrayfuse.io.files import list_images_recursively

NAMES = [f"train/patient{index}/view1.jpg" for index in range(6)]


@pytest.fixture(params=["", "set"])
def table_file(request, tmp_path, monkeypatch):
    """As in CheXpert, each name starts with a directory above the table's."""
    monkeypatch.chdir(tmp_path)
    root = Path(request.param)
    for name in [*NAMES, "train/patient0/view2.jpg", "valid/patient9/view1.jpg"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    table = pd.DataFrame({"path": [f"CheXpert/{name}" for name in NAMES], "label": list("ab") * 3})
    table.to_csv(root / "train.csv", index=False)
    return root / "train.csv"


def test_read_manifest_scans_each_directory_once(table_file, monkeypatch):
    scan_counts, scandir = Counter(), os.scandir

    def count_scan(directory):
        scan_counts[Path(directory).resolve()] += 1
        return scandir(directory)

    monkeypatch.setattr(os, "scandir", count_scan)
    manifest = read_manifest(table_file)
    assert manifest.table["path"].tolist() == [str(table_file.parent / name) for name in NAMES]
    assert manifest.unlisted == 1
    assert set(scan_counts.values()) == {1}


def test_large_table_reports_progress(table_file, monkeypatch, capsys):
    monkeypatch.setattr(file_lookup, "CHUNK_ROWS", 4)
    monkeypatch.setenv(PROGRESS_VARIABLE, "1")
    read_manifest(table_file)
    printed = capsys.readouterr().err
    assert "[4/6] Finding files" in printed and "[6/6] Finding files" in printed


def test_walk_follows_links_but_not_cycles(tmp_path):
    for name in ("root/a", "other"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "x.png").touch()
    (tmp_path / "root/a/up").symlink_to(tmp_path / "root")
    (tmp_path / "root/b").symlink_to(tmp_path / "other")
    (tmp_path / "other/back").symlink_to(tmp_path / "root/b")
    images = list_images_recursively(str(tmp_path / "root"))
    assert images == [str(tmp_path / "root" / name / "x.png") for name in "ab"]
