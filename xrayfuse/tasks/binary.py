"""One-vs-rest metrics, which multiclass and multilabel tasks share."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from xrayfuse.stats.intervals import Estimate, Score, estimate_macro_average, estimate_proportion
from xrayfuse.stats.losses import estimate_calibration_slope, estimate_mean_loss
from xrayfuse.stats.ranking import (
    estimate_auroc,
    estimate_average_precision,
    estimate_specificity_at_sensitivity,
)

FIXED_SENSITIVITY = 0.9
# A label is suspect if its predicted probability is below this fraction of its prevalence.
SUSPECT_LABEL_RATIO = 0.3
SUMMARY_MEASURES = ("recall", "specificity", "auroc")
MEASURES = (
    *("precision", "recall", "specificity", "f1", "npv", "auroc", "average_precision"),
    *("specificity_at_90_sensitivity", "brier", "calibration_slope"),
)

Estimates = dict[str, Estimate]


def compute_one_vs_rest(
    truth: np.ndarray,
    probabilities: np.ndarray,
    is_predicted: np.ndarray,
    groups: np.ndarray,
    measures: Iterable[str],
    ranking: np.ndarray,
) -> Estimates:
    """Estimate each of `measures`, ignoring the images whose `truth` is NaN."""
    is_case, is_control, is_known = truth == 1, truth == 0, ~np.isnan(truth)
    is_correct = is_case == is_predicted
    formulas: dict[str, Callable[[], Estimate]] = {
        "precision": lambda: estimate_proportion(is_correct, groups, is_predicted & is_known),
        "recall": lambda: estimate_proportion(is_correct, groups, is_case),
        "specificity": lambda: estimate_proportion(is_correct, groups, is_control),
        "npv": lambda: estimate_proportion(is_correct, groups, ~is_predicted & is_known),
        # F1 is a monotonic function of the Jaccard index, which is a proportion.
        "f1": lambda: estimate_proportion(
            is_correct, groups, (is_case | is_predicted) & is_known
        ).apply_monotonic(lambda jaccard: 2 * jaccard / (1 + jaccard)),
        "auroc": lambda: estimate_auroc(truth, ranking, groups),
        "average_precision": lambda: estimate_average_precision(truth, ranking, groups),
        "specificity_at_90_sensitivity": lambda: estimate_specificity_at_sensitivity(
            FIXED_SENSITIVITY, truth, ranking, groups
        ),
        "brier": lambda: estimate_mean_loss(np.square(probabilities - truth), groups, max_loss=1),
        "calibration_slope": lambda: estimate_calibration_slope(truth, probabilities, groups),
    }
    return {measure: formulas[measure]() for measure in measures}


def compute_macro_average(
    columns: Iterable[Estimates], measure: str, groups: np.ndarray
) -> Estimate:
    """A class that occurs but is never predicted has a precision of 0, as in scikit-learn."""
    zero = Estimate(0, 0, 1, np.zeros(len(groups)))
    estimates = [column[measure] for column in columns]
    if measure == "precision":
        estimates = [estimate if estimate.is_defined else zero for estimate in estimates]
    return estimate_macro_average(estimates, groups)


def to_scores(estimates: Mapping[str, Estimate]) -> dict[str, Score]:
    return {name: estimate.score for name, estimate in estimates.items()}


def get_operating_point(estimates: Estimates) -> dict[str, Score]:
    """Return the scores at the threshold, under their clinical names."""
    aliases = {"sensitivity": "recall", "ppv": "precision"}
    keys = ("sensitivity", "specificity", "ppv", "npv")
    return {key: estimates[aliases.get(key, key)].score for key in keys}


def is_label_improbable(probabilities: np.ndarray, is_labelled: np.ndarray) -> np.ndarray:
    return is_labelled & (probabilities < SUSPECT_LABEL_RATIO * is_labelled.mean(axis=0))


def summarize_thresholds(thresholds: np.ndarray) -> dict[str, float | None]:
    """Return the median and the range of the folds' thresholds."""
    known = thresholds[~np.isnan(thresholds)]
    levels = {"threshold": 0.5, "threshold_low": 0, "threshold_high": 1}
    return {key: float(np.quantile(known, q)) if len(known) else None for key, q in levels.items()}
