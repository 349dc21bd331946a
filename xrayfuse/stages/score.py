"""The score stage: pools the splits' predictions, and computes metrics and controls."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from xrayfuse.data.cohort import Cohort
from xrayfuse.data.columns import find_named_columns, get_named_cells
from xrayfuse.data.manifest import SITE
from xrayfuse.data.plan import MAX_SITES, Plan, Split
from xrayfuse.evaluation.breakdown import MISSING, Breakdown, aggregate_by_patient, score_subgroups
from xrayfuse.evaluation.controls import score_image_controls, score_site_control
from xrayfuse.evaluation.custom_metrics import compute_custom_metrics
from xrayfuse.model.recipe import Recipe, to_list
from xrayfuse.report.outcome import Outcome
from xrayfuse.stages.checks import check_training, summarize_checks
from xrayfuse.stages.decode import DecodedData
from xrayfuse.stages.heads import SplitRecord
from xrayfuse.tasks.base import Predictions, Task


def score_splits(
    data: DecodedData, plans: list[Plan], records: dict[Split, SplitRecord]
) -> Outcome:
    """Score the first plan's test rows. Further plans give the spread over seeds."""
    cohort, recipe, task, plan = data.cohort, data.pipeline.recipe, data.task, plans[0]
    rows = np.sort(np.concatenate([split.test for split in plan.scored]))
    predictions = _pool_records(cohort, plan, records)
    metrics = compute_study_metrics(cohort, task, rows, predictions, recipe, plan)
    if data.covariates is not None:
        metrics["covariates"] = {"names": recipe.covariates}
        for name in ("covariates", "image"):
            ablation = _pool_records(cohort, plan, records, name)
            scores = task.metrics.compute_summary_metrics(ablation)
            scores["p_value"] = task.metrics.compute_paired_p_value(predictions, ablation)
            metrics["covariates"][f"{name}_alone"] = scores
    if len(plans) > 1:
        repeats = [_pool_records(cohort, repeat, records) for repeat in plans]
        summary = _summarize_repeats(list(map(task.metrics.compute_summary_metrics, repeats)))
        metrics["repeats"] = {"seeds": [repeat.final.seed for repeat in plans]} | summary
    reasons = pd.concat(
        pd.Series(records[split]["unusual_reasons"], split.test) for split in plan.scored
    )[rows].to_numpy()
    diagnostics = pd.DataFrame({"unusual": reasons != "", "unusual_reason": reasons})
    metrics |= summarize_checks(check_training(data, plan.used_rows, diagnostics["unusual"].sum()))
    metrics["fits"] = [records[split]["fit"] for split in plan.scored]
    if not diagnostics["unusual"].any():
        del diagnostics["unusual_reason"]
    return Outcome(cohort, task, rows, predictions, diagnostics, metrics, plan.used_rows)


def _pool_records(
    cohort: Cohort, plan: Plan, records: dict[Split, SplitRecord], name: str = "model"
) -> Predictions:
    folds = [records[split]["predictions"][name] for split in plan.scored]
    return pool_predictions(cohort, plan, folds)


def pool_predictions(cohort: Cohort, plan: Plan, folds: Sequence[dict[str, Any]]) -> Predictions:
    """Join the `outputs` and `thresholds` of each scored split of `plan`, in row order."""
    rows = np.concatenate([split.test for split in plan.scored])
    outputs = np.vstack([fold["outputs"] for fold in folds])
    thresholds = pd.DataFrame(
        [fold["thresholds"] for fold in folds], columns=cohort.task.names, dtype=float
    ).to_numpy()
    thresholds = thresholds.repeat([len(split.test) for split in plan.scored], axis=0)
    predictions = Predictions(cohort.targets[rows], outputs, thresholds, cohort.groups[rows])
    return predictions.select_rows(np.argsort(rows))


def compute_study_metrics(
    cohort: Cohort,
    task: Task,
    rows: np.ndarray,
    predictions: Predictions,
    recipe: Recipe,
    plan: Plan | None = None,
) -> dict[str, Any]:
    """Return the scores by image and, where they apply, by patient, by site and by subgroup."""

    def score_with_counts(subset: Predictions) -> dict[str, Any]:
        counts = {"n": len(subset.groups), "n_groups": len(np.unique(subset.groups))}
        return counts | task.metrics.compute_all_metrics(subset)

    metrics: dict[str, Any] = {"task": task.kind, "main_score": task.metrics.main_score}
    metrics |= score_with_counts(predictions)
    if (studies := cohort.find_labelled_studies(rows)) is not None:
        metrics["per_study"] = score_with_counts(aggregate_by_patient(task, predictions, studies))
    has_patient = cohort.has_patient[rows]
    if len(np.unique(patients := cohort.patients[rows][has_patient])) > 1:
        labels = cohort.table["label"].iloc[rows][has_patient].groupby(patients).nunique()
        metrics["per_patient"] = score_with_counts(
            aggregate_by_patient(task, predictions.select_rows(has_patient), patients)
        )
        metrics["per_patient"]["with_several_labels"] = int((labels > 1).sum())
    if (sites := _get_sites(cohort, rows, plan)) is not None:
        members = sites.iloc[rows].astype("category")
        metrics["sites"] = score_subgroups(task, predictions, members)
    if recipe.metrics:
        metrics["own_metrics"] = compute_custom_metrics(to_list(recipe.metrics), task, predictions)
    if recipe.by:
        columns = [Breakdown.parse(text).get_subgroups(cohort, rows) for text in recipe.by]
        metrics["subgroups"] = {
            column.name: score_subgroups(task, predictions, column) for column in columns
        }
    return metrics


def _summarize_repeats(repeats: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the values, mean and standard deviation of each score that all repeats define."""
    summary = {}
    for name in repeats[0]:
        values = [scores[name].get("value") for scores in repeats]
        if all(isinstance(value, float) for value in values):
            mean, deviation = np.mean(values), np.std(values, ddof=1)
            summary[name] = {"values": values, "mean": mean, "sd": deviation}
    return summary


def score_study_controls(cohort: Cohort, plan: Plan) -> dict[str, dict[str, Any]]:
    controls, rows = score_image_controls(cohort, plan.scored), plan.final.development
    if (sites := _get_sites(cohort, rows, plan)) is not None:
        controls[SITE] = score_site_control(cohort, sites, rows)
    return controls


def _get_sites(cohort: Cohort, rows: np.ndarray, plan: Plan | None) -> pd.Series | None:
    """Return the folds' column, or else `site`, if `rows` have several values in it."""
    sites = plan.column if plan else None
    if sites is None and find_named_columns(cohort.table.columns, SITE):
        sites = get_named_cells(cohort.table, SITE).replace("", MISSING).rename(SITE)
    return sites if sites is not None and 1 < sites.iloc[rows].nunique() <= MAX_SITES else None
