"""Assigns rows to the training, validation and test splits. No group spans two splits."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from xrayfuse.console import print_note
from xrayfuse.data.cohort import Cohort
from xrayfuse.data.exclusions import ExclusionKind
from xrayfuse.errors import XrayfuseError
from xrayfuse.matching import sort_naturally, unify_spellings
from xrayfuse.splits.stratified import assign_stratified_folds
from xrayfuse.tasks.base import Task

TEST_FRACTION = 0.2
VALIDATION_FRACTION = 0.15
INNER_FOLDS = 5
MAX_SITES = 50
# For each class. With fewer, the validation loss is too noisy for early stopping.
MIN_VALIDATION_ROWS = 10


@dataclass(frozen=True, eq=False)
class Split:
    """Row indices. A network is fitted on `train` and validated on `val`; a head uses both.

    Attributes:
        sites: The site of each cohort row, if tuning holds out whole sites.
    """

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray
    name: str = "final"
    seed: int = 0
    sites: np.ndarray | None = None

    @property
    def development(self) -> np.ndarray:
        return np.union1d(self.train, self.val)


@dataclass(frozen=True)
class Plan:
    """The splits whose test rows give the score, and the split that gives the saved model.

    Attributes:
        excluded: The `reason` and `kind` of each row that no model is fitted or scored on.
        column: The table column whose values define the folds, if any.
    """

    scored: list[Split]
    final: Split
    excluded: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=["reason", "kind"]))
    column: pd.Series | None = None

    @property
    def is_cross_validation(self) -> bool:
        return len(self.scored) > 1

    @property
    def used_rows(self) -> np.ndarray:
        """The rows that any model is fitted or scored on."""
        tests = (split.test for split in self.scored)
        return np.unique(np.concatenate([self.final.development, *tests]))

    @property
    def all_splits(self) -> list[Split]:
        return [*self.scored, self.final] if self.is_cross_validation else [self.final]


def plan_splits(cohort: Cohort, folds: int | str | None = None, seed: int = 0) -> Plan:
    """Plan cross-validation over `folds`, else use the given test split, else hold out 20%."""
    given_splits, rows = cohort.table["split"].to_numpy(), np.arange(len(cohort))
    test = rows[given_splits == "test"]
    development = _drop_overlapping_rows(cohort, rows[given_splits != "test"], test)
    excluded = _describe_overlap(np.setdiff1d(rows[given_splits != "test"], development), "test")
    if not len(development):
        raise XrayfuseError(
            "nothing is left to train on: every image shares a patient or pixels with a test image"
        )
    if folds:
        reason = "it is in the given test split, which cross-validation does not use"
        unused = pd.DataFrame({"reason": reason, "kind": ExclusionKind.UNUSED_TEST_SPLIT}, test)
        excluded = pd.concat([excluded, unused])
        if isinstance(folds, str):
            return _plan_column_folds(cohort, development, test, folds, seed, excluded)
        _require_groups(cohort, development, max(folds, 3) + (folds == 2), f"{folds} folds")
        fold_indices = _assign_folds(cohort, development, [1] * folds, seed)
        fold_rows = [development[fold_indices == fold] for fold in range(folds)]
        scored = [
            _build_split(cohort, np.setdiff1d(development, rows), rows, f"fold-{fold}", seed)
            for fold, rows in enumerate(fold_rows)
        ]
        return Plan(scored, _build_split(cohort, development, test, "final", seed), excluded)
    if not len(test):
        _require_groups(cohort, development, 3, "training, validation and test")
        development, test = _hold_out_fraction(cohort, development, TEST_FRACTION, seed)
    split = _build_split(cohort, development, test, "final", seed)
    if len(val := development[given_splits[development] == "val"]):
        if _get_required_strata(cohort, val).sum().min() >= MIN_VALIDATION_ROWS:
            train = _drop_overlapping_rows(cohort, np.setdiff1d(development, val), val)
            _require_groups(cohort, train, 1, "training")
            split = Split(train, val, test, seed=seed)
            overlapping_rows = np.setdiff1d(development, split.development)
            excluded = pd.concat([excluded, _describe_overlap(overlapping_rows, "validation")])
        else:
            print_note(
                f"The {len(val)} validation images are too few; they are added to the training set."
            )
    return Plan([split], split, excluded)


def plan_single_fit(cohort: Cohort, seed: int = 0) -> Plan:
    """Plan one fit on all rows, with no test split."""
    rows = np.arange(len(cohort))
    split = _build_split(cohort, rows, rows[:0], "final", seed)
    return Plan([split], split)


def make_inner_folds(cohort: Cohort, split: Split) -> list[np.ndarray]:
    """Return folds of `split.development`, for tuning and calibration."""
    rows = split.development
    if site_folds := _make_site_folds(cohort, rows, split.sites):
        return site_folds
    fold_count = min(INNER_FOLDS, count_groups(cohort, rows).min())
    fold_indices = _assign_folds(cohort, rows, [1] * fold_count, split.seed)
    if not (folds := _select_usable_folds(cohort, rows, fold_indices)):
        raise XrayfuseError("too few patients or distinct images to form folds for calibration")
    return folds


def make_fold_masks(
    task: Task, targets: np.ndarray, groups: np.ndarray, fold_count: int, seed: int = 0
) -> list[np.ndarray]:
    """Return a row mask for each non-empty stratified fold of whole groups."""
    strata = task.strata.build_masks(targets).to_numpy()
    fold_indices = assign_stratified_folds(strata, groups, [1] * fold_count, seed)
    return [fold_indices == fold for fold in np.unique(fold_indices)]


def has_site_folds(cohort: Cohort, split: Split) -> bool:
    return bool(_make_site_folds(cohort, split.development, split.sites))


def count_groups(cohort: Cohort, rows: np.ndarray) -> pd.Series:
    """Count the groups among `rows` in each stratum that a fit requires."""
    return _get_required_strata(cohort, rows).groupby(cohort.groups[rows]).any().sum()


def _plan_column_folds(
    cohort: Cohort,
    development: np.ndarray,
    test: np.ndarray,
    name: str,
    seed: int,
    excluded: pd.DataFrame,
) -> Plan:
    column = cohort.get_column(name, "--folds")
    column = unify_spellings(column).rename(column.name)
    sites = column.to_numpy(str)
    values = sort_naturally(sites[development])
    if "" in values:
        blank_rows = development[sites[development] == ""]
        raise XrayfuseError(
            f"--folds {name}: {len(blank_rows):,} images have no {name}, such as "
            f"{cohort.images.paths[blank_rows[0]]}. Fill it in, or leave them out with --data.where"
        )
    if not 2 <= len(values) <= MAX_SITES:
        raise XrayfuseError(
            f"--folds {name} needs 2 to {MAX_SITES} values, but there are {len(values):,}"
        )
    scored = []
    for fold, value in enumerate(values):
        is_held_out = sites[development] == value
        held_out, other_rows = development[is_held_out], development[~is_held_out]
        training_rows = _drop_overlapping_rows(cohort, other_rows, held_out)
        if overlap_count := len(other_rows) - len(training_rows):
            print_note(
                f"While {value} is held out, so are {overlap_count:,} images that share a "
                "patient or pixels with it."
            )
        _require_groups(cohort, training_rows, 2, f"training without {value}")
        scored.append(_build_split(cohort, training_rows, held_out, f"fold-{fold}", seed, sites))
    final = _build_split(cohort, development, test, "final", seed, sites)
    return Plan(scored, final, excluded, column)


def _build_split(
    cohort: Cohort,
    development: np.ndarray,
    test: np.ndarray,
    name: str,
    seed: int,
    sites: np.ndarray | None = None,
) -> Split:
    _require_groups(cohort, development, 2, "training and validation")
    site_folds = [
        rows
        for rows in _make_site_folds(cohort, development, sites)
        if 2 * len(rows) <= len(development)
        and _get_required_strata(cohort, rows).sum().min() >= MIN_VALIDATION_ROWS
    ]
    if site_folds:
        errors = [abs(len(rows) / len(development) - VALIDATION_FRACTION) for rows in site_folds]
        val = site_folds[np.argmin(errors)]
        train = np.setdiff1d(development, val)
    else:
        train, val = _hold_out_fraction(cohort, development, VALIDATION_FRACTION, seed)
    _require_groups(cohort, train, 1, "training")
    return Split(train, val, test, name, seed, sites)


def _make_site_folds(
    cohort: Cohort, rows: np.ndarray, sites: np.ndarray | None
) -> list[np.ndarray]:
    """Return folds of whole sites, or [] unless the usable folds cover every stratum."""
    if sites is None:
        return []
    # A group that spans sites is assigned to the first.
    group_sites = pd.Series(sites[rows]).groupby(cohort.groups[rows]).transform("first")
    folds = _select_usable_folds(cohort, rows, pd.factorize(group_sites)[0] % INNER_FOLDS)
    return folds if folds and count_groups(cohort, np.concatenate(folds)).all() else []


def _select_usable_folds(
    cohort: Cohort, rows: np.ndarray, fold_indices: np.ndarray
) -> list[np.ndarray]:
    """Return the rows of each fold whose complement still contains every required stratum."""
    return [
        rows[fold_indices == fold]
        for fold in np.unique(fold_indices)
        if _get_required_strata(cohort, rows[fold_indices != fold]).any().all()
    ]


def _assign_folds(
    cohort: Cohort, rows: np.ndarray, fractions: list[float], seed: int
) -> np.ndarray:
    strata = cohort.task.strata.build_masks(cohort.targets[rows]).to_numpy()
    return assign_stratified_folds(strata, cohort.groups[rows], fractions, seed)


def _hold_out_fraction(
    cohort: Cohort, rows: np.ndarray, fraction: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    fold_indices = _assign_folds(cohort, rows, [1 - fraction, fraction], seed)
    return rows[fold_indices == 0], rows[fold_indices == 1]


def _drop_overlapping_rows(cohort: Cohort, rows: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    return rows[~np.isin(cohort.groups[rows], cohort.groups[held_out])]


def _describe_overlap(rows: np.ndarray, split_name: str) -> pd.DataFrame:
    reason = f"it shares a patient or pixels with a {split_name} image"
    return pd.DataFrame({"reason": reason, "kind": ExclusionKind.SPLIT_OVERLAP}, rows)


def _get_required_strata(cohort: Cohort, rows: np.ndarray) -> pd.DataFrame:
    return cohort.task.strata.build_required_masks(cohort.targets[rows])


def _require_groups(cohort: Cohort, rows: np.ndarray, min_count: int, purpose: str) -> None:
    counts = count_groups(cohort, rows)
    if counts.min() < min_count:
        raise XrayfuseError(
            f"{counts.idxmin()} is too small for {purpose}: it has {counts.min()} patients or "
            f"distinct images for training, and needs {min_count}"
        )
