"""The selected data and recipe, and their conversion to settings and CLI arguments."""

import json
import shlex
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from xrayfuse import registry
from xrayfuse.errors import XrayfuseError, make_unknown_name_error
from xrayfuse.model.applicability import find_ignore_reason, flatten_settings
from xrayfuse.model.command_settings import validate_settings
from xrayfuse.model.configs import Settings, load_builtin_recipes
from xrayfuse.model.recipe import NONE, Recipe, merge_settings, to_list
from xrayfuse.preprocess.options import PreprocessOptions
from xrayfuse.registry import RUN_PREFIX

PARTS: dict[str, registry.Kind] = {
    "features": "feature",
    "network": "network",
    "select": "selector",
    "head": "head",
}
RECIPE_FILE = "recipe.yaml"


class SourceChoice(NamedTuple):
    """One data source. `options` holds its `--data.*` options."""

    path: str
    options: Mapping[str, Any]
    is_test: bool = False


@dataclass
class DataChoice:
    """`study` holds the recipe's settings that apply to all sources, such as `task`."""

    sources: list[SourceChoice]
    study: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return ", ".join(source.path + " (test)" * source.is_test for source in self.sources)

    @property
    def has_shared_options(self) -> bool:
        """Whether all sources have equal options. Otherwise they require a recipe file."""
        return all(source.options == self.sources[0].options for source in self.sources)

    @property
    def settings(self) -> Settings:
        def serialize_source(source: SourceChoice) -> Any:
            with_options = {"path": source.path, "data": dict(source.options)}
            return source.path if self.has_shared_options else with_options

        settings: Settings = {
            "sources": [serialize_source(source) for source in self.sources if not source.is_test]
        }
        if test_sources := [serialize_source(source) for source in self.sources if source.is_test]:
            settings["test"] = test_sources[0]
        if self.has_shared_options and (options := self.sources[0].options):
            settings["data"] = dict(options)
        return settings | dict(self.study)

    def build_arguments(self) -> list[str]:
        """Return the CLI arguments. Requires `has_shared_options`."""
        settings = self.settings
        paths, options = settings.pop("sources"), settings.pop("data", {})
        return [*paths, *format_flags(settings | {f"data.{key}": options[key] for key in options})]


