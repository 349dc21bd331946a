"""Builds the prediction table's diagnostic columns, and reports flagged and unreadable rows."""

import numpy as np
import pandas as pd
from pandas.api.types import is_float_dtype

from xrayfuse.console import print_note
from xrayfuse.data.frontal import find_metadata_reasons
from xrayfuse.errors import UnreadableImageError, XrayfuseError
from xrayfuse.evaluation.outliers import BaseOutlierDetector
from xrayfuse.evaluation.shift import is_foreign_batch
from xrayfuse.io.images import report_warnings, summarize_failures
from xrayfuse.matching import format_truncated_list
from xrayfuse.splits.groups import find_groups
from xrayfuse.splits.patient_names import parse_patient_ids
from xrayfuse.tasks.base import Task

# These columns are dropped if all their cells are empty.
OPTIONAL_COLUMNS = ("unusual_reason", "imputed", "mask_warning", "error", "skipped", "estimate")


def add_metadata_reasons(
    reasons: np.ndarray, rows: pd.DataFrame, metadata: np.ndarray, label_rules: dict
) -> np.ndarray:
    """Replace the pixel-based `reasons` where the table or DICOM states a non-frontal view."""
    if not label_rules.get("frontal_only", True):
        return reasons
    stated_reasons = find_metadata_reasons(rows, metadata)
    return np.where(stated_reasons == "", reasons, stated_reasons)


def clear_flagged_predictions(table: pd.DataFrame) -> pd.DataFrame:
    """Empty `prediction` in the rows that are `unusual`.

    Probabilities stay, and a predicted number moves to `estimate`, so scores can be recomputed.
    """
    if not (is_flagged := table["unusual"]).any():
        return table
    predictions = table["prediction"]
    if not is_float_dtype(predictions):
        return table.assign(prediction=predictions.mask(is_flagged, ""))
    estimates = predictions.where(is_flagged)
    return table.assign(prediction=predictions.mask(is_flagged), estimate=estimates)


def restore_flagged_predictions(table: pd.DataFrame) -> pd.DataFrame:
    """Move the numbers in `estimate` back to `prediction`, for scoring."""
    if "estimate" not in table:
        return table
    return table.assign(prediction=table["prediction"].fillna(table["estimate"]))


def build_prediction_table(
    task: Task,
    rows: pd.DataFrame,
    outputs: np.ndarray,
    thresholds: np.ndarray,
    diagnostics: pd.DataFrame,
) -> pd.DataFrame:
    paths = rows[["path"]].reset_index(drop=True)
    predictions = task.formatter.build_table(outputs, np.tile(thresholds, (len(rows), 1)))
    return clear_flagged_predictions(pd.concat([paths, predictions, diagnostics], axis=1))


def format_captions(table: pd.DataFrame, task: Task, thresholds: np.ndarray) -> list[str]:
    """Return a caption for each row. An unusual image gets its reason instead of a class."""

    def format_caption(row: dict) -> str:
        if row.get("error"):
            return row["error"]
        if row["unusual"]:
            return f"No diagnosis: {row['unusual_reason']}"
        return task.formatter.format_caption(
            np.array([row[name] for name in task.formatter.output_columns]), thresholds
        )

    return list(map(format_caption, table.to_dict("records")))


def report_diagnostics(table: pd.DataFrame) -> pd.DataFrame:
    """Print notes on warnings, unusual images and imputation, then call `report_failures`."""
    report_warnings(table["path"], table["mask_warning"])
    image_count = (table["skipped"] == "").sum()
    if len(unusual := table[table["unusual"]]):
        path, reason = unusual.iloc[0][["path", "unusual_reason"]]
        print_note(
            f"{len(unusual):,} of {image_count:,} images are unusual, and get no "
            f"prediction. The first is {path}: {reason}."
        )
    if len(imputed := table[table["imputed"] != ""]):
        print_note(
            f"{len(imputed):,} of {image_count:,} images have a covariate that is missing or "
            "new to the model, and got a typical value (column `imputed`): "
            f"{format_truncated_list(imputed['path'], 2)}."
        )
    return report_failures(table)


def report_shift(
    detector: BaseOutlierDetector,
    rows: pd.DataFrame,
    summaries: np.ndarray,
    diagnostics: pd.DataFrame,
) -> None:
    if shift := describe_shift(detector, rows, summaries, diagnostics):
        print_note(f"Warning: {shift} Label a sample, and run `evaluate` or `calibrate` on it.")


def describe_shift(
    detector: BaseOutlierDetector,
    rows: pd.DataFrame,
    summaries: np.ndarray,
    diagnostics: pd.DataFrame,
) -> str:
    """Return a warning if the predicted images differ, as a batch, from the training images."""
    paths = rows["path"].to_numpy(str)
    patients = rows["patient"].to_numpy(str) if "patient" in rows else paths
    groups = find_groups([paths, patients, parse_patient_ids(paths.tolist())])
    is_used = ~np.isnan(summaries[:, 0]) & ~diagnostics["unusual"].to_numpy()
    moments = getattr(detector, "training_moments", [])  # Formats 1 and 2 store none.
    if not is_foreign_batch(moments, summaries[is_used], groups[is_used]):
        return ""
    return (
        f"as a batch, these {is_used.sum():,} images differ from the training images in framing, "
        "exposure or texture, as another hospital's or scanner's do. Many predictions may be wrong."
    )


def report_failures(table: pd.DataFrame) -> pd.DataFrame:
    """Report skipped and unreadable files. Drop skipped rows and empty optional columns."""
    if len(skipped := table[table["skipped"] != ""]):
        examples = format_truncated_list(skipped["path"] + " is " + skipped["skipped"], 2)
        if len(skipped) == len(table):
            raise XrayfuseError(f"no images found: {examples}")
        print_note(f"Skipped {len(skipped):,} of {len(table):,} files: {examples}.")
        table = table[table["skipped"] == ""].reset_index(drop=True)
    if len(failed := table[table["error"] != ""]):
        errors = list(map(UnreadableImageError, failed["path"], failed["error"]))
        print_note(f"{summarize_failures(errors)}.")
    return table.drop(
        columns=[name for name in OPTIONAL_COLUMNS if name in table and all(table[name] == "")]
    )
