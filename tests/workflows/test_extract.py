"""`extract --run` labels and marks images as the run did."""

import shutil

import numpy as np
import pandas as pd
import pytest

import xrayfuse


@pytest.fixture(scope="module")
def run(phantoms, tmp_path_factory):
    settings = {"features": "lbp", "size": 32, "head": "naive-bayes", "folds": 2}
    out = tmp_path_factory.mktemp("extract") / "run"
    return xrayfuse.train(phantoms, out, data={"positive": "diffuse"}, **settings).folder


def test_moved_images_get_the_labels_and_fold_numbers_of_the_run(run, phantoms, tmp_path):
    table = xrayfuse.extract(shutil.copytree(phantoms, tmp_path / "moved"), run=run)
    expected = pd.read_csv(run / "splits.csv", dtype=str)
    assert table["split"].tolist() == expected["split"].tolist()
    assert table["label"].tolist() == expected["label"].tolist()
    assert set(table["split"]) == {"0", "1"} and set(table["label"]) == {"diffuse", "not diffuse"}


def test_index_of_earlier_format_gives_fold_numbers(run, phantoms, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    arrays = dict(np.load(run / "seen.npz"))
    np.savez(run / "seen.npz", **{name: arrays[name] for name in arrays if name != "split_names"})
    expected = pd.read_csv(run / "splits.csv", dtype=str)["split"]
    assert xrayfuse.extract(phantoms, run=run)["split"].tolist() == expected.tolist()


def test_other_classes_and_unlabelled_images_are_still_extracted(run, write_noise, tmp_path):
    paths = write_noise(tmp_path, {"a": 1, "b": 1})
    table = xrayfuse.extract(tmp_path, run=run, data={"frontal_only": False})
    assert table[["label", "split"]].to_numpy().tolist() == [["a", "new"], ["b", "new"]]
    assert len(xrayfuse.extract(paths, run=run, data={"frontal_only": False})) == 2
