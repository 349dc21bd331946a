"""Short names for features, networks, selectors and heads. Nothing is imported until it is used."""

import inspect
import json
import math
import pkgutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from typing import Any, Literal

from xrayfuse.errors import XrayfuseError, make_unknown_name_error
from xrayfuse.options import (
    format_one_line,
    get_defaults,
    parse_infinities,
    reject_unknown_options,
    require_serializable,
    validate_options,
)
from xrayfuse.references import (
    OBJECT_PREFIX,
    Reference,
    get_display_name,
    get_object,
    is_object_name,
)

Kind = Literal["feature", "network", "selector", "head"]

# A name, or {"name": ..., option: value, ...}.
Part = str | dict[str, Any]

RUN_PREFIX = "run:"
# The keys that `run:RUN` expands to. See model/source_runs.py.
SOURCE_KEYS = ("source_run", "source_model", "source_fold")
# Keys of a part that the pipeline reads, and that are no arguments of its class.
PIPELINE_KEYS = ("name", "select", "fusion_weight", "test_time_views", "tune", *SOURCE_KEYS)
UNUSED_KEYS: dict[Kind, list[str]] = {
    "feature": ["test_time_views", "tune"],
    "network": ["tune"],
    "selector": ["select", "fusion_weight", "test_time_views", "tune", "source_run"],
    "head": ["select", "fusion_weight", "test_time_views", "source_run"],
}
# Built-in options that accept infinity. An SVM's solver would not converge with an infinite C.
MAY_BE_INFINITE = {("softmax", "C")}
MODULE_KINDS = ("feature", "network")
HUB_PREFIXES = ("hf-hub:", "hf:", "xrv:")
BACKBONE = "xrayfuse.networks.backbone:Backbone"


@dataclass(frozen=True)
class Entry:
    target: str
    summary: str = ""
    preset: Mapping[str, Any] = field(default_factory=dict)


def _make_entry(target: str, summary: str, **preset: Any) -> Entry:
    return Entry(f"xrayfuse.{target}", summary, preset)


def _make_cnn_entry(summary: str, **preset: Any) -> Entry:
    """The papers' networks flatten their last map and have no batch norm unless they say so."""
    defaults = {"batch_norm": False, "global_pooling": "flatten"}
    return _make_entry("networks.cnn:CNN", summary, **defaults | preset)


