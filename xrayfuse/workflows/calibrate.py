"""The `calibrate` command: refits a model's probabilities and thresholds for another site."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from xrayfuse.console import is_rank_zero
from xrayfuse.data.cohort import Cohort
from xrayfuse.data.plan import count_groups, make_fold_masks
from xrayfuse.data.sources import Sources, StrPath
from xrayfuse.data.training_index import TrainingIndex
from xrayfuse.errors import XrayfuseError
from xrayfuse.model.model import Model
from xrayfuse.model.published import is_published
from xrayfuse.model.recipe import Recipe
from xrayfuse.model.saving import attach_directory, find_model_directory, save_model
from xrayfuse.report.model_card import summarize_training, write_model_card
from xrayfuse.report.pages import write_evaluation_report
from xrayfuse.results.detection import CALIBRATION
from xrayfuse.results.output import open_output_directory
from xrayfuse.results.run import Run
from xrayfuse.runtime.ranks import Ranks
from xrayfuse.stages.evaluate import (
    index_evaluation_data,
    predict_evaluation_data,
    score_evaluation,
)
from xrayfuse.stages.job import enforce_cache_limit, run_job
from xrayfuse.stages.report import write_exclusions, write_outcome
from xrayfuse.tasks.base import Predictions
from xrayfuse.tasks.calibration import MIN_LOCAL_CASES
from xrayfuse.workflows.arguments import prepare_arguments

FOLD_COUNT = 10


@prepare_arguments
@enforce_cache_limit
def calibrate(
    run: StrPath,
    source: Sources,
    out: StrPath,
    *,
    threshold: str | None = None,
    masks: str | None = None,
    match_patients: bool = True,
    allow: Collection[str] = (),
    overwrite: bool = False,
    **settings: Any,
) -> Run:
    """Refit a model's calibration and thresholds on the labelled images in `source`.

    The new model, in `out`, has the same features and head. Its scores are cross-validated, and
    `metrics["before"]` holds the old model's on the same images.

    Args:
        run: The run, model or `xrv:` classifier to start from. It stays as it is.
        source: Labelled images from the new site: a directory, a table or a DataFrame.
        out: The directory for the new model and its scores.
        threshold: An operating point such as `sensitivity=0.9`. By default, the model's own.
        masks: A directory of your own lung masks, for a model that uses masks.
        match_patients: Leave out patients whose id the run also had.
        allow: Classes, modules or packages that the model may use, besides the trusted ones.
        overwrite: Replace a calibration in `out`.
        **settings: As for `evaluate`.

    Returns:
        The new run.

    Examples:
        >>> import xrayfuse
        >>> local = xrayfuse.calibrate("runs/first", "local", "runs/local")
        >>> "before" in local.metrics
        True
    """
    recipe = Recipe.from_settings(settings, {"source": source})
    model_file = None if is_published(run) else find_model_directory(run) / "model.json"
    inputs = [recipe.as_dict(), model_file]

    def run_stages(ranks: Ranks) -> Run | None:
        with open_output_directory(out, CALIBRATION, inputs, overwrite) as workspace:
            data = index_evaluation_data(run, recipe, settings, allow, match_patients)
            task = data.model.task.with_goal(threshold) if threshold else data.model.task
            _require_enough_groups(data.cohort, data.rows)
            result, before = predict_evaluation_data(data, masks, ranks)
            if not is_rank_zero():
                return None
            model = replace(data.model, task=task)
            after = _cross_validate_calibration(model, result.scores, before, recipe.seed)
            model = model.recalibrate(result.scores, before.targets)
            if task.metrics.auroc_names:
                after = replace(
                    after, rankings=model.predictor.calibration.transform(result.scores)
                )
            is_refitted = task.decisions.can_refit_thresholds(before.targets)
            outcome = score_evaluation(
                replace(data, model=model),
                after,
                result.diagnostics,
                before=data.model.task.metrics.compute_all_metrics(before),
                training=_read_training_summary(data.model),
                not_refitted=np.array(task.names)[~is_refitted].tolist(),
            )
            directory = workspace.staging_directory
            # Cross-validated predictions come from no single model, and so have no model id.
            write_outcome(outcome, directory)
            write_exclusions(data.cohort, directory)
            save_model(model, directory / "model")
            index = TrainingIndex.from_file_keys([]) if is_published(run) else data.training_index
            if index:
                index.add_calibration_rows(data.cohort, data.rows).save(directory)
            write_model_card(directory / "model", model, outcome.metrics)
            write_evaluation_report(directory, outcome, model, run)
        return Run(Path(out), attach_directory(model, Path(out, "model")))

    return run_job(recipe.trainer, run_stages)


def _read_training_summary(model: Model) -> dict[str, Any] | None:
    """Return None for a model that came without its run."""
    directory = model.directory and model.directory.resolve()
    if directory and directory.name == "model":
        with suppress(XrayfuseError):  # There is no readable metrics.json.
            return summarize_training(Run(directory.parent).metrics)
    return None


def _require_enough_groups(cohort: Cohort, rows: np.ndarray) -> None:
    counts = count_groups(cohort, rows)
    if counts.min() < MIN_LOCAL_CASES:
        raise XrayfuseError(
            f"{counts.idxmin()} has {counts.min()} patients or distinct images that the model did "
            f"not learn from, and calibration needs {MIN_LOCAL_CASES}. About 100 in all are advised"
        )


def _cross_validate_calibration(
    model: Model, scores: np.ndarray, predictions: Predictions, seed: int
) -> Predictions:
    """Return each image's outputs and thresholds from a calibration on the other groups."""
    targets, groups = predictions.targets, predictions.groups
    outputs, thresholds = np.empty_like(predictions.outputs), np.empty_like(predictions.thresholds)
    for is_test in make_fold_masks(model.task, targets, groups, FOLD_COUNT, seed):
        fitted = model.recalibrate(scores[~is_test], targets[~is_test])
        outputs[is_test] = fitted.predictor.calibration.transform(scores[is_test])
        thresholds[is_test] = fitted.thresholds
    return replace(predictions, outputs=outputs, thresholds=thresholds)
