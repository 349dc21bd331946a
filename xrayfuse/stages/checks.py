"""The checks that accompany a score: duplicates, patients, pretraining and data set shift."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xrayfuse.data.cohort import Cohort
from xrayfuse.data.exclusions import ExclusionKind
from xrayfuse.data.training_index import NEW, TRAINING_ROLES, TrainingIndex
from xrayfuse.errors import XrayfuseError
from xrayfuse.evaluation.checks import (
    Check,
    build_check,
    check_patient_ids,
    check_training_patients,
    check_weights,
)
from xrayfuse.evaluation.covariate_leaks import check_covariate_leaks
from xrayfuse.evaluation.outliers import MAX_ROWS, BaseOutlierDetector
from xrayfuse.features.blocks import FeatureBlock
from xrayfuse.fusion.covariates import CovariateEncoder
from xrayfuse.stages.decode import DecodedData


def require_unseen_test_rows(data: DecodedData, test_rows: np.ndarray) -> None:
    """Refuse to score pretrained weights on the images or patients in their training index."""
    cohort, match_patients = data.cohort, data.pipeline.recipe.match_patients is not False
    for block in data.pipeline.blocks:
        if seen_count := block.origin.find_seen_rows(cohort, match_patients)[test_rows].sum():
            advice = ". If the patient ids match only by chance, pass --match_patients false"
            name = block.part.get("source_run", block.origin.name)
            raise XrayfuseError(
                f"{name} has learnt from {seen_count:,} of the test images or their "
                "patients, so the scores would be too high. Keep the split that it was trained "
                "on, give another `test` set, or use other weights"
                + (advice if match_patients and cohort.has_patient.any() else "")
            )


def mark_seen_rows(
    splits: np.ndarray, cohort: Cohort, blocks: Sequence[FeatureBlock], match_patients: bool
) -> np.ndarray:
    """Return `splits`, in which the rows that `blocks` have learnt from get their role there."""
    for index in list_pretraining_indexes(blocks):
        roles = index.assign_roles(cohort, match_patients)
        is_kept = np.isin(roles, (NEW, "test")) | np.isin(splits, TRAINING_ROLES)
        splits = np.where(is_kept, splits, roles).astype(str)
    return splits


def check_training(data: DecodedData, rows: np.ndarray, unusual_count: int) -> dict[str, Check]:
    """Return the checks of a model that is fitted and scored on `rows`."""
    cohort, pipeline = data.cohort, data.pipeline
    checks = check_data(cohort, rows) | {
        "split_overlap": build_check(len(cohort.exclusions.select(ExclusionKind.SPLIT_OVERLAP))),
        "unusual_images": build_check(unusual_count),
        "pretrained_weights": check_pretraining(pipeline.blocks),
    }
    if indexes := list_pretraining_indexes(pipeline.blocks):
        checks["pretraining_patients"] = check_training_patients(
            indexes, checks["patient_ids"], pipeline.recipe.match_patients is not False
        )
    if data.covariates is not None:
        table = data.covariates.iloc[rows]
        checks["covariate_leaks"] = check_covariate_leaks(
            CovariateEncoder.fit(table), table, data.task, cohort.targets[rows], cohort.groups[rows]
        )
    return checks


def list_pretraining_indexes(blocks: Sequence[FeatureBlock]) -> list[TrainingIndex]:
    return [index for block in blocks for index in block.origin.records]


def check_pretraining(blocks: Sequence[FeatureBlock]) -> Check:
    origins = dict.fromkeys(block.origin for block in blocks if block.origin.name)
    return check_weights([origin.describe() for origin in origins])


def check_data(cohort: Cohort, rows: np.ndarray) -> dict[str, Check]:
    """Return the checks that every command runs on the `rows` that it uses."""
    return {
        "duplicates": build_check(len(rows) - len(np.unique(cohort.duplicates[rows]))),
        "patient_ids": check_patient_ids(cohort, rows),
    }


def summarize_checks(checks: dict[str, Check]) -> dict[str, Any]:
    """Return `checks` under its key in `metrics.json`, with the keys that derive from it."""
    origins = checks["pretrained_weights"]["origins"]
    return {
        "checks": checks,
        "unusual": checks["unusual_images"]["found"],
        "pretraining": {
            origin["name"]: origin["pretraining"] for origin in origins if origin["pretraining"]
        },
    }


def measure_dataset_shift(
    cohort: Cohort, rows: np.ndarray, detector: BaseOutlierDetector
) -> dict[str, Any] | None:
    """Test whether `rows`, as a set, differ from the images that `detector` was fitted on."""
    sample = np.random.default_rng(0).permutation(rows)[:MAX_ROWS]
    return detector.detect_shift(cohort.images.thumbnails[sample], cohort.groups[sample])
