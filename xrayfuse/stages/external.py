"""The stages for another model's predictions: match them with the labels, and score them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from xrayfuse.console import print_note
from xrayfuse.data.cohort import Cohort
from xrayfuse.data.columns import find_named_columns
from xrayfuse.data.directories import parse_split_name
from xrayfuse.data.exclusions import ExclusionKind
from xrayfuse.data.manifest import Manifest, read_manifest
from xrayfuse.data.path_matching import match_paths
from xrayfuse.data.plan import count_groups, make_fold_masks
from xrayfuse.data.prediction_table import ModelOutputs, Scale, infer_task_settings, read_outputs
from xrayfuse.data.tables import find_role_column, read_table
from xrayfuse.errors import XrayfuseError, prefix_errors
from xrayfuse.evaluation.checks import build_check, check_patient_ids
from xrayfuse.io.images import Images
from xrayfuse.io.rendering import METADATA_DTYPE
from xrayfuse.matching import format_truncated_list, parse_boolean, parse_number, parse_rules
from xrayfuse.model.command_settings import require_applicable_to_data
from xrayfuse.model.recipe import Recipe
from xrayfuse.report.outcome import Outcome
from xrayfuse.report.sections import make_section
from xrayfuse.splits.groups import find_groups
from xrayfuse.stages.index import require_columns
from xrayfuse.stages.report import describe_data
from xrayfuse.stages.score import compute_study_metrics
from xrayfuse.tasks.base import Predictions, Task
from xrayfuse.tasks.calibration import MIN_LOCAL_CASES
from xrayfuse.tasks.labels import Labels
from xrayfuse.tasks.multiclass import Multiclass
from xrayfuse.tasks.thresholds import FIXED_GOAL, THRESHOLD_FOLDS

FLAG_COLUMNS = ["unusual", "unusual_reason"]
NO_ROW, BLANK_ROW = "it has no row among the predictions", "its prediction is blank"
NOT_OPENED, NO_MODEL = "the images were not opened", "only the model's predictions were given"


class UnopenedImages(Images):
    """Paths with empty metadata. The files need not exist."""

    def __init__(self, paths: list[str]) -> None:
        self.paths, self.metadata = paths, np.zeros(len(paths), METADATA_DTYPE)
        self.metadata["age"] = np.nan


class TableCohort(Cohort):
    """A cohort that is known from its table alone, and so has no duplicates."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.table, self.exclusions = manifest, manifest.table, manifest.exclusions
        self.images = UnopenedImages(self.table["path"].tolist())
        self.pixel_hashes = self.duplicates = np.arange(len(self))
        self.set_task(manifest.task)


@dataclass(frozen=True)
class ExternalData:
    """Row i of `cohort` is predicted by row i of `cells`, which keep their numbers in the file.

    Attributes:
        row_counts: The number of the file's rows, in all and by what became of them.
    """

    cohort: Cohort
    cells: pd.DataFrame
    outputs: ModelOutputs
    row_counts: dict[str, int]


def index_predictions(
    file: str,
    recipe: Recipe,
    settings: dict[str, Any],
    score_column: str | None,
    scale: Scale | None,
) -> ExternalData:
    """Read the predictions and the labels, and record each row that has no partner."""
    table = read_table(file, None)
    implied, options = infer_task_settings(table), recipe.data
    if "positive" in implied and options.positive is None and not options.classes:
        recipe = replace(recipe, data=replace(options, positive=implied["positive"]))
    kind = recipe.task or (None if options.positive is not None else implied.get("task"))
    manifest = read_manifest(recipe.build_sources(), task=kind, require_files=False)
    require_applicable_to_data(manifest.inapplicable_options, settings)
    if len(manifest.task.names) > 2:
        manifest.require_learnable(is_named=bool(kind))
    with prefix_errors(file, XrayfuseError):
        names = table.pop(_find_path_column(table, options.path_column))
        if file in (source.path for source in manifest.sources):
            table = table.drop(columns=manifest.label_columns)
        outputs = read_outputs(table, manifest, score_column, scale)
        manifest = _align_labels(manifest, outputs.task)
        paths, row_counts = _match_rows(names, outputs.values, manifest)
        labels = manifest.table[manifest.table["path"].isin(paths)].reset_index(drop=True)
        cells = table.loc[paths.index[pd.Index(paths).get_indexer(labels["path"])]]
        _require_test_rows(labels, cells, recipe)
    manifest = replace(manifest, table=_add_columns(labels, cells.drop(columns=outputs.headers)))
    require_columns(manifest, recipe)
    cohort = TableCohort(manifest)
    if _is_scored_by_xrayfuse(cells):  # These groups include duplicates and DICOM's patients.
        cohort.groups = find_groups([cohort.groups.astype(str), cells["group"].to_numpy(str)])
    return ExternalData(cohort, cells, outputs, row_counts)


