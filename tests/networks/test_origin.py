"""Weights have an unknown origin, unless their training record comes with them."""

import hashlib
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

import xrayfuse
from xrayfuse.data.cohort import Cohort
from xrayfuse.data.manifest import read_manifest
from xrayfuse.data.phantoms import write_phantoms
from xrayfuse.errors import XrayfuseError
from xrayfuse.features.blocks import build_blocks
from xrayfuse.networks.origin import Origin, find_encoder_origin, read_saved_origins

BACKBONE = {"name": "test_resnet", "size": 32}


def write_table(directory, seed, first_patient):
    paths = sorted(write_phantoms(directory, per_class=8, size=64, seed=seed).glob("*/*.png"))
    table = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})
    table["patient"] = [f"P{first_patient + row // 2}" for row in table.index]
    table.to_csv(directory / "labels.csv", index=False)
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("source"), seed=1, first_patient=100)


@pytest.fixture(scope="module")
def same_patients(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("same"), seed=2, first_patient=100)


@pytest.fixture(scope="module")
def run(source, tmp_path_factory):
    """Block 0 is frozen, and block 1 is trained."""
    part = BACKBONE | {"weights": "random"}
    trainer = {"max_epochs": 1, "callbacks": [ModelCheckpoint()]}
    out = tmp_path_factory.mktemp("origin") / "run"
    return xrayfuse.train(source, out, features=[part], network=part, trainer=trainer).folder


def find_origin(weights):
    return find_encoder_origin("test_resnet", str(weights))


def find_seen_rows(weights, table):
    return find_origin(weights).find_seen_rows(Cohort(read_manifest(table))).tolist()


def read_training_mask(run):
    return (pd.read_csv(run / "splits.csv")["split"] != "test").tolist()


def test_training_images_and_patients_are_never_scored(run, source, same_patients, tmp_path):
    weights = run / "model/block-1.safetensors"
    assert find_seen_rows(weights, source) == read_training_mask(run)
    assert find_seen_rows(weights, same_patients) == read_training_mask(run)
    with pytest.raises(XrayfuseError, match=r"block-1\.safetensors"):
        xrayfuse.train(source, tmp_path, features=[BACKBONE | {"weights": weights}], folds=2)


def test_training_record_is_inherited_transitively(run, source, tmp_path):
    other = write_table(tmp_path / "other", seed=3, first_patient=500)
    features = [BACKBONE | {"weights": run / "model/block-1.safetensors"}]
    second = xrayfuse.train(other, tmp_path / "second", features=features, head="naive-bayes")
    metrics = xrayfuse.evaluate(second.folder, source, tmp_path / "scores")
    assert metrics["left_out"]["trained_on"] == sum(read_training_mask(run))
    assert xrayfuse.load(second.folder).blocks[0].origin.has_record

    reused_weights = second.folder / "model/block-0.safetensors"
    assert find_seen_rows(reused_weights, source) == read_training_mask(run)
    assert not any(find_seen_rows(reused_weights, other))


def test_checkpoint_carries_its_images_and_patients(run, same_patients, tmp_path):
    checkpoint = next(run.glob("logs/**/*.ckpt"))
    for file in (checkpoint, shutil.copy(checkpoint, tmp_path / "renamed.pt")):
        assert not find_origin(file).is_unknown
        assert find_seen_rows(file, same_patients) == read_training_mask(run)


def test_checkpoint_of_earlier_release_carries_its_images(source, tmp_path):
    first_image = Path(read_manifest(source).table["path"].iloc[0])
    digest = hashlib.sha256(first_image.read_bytes()).hexdigest()[:32]
    torch.save({"learnt_from": [digest]}, tmp_path / "old.ckpt")
    assert find_seen_rows(tmp_path / "old.ckpt", source) == [True] * 2 + [False] * 22


def test_weights_without_their_record_are_unknown(run, tmp_path):
    model = shutil.copytree(run / "model", tmp_path / "model")
    assert find_origin(model / "block-1.safetensors").is_unknown
    assert find_origin(shutil.copy(model / "block-1.safetensors", tmp_path)).is_unknown
    assert not find_origin(model / "block-0.safetensors").is_unknown
    shutil.copy(model / "block-1.safetensors", model / "block-0.safetensors")
    assert find_origin(model / "block-0.safetensors").is_unknown


def test_origin_of_earlier_format_comes_from_the_recipe(run, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    index = json.loads((run / "model/model.json").read_text()) | {"format": 3}
    for block in index["blocks"]:
        del block["origin"]
    (run / "model/model.json").write_text(json.dumps(index))
    recipe = yaml.safe_load((run / "config.yaml").read_text())
    recipe["features"][0]["weights"], recipe["network"]["weights"] = "pretrained", "other.pt"
    (run / "config.yaml").write_text(yaml.safe_dump(recipe))
    origins = read_saved_origins(index, run / "model")
    assert [origin.is_unknown for origin in origins] == [False, True]
    (run / "config.yaml").write_text("features: [of another program]")
    assert all(origin.is_unknown for origin in read_saved_origins(index, run / "model"))


@pytest.mark.parametrize(
    ("name", "first_set", "is_unknown"),
    [
        ("resnet18.a1_in1k", "", False),
        ("hf:facebook/dinov2-small@main", "", False),
        ("hf:microsoft/rad-dino", "MIMIC-CXR", False),
        ("xrv:densenet121-res224-mimic_nb", "MIMIC-CXR", False),
        ("hf:someone/rad-dino-finetuned", "MIMIC-CXR", True),
        ("hf:someone/encoder", "", True),
        ("hf-hub:someone/encoder", "", True),
        ("hf:microsoft/resnet-local", "", True),
    ],
)
def test_pretraining_is_named_or_unknown(name, first_set, is_unknown, tmp_path, monkeypatch):
    (tmp_path / "microsoft/resnet-local").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    origin = find_encoder_origin(name, "pretrained")
    assert (origin.pretraining.partition(",")[0], origin.is_unknown) == (first_set, is_unknown)
    assert find_encoder_origin(name, "random") == Origin()


class Plugin(nn.Sequential):
    size = 8

    def __init__(self, loads_weights: bool = False):
        super().__init__(nn.Flatten(), nn.Linear(64, 2))
        if loads_weights:
            self[1].weight.data = torch.arange(128.0).view(2, 64)


@pytest.mark.parametrize("loads_weights", [False, True])
def test_plugin_is_unknown_if_it_loads_weights(loads_weights):
    (block,) = build_blocks([{"name": f"{__name__}:Plugin", "loads_weights": loads_weights}])
    assert block.origin.is_unknown == loads_weights