BUILT_IN: dict[Kind, dict[str, Entry]] = {
    "feature": {
        "lbp": _make_entry("features.lbp:LBP", "Local binary pattern histograms by region"),
        "hog": _make_entry("features.hog:HOG", "Histograms of oriented gradients"),
        "gabor": _make_entry("features.gabor:Gabor", "Magnitudes of a Gabor filter bank"),
        "gabor-map": _make_entry(
            "features.gabor_map:GaborMap", "Gabor responses reduced to one map"
        ),
        "scattering": _make_entry(
            "features.scattering:Scattering", "Gabor magnitudes of two orders, averaged by region"
        ),
        "glcm": _make_entry(
            "features.glcm:Haralick", "Haralick properties of co-occurrence matrices"
        ),
        "statistics": _make_entry(
            "features.statistics:Statistics",
            "14 statistics of the image and its FFT, wavelet, GLCM, GLDM and LBP maps",
        ),
        "sift": _make_entry("features.descriptors:DenseSIFT", "Dense SIFT, averaged by region"),
        "mkd": _make_entry(
            "features.descriptors:MKD", "Multiple-kernel descriptors, averaged by region"
        ),
        "surf": _make_entry("features.surf:SURF", "Descriptors of the strongest SURF keypoints"),
    },
    "network": {
        "cnn": _make_entry("networks.cnn:CNN", "A small CNN with configurable stages"),
        "attention": _make_entry(
            "networks.attention:AttentionPooling", "Attention over a frozen backbone's patches"
        ),
        "shallow-dense": _make_cnn_entry(
            "Four dense layers", size=64, filters=[], dense=[128, 256, 128, 64]
        ),
        "deep-dense": _make_cnn_entry(
            "Seven dense layers", size=64, filters=[], dense=[512, 512, 256, 256, 128, 128, 64]
        ),
        "shallow-cnn": _make_cnn_entry(
            "Two stages, one dense layer", size=256, filters=[32, 64], dense=[64]
        ),
        "deep-cnn": _make_cnn_entry(
            "Four stages, three dense layers",
            size=256,
            filters=[32, 64, 128, 144],
            dense=[1024, 1024, 256],
        ),
        "light-cnn": _make_cnn_entry(
            "Three stages, 57 dense units", size=512, filters=[64, 128, 256], dense=[57]
        ),
        "texture-cnn": _make_cnn_entry(
            "Three stages with large kernels",
            size=512,
            filters=[20, 30, 40],
            kernels=[10, 8, 5],
            batch_norm=True,
        ),
    },
    "selector": {
        "fisher": _make_entry(
            "fusion.selection:Fisher", "Best Fisher scores, without redundant columns"
        ),
        "entropy": _make_entry(
            "fusion.selection:Entropy", "Columns with the most information gain"
        ),
        "pca": _make_entry("fusion.reduction:PCA", "Principal components"),
        "kernel-pca": _make_entry(
            "fusion.reduction:KernelPCA", "Principal components of an RBF kernel"
        ),
    },
    "head": {
        "svm": _make_entry("heads.svm:SVM", "Support vector machine, RBF kernel"),
        "linear-svm": _make_entry(
            "heads.svm:SVM", "Support vector machine, linear", kernel="linear"
        ),
        "ridge": _make_entry("heads.ridge:Ridge", "Linear least squares; stores no training image"),
        "knn": _make_entry("heads.neighbours:KNN", "k nearest neighbours"),
        "naive-bayes": _make_entry("heads.bayes:NaiveBayes", "Gaussian naive Bayes"),
        "softmax": _make_entry("heads.dense:Softmax", "A linear model, or a network's own output"),
        "nn": _make_entry("heads.dense:MLP", "One small hidden layer", hidden=[16], solver="lbfgs"),
        "mlp": _make_entry("heads.dense:MLP", "Multilayer perceptron"),
        "random-forest": _make_entry("heads.forest:RandomForest", "Random forest"),
        "xgboost": _make_entry("heads.boosters:XGBoost", "Boosted trees"),
        "lightgbm": _make_entry("heads.boosters:LightGBM", "Boosted trees"),
        "catboost": _make_entry("heads.boosters:CatBoost", "Boosted trees (the catboost extra)"),
        "bagging": _make_entry("heads.combiners:Bagging", "Any head, on bootstrap samples"),
        "subspaces": _make_entry(
            "heads.combiners:Subspaces", "Any head, on random sets of columns"
        ),
        "adaboost": _make_entry("heads.combiners:AdaBoost", "Any head, boosted by resampling"),
        "arc-x4": _make_entry("heads.combiners:ArcX4", "Any head, resampled towards its mistakes"),
    },
}


def list_entries(kind: Kind) -> dict[str, Entry]:
    """Return the built-in parts of `kind`, and those of installed plug-ins."""
    plugins = {
        point.name: Entry(point.value, f"Plug-in: {point.value}")
        for point in _scan_entry_points(*sys.path).select(group=f"xrayfuse.{kind}s")
    }
    return BUILT_IN[kind] | {name: plugins[name] for name in plugins if name not in BUILT_IN[kind]}


@cache
def _scan_entry_points(*_search_path: str) -> metadata.EntryPoints:
    """A scan reads every installed package's metadata, so it runs once for each `sys.path`."""
    return metadata.entry_points()


def to_mapping(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"name": part}
    match part:
        case {"name": str()}:
            return dict(part)
        case {"class_path": str(name), **other_keys} if other_keys.keys() <= {"init_args"}:
            if isinstance(arguments := other_keys.get("init_args", {}), dict):
                return {"name": name} | arguments
    raise XrayfuseError(f"{part} has no name: write it as {{name: NAME, option: value}}")


def has_source_run(part: Any) -> bool:
    return isinstance(part, Mapping) and "source_run" in part


def needs_run_expansion(part: Any) -> bool:
    """Whether `part` names a finished run, and still lacks the options of that run's network."""
    name = part.get("name") if isinstance(part, Mapping) else part
    return str(name).startswith(RUN_PREFIX) or (has_source_run(part) and "source_model" not in part)


def get_entry_kind(kind: Kind, part: Mapping[str, Any]) -> Kind:
    """A feature that comes from a run is built as a network."""
    return "network" if "source_model" in part else kind


