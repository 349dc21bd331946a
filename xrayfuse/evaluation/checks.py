"""The outcome of each check, as `metrics.json` and `audit.json` store it under `checks`.

Reports claim that something was checked only where this record says so.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from xrayfuse.data.cohort import Cohort
from xrayfuse.data.training_index import TrainingIndex

type Check = dict[str, Any]

RAN, PARTIAL, SKIPPED = "ran", "partial", "skipped"
NO_INDEX = "the model came without its run's seen.npz"


def build_check(case_count: int | None, reason: str = "", **details: Any) -> Check:
    """Return a check's record.

    Args:
        case_count: The number of cases that the check found, or None if it could not run.
        reason: Why it could not run or, if `case_count` is a number, why it is incomplete.
    """
    status = SKIPPED if case_count is None else PARTIAL if reason else RAN
    found = None if case_count is None else int(case_count)
    return {"status": status, "found": found, "reason": reason, **details}


def check_patient_ids(cohort: Cohort, rows: np.ndarray) -> Check:
    """Count the patients of `rows`. The check is incomplete if any row has no patient id."""
    is_known = cohort.has_patient[rows]
    patient_count = len(np.unique(cohort.patients[rows][is_known]))
    return _build_patient_check(patient_count, int((~is_known).sum()), len(rows))


def check_training_patients(
    indexes: Sequence[TrainingIndex], patient_ids: Check, match_patients: bool, case_count: int = 0
) -> Check:
    """Record whether the patients in `indexes` could be matched with those of a test set."""
    if not match_patients:
        return build_check(None, "--match_patients was false")
    if not any(index.has_patients for index in indexes):
        return build_check(None, "the patients of the training images are not known")
    if not all(index.can_match_patients for index in indexes):
        return build_check(None, "the secret key that hashed their ids is missing")
    if patient_ids["status"] == SKIPPED:
        return build_check(None, "the patients of these images are not known")
    if any(index.images_without_patient for index in indexes):
        return build_check(case_count, "the patients of some training images are not known")
    return build_check(case_count, patient_ids["reason"])


def check_weights(origins: list[dict[str, Any]]) -> Check:
    """Record whether pretrained weights are known not to have seen the scored images.

    Overlap with a training record is refused before this, so the check never finds a case.
    """
    unverified = [origin for origin in origins if origin["is_unknown"] or origin["pretraining"]]
    if not unverified:
        return build_check(0, origins=origins)
    names = ", ".join(origin["name"] for origin in unverified)
    return build_check(None, f"no record lists the training images of {names}", origins=origins)


def read_checks(metrics: Mapping[str, Any]) -> Mapping[str, Check]:
    """Return `metrics["checks"]`, or rebuild it from the keys that formats 1 to 3 stored."""
    if "checks" in metrics:
        return metrics["checks"]
    data = metrics.get("data", {})
    weights = dict.fromkeys(metrics.get("own_modules", []), "") | metrics.get("pretraining", {})
    origins = [
        {"name": name, "pretraining": datasets, "is_unknown": not datasets, "has_record": False}
        for name, datasets in weights.items()
    ]
    checks = {"pretrained_weights": check_weights(origins)}
    if missing_count := data.get("images_without_patient"):
        checks["patient_ids"] = _build_patient_check(
            data.get("patients"), missing_count, data["images"]
        )
    if "unusual" in metrics:
        checks["unusual_images"] = build_check(metrics["unusual"])
    if leak_count := data.get("left_out_for_leaks"):
        checks["split_overlap"] = build_check(leak_count)
    overlap = metrics.get("overlap_checked", {})
    if overlap.get("images") is False:
        checks["training_images"] = build_check(None, NO_INDEX)
    elif overlap.get("patients") is False:
        checks["training_patients"] = build_check(None, "their ids could not be matched")
    return checks


def _build_patient_check(patient_count: int | None, missing_count: int, image_count: int) -> Check:
    if not patient_count:
        return build_check(None, "patients are not known")
    reason = f"patients are not known for {missing_count:,} of {image_count:,} images"
    return build_check(patient_count, reason if missing_count else "")
