"""`--overwrite` replaces only what the same command wrote, and `--resume` only the same job."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import xrayfuse
from xrayfuse.errors import XrayfuseError
from xrayfuse.workflows import train

QUICK_SETTINGS = {"features": [{"name": "lbp", "regions": 1}], "size": 32}
FLAGS = "--features lbp --size 32"


@pytest.fixture(scope="module")
def user_directory(phantoms, tmp_path_factory):
    directory = tmp_path_factory.mktemp("user")
    paths = sorted(phantoms.glob("*/*.png"))[::2]
    table = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})
    for name in ("labels.csv", "data/splits.csv", "data/predictions.csv"):
        (directory / name).parent.mkdir(exist_ok=True)
        table.to_csv(directory / name, index=False)
    for name in ("models/mine.pt", "logs/notes.txt", "masks/x.png", "paper/report.html"):
        (directory / name).parent.mkdir()
        shutil.copy(paths[0], directory / name)
    shutil.copy(paths[0], directory / "x.png")
    xrayfuse.train(directory / "labels.csv", directory / "run", **QUICK_SETTINGS)
    xrayfuse.extract(directory / "labels.csv", directory / "features.csv", **QUICK_SETTINGS)
    xrayfuse.predict(directory / "run", directory / "x.png", directory / "p.csv")
    pd.read_csv(directory / "p.csv").assign(note="mine").to_csv(
        directory / "noted.csv", index=False
    )
    return directory


@pytest.fixture(autouse=True)
def _change_to_a_copy(user_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(user_directory, tmp_path / "user"))


def read_all_files():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        f"compare labels.csv --out . {FLAGS}",
        f"compare labels.csv --out run {FLAGS}",
        f"train labels.csv --out . {FLAGS}",
        f"train data/splits.csv --out data {FLAGS}",
        f"train run/splits.csv --out run {FLAGS}",
        "train --config run/config.yaml --out run",
        "predict run x.png --out x.png",
        "predict run x.png --out labels.csv",
        "predict run x.png --out noted.csv",
        "predict run x.png --out features.csv",
        "predict run x.png --out run/predictions.csv",
        "predict run x.png --out run/model/model.json",
        "predict run p.csv --out p.csv",
        "evaluate run labels.csv --out run",
        "evaluate run labels.csv --out data",
        f"extract labels.csv --out labels.csv {FLAGS}",
        f"extract features.csv --out features.csv {FLAGS}",
        f"extract labels.csv --out run/seen.npz {FLAGS}",
        "audit labels.csv --out run",
        "audit labels.csv --out paper",
        "segment x.png --out masks",
        "segment x.png --out .",
        "explain run x.png --out masks",
    ],
)
def test_overwrite_refuses_inputs_and_foreign_files(command, cli):
    before = read_all_files()
    assert "Choose another --out" in cli(*command.split(), "--overwrite", check=False).error
    assert read_all_files() == before


def test_overwrite_replaces_results_and_keeps_user_files(cli):
    commands = [
        f"train labels.csv --out run {FLAGS}",
        f"compare labels.csv --out ranking {FLAGS}",
        f"extract labels.csv --out features.csv {FLAGS}",
        "predict run x.png --out p.csv",
        "segment x.png --out new",
        "explain run x.png --out why --grid 3",
    ]
    notes = [
        Path(name, "notes.txt") for name in ("run/model", "run/logs", "ranking/models/lbp-svm")
    ]
    for command in commands:
        cli(*command.split(), "--overwrite")
    for note in notes:
        note.parent.mkdir(exist_ok=True)
        note.write_text("mine")
    for command in commands:
        cli(*command.split(), "--overwrite")
    assert all(note.read_text() == "mine" for note in notes)


@pytest.mark.parametrize("is_finished", [False, True])
def test_resume_requires_the_same_job(is_finished, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    if not is_finished:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(train, "save_model", interrupt)
            xrayfuse.train("labels.csv", "run", overwrite=True, **QUICK_SETTINGS)
        shutil.rmtree("run/model")
        for file in Path("run").glob("[!.]*"):
            file.unlink()
    progress = set(Path("run").rglob("split-*"))
    with pytest.raises(XrayfuseError, match="differs in its head"):
        xrayfuse.train("labels.csv", "run", resume=True, head="knn", **QUICK_SETTINGS)
    pd.read_csv("labels.csv").iloc[1:].to_csv("fewer.csv", index=False)
    with pytest.raises(XrayfuseError, match="differs in its images or labels"):
        xrayfuse.train("fewer.csv", "run", resume=True, **QUICK_SETTINGS)
    assert set(Path("run").rglob("split-*")) == progress
    assert xrayfuse.train("labels.csv", "run", resume=True, **QUICK_SETTINGS).metrics["n"] == 6