def score_predictions(data: ExternalData, recipe: Recipe, threshold: float | str | None) -> Outcome:
    cohort, cells, rows = data.cohort, data.cells, np.arange(len(data.cohort))
    outputs = data.outputs.values.loc[cells.index].to_numpy()
    task, thresholds, threshold_source = _choose_thresholds(data, outputs, threshold)
    predictions = Predictions(cohort.targets, outputs, thresholds, cohort.groups)
    flags = cells.reset_index(drop=True).reindex(columns=FLAG_COLUMNS, fill_value="")
    flags["unusual"] = [bool(parse_boolean(cell)) for cell in flags["unusual"]]
    checks = {
        "patient_ids": check_patient_ids(cohort, rows),
        "training_images": build_check(None, NO_MODEL),
        "pretrained_weights": build_check(None, NO_MODEL, origins=[]),
        "fold_overlap": _check_folds(cohort),
        "duplicates": build_check(None, NOT_OPENED),
        "unusual_images": build_check(flags["unusual"].sum())
        if "unusual" in cells
        else build_check(None, NOT_OPENED),
        **dict.fromkeys(("shortcuts", "shift"), build_check(None, NO_MODEL)),
    }
    metrics = compute_study_metrics(cohort, task, rows, predictions, recipe) | {
        "checks": checks,
        "unusual": checks["unusual_images"]["found"],
        "data": describe_data(cohort, rows) | {"exact_copies": None, "near_copies": None},
        "external": {
            "rows": data.row_counts,
            "columns": data.outputs.headers,
            "scale": data.outputs.scale,
            "threshold_source": threshold_source,
            "has_only_decisions": bool(np.isin(outputs, (0, 1)).all()),
        },
    }
    metrics["verdict"] = make_section(metrics).format_full_verdict()
    diagnostics = flags if flags["unusual"].any() else flags[["unusual"]]
    return Outcome(cohort, task, rows, predictions, diagnostics, metrics, rows)


def _find_path_column(table: pd.DataFrame, labels_column: str | None) -> str:
    columns = find_named_columns(table.columns, labels_column) if labels_column else []
    if column := next(iter(columns), None) or find_role_column("path", table, None):
        return column
    raise XrayfuseError(
        f"no column among {format_truncated_list(table, 15)} names the images. Rename it to path"
    )


def _align_labels(manifest: Manifest, task: Task) -> Manifest:
    """Restrict the labels to the classes or findings that the predictions have."""
    table = manifest.table
    labels = task.labels.align_labels(Labels(table["label"], manifest.task.names))
    manifest.exclusions.add_rows(table["path"], labels.excluded)
    table = table.loc[labels.text.index].assign(label=labels.text)
    return replace(manifest, task=task, table=table)


def _match_rows(
    names: pd.Series, values: pd.DataFrame, manifest: Manifest
) -> tuple[pd.Series, dict[str, int]]:
    """Return the labelled path of each row that can be scored, and the counts of all rows."""
    labelled, exclusions = manifest.table["path"], manifest.exclusions
    paths = match_paths(names, [*labelled, *(record.path for record in exclusions.records)])
    is_unmatched, is_labelled = paths == "", paths.isin(labelled)
    if not is_labelled.any():
        raise XrayfuseError(
            f"none of its images, such as {format_truncated_list(names, 2)}, is among the "
            f"labelled ones, such as {format_truncated_list(labelled, 2)}"
        )
    has_blank = values.drop(columns=["low", "high"], errors="ignore").isna().any(axis=1)
    is_blank = is_labelled & has_blank
    usable = paths[is_labelled & ~is_blank]
    if usable.empty:
        raise XrayfuseError("the prediction of every labelled image is blank")
    usable_rows = pd.concat([usable, values.loc[usable.index]], axis=1, ignore_index=True)
    distinct = usable[~usable_rows.duplicated()]
    if (is_repeated := distinct.duplicated()).any():
        rows = distinct.index[distinct == distinct[is_repeated].iloc[0]]
        raise XrayfuseError(
            f"{distinct[is_repeated].nunique():,} images have several different predictions, such "
            f"as '{names[rows[0]]}' in rows {format_truncated_list(map(str, rows))}. If those are "
            "from several folds or models, average them, or keep the rows of one"
        )
    row_names = names.mask(names == "", "row " + names.index.to_series().astype(str))
    reason = "it has a prediction, but no row among the labels"
    exclusions.add(row_names[is_unmatched].unique(), reason, kind=ExclusionKind.UNLABELLED)
    missing = labelled[~labelled.isin(distinct)]
    reasons = np.where(missing.isin(paths), BLANK_ROW, NO_ROW).tolist()
    exclusions.add(missing, reasons, kind=ExclusionKind.NO_PREDICTION)
    if len(renamed := distinct[distinct != names[distinct.index]]):
        print_note(
            f"Matched the predictions by name: '{names[renamed.index[0]]}' is {renamed.iloc[0]}."
        )
    return distinct, {
        "total": len(names),
        "scored": len(distinct),
        "repeated": len(usable) - len(distinct),
        "blank": int(is_blank.sum()),
        "unmatched": int(is_unmatched.sum()),
        "excluded": int((~is_labelled & ~is_unmatched).sum()),
    }


