import json
import shutil
from functools import partial

import pandas as pd
import pytest
import timm

from xrayfuse.data.phantoms import write_phantoms
from xrayfuse.heads.base import build_estimator
from xrayfuse.model.configs import load_builtin_recipes
from xrayfuse.model.recipe import Recipe
from xrayfuse.stages.pipeline import build_pipeline


def select_covering_recipes():
    """Return the names of a few recipes that together hold every value of every setting.

    A grid of eight feature lists and eight heads thus needs eight recipes instead of 64.
    """
    uncovered = {
        name: {json.dumps(setting) for setting in settings.items()}
        for name, settings in load_builtin_recipes().items()
    }
    names = set()
    while any(uncovered.values()):
        names.add(best := max(uncovered, key=lambda name: len(uncovered[name])))
        uncovered = {name: settings - uncovered[best] for name, settings in uncovered.items()}
    return names


TRAINED_RECIPES = select_covering_recipes()


@pytest.mark.parametrize("name", sorted(load_builtin_recipes().keys() - TRAINED_RECIPES))
def test_recombination_of_trained_settings_builds(name):
    settings = load_builtin_recipes()[name]
    pipeline = build_pipeline(Recipe.from_settings(settings, {"size": 80}))
    assert len(pipeline.fixed_blocks) == len(settings["features"])
    assert all(block.width > 0 for block in pipeline.blocks)
    build_estimator("head", pipeline.recipe.head, seed=0)


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("few"), per_class=6, size=96)


@pytest.mark.usefixtures("no_downloads")
@pytest.mark.parametrize("name", sorted(TRAINED_RECIPES))
def test_recipe_trains_and_saved_model_reproduces_predictions(
    name, small_dataset, cli, tmp_path, monkeypatch
):
    if "vgg" in name:  # Its first dense layer alone would take 400 MB.
        monkeypatch.setattr(timm, "create_model", partial(timm.create_model, mlp_ratio=1 / 32))
    settings, run = load_builtin_recipes()[name], tmp_path / "run"
    overrides = ["--size", 80 if "inception" in name or "surf" in name else 64, "--folds", "null"]
    if settings.get("network"):
        overrides += ["--trainer.max_epochs", 1, "--trainer.limit_train_batches", 1]
        overrides += ["--trainer.enable_checkpointing", "false", "--training.batch_size", 2]
    if settings.get("augment", {}).get("scanner_copies"):
        overrides += ["--augment.scanner_copies", 8]
    if "base" in settings["head"]:
        overrides += ["--head.members", 2]
    if name == "rad-dino":
        tiny_config = {"model_type": "dinov2", "hidden_size": 12, "num_attention_heads": 1}
        architecture = {"config": tiny_config, "size": 518, "mean": [0.5] * 3, "std": [0.25] * 3}
        *other_features, encoder = settings["features"]
        offline = encoder | {"weights": "random", "architecture": architecture}
        overrides += ["--features", json.dumps([*other_features, offline])]
    cli("train", small_dataset, "--out", run, "--config", name, *overrides)

    expected = pd.read_csv(run / "predictions.csv")
    cli("predict", run, *expected["path"], "--out", tmp_path / "predicted.csv")
    actual = pd.read_csv(tmp_path / "predicted.csv")
    pd.testing.assert_frame_equal(actual.filter(like="p_"), expected.filter(like="p_"), atol=2e-3)
    shutil.rmtree(run)  # The large backbones would fill a small disk.
