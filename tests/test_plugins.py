import re
import sys
from pathlib import Path

import pandas as pd
import pytest

import xrayfuse

MANUAL = (Path(__file__).parents[1] / "docs/plugins.md").read_text(encoding="utf-8")
EXTRA_PARTS = """
from sklearn.neighbors import NearestCentroid
from torch import nn

class Tiny(nn.Sequential):
    size = 16
    def __init__(self, width: int = 4):
        super().__init__(nn.Flatten(), nn.Linear(256, width))

class Centroids(NearestCentroid):
    pass
"""


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    """A directory on the import path with the manual's plug-in, a network and a head."""
    (directory := tmp_path / "site").mkdir()
    (directory / "rowfeatures.py").write_text(
        re.search(r"```python\n(.*?)```", MANUAL, re.S)[1] + EXTRA_PARTS
    )
    monkeypatch.syspath_prepend(directory)
    yield directory
    sys.modules.pop("rowfeatures", None)


def test_entry_points_work_in_every_command(plugin_directory, cli, phantoms, tmp_path):
    (info := plugin_directory / "rowfeatures-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: rowfeatures\nVersion: 1\n")
    (info / "top_level.txt").write_text("rowfeatures\n")
    (info / "entry_points.txt").write_text(
        "[xrayfuse.features]\nrows = rowfeatures:RowProfile\n"
        "[xrayfuse.networks]\ntiny = rowfeatures:Tiny\n"
        "[xrayfuse.heads]\ncentroids = rowfeatures:Centroids\n"
    )
    assert "rowfeatures:Centroids" in cli("list").out
    run = tmp_path / "run"
    network = ("--network", "tiny", "--network.width", 3, "--trainer.max_epochs", 1)
    cli("train", phantoms, "--out", run, "--features", "rows", "--head", "centroids", *network)
    scored = pd.read_csv(run / "predictions.csv")
    cli("predict", run, *scored["path"], "--out", tmp_path / "p.csv")
    assert list(pd.read_csv(tmp_path / "p.csv")["p_clear"]) == pytest.approx(
        scored["p_clear"], abs=1e-4
    )
    cli("extract", phantoms, "--run", run, "--out", tmp_path / "f.csv")
    assert list(pd.read_csv(tmp_path / "f.csv"))[-4:] == [
        "rows_band15",
        "network_0",
        "network_1",
        "network_2",
    ]
    assert "12 images" in cli("evaluate", run, phantoms, "--out", tmp_path / "e").out
    cli("explain", run, scored["path"][0], "--out", tmp_path / "x")
    assert len(list((tmp_path / "x").glob("*.png"))) == 1
    grid = ("--features", "rows", "--heads", "centroids,knn")
    compared = cli("compare", phantoms, "--out", tmp_path / "c", *grid)
    assert "failed" not in compared.out


@pytest.mark.parametrize(
    "parts",
    [{"features": "rowfeatures.RowProfile"}, {"features": "lbp", "head": "rowfeatures:Centroids"}],
    ids=["feature", "head"],
)
def test_loading_refuses_unregistered_code_unless_allowed(
    plugin_directory, cli, phantoms, tmp_path, parts
):
    xrayfuse.train(phantoms, tmp_path / "run", size=32, **parts)
    del sys.modules["rowfeatures"]
    assert "--allow rowfeatures" in cli("predict", tmp_path / "run", phantoms, check=False).error
    assert "rowfeatures" not in sys.modules
    cli("predict", tmp_path / "run", phantoms, "--allow", "rowfeatures")


@pytest.mark.usefixtures("empty_cache")
def test_changed_code_or_options_invalidate_cached_features(plugin_directory, phantoms, tmp_path):
    def extract_first_value(**options):
        features = [{"name": "rowfeatures.RowProfile", **options}]
        xrayfuse.extract(phantoms, tmp_path / "f.csv", features=features, overwrite=True)
        return pd.read_csv(tmp_path / "f.csv").iloc[0, 4]

    before = extract_first_value()
    assert extract_first_value(bands=2) != before
    source = plugin_directory / "rowfeatures.py"
    source.write_text(source.read_text().replace("return images", "return 2 * images"))
    del sys.modules["rowfeatures"]
    assert extract_first_value() == pytest.approx(2 * before)