def _require_test_rows(labels: pd.DataFrame, cells: pd.DataFrame, recipe: Recipe) -> None:
    """Refuse to pool test images with training images, unless a filter names the splits."""
    filtered_columns = [name.removesuffix("!") for name in parse_rules(recipe.data.where or {})]
    if _is_scored_by_xrayfuse(cells) or find_role_column("split", filtered_columns, None):
        return
    advice = "Pass --data.where split=test, or 'split=*' if the model was trained on none of them"
    columns = {advice: labels["split"]}
    if header := find_role_column("split", cells, None):
        columns["Keep only the rows of one split"] = cells[header].map(parse_split_name)
    for advice, splits in columns.items():
        is_test, is_other = splits == "test", splits.isin(["train", "val"])
        if is_test.any() and is_other.any():
            raise XrayfuseError(
                f"it predicts {is_test.sum():,} test images together with {is_other.sum():,} "
                f"training or validation images. {advice}"
            )


def _add_columns(labels: pd.DataFrame, cells: pd.DataFrame) -> pd.DataFrame:
    """Add the columns that only the predictions have, such as the fold or the patient."""
    cells = cells.reset_index(drop=True)
    if (labels["patient"] == "").all() and (header := find_role_column("patient", cells, None)):
        labels = labels.assign(patient=cells.pop(header))
    return labels.join(cells[[name for name in cells if not find_named_columns(labels, name)]])


def _is_scored_by_xrayfuse(cells: pd.DataFrame) -> bool:
    return {"unusual", "group"} <= set(cells)


def _check_folds(cohort: Cohort) -> dict[str, Any]:
    """Count the patients whose out-of-fold predictions come from several folds."""
    if not (headers := find_named_columns(cohort.table.columns, "fold")):
        return build_check(None, "no column is called fold")
    if not cohort.has_patient.any():
        return build_check(None, "patients are not known")
    return build_check((cohort.table[headers[0]].groupby(cohort.patients).nunique() > 1).sum())


def _choose_thresholds(
    data: ExternalData, outputs: np.ndarray, threshold: float | str | None
) -> tuple[Task, np.ndarray, str]:
    """Return the task with its goal, each row's thresholds, and where those come from."""
    task, text = data.cohort.task, str(threshold)
    thresholds, source = data.outputs.thresholds.loc[data.cells.index].to_numpy(), "table"
    is_thresholded = np.isin(task.names, task.metrics.auroc_names)
    if threshold is None and np.isnan(thresholds).all():
        return task, np.full_like(thresholds, 0.5 if task.is_multilabel else np.nan), "default"
    if "=" in text:
        task = task.with_goal(text).fit_to_targets(data.cohort.targets, data.cohort.groups)
        return task, _cross_validate_thresholds(task, data.cohort, outputs), "folds"
    if threshold is not None:
        task.with_goal("sensitivity=1")  # Raises unless the task can have a threshold.
        if not 0 <= (probability := parse_number(text)) <= 1:
            raise XrayfuseError(
                f"--threshold must be a probability, or a goal such as sensitivity=0.9, got {text}"
            )
        thresholds = np.tile(np.where(is_thresholded, probability, np.nan), (len(outputs), 1))
        source = "option"
    if np.isnan(thresholds[:, is_thresholded]).any():
        raise XrayfuseError("some predictions have no threshold. Fill them in, or pass --threshold")
    task = replace(task, goal=FIXED_GOAL) if isinstance(task, Multiclass) else task
    return task, thresholds, source


def _cross_validate_thresholds(task: Task, cohort: Cohort, outputs: np.ndarray) -> np.ndarray:
    """Choose each image's thresholds on the folds that do not contain its group."""
    if (counts := count_groups(cohort, np.arange(len(cohort)))).min() < MIN_LOCAL_CASES:
        raise XrayfuseError(
            f"--threshold needs {MIN_LOCAL_CASES} patients or images to aim at a goal, but "
            f"{counts.idxmin()} has {counts.min()}"
        )
    targets, thresholds = cohort.targets, np.empty_like(outputs)
    for is_test in make_fold_masks(task, targets, cohort.groups, THRESHOLD_FOLDS):
        thresholds[is_test] = task.decisions.fit_thresholds(outputs[~is_test], targets[~is_test])
    return thresholds
