"""The audit's shortcut controls: image statistics, table columns and the non-lung region."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from xrayfuse.data.cohort import Cohort
from xrayfuse.data.plan import INNER_FOLDS, Split, count_groups, make_inner_folds
from xrayfuse.evaluation.breakdown import assign_subgroups
from xrayfuse.evaluation.controls import score_column_control, score_control, score_image_controls
from xrayfuse.io.column_types import IDENTIFIER_HEADER, ColumnType, parse_column
from xrayfuse.io.images import UnreadableImagesError, summarize_failures
from xrayfuse.io.rendering import to_unit_range
from xrayfuse.preprocess.options import PreprocessOptions
from xrayfuse.preprocess.preprocessor import Preprocessor

Shortcuts = dict[str, dict[str, Any]]

MAX_SEGMENTED = 2400
OUTSIDE_LUNGS_SIZE = 32
# A column with more values, or fewer rows for each, holds ids or free text.
MAX_VALUES, MIN_ROWS_PER_VALUE = 50, 4


class CheckSkipped(Exception):
    """Raised if a check cannot run on the data. The message is the reason."""


def find_shortcuts(
    cohort: Cohort, seed: int, device: torch.device
) -> tuple[Shortcuts, dict[str, str]]:
    """Return the scores of each control, and the reason for each check that was skipped."""
    try:
        scored, folds = make_control_folds(cohort, np.arange(len(cohort)), seed)
    except CheckSkipped as reason:
        return {}, {"Shortcuts": str(reason)}
    skipped = {}
    if small_classes := [name for name in cohort.task.names if name not in scored.task.names]:
        skipped["Small classes"] = f"Too small to test for shortcuts: {', '.join(small_classes)}."
    controls = score_image_controls(scored, folds) | _score_columns(scored, folds)
    controls = {name: scores | _get_baselines(scored) for name, scores in controls.items()}
    try:
        controls["outside_lungs"] = _score_outside_lungs(scored, seed, device)
    except CheckSkipped as reason:
        skipped["Outside the lungs"] = str(reason)
    return controls, skipped


def _score_columns(cohort: Cohort, folds: list[Split]) -> Shortcuts:
    controls = {}
    for name in cohort.manifest.other_columns:
        cells = cohort.table[name].str.strip()
        is_identifier = parse_column(cells, patients=cohort.patients).type is ColumnType.IDENTIFIER
        if is_identifier or IDENTIFIER_HEADER.search(name):
            continue
        codes, values = pd.factorize(assign_subgroups(cells))
        if 2 <= len(values) <= min(MAX_VALUES, len(cohort) / MIN_ROWS_PER_VALUE):
            scores = score_column_control(codes, cohort, folds)
            controls[f"column:{name}"] = {"description": f"the column '{name}'"} | scores
    return controls


def _score_outside_lungs(cohort: Cohort, seed: int, device: torch.device) -> dict[str, Any]:
    rows = np.arange(len(cohort))
    rows = cohort.task.strata.sample_rows(cohort.targets, rows, MAX_SEGMENTED, seed)
    sample = _select_rows(cohort, rows)
    preprocessor = Preprocessor(PreprocessOptions(lungs="outside"))
    preprocessor.to(device)
    preprocessor.use_masks(sample.table, None)
    try:
        keys, stores, warnings = sample.images.decode([OUTSIDE_LUNGS_SIZE], preprocessor)
    except UnreadableImagesError as error:
        raise CheckSkipped(f"{summarize_failures(error.failures.values())}.") from error
    # An image with an implausible mask stays whole, so it would show its lungs.
    masked_rows = np.flatnonzero(warnings.get_rows(keys)[:] == b"")
    try:
        scored, folds = make_control_folds(sample, masked_rows, seed)
    except CheckSkipped as reason:
        message = f"Plausible lungs were found in {len(masked_rows):,} of {len(sample):,} images."
        raise CheckSkipped(f"{message} {reason}") from None
    rows = pd.Index(sample.images.paths).get_indexer(scored.images.paths)
    resized = to_unit_range(stores[OUTSIDE_LUNGS_SIZE].get_rows(keys)[rows])
    scores = score_control(resized.reshape(len(rows), -1), scored, folds)
    return {"description": "what lies outside the lungs"} | scores | _get_baselines(scored)


def make_control_folds(cohort: Cohort, rows: np.ndarray, seed: int) -> tuple[Cohort, list[Split]]:
    """Return the cohort of the `rows` whose class has a group per fold, and its folds."""
    is_large = (count_groups(cohort, rows) >= INNER_FOLDS).to_numpy()
    strata = cohort.task.strata.build_required_masks(cohort.targets[rows]).to_numpy()
    rows = rows[strata[:, is_large].any(axis=1)]
    too_few_error = CheckSkipped(
        f"This needs two classes with {INNER_FOLDS} patients or distinct images each."
    )
    if cohort.table["label"].iloc[rows].nunique() < 2:
        raise too_few_error
    cohort, rows = _select_rows(cohort, rows), np.arange(len(rows))
    test_folds = make_inner_folds(cohort, Split(rows, rows[:0], rows[:0], seed=seed))
    if len(test_folds) < INNER_FOLDS:  # Possible if groups span classes.
        raise too_few_error
    return cohort, [Split(np.setdiff1d(rows, test), rows[:0], test) for test in test_folds]


def _select_rows(cohort: Cohort, rows: np.ndarray) -> Cohort:
    if len(rows) == len(cohort):
        return cohort
    subset = cohort.select_rows(rows)
    subset.set_task(subset.task.restrict_to_targets(subset.targets))
    subset.groups = cohort.groups[rows]  # Excluded rows may link the remaining ones.
    return subset


def _get_baselines(cohort: Cohort) -> dict[str, Any]:
    return {"n": len(cohort)} | cohort.task.metrics.get_baselines()
