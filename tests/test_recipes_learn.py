"""The main recipes learn on phantoms. `test_train.py` covers `demo`, which runs at full size.

Images and backbones are smaller than in the recipes, and the backbones' weights are random.
"""

import json
from functools import partial

import pytest
import timm
import torch
import transformers

import xrayfuse
from xrayfuse.data.phantoms import write_phantoms
from xrayfuse.model.configs import find_recipe

IMAGE_SIZE = 70  # Five DINOv2 patches.
EMBEDDING_WIDTH = 16


@pytest.fixture(scope="module")
def held_out_phantoms(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("held-out"), per_class=20, size=96, seed=7)


@pytest.fixture
def train_recipe(phantoms, held_out_phantoms, tmp_path, monkeypatch, no_downloads):
    narrow_model = partial(timm.create_model, embed_dim=EMBEDDING_WIDTH, num_heads=1)
    monkeypatch.setattr(timm, "create_model", narrow_model)
    return partial(
        xrayfuse.train, phantoms, tmp_path / "run", test=held_out_phantoms, size=IMAGE_SIZE
    )


def assert_above_chance(run, min_accuracy=0.75, min_auroc=0.9):
    """With three balanced classes, chance is an accuracy of 1/3 and an AUROC of 0.5."""
    assert run.metrics["n"] == 60
    assert run.metrics["accuracy"]["value"] > min_accuracy
    assert run.metrics["auroc"]["value"] > min_auroc


@pytest.mark.parametrize("recipe", ["fast", "default"])
def test_frozen_recipe_learns(train_recipe, recipe):
    assert_above_chance(train_recipe(recipe))


def test_attention_recipe_learns_and_reduces_its_training_loss(train_recipe):
    run = train_recipe("attention")
    assert_above_chance(run)
    history = run.metrics["fits"][0]["network"]["history"]
    assert history[-1]["train_loss"] < history[0]["train_loss"]


def test_rad_dino_recipe_learns_with_a_local_encoder(train_recipe, tmp_path):
    config = transformers.Dinov2Config(
        image_size=IMAGE_SIZE, hidden_size=EMBEDDING_WIDTH, num_attention_heads=1
    )
    torch.manual_seed(0)
    transformers.Dinov2Model(config).save_pretrained(directory := tmp_path / "encoder")
    processor = {"size": IMAGE_SIZE, "image_mean": [0.53] * 3, "image_std": [0.26] * 3}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    scattering, encoder = find_recipe("rad-dino")["features"]
    features = [scattering, encoder | {"name": f"hf:{directory}"}]
    run = train_recipe("rad-dino", features=features)
    # The random encoder has most of the fusion weight in this recipe, so it scores lower.
    assert_above_chance(run, min_accuracy=0.5, min_auroc=0.7)
