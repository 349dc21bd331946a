"""The stages for a saved model: index a test set, predict on all ranks, and score."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from xrayfuse.data.cohort import Cohort
from xrayfuse.data.exclusions import ExclusionKind
from xrayfuse.data.manifest import read_manifest
from xrayfuse.data.sources import StrPath
from xrayfuse.data.training_index import RELATED, TRAINING_ROLES, TrainingIndex
from xrayfuse.errors import XrayfuseError
from xrayfuse.evaluation.checks import (
    NO_INDEX,
    RAN,
    Check,
    build_check,
    check_patient_ids,
    check_training_patients,
)
from xrayfuse.evaluation.covariate_leaks import check_covariate_leaks
from xrayfuse.model.command_settings import require_applicable_to_data
from xrayfuse.model.covariates import collect_covariate_cells
from xrayfuse.model.diagnostics import report_diagnostics
from xrayfuse.model.inference import PredictionResult
from xrayfuse.model.model import Model
from xrayfuse.model.published import is_published
from xrayfuse.model.recipe import Recipe
from xrayfuse.model.saving import find_model_directory, load_model
from xrayfuse.report.outcome import Outcome
from xrayfuse.report.sections import make_section
from xrayfuse.runtime.devices import choose_device
from xrayfuse.runtime.ranks import Ranks
from xrayfuse.stages.checks import (
    check_data,
    check_pretraining,
    measure_dataset_shift,
    summarize_checks,
)
from xrayfuse.stages.index import apply_label_rules, require_columns
from xrayfuse.stages.predict import predict_on_ranks
from xrayfuse.stages.report import describe_data
from xrayfuse.stages.score import compute_study_metrics
from xrayfuse.tasks.base import Predictions

NO_PUBLISHED_INDEX = "a published model does not list them"
TRAINED_ON = "the model was trained on it"
RELATED_TO_TRAINING = "it shares a patient with a training image, or is a near-duplicate of one"
LEFT_OUT_KINDS = {
    "trained_on": ExclusionKind.TRAINED_ON,
    "related": ExclusionKind.RELATED_TO_TRAINING,
    "other_classes": ExclusionKind.OTHER_CLASS,
}


@dataclass(frozen=True)
class EvaluationData:
    """A saved model, and the `rows` of a cohort that it was not trained on."""

    recipe: Recipe
    model: Model
    training_index: TrainingIndex | None
    cohort: Cohort
    rows: np.ndarray
    overlap_checks: dict[str, Check]
    start_time: float

    @property
    def table(self) -> pd.DataFrame:
        return self.cohort.table.iloc[self.rows].reset_index(drop=True)


def index_evaluation_data(
    run: StrPath,
    recipe: Recipe,
    settings: dict[str, Any],
    allow: Collection[str],
    match_patients: bool,
) -> EvaluationData:
    start_time, model = time.perf_counter(), load_model(run, allow)
    index = None
    if not is_published(run):
        index = TrainingIndex.load(find_model_directory(run).resolve().parent)
    recipe = apply_label_rules(recipe, model, settings)
    manifest = read_manifest(
        recipe.build_sources(), task=model.task, keep_missing=recipe.skip_unreadable
    )
    require_applicable_to_data(manifest.inapplicable_options, settings)
    require_columns(manifest, recipe)
    model.require_covariates(manifest.table)
    cohort = Cohort(manifest).decode(skip_unreadable=recipe.skip_unreadable, is_test_set=True)
    rows, checks = _exclude_training_data(cohort, index, match_patients)
    if is_published(run):
        checks = dict.fromkeys(checks, build_check(None, NO_PUBLISHED_INDEX))
    return EvaluationData(recipe, model, index, cohort, rows, checks, start_time)


def predict_evaluation_data(
    data: EvaluationData, masks: str | None, ranks: Ranks
) -> tuple[PredictionResult, Predictions]:
    """Return the model's result, and its outputs together with the targets."""
    model, cohort, rows, table = data.model, data.cohort, data.rows, data.table
    model.preprocessor.use_masks(table, masks)
    result = predict_on_ranks(model, table, choose_device(data.recipe.trainer), ranks)
    diagnostics = report_diagnostics(table[["path"]].join(result.diagnostics))
    if "error" in diagnostics:
        raise XrayfuseError("some masks cannot be read")
    thresholds = np.tile(model.thresholds, (len(rows), 1))
    predictions = Predictions(cohort.targets[rows], result.outputs, thresholds, cohort.groups[rows])
    return result._replace(diagnostics=diagnostics.drop(columns="path")), predictions


