"""Migrates the `model.json` of an earlier format. The other model files need no migration."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from xrayfuse.networks.origin import read_saved_origins
from xrayfuse.preprocess.options import PreprocessOptions, UnroundedClaheOptions
from xrayfuse.tasks.multiclass import Multiclass


def migrate_index(index: dict[str, Any], model_directory: Path) -> dict[str, Any]:
    """Format 1 only lacks `trim` and `scattering`, so it is read as format 2."""
    index = _migrate_format_2(index) if index["format"] <= 2 else index
    return _migrate_format_3(index, model_directory) if index["format"] <= 3 else index


def read_preprocess_options(index: dict[str, Any]) -> PreprocessOptions:
    options = dict(index["preprocess"])
    is_unrounded = options.pop("clahe_bits", 8) == 16 and options["clahe"]
    return (UnroundedClaheOptions if is_unrounded else PreprocessOptions)(**options)


def _migrate_format_3(index: dict[str, Any], model_directory: Path) -> dict[str, Any]:
    fitted = index["fitted"]["mapping"]
    steps = {"predictor": fitted["predictor"], "outlier_detector": fitted["image_check"]}
    origins = read_saved_origins(index, model_directory)
    blocks = [
        {"precision": "float32", "origin": origin.describe()} | block
        for block, origin in zip(index["blocks"], origins, strict=True)
    ]
    return index | {"fitted": {"mapping": steps}, "blocks": blocks}


def _migrate_format_2(index: dict[str, Any]) -> dict[str, Any]:
    classes, threshold, fitted = index["classes"], index["threshold"], index["fitted"]["mapping"]
    positive = classes[threshold["positive"]] if threshold else index["label_rules"]["positive"]
    task = Multiclass.from_classes(classes, str(positive).strip() if positive is not None else None)
    task = task.with_goal(threshold and threshold["goal"])
    steps = {
        "predictor": fitted["classifier"] | {"class": "Predictor"},
        "image_check": fitted["novelty"],
    }
    return index | {
        "task": {"kind": task.kind, **asdict(task)},
        "thresholds": {task.positive: threshold["probability"]} if threshold else {},
        "preprocess": index["preprocess"] | {"contrast": "minmax", "clahe_bits": 16},
        "fitted": {"mapping": steps},
    }
