"""Scores from the user's own functions, which are called as scikit-learn's metrics are."""

import inspect
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xrayfuse.errors import XrayfuseError, prefix_errors
from xrayfuse.references import get_display_name, get_object, is_object_name
from xrayfuse.stats.bootstrap import bootstrap_score
from xrayfuse.stats.intervals import Score
from xrayfuse.tasks.base import Predictions, Task

# A function whose second parameter has such a name gets decisions. Others get probabilities.
DECISION_PARAMETERS = ("y_pred", "y2", "labels_pred")

type Metric = Callable[[np.ndarray, np.ndarray], Any]


def find_metrics(names: Sequence[str]) -> dict[str, Metric]:
    """Return the functions by their titles."""
    metrics: dict[str, Metric] = {}
    for name in names:
        if is_object_name(name):
            title, function = get_display_name(name), get_object(name)
        else:
            title, function = name.replace(":", ".").rpartition(".")[2], _import_metric(name)
        if not callable(function):
            raise XrayfuseError(f"the metric {title} is not a function")
        metrics[f"{title} {len(metrics) + 1}" if title in metrics else title] = function
    return metrics


def compute_custom_metrics(
    names: Sequence[str], task: Task, predictions: Predictions
) -> dict[str, Score]:
    """Compute each metric with a 95% interval, from a bootstrap of whole groups."""
    scores: dict[str, Score] = {}
    for title, function in find_metrics(names).items():
        truth, decisions, outputs = task.metrics.get_metric_arguments(predictions)
        predicted = decisions if _takes_decisions(function) else outputs
        scores[title] = _score_metric(title, function, truth, predicted, predictions.groups)
    return scores


def _score_metric(
    title: str, function: Metric, truth: np.ndarray, predicted: np.ndarray, groups: np.ndarray
) -> Score:
    with prefix_errors(f"the metric {title} failed", Exception):  # The function is the user's.
        value = float(function(truth, predicted))
    return bootstrap_score(value, lambda rows: function(truth[rows], predicted[rows]), groups)


def _import_metric(name: str) -> Any:
    message = f"cannot import the metric '{name}'"
    with prefix_errors(message, ImportError, AttributeError, ValueError):
        return pkgutil.resolve_name(name)


def _takes_decisions(function: Metric) -> bool:
    first_parameters = list(inspect.signature(function).parameters)[:2]
    return any(name in DECISION_PARAMETERS for name in first_parameters)
