"""Rejects, before any work starts, the settings that a command or its recipe would ignore."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from xrayfuse.data.options import DataOptions
from xrayfuse.errors import XrayfuseError
from xrayfuse.model.applicability import SECTIONS, find_ignore_reason, flatten_settings
from xrayfuse.model.configs import Settings, StoredSettings, load_base_recipe
from xrayfuse.model.recipe import Recipe, to_setting
from xrayfuse.networks.options import HARDWARE_OPTIONS

_DEFAULTS = Recipe().as_dict()
_DEVICE_SETTINGS = ["trainer.accelerator", "trainer.devices"]
_DISTRIBUTED_SETTINGS = [f"trainer.{name}" for name in HARDWARE_OPTIONS]
_TABLE_SETTINGS = [
    f"data.{name}" for name in ("path_column", "root", "join", "where", "pattern", "encoding")
]
_DATA_SETTINGS = [f"data.{item.name}" for item in fields(DataOptions) if item.name != "test_where"]
_STUDY_SETTINGS = ["sources", "task", "test", "match_patients", "seed", "data"]
_SCORING_SETTINGS = ["by", "metrics", "skip_unreadable", *_DATA_SETTINGS, *_DISTRIBUTED_SETTINGS]
_FEATURE_SETTINGS = ["features", "size", "precision", "preprocess"]

# The settings and whole sections that each command reads. `train` and `compare` read all.
COMMAND_SETTINGS = {
    "predict": [*_TABLE_SETTINGS, *_DISTRIBUTED_SETTINGS],
    "explain": _TABLE_SETTINGS,
    "evaluate": _SCORING_SETTINGS,
    "calibrate": [*_SCORING_SETTINGS, "seed"],
    "score": ["task", "by", "metrics", *_DATA_SETTINGS],
    "audit": [*_STUDY_SETTINGS, *_DEVICE_SETTINGS],
    "extract": [*_STUDY_SETTINGS, *_FEATURE_SETTINGS, "skip_unreadable", *_DISTRIBUTED_SETTINGS],
}


def accepts_several_devices(command: str) -> bool:
    return set(_DISTRIBUTED_SETTINGS) <= set(COMMAND_SETTINGS.get(command, _DISTRIBUTED_SETTINGS))


def validate_settings(
    command: str, settings: Settings, config: Any = None, has_run: bool = False
) -> None:
    """Reject any of `settings`, which override `config`, that `command` would ignore."""
    _require_supported_settings(command, get_explicit_settings(settings))
    if command in ("train", "fit_model", "audit", "extract"):
        base = load_base_recipe(config, has_run or "features" in settings)
        # The other commands read only a part of a recipe file.
        bases = [] if command in COMMAND_SETTINGS else [base]
        recipe = Recipe.from_settings(base, settings)
        # A recipe without parts has an error message of its own.
        if recipe.features or recipe.network or has_run or command == "audit":
            require_applicable([recipe], settings, bases)


def require_applicable(
    recipes: Sequence[Recipe], settings: Settings, bases: Iterable[Settings] = ()
) -> None:
    """Reject any of `settings` that has an effect in none of the `recipes` that they override.

    An override may disable settings of a recipe file, as `network: none` does. So a setting in
    `bases` is rejected only if it has no effect in that file alone either.
    """
    _require_effect(recipes, settings)
    for base in bases:
        if not isinstance(base, StoredSettings):
            try:
                _require_effect(recipes, base)
            except XrayfuseError:
                _require_effect([*recipes, Recipe.from_settings(base)], base)


def require_applicable_to_data(reasons: Mapping[str, str], settings: Settings) -> None:
    """Reject the `data` options in `settings` that the manifest lists in `reasons`."""
    explicit = get_explicit_settings(settings)
    for option, reason in reasons.items():
        if explicit.get(f"data.{option}") is not None:
            raise XrayfuseError(f"data.{option} has no effect: {reason}")


def get_explicit_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings by flag name, without the defaults that a complete listing repeats.

    A run's `config.yaml` lists every setting, and an options object every option of its section.
    """
    settings = to_setting(settings)
    explicit = flatten_settings(settings)
    for name, default in flatten_settings(_DEFAULTS).items():
        section = name.rpartition(".")[0]
        if name in explicit and explicit[name] == default and _is_complete(settings, section):
            del explicit[name]
    return explicit


def _is_complete(settings: Settings, section: str) -> bool:
    """Whether `settings` lists all of `section`, or all sections if `section` is empty."""
    if not section:
        return set(SECTIONS) <= set(settings)
    return set(_DEFAULTS[section]) - {"enabled"} <= set(settings[section])


def _require_effect(recipes: Sequence[Recipe], settings: Settings) -> None:
    for name, value in get_explicit_settings(settings).items():
        reasons = [find_ignore_reason(recipe, name, value) for recipe in recipes]
        if all(reasons):
            raise XrayfuseError(f"{name} has no effect {reasons[0]}")


def _require_supported_settings(command: str, explicit: Mapping[str, Any]) -> None:
    if (accepted := COMMAND_SETTINGS.get(command)) is None:
        return
    for name in explicit:
        section = name.partition(".")[0]
        is_setting = name in flatten_settings(_DEFAULTS) or section == "trainer"
        if is_setting and name not in (*accepted, "source") and section not in accepted:
            raise XrayfuseError(f"{name} has no effect in `{command}`")
    devices = explicit.get("trainer.devices", 1)
    is_single_index = len(devices) == 1 if isinstance(devices, list) else str(devices).endswith(",")
    if not (accepts_several_devices(command) or is_single_index or str(devices) in ("1", "auto")):
        raise XrayfuseError(f"`{command}` runs on one device, got trainer.devices {devices}")