def score_evaluation(
    data: EvaluationData, predictions: Predictions, diagnostics: pd.DataFrame, **extra_metrics: Any
) -> Outcome:
    model, cohort, rows = data.model, data.cohort, data.rows
    checks = check_data(cohort, rows) | data.overlap_checks
    checks["unusual_images"] = build_check(diagnostics["unusual"].sum())
    checks["pretrained_weights"] = check_pretraining(model.blocks)
    if encoder := model.predictor.covariates:
        cells = collect_covariate_cells(encoder, data.table, cohort.images.metadata[rows])
        checks["covariate_leaks"] = check_covariate_leaks(
            encoder, cells, model.task, predictions.targets, predictions.groups
        )
    metrics = compute_study_metrics(cohort, model.task, rows, predictions, data.recipe)
    metrics |= extra_metrics | summarize_checks(checks)
    metrics |= {
        "thresholds": model.named_thresholds,
        "data": describe_data(cohort, rows),
        "left_out": {
            key: len(cohort.exclusions.select(kind)) for key, kind in LEFT_OUT_KINDS.items()
        },
        "overlap_checked": {
            key: checks[f"training_{key}"]["status"] == RAN for key in ("images", "patients")
        },
        "shift": measure_dataset_shift(cohort, rows, model.outlier_detector),
        "seconds": {"predict": time.perf_counter() - data.start_time},
    }
    metrics["verdict"] = make_section(metrics).format_full_verdict()
    return Outcome(cohort, model.task, rows, predictions, diagnostics, metrics, rows)


def _exclude_training_data(
    cohort: Cohort, index: TrainingIndex | None, match_patients: bool
) -> tuple[np.ndarray, dict[str, Check]]:
    """Exclude the model's training images and patients. Return the other rows and the checks."""
    if index is None:
        skipped = build_check(None, NO_INDEX)
        return np.arange(len(cohort)), {"training_images": skipped, "training_patients": skipped}
    roles = index.assign_roles(cohort, match_patients)
    is_training, is_related = np.isin(roles, TRAINING_ROLES), roles == RELATED
    id_match_count = 0
    if is_related.any() and match_patients and cohort.has_patient.any():
        id_match_count = is_related.sum() - (index.assign_roles(cohort, False) == RELATED).sum()
    advice = "If the patient ids match only by chance, pass --match_patients false."
    advice, paths = advice if id_match_count else "", cohort.table["path"]
    cohort.exclusions.add(paths[is_training], TRAINED_ON, kind=ExclusionKind.TRAINED_ON)
    cohort.exclusions.add(
        paths[is_related], RELATED_TO_TRAINING, advice, kind=ExclusionKind.RELATED_TO_TRAINING
    )
    rows = np.flatnonzero(~is_training & ~is_related)
    if not len(rows):
        raise XrayfuseError(
            f"nothing is left to score: the model was trained on {is_training.sum():,} of the "
            f"images, and {is_related.sum():,} are of the same patients or near-duplicates."
            + (advice and f" {advice}")
        )
    patient_ids = check_patient_ids(cohort, rows)
    return rows, {
        "training_images": build_check(len(cohort) - len(rows) - id_match_count),
        "training_patients": check_training_patients(
            [index], patient_ids, match_patients, id_match_count
        ),
    }
