"""Detects target leakage: a covariate that copies the label, or nearly does."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.tree import DecisionTreeRegressor

from xrayfuse.evaluation.checks import Check, build_check
from xrayfuse.fusion.covariates import CovariateEncoder
from xrayfuse.tasks.base import Task

FOLD_COUNT = 5
# With fewer groups on either side of a class or finding, a high AUROC can be chance.
MIN_GROUPS = 5
# For each skill score, its function and the value from which a covariate counts as a leak. A copy
# of a binary label with a tenth of its cells flipped has an expected AUROC of 0.9.
SCORERS = {"auroc": (roc_auc_score, 0.85), "r2": (r2_score, 0.75)}


def check_covariate_leaks(
    encoder: CovariateEncoder,
    covariates: pd.DataFrame,
    task: Task,
    targets: np.ndarray,
    groups: np.ndarray,
) -> Check:
    """Predict each target from each covariate alone. `leaks` has each covariate's best target."""
    known_rows = {}
    for index in map(task.names.index, task.metrics.auroc_names or task.names):
        rows = ~np.isnan(targets[:, index])
        if _has_enough_groups(task, targets[rows, index], groups[rows]):
            known_rows[index] = rows
    if not known_rows:
        return build_check(None, "there are too few patients or distinct images", leaks=[])
    compute_score, threshold = SCORERS[task.skill_score]
    leaks: list[dict[str, Any]] = []
    for name, encoding in encoder.encodings.items():
        X = CovariateEncoder({name: encoding}).transform(covariates)
        scores = {}
        for index, rows in known_rows.items():
            y = targets[rows, index]
            scores[task.names[index]] = compute_score(y, _predict_target(X[rows], y, groups[rows]))
        if scores[target := max(scores, key=scores.__getitem__)] >= threshold:
            leaks.append({"covariate": name, "target": target, "score": float(scores[target])})
    return build_check(len(leaks), leaks=leaks)


def _has_enough_groups(task: Task, y: np.ndarray, groups: np.ndarray) -> bool:
    class_groups = (
        [groups] if task.target_type == "continuous" else [groups[y == 0], groups[y == 1]]
    )
    return all(len(np.unique(subset)) >= MIN_GROUPS for subset in class_groups)


def _predict_target(X: np.ndarray, y: np.ndarray, groups: np.ndarray) -> np.ndarray:
    tree = DecisionTreeRegressor(max_leaf_nodes=32, min_samples_leaf=3, random_state=0)
    folds = GroupKFold(FOLD_COUNT, shuffle=True, random_state=0)
    return cross_val_predict(tree, X, y, groups=groups, cv=folds)
