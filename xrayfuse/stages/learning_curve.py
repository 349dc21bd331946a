"""The learning curve: the score of the head when it is fitted on fewer of the training groups."""

from dataclasses import replace
from typing import Any

import numpy as np

from xrayfuse.console import print_note, show_progress
from xrayfuse.data.cohort import Cohort
from xrayfuse.data.plan import Plan, Split
from xrayfuse.errors import XrayfuseError
from xrayfuse.splits.stratified import assign_stratified_folds
from xrayfuse.stages.extract import Features
from xrayfuse.stages.heads import build_fitter, fit_predictor, predict_test
from xrayfuse.stages.score import pool_predictions
from xrayfuse.tasks.base import Predictions

FRACTIONS = (1 / 16, 1 / 8, 1 / 4, 1 / 2)


def compute_learning_curve(
    features: Features, plan: Plan, full: Predictions
) -> list[dict[str, Any]]:
    """Score the same test rows at each training-set size. `full` are the run's own predictions."""
    cohort, points = features.data.cohort, []

    def describe_point(splits: list[Split], predictions: Predictions) -> dict[str, Any]:
        sizes = [
            (len(split.development), len(set(cohort.groups[split.development]))) for split in splits
        ]
        images, groups = np.mean(sizes, axis=0).round().astype(int).tolist()
        return {"n": images, "n_groups": groups} | cohort.task.metrics.compute_summary_metrics(
            predictions
        )

    subsets = zip(*(_make_nested_splits(cohort, split) for split in plan.scored), strict=True)
    with show_progress("Learning curve", len(FRACTIONS)) as advance:
        for fraction, splits in zip(FRACTIONS, map(list, subsets), strict=True):
            try:
                folds = [
                    _fit_and_predict(features, *pair)
                    for pair in zip(plan.scored, splits, strict=True)
                ]
                points.append(describe_point(splits, pool_predictions(cohort, plan, folds)))
            except XrayfuseError as error:
                print_note(f"The learning curve omits {fraction:.0%} of the training set: {error}.")
            advance(1)
    return [*points, describe_point(plan.scored, full)]


def _make_nested_splits(cohort: Cohort, split: Split) -> list[Split]:
    """Return a split for each of `FRACTIONS`: whole groups, stratified, and within the next one."""
    rows = split.development
    strata = cohort.task.strata.build_masks(cohort.targets[rows]).to_numpy()
    weights = np.diff([0, *FRACTIONS, 1]).tolist()
    parts = assign_stratified_folds(strata, cohort.groups[rows], weights, split.seed)
    return [
        replace(split, train=rows[parts <= index], val=rows[:0]) for index in range(len(FRACTIONS))
    ]


def _fit_and_predict(features: Features, split: Split, subset: Split) -> dict[str, Any]:
    if not len(subset.train):
        raise XrayfuseError("it has no images")
    fitter = build_fitter(features, split)
    return predict_test(features.data, split, fitter, *fit_predictor(features, subset, fitter))
