"""The recipe: every choice that makes a model. The command line's options are its fields."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

import yaml

from xrayfuse import registry
from xrayfuse.data.augment_options import IMAGE_OPTIONS, AugmentOptions
from xrayfuse.data.options import DataOptions
from xrayfuse.data.sources import Source, SourceEntry, build_sources
from xrayfuse.errors import XrayfuseError
from xrayfuse.model.applicability import find_ignore_reason, flatten_settings
from xrayfuse.networks.options import (
    TrainingOptions,
    is_pretrained_backbone,
    needs_low_rate,
    set_default_max_epochs,
)
from xrayfuse.options import serialize_options, validate_options
from xrayfuse.preprocess.options import PreprocessOptions
from xrayfuse.references import Reference
from xrayfuse.registry import Part

NONE = "none"


class _Dumper(yaml.SafeDumper):
    """Writes a reference as its name."""


_Dumper.add_multi_representer(Reference, _Dumper.represent_str)


@dataclass
class Recipe:
    """Settings, which a recipe file can also hold.

    Args:
        source: A folder with one subfolder for each class, or a table with the columns path and
            label.
        sources: Several sources, each a path or {path: PATH, name: NAME, data: {option: value}}.
        task: multiclass, multilabel or regression. By default, it is multilabel if the labels list
            findings, and multiclass otherwise.
        covariates: Table columns to add to the image features, such as age,sex.
        features: Handcrafted features and frozen backbones, such as lbp,hog,resnet18, or none.
            `xrayfuse list` shows the names, and run:RUN is a finished run's network. To set
            options, give a list, as in '[{name: lbp, radius: 2}]'.
        network: A network to train, whose embedding is added to the features: cnn, attention,
            any timm name, or run:RUN. Set its options with --network.OPTION.
        select: A feature selector, such as fisher or pca, or a list of them. Set its options with
            --select.OPTION.
        head: The classifier or regressor. Set its options with --head.OPTION.
        size: Resize images to this many pixels a side, instead of each part's own input size.
        precision: With mixed, frozen backbones compute in 16 bits on hardware that is
            faster at that. With float32, they never do.
        folds: Score by cross-validation, then train the saved model on all folds. Give the number
            of folds, or a column such as site to hold out each of its values in turn. By default,
            the data's test split is scored, or else 20% of the images.
        repeats: Repeat the scoring with this many seeds, and report the spread.
        test: A separate test set, as a path or as {path: PATH, data: {option: value}}; or a text
            file that names the data's test images, one on each line.
        match_patients: Whether the same patient id in two sources means the same person. By
            default, xrayfuse infers this from the data, and asks if it cannot.
        threshold: Choose the decision threshold to meet a goal, such as sensitivity=0.95 or
            specificity=0.9.
        by: Report scores for the subgroups in these columns, such as sex,view. To choose a numeric
            column's bands, write age=18/40/65.
        metrics: Extra scores to report, as functions such as sklearn.metrics.matthews_corrcoef.
        seed: The random seed for splits, initial weights and augmentation. By default, 0.
        skip_unreadable: Leave out missing and unreadable files, instead of stopping.
        trainer: Any argument of Lightning's Trainer, as in --trainer.max_epochs 5 or
            --trainer.devices 2.
    """

    source: str | None = None
    sources: list[SourceEntry] = field(default_factory=list)
    task: str | None = None
    covariates: list[str] | str = field(default_factory=list)
    features: list[Part] | str = field(default_factory=list)
    network: Part | None = None
    select: Part | list[Part] = field(default_factory=list)
    head: Part = "svm"
    size: int | None = None
    precision: Literal["mixed", "float32"] = "mixed"
    folds: int | str | None = None
    repeats: int = 1
    test: dict[str, Any] | str | None = None
    match_patients: bool | None = None
    threshold: str | None = None
    by: list[str] | str = field(default_factory=list)
    metrics: list[str] | str = field(default_factory=list)
    seed: int = 0
    skip_unreadable: bool = False
    trainer: dict[str, Any] = field(default_factory=dict)
    data: DataOptions = field(default_factory=DataOptions)
    preprocess: PreprocessOptions = field(default_factory=PreprocessOptions)
    augment: AugmentOptions = field(default_factory=AugmentOptions)
    training: TrainingOptions = field(default_factory=TrainingOptions)

    def __post_init__(self) -> None:
        if isinstance(self.folds, str) and self.folds.removeprefix("-").isdecimal():
            self.folds = int(self.folds)
        if self.repeats < 1:
            raise XrayfuseError(f"--repeats must be at least 1, not {self.repeats}")
        if isinstance(self.folds, int) and self.folds < 2:
            raise XrayfuseError(f"--folds must be at least 2, not {self.folds}")
        if self.folds and self.test:
            raise XrayfuseError("give --folds or --test, not both")
        if self.size is not None and self.size < 8:
            raise XrayfuseError(f"--size must be at least 8, not {self.size}")
        if not 0 <= self.seed < 2**31:
            raise XrayfuseError(f"--seed must be from 0 to {2**31 - 1}, not {self.seed}")

    @classmethod
    def from_settings(cls, *layers: Mapping[str, Any]) -> Self:
        """Build a recipe in which each layer of settings overrides those before it."""
        settings = merge_settings(*layers)
        parts = to_list(settings.get("features")) + to_list(settings.get("network"))
        if any(map(registry.needs_run_expansion, parts)):
            from xrayfuse.model.source_runs import expand_source_runs  # It imports torch.

            settings = expand_source_runs(layers)
        # These may hold class paths or objects, which only their own builders may touch.
        verbatim = {key: settings.pop(key) for key in _VERBATIM_SETTINGS if key in settings}
        if not isinstance(verbatim.get("trainer", {}), dict):
            raise XrayfuseError("trainer must hold options, as in --trainer.devices 2")
        return cls(**validate_options(cls, settings, "recipe"), **verbatim)

    def resolve_defaults(self) -> Self:
        """Return a copy with every part validated, and every setting at its effective value."""

        def resolve_part(kind: registry.Kind, part: Part) -> dict[str, Any]:
            resolved = registry.resolve_defaults(kind, part)
            if self.size and "size" in resolved and kind in ("feature", "network"):
                resolved["size"] = self.size
            if "select" in resolved:
                resolved["select"] = [
                    resolve_part("selector", selector) for selector in to_list(resolved["select"])
                ]
            if kind == "head" and "base" in resolved:
                resolved["base"] = resolve_part("head", resolved["base"])
            return resolved

        if self.network and "name" not in self.network and not isinstance(self.network, str):
            raise XrayfuseError("network options are given, but no --network")
        recipe = self._reset_ignored_settings()
        network = resolve_part("network", self.network) if self.network else None
        training = recipe.training
        if network:
            training = replace(training, start="fitted" if recipe.starts_fitted else "random")
            training = training.resolve_defaults(needs_low_rate(network), recipe.trainer)
        return replace(
            recipe,
            features=[resolve_part("feature", part) for part in self.features],
            network=network,
            select=[resolve_part("selector", part) for part in to_list(self.select)],
            head=resolve_part("head", self.head),
            trainer=set_default_max_epochs(recipe.trainer) if self.network else recipe.trainer,
            training=training,
            augment=replace(recipe.augment, enabled=self.augments_images if self.network else None),
        )

    def _reset_ignored_settings(self) -> Self:
        """An override such as `network: none` leaves settings of the base recipe without effect."""
        defaults, settings = type(self)(), {**vars(self), "trainer": dict(self.trainer)}
        for name, value in flatten_settings(self.as_dict() | {"network": None}).items():
            if not find_ignore_reason(self, name, value):
                continue
            section, _, option = name.rpartition(".")
            if section == "trainer":
                del settings[section][option]
            elif section:
                default = getattr(getattr(defaults, section), option)
                settings[section] = replace(settings[section], **{option: default})
            else:
                settings[option] = getattr(defaults, option)
        return replace(self, **settings)

    def build_sources(self) -> list[Source]:
        entries = self.sources or ([self.source] if self.source else [])
        return build_sources(entries, self.test, self.data, self.match_patients)

    @property
    def is_network_alone(self) -> bool:
        """Whether the recipe is plain deep learning, with the network's own output."""
        if not self.network or self.features or self.select or self.covariates:
            return False
        is_plain = self.head in ("softmax", {"name": "softmax"}, {"name": "softmax", "C": None})
        has_selector = registry.to_mapping(self.network).get("select")
        return is_plain and not has_selector and self.training.start != "fitted"

    @property
    def starts_fitted(self) -> bool:
        """Whether the network's training starts from a linear head on its frozen features."""
        if not self.network or self.is_network_alone:
            return False
        if self.training.start:
            return self.training.start == "fitted"
        network = registry.resolve_defaults("network", self.network)
        has_new_layers = network.get("dense") and not registry.has_source_run(network)
        return is_pretrained_backbone(network) and not has_new_layers

    @property
    def caches_prefix(self) -> bool:
        """Whether the network's frozen backbone sees each image once, and so without changes."""
        has_one_view = registry.to_mapping(self.network or NONE).get("test_time_views", 1) == 1
        return self.has_attention_network and has_one_view and not self.augments_images

    @property
    def has_attention_network(self) -> bool:
        return bool(self.network and registry.to_mapping(self.network)["name"] == "attention")

    @property
    def augments_images(self) -> bool:
        """Whether the network's training images are augmented."""
        if self.augment.enabled is not None:
            return self.augment.enabled
        return not self.has_attention_network or self.augment.differs_from_default

    def as_dict(self) -> dict[str, Any]:
        return serialize_options(asdict(replace(self, trainer=serialize_options(self.trainer))))

    def to_yaml(self) -> str:
        return yaml.dump(self.as_dict(), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


_VERBATIM_SETTINGS = ("features", "network", "select", "head", "trainer")


def to_list(value: Any) -> list[Any]:
    """Convert a list, one item, `a,b` or `none` to a list."""
    if isinstance(value, str) and not isinstance(value, Reference):
        value = [name.strip() for name in value.split(",") if name.strip()]
    items = list(value) if isinstance(value, list | tuple) else [value]
    return [item for item in items if item not in (None, NONE, {"name": NONE})]


def merge_settings(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Sections merge, and so do a part's options, unless the later layer names another part."""
    merged: dict[str, Any] = {}
    for layer in layers:
        data = to_setting(layer.get("data"))
        if isinstance(data, dict) and data.get("where"):
            for key in merged.keys() & {"sources", "test"}:
                merged[key] = _add_filter(merged[key], data["where"])
        for key, value in layer.items():
            value, previous = to_setting(value), merged.get(key)
            if isinstance(value, dict):
                value = _complete_section(
                    key, value, previous if isinstance(previous, dict) else {}
                )
            if key in ("source", "sources") and value:  # Either replaces both.
                entries = value if isinstance(value, list) else [value]
                is_one_path = len(entries) == 1 and isinstance(entries[0], str)
                merged |= {"source": None, "sources": []}
                key, value = ("source", entries[0]) if is_one_path else ("sources", entries)
            elif key in ("features", "by", "covariates", "metrics"):
                value = to_list(value)
            elif key in ("network", "head", "select"):
                value = _merge_part(key, previous, value)
            elif key == "data" and isinstance(value, str):
                key, merged["sources"] = "source", []
            elif isinstance(value, dict) and isinstance(previous, dict) and key != "test":
                value = previous | value
            merged[key] = value
    return merged


def _complete_section(key: str, options: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    """Add what a layer's `options` imply for the section `key`, given the earlier layers."""
    if key == "augment" and any(options.get(name) for name in IMAGE_OPTIONS):
        return {"enabled": True} | options
    if key == "data" and options.get("where") and base.get("where"):
        return options | {"where": _merge_filters(base["where"], options["where"])}
    return options


def _add_filter(sources: Any, where: Any) -> Any:
    """Add `where` to each source that has its own, which replaces the shared one."""
    match sources:
        case list():
            return [_add_filter(source, where) for source in sources]
        case {"data": {"where": source_filter} as data}:
            return sources | {"data": data | {"where": _merge_filters(source_filter, where)}}
    return sources


def _merge_filters(base: Any, override: Any) -> Any:
    """Both filters hold, except that `override` replaces the values to keep for its columns."""
    from xrayfuse.matching import parse_rules  # It imports pandas, which --help must not.

    if not all(isinstance(rules, str | list | dict) for rules in (base, override)):
        return override  # The recipe's type check reports it.
    merged, added = parse_rules(base), parse_rules(override)
    for column, patterns in added.items():
        excluded = merged.get(column, []) if column.endswith("!") else []
        merged[column] = list(dict.fromkeys(excluded + patterns))
    return override if merged == added else merged


def _merge_part(key: str, previous: Any, value: Any) -> Any:
    previous_parts = [
        {"name": part} if isinstance(part, str) else part for part in to_list(previous)
    ]
    if isinstance(value, dict) and set(value) == {"name"}:
        value = value["name"]
    parts = [{"name": part} if isinstance(part, str) else part for part in to_list(value)]
    if not all(isinstance(part, dict) for part in parts) or (key != "select" and len(parts) > 1):
        raise XrayfuseError(f"{key} must be one name, or {{name: NAME, option: value}}: {value}")
    if len(parts) == len(previous_parts) == 1:
        is_same_part = parts[0].get("name") in (None, previous_parts[0].get("name"))
        parts = [previous_parts[0] | parts[0]] if is_same_part else parts
    if key == "head":
        return ({"name": Recipe.head} | parts[0]) if parts else NONE
    return parts if key == "select" else next(iter(parts), None)


def to_setting(value: Any) -> Any:
    """Convert a Python caller's paths and option objects to text and mappings."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, AugmentOptions):  # Without `enabled`, its amounts imply it.
        return {name: item for name, item in asdict(value).items() if item is not None}
    if isinstance(value, DataOptions | PreprocessOptions | TrainingOptions):
        return asdict(value)
    if isinstance(value, Mapping):
        return {key: to_setting(item) for key, item in value.items()}
    return [to_setting(item) for item in value] if isinstance(value, list | tuple) else value
