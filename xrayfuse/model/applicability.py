"""The conditions under which each recipe setting has an effect.

Settings are keyed by flag name, such as `augment.rotation`. A setting with no rule always applies.
"""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, NamedTuple

from xrayfuse import registry
from xrayfuse.data.augment_options import RANDOM_OPTIONS
from xrayfuse.networks.options import (
    HARDWARE_OPTIONS,
    has_callback,
    has_validation_monitor,
    is_endless,
)
from xrayfuse.references import is_object_name

if TYPE_CHECKING:
    from xrayfuse.model.recipe import Recipe

SECTIONS = ("data", "preprocess", "augment", "training", "trainer")
BLOCK_OPTIONS = (
    "frozen_blocks",
    "drop_path",
    "patch_dropout",
    "lora_rank",
    "gradient_checkpointing",
)


class Rule(NamedTuple):
    """The settings that match `patterns` have no effect if `is_ignored(recipe, value)`."""

    patterns: list[str]
    is_ignored: Callable[["Recipe", Any], object]
    reason: str
    exceptions: tuple[str, ...] = ()


def _is_built_in(kind: registry.Kind, part: registry.Part) -> bool:
    return registry.to_mapping(part)["name"] in registry.BUILT_IN[kind]


def _is_precision_ignored(recipe: "Recipe", precision: str) -> bool:
    if not all(_is_built_in("feature", part) for part in recipe.features):
        return False
    if recipe.network:
        return _is_built_in("network", recipe.network) and not recipe.has_attention_network
    return precision == "mixed" or not recipe.features  # Handcrafted features use float32.


def _is_size_ignored(recipe: "Recipe", size: int | None) -> bool:
    parts: list[tuple[registry.Kind, Any]] = [("feature", part) for part in recipe.features]
    if recipe.network:
        parts.append(("network", recipe.network))
    return bool(size) and not any(
        _is_built_in(kind, part) or "size" in registry.resolve_defaults(kind, part)
        for kind, part in parts
    )


def _keeps_last_weights(recipe: "Recipe") -> bool:
    trainer = recipe.trainer
    return (
        has_callback(trainer, "StochasticWeightAveraging")
        or trainer.get("limit_val_batches") == 0
        or bool(trainer.get("overfit_batches"))
    )


def _has_one_source(recipe: "Recipe") -> bool:
    return (len(recipe.sources) or bool(recipe.source)) + bool(recipe.test) == 1


def _has_one_device(recipe: "Recipe") -> bool:
    devices = recipe.trainer.get("devices", 1)
    is_one = len(devices) == 1 if isinstance(devices, list) else str(devices) == "1"
    return is_one and recipe.trainer.get("num_nodes", 1) == 1


def _may_inherit_patients(recipe: "Recipe") -> bool:
    """Whether a part's weights may come with a record of their training patients."""
    parts = map(registry.to_mapping, filter(None, [*recipe.features, recipe.network]))
    return any(
        registry.has_source_run(part)
        or is_object_name(part["name"])
        or part.get("weights", "pretrained") not in ("pretrained", "random")
        for part in parts
    )