@dataclass
class RecipeChoice:
    """A built-in recipe, with `changes` keyed by flag name, such as `preprocess.clahe`."""

    base: str = "default"
    changes: Mapping[str, Any] = field(default_factory=dict)
    inherited: PreprocessOptions | None = None  # The preprocessing of a `run:RUN` part.

    @classmethod
    def from_values(cls, base: str, requested: Mapping[str, Any]) -> Self:
        """Record the `requested` values that differ from `base`. Its parts keep their options."""
        builtin, changes = cls(base), {}
        for key, value in requested.items():
            if key in PARTS:
                names = builtin._parse_part_names(key, value)
                if sorted(names) != sorted(builtin.get_value(key)):
                    changes[key] = builtin._get_parts_by_name(key, names)
            elif value != builtin.get_value(key):
                changes[key] = value
        return cls(base, changes)

    def __str__(self) -> str:
        return ", ".join(name for key in PARTS for name in self.get_value(key))

    @cached_property
    def settings(self) -> Settings:
        if self.base not in load_builtin_recipes():
            raise make_unknown_name_error("recipe", self.base, load_builtin_recipes())
        return merge_settings(load_builtin_recipes()[self.base], self.overrides)

    @property
    def overrides(self) -> Settings:
        """`changes`, nested by section."""
        layers = []
        for key, value in self.changes.items():
            section, _, name = key.rpartition(".")
            layers.append({section: {name: value}} if section else {name: value})
        return merge_settings(*layers)

    def get_value(self, key: str) -> Any:
        """Return the setting with flag name `key`. For parts, return a list of names."""
        section, _, name = key.rpartition(".")
        value = (self._all_settings[section] if section else self._all_settings).get(name)
        return list(dict.fromkeys(map(_get_part_name, to_list(value)))) if key in PARTS else value

    @property
    def source_run_paths(self) -> list[str]:
        """The path in each `run:RUN`. The first run determines the preprocessing."""
        names = [*self.get_value("network"), *self.get_value("features")]
        return [name.removeprefix(RUN_PREFIX) for name in names if name.startswith(RUN_PREFIX)]

    def inherit_preprocessing(self, options: PreprocessOptions) -> Self:
        """Drop the preprocessing changes, and override what in `base` conflicts with `options`."""
        changes = {key: value for key, value in self.changes.items() if "preprocess." not in key}
        for name, value in load_builtin_recipes()[self.base].get("preprocess", {}).items():
            if getattr(options, name) != value:
                changes[f"preprocess.{name}"] = getattr(options, name)
        return replace(self, changes=changes, inherited=options)

    def build_arguments(self) -> list[str]:
        return format_flags({"config": self.base, **self.changes})

    @cached_property
    def _all_settings(self) -> Settings:
        """All settings with defaults. Unlike `Recipe`, it skips validation, which is slow."""
        return merge_settings(Recipe().as_dict(), self.settings)

    def _parse_part_names(self, key: str, text_input: Any) -> list[str]:
        """Return the canonical part names for `text_input`. Only a run's is case-sensitive."""
        names, known_names = to_list(",".join(to_list(text_input))), self.get_value(key)
        if not set(names) <= set(known_names):  # Listing the plug-ins is slow.
            known_names = [*registry.list_entries(PARTS[key]), *known_names]
        canonical_names = {name.lower(): name for name in known_names}

        def parse_name(name: str) -> str:
            if name.startswith(RUN_PREFIX) and PARTS[key] in registry.MODULE_KINDS:
                return name
            if registry.is_class_path(name):  # It would let a page import any module.
                raise XrayfuseError(f"'{name}' is a class path, which only the command line takes")
            if name.startswith(registry.HUB_PREFIXES) and name.lower() not in canonical_names:
                raise XrayfuseError("only the command line takes an encoder from a hub by its name")
            return canonical_names.get(name.lower(), name.lower())

        return list(dict.fromkeys(map(parse_name, names)))

    def _get_parts_by_name(self, key: str, names: list[str]) -> Any:
        parts = [part for part in to_list(self._all_settings[key]) if _get_part_name(part) in names]
        parts += [name for name in names if name not in self.get_value(key)]
        parts = [part["name"] if set(part) == {"name"} else part for part in parts]
        return (",".join(parts) or NONE) if all(isinstance(part, str) for part in parts) else parts


@dataclass
class TrainingChoice:
    data: DataChoice | None
    recipe: RecipeChoice

    @property
    def settings(self) -> Settings:
        return (self.data.settings if self.data else {}) | self.recipe.settings

    def validate(self) -> None:
        """Reject changes that would have no effect, as the CLI does."""
        data = self.data.settings if self.data else {}
        validate_settings("train", data | self.recipe.overrides, self.recipe.base)

    def format_yaml(self) -> str:
        """Format `settings`, without those of the built-in recipe that the changes disable."""
        recipe = Recipe.from_settings(self.settings)
        settings = deepcopy(self.settings)
        for name, value in flatten_settings(self.recipe.settings).items():
            if find_ignore_reason(recipe, name, value):
                section, _, key = name.rpartition(".")
                (settings[section] if section else settings).pop(key)
        return format_settings({key: value for key, value in settings.items() if value != {}})

    @property
    def summary(self) -> dict[str, str]:
        return {
            "Data": str(self.data or "None is open."),
            "Recipe": shlex.join(self.recipe.build_arguments()[1:]),
            "Model": str(self.recipe),
        }

    def build_command(self, output_directory: Path) -> list[str]:
        """Return the `train` command. Per-source options must be saved as `RECIPE_FILE`."""
        arguments = format_flags({"config": RECIPE_FILE})
        if not self.data or self.data.has_shared_options:
            arguments = self.data.build_arguments() if self.data else ["DATA"]
            arguments += self.recipe.build_arguments()
        return ["xrayfuse", "train", *arguments, *format_flags({"out": str(output_directory)})]


def format_settings(settings: Settings) -> str:
    style: dict[str, Any] = {"default_flow_style": None, "width": 60, "allow_unicode": True}
    return yaml.safe_dump(settings, sort_keys=False, **style)


def format_flags(values: Mapping[str, Any]) -> list[str]:
    arguments = []
    for key, value in values.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if key == "skip_unreadable":  # The only flag that takes no value.
            arguments += [f"--{key}"]
        else:
            arguments += [f"--{key}={text}"] if text.startswith("-") else [f"--{key}", text]
    return arguments


def _get_part_name(part: registry.Part) -> str:
    return registry.to_mapping(part)["name"]
