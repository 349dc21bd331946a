import pytest

from xrayfuse.app.choices import DataChoice, SourceChoice
from xrayfuse.app.dataset import read_allowed_manifest, read_column_values
from xrayfuse.app.directories import Directories
from xrayfuse.errors import XrayfuseError


@pytest.fixture
def directories(tmp_path, write_noise, monkeypatch):
    for name in ("given/xrays", "given-not/xrays"):
        write_noise(tmp_path / name, {"ill": 2, "well": 2})
    monkeypatch.chdir(tmp_path / "given")
    return Directories([tmp_path / "given"], tmp_path / "runs", tmp_path / "scratch")


def read_source(directories, source, **options):
    choice = DataChoice([SourceChoice(str(source), options)])
    return read_allowed_manifest(directories, choice)[0]


def write_table(tmp_path, last_row):
    rows = ["path,label,mask", "xrays/ill/scan0.png,ill,", last_row]
    (tmp_path / "given/table.csv").write_text("\n".join(rows))
    return "table.csv"


def test_allowed_directories_tables_and_symlinks_are_read(directories, tmp_path):
    (tmp_path / "given/alias").symlink_to("xrays")
    assert read_source(directories, "alias").table["label"].tolist() == [
        "ill",
        "ill",
        "well",
        "well",
    ]
    table = write_table(tmp_path, "xrays/well/scan0.png,well,")
    assert read_source(directories, table, positive="ill").table["label"].tolist() == [
        "ill",
        "not ill",
    ]


@pytest.mark.parametrize("source", ["../given-not/xrays", "xrays/../..", "../missing", "a\0b"])
def test_outside_path_is_rejected_even_if_missing(directories, source):
    with pytest.raises(XrayfuseError, match="leads outside"):
        read_source(directories, source)


@pytest.mark.parametrize(
    ("link", "target"),
    [("xrays/other", "xrays/ill"), ("xrays/ill/link.png", "xrays/ill/scan0.png")],
)
def test_symlink_to_outside_is_rejected(directories, tmp_path, link, target):
    (tmp_path / "given" / link).symlink_to(tmp_path / "given-not" / target)
    with pytest.raises(XrayfuseError, match=f"{link}.* leads outside"):
        read_source(directories, "xrays")
    with pytest.raises(XrayfuseError, match="leads outside"):
        read_column_values(directories, "xrays")


@pytest.mark.parametrize(
    "row",
    [
        "../given-not/xrays/well/scan0.png,well,",
        "{outside}/xrays/well/scan0.png,well,",
        "xrays/well/scan0.png,well,{outside}/xrays/well/scan0.png",
    ],
)
def test_row_with_outside_image_or_mask_is_rejected(directories, tmp_path, row):
    table = write_table(tmp_path, row.format(outside=tmp_path / "given-not"))
    with pytest.raises(XrayfuseError, match=r"given-not.* leads outside"):
        read_source(directories, table)


def test_outside_second_source_is_rejected(directories):
    sources = [SourceChoice("xrays", {}), SourceChoice("../given-not/xrays", {}, is_test=True)]
    with pytest.raises(XrayfuseError, match="leads outside"):
        read_allowed_manifest(directories, DataChoice(sources))


def test_outside_root_is_rejected(directories, tmp_path):
    with pytest.raises(XrayfuseError, match="given-not leads outside"):
        read_source(directories, write_table(tmp_path, ""), root="../given-not")


@pytest.mark.parametrize("name", ["", "..", "../given", "a/b", "--help", "link"])
def test_run_name_cannot_escape_runs_directory(directories, tmp_path, name):
    directories.runs.mkdir()
    (directories.runs / "link").symlink_to(tmp_path / "given-not")
    with pytest.raises(XrayfuseError, match=r"cannot name a run|leads outside"):
        directories.get_run_directory(name)


def test_unfinished_runs_and_runs_with_outside_symlinks_are_not_listed(directories, tmp_path):
    for name in ("whole", "unfinished", "linked"):
        (directories.runs / name / "model").mkdir(parents=True)
        for file in ("model/model.json", "metrics.json"):
            (directories.runs / name / file).touch()
    (directories.runs / "unfinished/metrics.json").unlink()
    (directories.runs / "linked/report.html").symlink_to(tmp_path / "given-not/xrays/ill/scan0.png")
    assert list(directories.list_finished_runs()) == ["whole"]
    for name in ("linked", "unfinished", "../runs/whole", str(tmp_path / "given")):
        with pytest.raises(XrayfuseError, match="no longer in"):
            directories.get_finished_run(name)


def test_only_allowed_paths_are_suggested(directories, tmp_path):
    allowed_directory = tmp_path / "given"
    (allowed_directory / "away").symlink_to(tmp_path / "given-not")
    write_table(tmp_path, "")
    assert directories.suggest_paths() == [
        str(allowed_directory / name) for name in ("", "table.csv", "xrays")
    ]


def test_tables_are_suggested_despite_many_directories(directories, tmp_path):
    for index in range(120):
        (tmp_path / f"given/{index:03}").mkdir()
    tables = [tmp_path / "given/zoo.XLSX", tmp_path / "given/000/labels.csv.gz"]
    for table in tables:
        table.touch()
    assert set(map(str, tables)) < set(directories.suggest_paths())