def resolve_defaults(kind: Kind, part: Part) -> dict[str, Any]:
    """Return `part` with all its defaults. An option that cannot be kept is an error."""
    mapping = to_mapping(part)
    name = mapping["name"]
    _reject_keys(mapping, UNUSED_KEYS[kind], f"a {kind}")
    if not has_source_run(mapping) and (keys := mapping.keys() & SOURCE_KEYS):
        raise XrayfuseError(f"{name}: `{min(keys)}` needs a part that is named {RUN_PREFIX}RUN")
    if is_object_name(name):
        return _resolve_object_defaults(kind, mapping)
    entry = find_entry(get_entry_kind(kind, mapping), name)
    cls = _import_class(kind, entry)
    pipeline = require_serializable(
        {key: mapping[key] for key in PIPELINE_KEYS if key in mapping}, name
    )
    options = require_serializable({**entry.preset, **_get_arguments(mapping)}, name)
    inner: dict[str, Any] = {}
    if kind not in MODULE_KINDS:
        pipeline, options = parse_infinities(pipeline), parse_infinities(options)
        nested_keys = [key for key, value in options.items() if _contains_estimator(key, value)]
        inner = {key: _map_estimators(resolve_defaults, key, options[key]) for key in nested_keys}
    reject_unknown_options(cls, options, name)
    # jsonargparse would build the inner estimators, and the recipe must keep their description.
    outer = {key: value for key, value in options.items() if key not in inner}
    arguments = require_serializable(validate_options(cls, outer, name), name)
    _validate_values(kind, entry, pipeline | arguments)
    return pipeline | get_defaults(cls) | arguments | inner


def build_part(kind: Kind, part: Part) -> Any:
    """Instantiate `part`, and the estimators that its options describe."""
    mapping = to_mapping(part)
    if is_object_name(mapping["name"]):
        return _copy_object(kind, mapping)
    if has_source_run(mapping):
        return pkgutil.resolve_name("xrayfuse.model.source_runs:build_source_network")(mapping)
    entry = find_entry(get_entry_kind(kind, mapping), mapping["name"])
    cls = _import_class(kind, entry)
    options = {**entry.preset, **_get_arguments(mapping)}
    for name, parameter in inspect.signature(cls).parameters.items():
        if isinstance(parameter.default, tuple) and isinstance(options.get(name), list):
            options[name] = tuple(options[name])  # YAML has only lists.
    if kind not in MODULE_KINDS:
        # A combiner builds its `base` itself, once for each member.
        nested_keys = [
            key
            for key, value in options.items()
            if key != "base" and _contains_estimator(key, value)
        ]
        options |= {key: _map_estimators(build_part, key, options[key]) for key in nested_keys}
    try:
        return cls(**options)
    except (TypeError, ValueError) as error:
        raise XrayfuseError(f"{mapping['name']}: {format_one_line(error)}") from error


def is_class_path(name: str) -> bool:
    if name.startswith((*HUB_PREFIXES, OBJECT_PREFIX)):
        return False
    # A timm name may have dots too, but its tag starts in lower case: resnet18.a1_in1k.
    return ":" in name or ("." in name and name.rpartition(".")[2][:1].isupper())


def find_entry(kind: Kind, name: str) -> Entry:
    if name in BUILT_IN[kind]:
        return BUILT_IN[kind][name]
    if is_class_path(name):
        return Entry(name)
    entries = list_entries(kind)
    if name in entries:
        return entries[name]
    backbones: list[str] = []
    if kind in MODULE_KINDS:
        backbones = pkgutil.resolve_name("xrayfuse.networks.encoders:list_architectures")()
        if name.startswith(HUB_PREFIXES) or name.partition(".")[0] in backbones:
            return Entry(BACKBONE, preset={"model": name})
    raise make_unknown_name_error(kind, name, [*entries, *backbones])


