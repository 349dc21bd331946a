"""Finds likely label errors from out-of-fold predictions."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from xrayfuse.data.cohort import Cohort
from xrayfuse.data.plan import Plan
from xrayfuse.errors import XrayfuseError
from xrayfuse.evaluation.shortcuts import CheckSkipped, make_control_folds
from xrayfuse.model.configs import find_recipe
from xrayfuse.model.recipe import Recipe
from xrayfuse.report.sections import make_section
from xrayfuse.results.output import open_temporary_workspace
from xrayfuse.runtime.ranks import Ranks
from xrayfuse.stages.decode import decode_images
from xrayfuse.stages.extract import compute_features
from xrayfuse.stages.heads import fit_heads
from xrayfuse.stages.pipeline import build_pipeline
from xrayfuse.stages.score import score_splits
from xrayfuse.stages.split import finalize_task

MAX_IMAGES = 10_000  # Above this, it is the slowest check, and runs only on request.
MODEL_SETTINGS = ("features", "select", "head", "size", "precision", "preprocess", "augment")


class LabelCheck(NamedTuple):
    """`suspects` has a row for each mispredicted image, with the likeliest label error first."""

    suspects: pd.DataFrame
    summary: dict


def find_label_errors(cohort: Cohort, recipe: Recipe, is_requested: bool | None) -> LabelCheck:
    """Cross-validate the recipe's features and head, or else `fast`. Raises `CheckSkipped`."""
    if is_requested is False:
        raise CheckSkipped("The check was turned off.")
    if len(cohort) > MAX_IMAGES and not is_requested:
        raise CheckSkipped(f"For more than {MAX_IMAGES:,} images, pass --check_labels true.")
    settings = {key: value for key, value in recipe.as_dict().items() if key in MODEL_SETTINGS}
    trainer = {key: value for key, value in recipe.trainer.items() if key == "accelerator"}
    label_recipe = Recipe.from_settings(
        settings if recipe.features else find_recipe("fast"), {"trainer": trainer}
    )
    subset, folds = make_control_folds(cohort, np.arange(len(cohort)), recipe.seed)
    plans = [Plan(folds, folds[0])]
    try:
        with open_temporary_workspace() as workspace:
            data = decode_images(build_pipeline(label_recipe), subset)
            finalize_task(data.cohort)
            features = compute_features(data, folds, workspace, Ranks())
            outcome = score_splits(data, plans, fit_heads(features, plans, workspace).records)
    except XrayfuseError as error:
        raise CheckSkipped(f"No model could be fitted: {error}.") from error

    task, predictions, metrics = outcome.task, outcome.predictions, outcome.metrics
    table = outcome.to_frame()[["path", "label", "prediction"]].assign(
        disagreement=task.metrics.compute_errors(predictions),
        doubtful=task.metrics.flag_suspect_labels(predictions),
    )
    table = table[~outcome.diagnostics["unusual"]]  # These have no prediction.
    suspects = table[(table["disagreement"] > 0) | table["doubtful"]]
    summary = {
        "n": len(table),
        "doubtful": int(suspects["doubtful"].sum()),
        "features": list(metrics["fits"][0]["features"]),
        "result": make_section(metrics).format_main_result(),
    }
    order = ["doubtful", "disagreement"]
    return LabelCheck(suspects.sort_values(order, ascending=False, kind="stable"), summary)
