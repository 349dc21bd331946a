"""A setting that would have no effect is rejected, unless an override has disabled it."""

import re

import pytest
import yaml

import xrayfuse
from xrayfuse.data.augment_options import AugmentOptions
from xrayfuse.errors import XrayfuseError
from xrayfuse.model.command_settings import require_applicable, validate_settings
from xrayfuse.model.configs import find_recipe, load_builtin_recipes
from xrayfuse.model.recipe import Recipe


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("training.learning_rate", "--training.learning_rate 0.001"),
        ("training.balance", "--training.balance false"),
        ("trainer.max_epochs", "--config finetune --network none --trainer.max_epochs 2"),
        ("augment.rotation", "--augment.rotation 7"),
        ("augment.rotation", "--config demo --augment.tenfold true --augment.rotation 7"),
        ("augment.flip", "--config demo --augment.albumentations [Blur] --augment.flip true"),
        ("augment.zoom", "--config demo --augment.enabled false --augment.zoom 0.1"),
        ("augment.scanner_copies", "--features none --network cnn --augment.scanner_copies 8"),
        ("training.freeze_epochs", "--network attention --training.freeze_epochs 1"),
        ("training.lora_rank", "--network attention --training.lora_rank 4"),
        ("training.layer_decay", "--network attention --training.layer_decay 0.5"),
        ("training.warmup", "--config demo --training.schedule constant --training.warmup 0.2"),
        ("training.monitor", "--config demo --trainer.overfit_batches 1 --training.monitor loss"),
        ("training.patience", "--config demo --trainer.limit_val_batches 0 --training.patience 2"),
        ("training.schedule", "--config demo --trainer.max_epochs -1 --training.schedule cosine"),
        ("preprocess.trim", "--preprocess.trim true"),
        ("preprocess.trim", "--features lbp --preprocess.lungs crop --preprocess.trim true"),
        ("preprocess.frame", "--preprocess.lungs crop --preprocess.frame true"),
        ("preprocess.clahe_tiles", "--preprocess.clahe_tiles 8"),
        ("precision", "--config demo --precision float32"),
        ("network.size", "--config demo --size 32 --network.size 48"),
        ("match_patients", "xrays --match_patients true"),
    ],
)
def test_ineffective_flag_is_rejected(cli, name, arguments):
    outcome = cli("train", "--print_config", *arguments.split(), check=False)
    assert f"{name} has no effect" in outcome.error


@pytest.mark.parametrize(
    "arguments",
    [
        "--config fast --preprocess.lungs crop --trainer.devices 2 --precision float32",
        "--config finetune --features lbp --network none",
        "--config finetune --features none",
        "--config demo --trainer.max_epochs -1 --augment.tenfold true",
        "a b --features lbp --match_patients false",
    ],
)
def test_override_may_disable_recipe_settings(cli, tmp_path, arguments):
    printed = cli("train", "--print_config", *arguments.split()).out
    (file := tmp_path / "config.yaml").write_text(printed)
    assert cli("train", "--print_config", "--config", file).out == printed


def test_builtin_recipe_settings_all_have_an_effect():
    for name, settings in load_builtin_recipes().items():
        if not name.startswith(("texture-ensemble/", "handefu/")) or "network" in settings:
            require_applicable([Recipe.from_settings(settings)], settings)


def test_recipe_file_is_validated_with_overrides(tmp_path):
    (file := tmp_path / "a.yaml").write_text("features: [lbp]\ntraining: {batch_size: 4}")
    validate_settings("train", {"network": "cnn"}, file)
    with pytest.raises(XrayfuseError, match=r"training\.batch_size has no effect"):
        validate_settings("train", {}, file)


def test_explicit_default_augmentation_takes_effect():
    def resolve_recipe(base, **settings):
        return Recipe.from_settings(base, settings).resolve_defaults()

    finetune = {"network": "attention", "augment": {"scanner_copies": 0}}
    stored = resolve_recipe(finetune).as_dict()
    for base in (finetune, stored):
        assert resolve_recipe(base).caches_prefix
        for augment in ({"rotation": 7}, AugmentOptions(rotation=7)):
            recipe = resolve_recipe(base, augment=augment)
            assert not recipe.caches_prefix
            assert not resolve_recipe(recipe.as_dict()).caches_prefix


@pytest.mark.parametrize(("rotation", "caches_prefix"), [(7.0, True), (9.0, False)])
def test_config_from_0_3_0_keeps_behaviour(tmp_path, rotation, caches_prefix):
    stored = Recipe.from_settings({"source": "xrays", "network": "attention"}).as_dict()
    del stored["augment"]["enabled"]
    stored["augment"]["rotation"] = rotation
    stored["preprocess"] |= {"frame": True, "trim": True, "clahe_tiles": 4}
    (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    validate_settings("train", {}, file)
    recipe = Recipe.from_settings(find_recipe(file)).resolve_defaults()
    assert recipe.caches_prefix == caches_prefix
    assert (recipe.preprocess.frame, recipe.preprocess.trim) == (True, False)


@pytest.mark.parametrize(
    ("command", "settings", "message"),
    [
        ("predict", {"data": {"positive": "a"}}, "data.positive has no effect in `predict`"),
        ("predict", {"trainer": {"precision": "bf16-mixed"}}, "trainer.precision has no effect"),
        ("explain", {"data": {"blank": "ignore"}}, "data.blank has no effect in `explain`"),
        ("evaluate", {"threshold": "sensitivity=0.9"}, "threshold has no effect in `evaluate`"),
        ("evaluate", {"data": {"test_where": "a=b"}}, "data.test_where has no effect"),
        ("audit", {"trainer": {"devices": 2}}, "runs on one device"),
        ("calibrate", {"preprocess": {"clahe": 2}}, "preprocess.clahe has no effect"),
        ("audit", {"folds": 3}, "folds has no effect in `audit`"),
        ("extract", {"network": "cnn"}, "network has no effect in `extract`"),
        ("extract", {"run": "run", "size": 32}, "size has no effect"),
    ],
)
def test_command_rejects_unsupported_settings(tmp_path, command, settings, message):
    paths = ["xrays"] if command in ("audit", "extract") else ["run", "xrays"]
    with pytest.raises(XrayfuseError, match=re.escape(message)):
        getattr(xrayfuse, command)(*paths, out=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()