def _resolve_object_defaults(kind: Kind, part: dict[str, Any]) -> dict[str, Any]:
    """A caller's instance has its options already. Only a module's input size is left open.

    A stored recipe has only the name, which suffices to compare it with another for `resume`.
    """
    reference, name, base = part["name"], get_display_name(part["name"]), _get_base_class(kind)
    base_class = pkgutil.resolve_name(base)
    if isinstance(reference, Reference) and not isinstance(reference.value, base_class):
        raise XrayfuseError(f"{name} is not a {kind}: it must be an instance of {base}")
    defaults = {"size": None} if kind in MODULE_KINDS else {}
    if unknown_keys := _get_arguments(part).keys() - defaults:
        raise XrayfuseError(f"{name}: set `{min(unknown_keys)}` on the object itself")
    _validate_values(kind, Entry(name), part)
    return defaults | require_serializable(part, name)


def _copy_object(kind: Kind, part: dict[str, Any]) -> Any:
    """An estimator's copy is unfitted, so its earlier training cannot leak into a score."""
    instance = get_object(part["name"])
    try:
        if kind in MODULE_KINDS:
            adapt_module = pkgutil.resolve_name("xrayfuse.networks.custom_modules:adapt_module")
            return adapt_module(instance, part.get("size"))
        return pkgutil.resolve_name("sklearn.base:clone")(instance)
    except (TypeError, ValueError, RuntimeError) as error:
        raise XrayfuseError(
            f"{get_display_name(part['name'])}: {format_one_line(error)}"
        ) from error


def _get_base_class(kind: Kind) -> str:
    return "torch.nn.Module" if kind in MODULE_KINDS else "sklearn.base.BaseEstimator"


def _get_arguments(part: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in part.items() if key not in PIPELINE_KEYS}


def _reject_keys(part: Mapping[str, Any], keys: list[str], owner: str) -> None:
    for key in keys:
        if part.get(key):
            raise XrayfuseError(f"{part['name']}: {owner} has no `{key}`")


def _validate_values(kind: Kind, entry: Entry, part: dict[str, Any]) -> None:
    name = part["name"]
    weight = part.get("fusion_weight", 1)
    if not (isinstance(weight, int | float) and 0 < weight < math.inf):
        raise XrayfuseError(f"{name}: fusion_weight must be a positive number, got {weight!r}")
    grid = part["tune"] if isinstance(part.get("tune"), dict) else {}
    for key, value in [*_get_arguments(part).items(), *grid.items()]:
        values = value if isinstance(value, list) else [value]
        is_infinite = math.inf in values or -math.inf in values
        takes_infinity = not entry.target.startswith("xrayfuse.") or (name, key) in MAY_BE_INFINITE
        if is_infinite and not takes_infinity:
            raise XrayfuseError(f"{name}: {key} must be a finite number, got {value}")
        if kind in MODULE_KINDS and json.loads(json.dumps(value)) != value:
            raise XrayfuseError(f"{name}: a saved model can hold only text as the keys of {key}")
    if any(_contains_estimator(key, values) for key, values in grid.items() if key != "base"):
        raise XrayfuseError(f"{name}: `tune` takes no estimators; rank them with `compare`")


def _is_estimator(key: str, value: Any) -> bool:
    if isinstance(value, dict):
        return "name" in value or "class_path" in value
    return isinstance(value, str) and key.endswith("estimator")


def _contains_estimator(key: str, value: Any) -> bool:
    """Whether an option describes an estimator, alone or in lists such as a pipeline's steps."""
    if isinstance(value, list | tuple):
        return any(_contains_estimator("", item) for item in value)
    return _is_estimator(key, value)


def _map_estimators(function: Callable[[Kind, Part], Any], key: str, value: Any) -> Any:
    """Apply `function` to each estimator in the option `value`."""
    if isinstance(value, list | tuple):
        return [_map_estimators(function, "", item) for item in value]
    if not _is_estimator(key, value):
        return value
    part = to_mapping(value)
    _reject_keys(part, ["select", "tune"], "an estimator inside another")
    return function("selector" if part["name"] in list_entries("selector") else "head", part)


def _import_class(kind: Kind, entry: Entry) -> type:
    base = _get_base_class(kind)
    try:
        cls = pkgutil.resolve_name(entry.target)
    except (ImportError, AttributeError, ValueError) as error:
        raise XrayfuseError(f"cannot import the {kind} '{entry.target}': {error}") from error
    if not (isinstance(cls, type) and issubclass(cls, pkgutil.resolve_name(base))):
        raise XrayfuseError(f"'{entry.target}' is not a {kind}: it must be a subclass of {base}")
    return cls
