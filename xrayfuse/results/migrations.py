"""Migrate results of formats 1 and 2, which were multiclass only and stored fewer values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from xrayfuse.stats.intervals import Estimate
from xrayfuse.tasks.binary import summarize_thresholds

# Scores that these formats did not record for each patient, subgroup and control.
PATIENT_SCORES = ("specificity_at_90_sensitivity", "brier", "calibration_slope")
SUBGROUP_SCORES = ("sensitivity", "specificity")
CONTROL_SCORES = ("auroc",)


def migrate_metrics(recorded: Mapping[str, Any], recomputed: Mapping[str, Any]) -> dict[str, Any]:
    """Keep every `recorded` score and interval, and add the others from `recomputed`."""
    metrics = _merge_recursively(recomputed, recorded)
    if patients := metrics.get("per_patient"):
        metrics["per_patient"] = _add_undefined(patients, PATIENT_SCORES)
    if positive := metrics["positive"]:  # The recorded value is the mean over both classes.
        for scores in filter(None, (metrics, metrics.get("per_patient"))):
            scores["average_precision"] = scores["per_class"][positive]["average_precision"]
    if point := metrics.get("operating_point"):  # An evaluation did not record its threshold.
        thresholds = [fit["threshold"] for fit in metrics.get("fits", [])]
        metrics["operating_point"] = point | summarize_thresholds(np.array(thresholds, float))
    for column, rows in metrics.get("subgroups", {}).items():
        metrics["subgroups"][column] = [_add_undefined(row, SUBGROUP_SCORES) for row in rows]
    for name, control in metrics.get("controls", {}).items():
        metrics["controls"][name] = _add_undefined(control, CONTROL_SCORES)
    data = metrics["data"]
    data["images_without_patient"] = 0 if data.get("patients") else data.get("images", 0)
    return metrics | {"recorded_verdict": metrics.get("verdict")}


def add_threshold_column(predictions: pd.DataFrame, positive: str) -> pd.DataFrame:
    """Give each row a threshold that reproduces its recorded `prediction`."""
    is_positive = predictions["prediction"] == positive
    return predictions.assign(threshold=np.where(is_positive, 0, np.inf))


def assume_correlated_groups(values: np.ndarray, group_count: int) -> np.ndarray:
    """Group the images with the most similar `values`, which widens intervals the most.

    An evaluation recorded how many groups it had, but not which images were in each.
    """
    ranks = np.argsort(np.argsort(values, kind="stable"))
    return ranks * group_count // len(values)


def _merge_recursively(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    return dict(base) | {
        key: _merge_recursively(base.get(key) or {}, value) if isinstance(value, dict) else value
        for key, value in overrides.items()
    }


def _add_undefined(scores: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return dict.fromkeys(names, Estimate().score) | dict(scores)
