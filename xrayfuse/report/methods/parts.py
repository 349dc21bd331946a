"""Describe a recipe's parts and their options in prose."""

from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from xrayfuse.options import format_one_line
from xrayfuse.references import get_display_name, is_object_name
from xrayfuse.registry import PIPELINE_KEYS, to_mapping
from xrayfuse.report.formatting import format_list

Results = Mapping[str, Any]
# Parts that are not listed are described by their registered name.
PART_TITLES = {
    "lbp": "local binary pattern histograms",
    "hog": "histograms of oriented gradients",
    "gabor": "Gabor filter magnitudes",
    "gabor-map": "a Gabor response map",
    "scattering": "wavelet scattering coefficients",
    "glcm": "Haralick properties",
    "statistics": "statistics of the image and its transforms",
    "sift": "dense SIFT descriptors",
    "mkd": "multiple-kernel descriptors",
    "attention": "attention pooling on a frozen backbone",
    "surf": "SURF descriptors",
    "cnn": "a convolutional network",
    "fisher": "Fisher score selection",
    "entropy": "entropy-based selection",
    "pca": "principal component analysis",
    "kernel-pca": "kernel principal component analysis",
    **dict.fromkeys(("svm", "linear-svm"), "a support vector machine"),
    **dict.fromkeys(("nn", "mlp"), "a multilayer perceptron"),
    "knn": "k nearest neighbours",
    "naive-bayes": "Gaussian naive Bayes",
    "softmax": "a linear model with an L2 penalty",
    "ridge": "ridge regression",
    "random-forest": "a random forest",
    "xgboost": "XGBoost",
    "lightgbm": "LightGBM",
    "catboost": "CatBoost",
    "subspaces": "a random-subspace ensemble",
    "adaboost": "AdaBoost",
}


def describe_part(part: Any) -> str:
    """Return a part's title and options, such as `a random forest (trees 300)`."""
    part = to_mapping(part)
    if is_object_name(name := part["name"]):
        value = getattr(name, "value", None)
        description = format_one_line(value) if hasattr(value, "fit") else get_display_name(name)
        part["name"] = f"our own {description}"
    if "weights" in part:
        part["weights"] = PurePath(str(part["weights"])).name
    if run := part.get("source_run"):
        fold = f"fold {part['source_fold']} of " if "source_fold" in part else ""
        run_name = PurePath(run.removesuffix("/model")).name
        part["weights"] = f"from {fold}the xrayfuse run {run_name} with id {part['source_model']}"
    if "model" in part:
        part["size"] = part.get("size") or "as published"
    options = [
        f"{key.replace('_', ' ')} {format_value(value)}".removesuffix(" True")
        for key, value in part.items()
        if key not in (*PIPELINE_KEYS, "architecture", "random_state")
        and value != part["name"]
        and value is not False
        and value not in (None, [], {})
    ]
    title = PART_TITLES.get(part["name"], part["name"])
    return f"{title} ({', '.join(options)})" if options else title


def describe_parts(parts: Iterable[Any]) -> str:
    return format_list(map(describe_part, parts))


def format_value(value: Any) -> str:
    if isinstance(value, Mapping) and "name" in value:
        return describe_part(value)
    if isinstance(value, list | tuple):
        return "/".join(map(format_value, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def format_range(numbers: Iterable[int]) -> str:
    """Format the minimum and maximum of `numbers`, or one number if they are equal."""
    low, *others = sorted(set(numbers))
    return f"{low:,} to {others[-1]:,}" if others else f"{low:,}"
