import json
import shutil
import sys

import numpy as np
import pytest
import skops.io

import xrayfuse
from xrayfuse import XrayfuseError
from xrayfuse.heads.adapters import as_head_module, compute_scores
from xrayfuse.heads.base import build_estimator
from xrayfuse.io.cache import hash_file
from xrayfuse.model.storage import Packer, Unpacker
from xrayfuse.model.trust import require_trusted, validate_saved_part

PACKAGE_SOURCE = """
from pathlib import Path
from textwrap import dedent

from torch import nn

class Toucher(nn.Flatten):
    def __init__(self, file):
        super().__init__()
        self.file = file
        Path(file).touch()

    def __reduce__(self):
        return Toucher, (self.file,)
"""


@pytest.fixture(scope="module")
def trained_directory(phantoms, tmp_path_factory):
    run = tmp_path_factory.mktemp("trust") / "run"
    head = {"name": "lightgbm.LGBMClassifier", "n_estimators": 3}
    xrayfuse.train(phantoms, run, features="lbp", size=32, head=head)
    return run / "model"


@pytest.fixture
def model_directory(trained_directory, tmp_path):
    return shutil.copytree(trained_directory, tmp_path / "model")


@pytest.fixture
def marker_file(tmp_path, monkeypatch):
    """Install a package whose class creates a file when instantiated. Yield that file's path."""
    (tmp_path / "standin.py").write_text(PACKAGE_SOURCE)
    (metadata_directory := tmp_path / "standin-1.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: standin\nVersion: 1\n")
    (metadata_directory / "top_level.txt").write_text("standin\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "touched"
    sys.modules.pop("standin", None)


def edit_index(model_directory, mutate):
    index = json.loads((model_directory / "model.json").read_text())
    mutate(index)
    (model_directory / "model.json").write_text(json.dumps(index))


def test_lightgbm_loads_without_allow(model_directory, phantoms):
    assert len(xrayfuse.predict(model_directory, [phantoms])) == 60


def test_step_calls_installed_code_only_if_allowed(model_directory, marker_file):
    from standin import Toucher

    skops.io.dump(Toucher(str(marker_file)), model_directory / "step-0.skops")
    marker_file.unlink()
    checksum = {"step-0.skops": hash_file(model_directory / "step-0.skops")}
    edit_index(model_directory, lambda index: index["files"].update(checksum))
    for allow in ([], ["stand"], ["standin.Other"]):
        with pytest.raises(XrayfuseError, match=r"--allow \S*standin.Toucher"):
            xrayfuse.load(model_directory, allow=allow)
    assert not marker_file.exists()
    xrayfuse.load(model_directory, allow=["standin.Toucher"])
    assert marker_file.exists()


@pytest.mark.parametrize(
    "name",
    [
        "standin.Toucher",
        "standin:Toucher",
        "torch.nn.Flatten",
        "xrayfuse.features.blocks.nn.Flatten",
    ],
)
def test_block_cannot_reference_untrusted_module(model_directory, marker_file, name):
    part = {"name": name, "file": str(marker_file)}
    edit_index(model_directory, lambda index: index["blocks"][0].update(part=part))
    with pytest.raises(XrayfuseError, match="--allow"):
        xrayfuse.load(model_directory)
    assert "standin" not in sys.modules


@pytest.mark.usefixtures("marker_file")
def test_allowed_package_excludes_reexported_names():
    require_trusted(["standin.Toucher", "xrayfuse.features.lbp.LBP"], ["standin"])
    with pytest.raises(XrayfuseError, match=r"needs standin\.dedent"):
        require_trusted(["standin.dedent"], ["standin"])


@pytest.mark.parametrize(
    "name", ["resnet18", "xrayfuse.networks.backbone.Backbone", "xrayfuse.features.Frozen"]
)
@pytest.mark.parametrize("options", [{}, {"weights": "elsewhere.pth"}])
def test_saved_backbone_ignores_external_weights(name, options):
    assert validate_saved_part("feature", {"name": name, **options}, [])["weights"] == "random"


@pytest.mark.parametrize("name", ["arrays.safetensors", "step-0.skops"])
def test_file_without_checksum_is_rejected(model_directory, name):
    edit_index(model_directory, lambda index: index["files"].pop(name))
    with pytest.raises(XrayfuseError, match=f"{name} has no checksum"):
        xrayfuse.load(model_directory)


def test_weights_without_checksum_are_rejected(model_directory):
    part = {"name": "cnn", "size": 16, "filters": [2]}
    edit_index(model_directory, lambda index: index["blocks"][0].update(part=part, kind="network"))
    with pytest.raises(XrayfuseError, match=r"block-0\.safetensors has no checksum"):
        xrayfuse.load(model_directory)


def test_symlink_outside_model_directory_is_rejected(model_directory, tmp_path):
    (model_directory / "step-0.skops").symlink_to(
        (model_directory / "step-0.skops").rename(tmp_path / "outside")
    )
    with pytest.raises(XrayfuseError, match="resolves outside"):
        xrayfuse.load(model_directory)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "part",
    [
        {"name": "xgboost.XGBClassifier", "n_estimators": 2},
        {"name": "sklearn.ensemble.ExtraTreesClassifier", "n_estimators": 2},
        {"name": "sklearn.ensemble.GradientBoostingClassifier", "n_estimators": 2},
        {"name": "sklearn.ensemble.HistGradientBoostingClassifier", "max_iter": 2},
        {"name": "sklearn.neighbors.KNeighborsClassifier", "p": 1},
        {"name": "sklearn.neural_network.MLPClassifier", "max_iter": 2},
        {"name": "sklearn.calibration.CalibratedClassifierCV", "estimator": "naive-bayes"},
        {"name": "sklearn.linear_model.LogisticRegressionCV", "Cs": 2},
        {"name": "sklearn.gaussian_process.GaussianProcessClassifier", "optimizer": None},
        {
            "name": "sklearn.ensemble.VotingClassifier",
            "voting": "soft",
            "estimators": [["a", {"name": "knn"}], ["b", {"name": "lightgbm", "trees": 2}]],
        },
        {
            "name": "sklearn.pipeline.Pipeline",
            "steps": [
                ["a", {"name": "sklearn.feature_selection.SelectKBest", "k": 3}],
                ["b", {"name": "pca", "count": 2}],
                ["c", {"name": "sklearn.svm.SVC"}],
            ],
        },
    ],
    ids=lambda part: part["name"],
)
def test_common_estimators_load_without_allow(part, tmp_path):
    X, y = np.random.default_rng(0).random((45, 5), np.float32), np.arange(45) % 3
    head, packer = build_estimator("head", part, seed=0).fit(X, y), Packer()
    tree = packer.pack(as_head_module(head))
    packer.write(tmp_path)
    loaded = Unpacker(tmp_path).unpack(tree)
    np.testing.assert_array_equal(compute_scores(loaded, X), compute_scores(head, X))