RULES = [
    Rule(
        ["training.*", "augment.*", "trainer.*"],
        lambda recipe, _: not recipe.network,
        "without a network to train. Give --network",
        exceptions=("augment.scanner_copies", *(f"trainer.{name}" for name in HARDWARE_OPTIONS)),
    ),
    Rule(
        ["augment.scanner_copies"],
        lambda recipe, count: count and not (recipe.features or recipe.starts_fitted),
        "without handcrafted or frozen --features",
    ),
    Rule(
        ["augment.*"],
        lambda recipe, value: value and recipe.augment.enabled is False,
        "while augment.enabled is false",
        exceptions=("augment.scanner_copies",),
    ),
    Rule(
        [f"augment.{name}" for name in RANDOM_OPTIONS],
        lambda recipe, value: value and (recipe.augment.tenfold or recipe.augment.albumentations),
        "with augment.tenfold or augment.albumentations, which replace the random augmentation",
    ),
    Rule(
        ["training.backbone_rate", "training.freeze_epochs"],
        lambda recipe, _: recipe.network and _is_built_in("network", recipe.network),
        "on a network without a trainable backbone. Name one, as in --network resnet18",
    ),
    Rule(
        [f"training.{name}" for name in BLOCK_OPTIONS],
        lambda recipe, value: value and recipe.has_attention_network,
        "on `attention`, whose backbone is frozen. Name a backbone, as in --network resnet18",
    ),
    Rule(
        ["training.layer_decay"],
        lambda recipe, decay: decay not in (None, 1) and recipe.has_attention_network,
        "on `attention`, whose backbone is frozen. Name a backbone, as in --network resnet18",
    ),
    Rule(
        ["training.ensemble"],
        lambda recipe, is_enabled: is_enabled and not recipe.folds,
        "without --folds",
    ),
    Rule(
        ["training.parallel_folds"],
        lambda recipe, is_enabled: is_enabled and not recipe.folds and recipe.repeats == 1,
        "without --folds or --repeats",
    ),
    Rule(
        ["training.parallel_folds"],
        lambda recipe, is_enabled: is_enabled and _has_one_device(recipe),
        "on one device. Give --trainer.devices",
    ),
    Rule(
        ["trainer.sync_batchnorm", "trainer.strategy"],
        lambda recipe, value: value and recipe.training.parallel_folds,
        "with training.parallel_folds, which trains each network on one device",
    ),
    Rule(
        ["training.warmup"],
        lambda recipe, warmup: (
            warmup and (recipe.training.schedule == "constant" or is_endless(recipe.trainer))
        ),
        "with a constant learning rate",
    ),
    Rule(
        ["training.interpolation"],
        lambda recipe, fractions: fractions and recipe.trainer.get("limit_val_batches") == 0,
        "with limit_val_batches 0, since validation chooses among the fractions",
    ),
    Rule(
        ["training.monitor"],
        lambda recipe, _: _keeps_last_weights(recipe) or has_validation_monitor(recipe.trainer),
        "with a callback's own monitor, StochasticWeightAveraging, overfit_batches or "
        "limit_val_batches 0",
    ),
    Rule(
        ["training.patience"],
        lambda recipe, _: (
            _keeps_last_weights(recipe) or has_callback(recipe.trainer, "EarlyStopping")
        ),
        "with EarlyStopping, StochasticWeightAveraging, overfit_batches or limit_val_batches 0",
    ),
    Rule(
        ["training.schedule"],
        lambda recipe, schedule: schedule == "cosine" and is_endless(recipe.trainer),
        "without a limit in trainer.max_epochs or trainer.max_steps",
    ),
    Rule(
        ["preprocess.frame", "preprocess.trim"],
        lambda recipe, is_enabled: is_enabled and recipe.preprocess.lungs,
        "with preprocess.lungs, which needs the whole image",
    ),
    Rule(
        ["preprocess.trim"],
        lambda recipe, is_enabled: is_enabled and recipe.preprocess.frame,
        "with preprocess.frame. Give --preprocess.frame false",
    ),
    Rule(
        ["preprocess.clahe_tiles"],
        lambda recipe, _: not recipe.preprocess.clahe,
        "without preprocess.clahe. Give a clip limit, as in --preprocess.clahe 2",
    ),
    Rule(
        ["precision"],
        _is_precision_ignored,
        "without a frozen backbone. For a network's training, give --trainer.precision",
    ),
    Rule(["size"], _is_size_ignored, "without a feature or network that has a `size` option"),
    Rule(
        ["network.size"],
        lambda recipe, size: recipe.size and size != recipe.size,
        "with `size`, which overrides it. Give --size null",
    ),
    Rule(
        ["match_patients"],
        lambda recipe, value: (
            value is not None and _has_one_source(recipe) and not _may_inherit_patients(recipe)
        ),
        "with one source, since it compares the patient ids of several",
    ),
]


def find_ignore_reason(recipe: "Recipe", name: str, value: Any) -> str | None:
    """Return why the setting `name` has no effect in `recipe`, or None if it has one."""
    for rule in RULES:
        is_match = any(fnmatchcase(name, pattern) for pattern in rule.patterns)
        if is_match and name not in rule.exceptions and rule.is_ignored(recipe, value):
            return rule.reason
    return None


def flatten_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings by flag name: `{"data": {"root": x}}` becomes `{"data.root": x}`."""
    flattened: dict[str, Any] = {}
    for key, value in settings.items():
        if key in SECTIONS and isinstance(value, Mapping):
            flattened |= {f"{key}.{name}": item for name, item in value.items()}
        else:
            flattened[key] = value
    if isinstance(network := settings.get("network"), Mapping) and "size" in network:
        flattened["network.size"] = network["size"]
    return flattened
