"""Finds and reads built-in recipes and user recipe files."""

import itertools
import math
import os
import re
from collections import Counter
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from xrayfuse.errors import XrayfuseError, make_unknown_name_error
from xrayfuse.model.recipe import merge_settings
from xrayfuse.model.yaml_limits import read_limited_yaml
from xrayfuse.options import format_one_line

BUILTIN_DIRECTORY = Path(__file__).parents[1] / "configs"
if not BUILTIN_DIRECTORY.is_dir():  # It is inside the package in a wheel, but not in a checkout.
    BUILTIN_DIRECTORY = Path(__file__).parents[2] / "configs"

MAX_GRID_RECIPES = 10_000
# Before 0.4.0, every network was trained in this way.
EARLIER_TRAINING_DEFAULTS = {
    "start": "random",
    "layer_decay": 1.0,
    "frozen_batch_norm": False,
    "monitor": "loss",
}

Settings = dict[str, Any]


class StoredSettings(Settings):
    """The `config.yaml` of a run before 0.4.0, which may hold settings that have no effect."""


class _RecipeLoader(yaml.SafeLoader):
    """Rejects duplicate keys, and parses 1e-3 as a float."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        counts = Counter(str(key.value) for key, _ in node.value)
        for key, _ in node.value:
            if counts[str(key.value)] > 1:
                raise yaml.YAMLError(
                    f"'{key.value}' is given twice (line {key.start_mark.line + 1})"
                )
        return super().construct_mapping(node, deep)


_RecipeLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def load_base_recipe(config: str | os.PathLike[str] | None, has_features: bool) -> Settings:
    """Load `config`. Without one, load `default`, or return {} if `has_features`."""
    return {} if has_features and not config else find_recipe(config or "default")


def find_recipe(name: str | os.PathLike[str]) -> Settings:
    """Return the settings of the single recipe that `name` matches."""
    recipes = find_recipes(name)
    if len(recipes) > 1:
        raise XrayfuseError(
            f"'{name}' holds {len(recipes)} recipes, such as '{next(iter(recipes))}'. "
            "Name one, or rank them all with `compare --recipes`"
        )
    return next(iter(recipes.values()))


def find_recipes(name: str | os.PathLike[str]) -> dict[str, Settings]:
    """Return by name the recipes in a file, or the built-in ones that match a prefix or glob."""
    name = os.fspath(name)
    if Path(name).is_file():
        return _read_recipe_file(Path(name), Path(name).stem, f"{Path(name).stem}/")
    if name.endswith((".yaml", ".yml")):
        raise XrayfuseError(f"{name}: no such recipe file")
    recipes = {
        builtin_name: settings
        for builtin_name, settings in load_builtin_recipes().items()
        if fnmatchcase(builtin_name, name) or builtin_name.startswith(f"{name.rstrip('/')}/")
    }
    if not recipes:
        raise make_unknown_name_error("recipe", name, load_builtin_recipes())
    return recipes


@cache
def load_builtin_recipes() -> dict[str, Settings]:
    recipes: dict[str, Settings] = {}
    groups = [sorted(BUILTIN_DIRECTORY.glob(pattern)) for pattern in ("*.yaml", "*/*.yaml")]
    for file in itertools.chain(*groups):
        name = file.relative_to(BUILTIN_DIRECTORY).with_suffix("").as_posix()
        recipes |= _read_recipe_file(file, name, f"{file.parent.name}/")
    return recipes


def _read_recipe_file(file: Path, name: str, grid_prefix: str) -> dict[str, Settings]:
    """Return the recipes by name. A `grid` expands to the Cartesian product of its axes."""
    try:
        settings = yaml.load(read_limited_yaml(file), _RecipeLoader) or {}
    except (yaml.YAMLError, ValueError) as error:
        raise XrayfuseError(f"{file}: {format_one_line(error)}") from error
    if not isinstance(settings, dict):
        raise XrayfuseError(f"{file}: a recipe must be a mapping of `key: value` lines")
    if not (axes := settings.pop("grid", None)):
        return {name: _migrate_run_config(settings)}
    try:
        if (recipe_count := math.prod(map(len, axes))) > MAX_GRID_RECIPES:
            raise XrayfuseError(
                f"{file}: a grid may hold at most {MAX_GRID_RECIPES:,} recipes, "
                f"got {recipe_count:,}"
            )
        return {
            grid_prefix + "-".join(str(label) for label, _ in combination): merge_settings(
                settings, *(layer for _, layer in combination)
            )
            for combination in itertools.product(*(axis.items() for axis in axes))
        }
    except (AttributeError, TypeError) as error:
        raise XrayfuseError(f"{file}: grid must list {{label: settings}} mappings") from error


def _migrate_run_config(settings: Settings) -> Settings:
    """Add the newer settings to an earlier release's `config.yaml`, as that release behaved."""
    sections = [settings.get(name) for name in ("preprocess", "data", "augment", "training")]
    is_run_config = {"source", "skip_unreadable"} <= set(settings)
    if not (is_run_config and all(isinstance(section, dict) for section in sections)):
        return settings
    if "enabled" in settings["augment"]:
        return settings
    migrated = StoredSettings(settings, augment=settings["augment"] | {"enabled": None})
    migrated["preprocess"] = {"contrast": "minmax"} | settings["preprocess"]
    migrated["training"] = EARLIER_TRAINING_DEFAULTS | settings["training"]
    migrated["preprocess"].pop("clahe_bits", None)
    if "contrast" not in settings["preprocess"]:  # Before 0.3.0.
        migrated["data"] = {"frontal_only": False} | settings["data"]
        earlier_defaults = {"task": "multiclass", "match_patients": True, "precision": "float32"}
        migrated.update(earlier_defaults | migrated)
    return migrated
