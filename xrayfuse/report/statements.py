"""Sentences about checks and exclusions, shared by the verdict and the Methods paragraph."""

from collections.abc import Iterator, Mapping
from typing import Any

from xrayfuse.evaluation.checks import PARTIAL, RAN, SKIPPED, Check
from xrayfuse.report.formatting import format_count, format_list
from xrayfuse.tasks.thresholds import THRESHOLD_FOLDS

type Checks = Mapping[str, Check]

SHARED_PATIENT_RISK = "one person may be in both the training and test images"
ROW_OUTCOMES = {
    "scored": "scored",
    "repeated": "repeating another row",
    "blank": "blank",
    "unmatched": "with no row among the labels",
    "excluded": "of images that were left out",
}
CHECK_QUESTIONS = {
    "training_images": "the model was trained on these images or their patients",
    "pretrained_weights": "its weights were pretrained on them",
    "fold_overlap": "a patient is in several cross-validation folds",
    "shortcuts": "the border, a thumbnail or the file's properties explain the score",
    "shift": "these images differ from the training images",
    "duplicates": "some images are copies of others",
    "unusual_images": "some images are blank, or are not frontal chest X-rays",
}


def describe_file_counts(results: Mapping[str, Any]) -> str:
    """Return, for example, `Of 57 files found, 7 were left out and 50 were scored.`"""
    data = results["data"]
    total, excluded_count = format_count(data["found"], "file"), data["found"] - data["images"]
    excluded = format_count(excluded_count, "was", "were") if excluded_count else "none was"
    used = format_count(data["images"], "was", "were")
    action = "scored" if results.get("n") == data["images"] else "used"
    origin = "listed" if "external" in results else "found"
    return f"Of {total} {origin}, {excluded} left out and {used} {action}."


def describe_prediction_rows(results: Mapping[str, Any]) -> str:
    """Account for each row of the table that `score` read."""
    rows = results["external"]["rows"]
    counts = [f"{rows[key]:,} {outcome}" for key, outcome in ROW_OUTCOMES.items() if rows[key]]
    return f"The predictions had {format_count(rows['total'], 'row')}: {format_list(counts)}."


def describe_external_scores(results: Mapping[str, Any]) -> Iterator[str]:
    """Say how the table that `score` read became probabilities and decisions."""
    external = results["external"]
    if (positive := results.get("positive")) and len(external["columns"]) == 1:
        yield f"The probability of {positive} was taken from '{external['columns'][0]}'."
    if external["scale"] == "logit":
        yield (
            "The scores were read as logits. If they are other decision values, only AUROC, "
            "average precision and specificity at 90% sensitivity are meaningful."
        )
    if external["scale"]:
        yield describe_external_thresholds(results)
    elif results["interval_width"] is not None:
        yield "The columns low and high were read as a 90% prediction interval."


def describe_external_thresholds(results: Mapping[str, Any]) -> str:
    default = "the likeliest class" if "confusion_matrix" in results else "a probability of 50%"
    return {
        "default": f"No threshold was tuned: decisions are by {default}.",
        "table": "Thresholds came with the predictions.",
        "option": "The threshold was given, and not tuned by xrayfuse.",
        "folds": (
            f"Thresholds were chosen on these images, in {THRESHOLD_FOLDS} folds of whole groups, "
            "so that no image set its own."
        ),
    }[results["external"]["threshold_source"]]


def list_skipped_checks(checks: Checks) -> list[tuple[str, str]]:
    """Return the question and the reason of each check that `score` could not make."""
    return [
        (question, checks[name]["reason"])
        for name, question in CHECK_QUESTIONS.items()
        if checks[name]["status"] == SKIPPED
    ]


def has_verified_holdout(checks: Checks) -> bool:
    """Return whether the checks confirm that no part of the model was fitted on a scored image."""
    names = ("pretrained_weights", "training_images")
    return all(checks[name]["status"] == RAN for name in names if name in checks)


def describe_overlap_gaps(checks: Checks) -> Iterator[str]:
    """Yield a warning for each way in which training and test data may overlap unnoticed."""
    images, patients = checks.get("training_images"), checks.get("training_patients")
    if images and images["status"] == SKIPPED:
        yield f"Overlap with the training images was {describe_incomplete(images)}."
    elif patients and patients["status"] != RAN:
        yield (
            f"Overlap with the training patients was {describe_incomplete(patients)}. So "
            f"{SHARED_PATIENT_RISK}."
        )
    elif (patient_ids := checks.get("patient_ids")) and patient_ids["reason"]:
        yield f"{patient_ids['reason'].capitalize()}, so {SHARED_PATIENT_RISK}."
    yield from describe_unverified_weights(checks)


def describe_unverified_weights(checks: Checks) -> Iterator[str]:
    for origin in checks["pretrained_weights"]["origins"]:
        name, datasets = origin["name"], origin["pretraining"]
        if origin["is_unknown"]:
            caveat = f", and they may have been pretrained on {datasets}" if datasets else ""
            yield (
                f"The weights of {name} have an unknown origin{caveat}. If they were "
                "trained on any of these patients, the scores are too high."
            )
        elif datasets:
            yield f"{name} was pretrained on {datasets}, so scores on those images are not clean."
    if (patients := checks.get("pretraining_patients")) and patients["status"] != RAN:
        yield (
            "Overlap with the patients that the pretrained weights learnt from was "
            f"{describe_incomplete(patients)}."
        )


def describe_incomplete(check: Check) -> str:
    """Return, for example, `not checked, because --match_patients was false`."""
    extent = "checked only in part" if check["status"] == PARTIAL else "not checked"
    return f"{extent}, because {check['reason']}"


def describe_unusual_images(checks: Checks) -> Iterator[str]:
    if count := checks.get("unusual_images", {}).get("found"):
        yield (
            f"The scores include {format_count(count, 'unusual image')}, for which predictions.csv "
            "gives a reason and no prediction."
        )
