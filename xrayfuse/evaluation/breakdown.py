"""Scores by subgroup and by patient."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from xrayfuse.console import print_note
from xrayfuse.data.cohort import Cohort
from xrayfuse.errors import XrayfuseError
from xrayfuse.io.column_types import Column, ColumnType, bin_by_quantile, parse_column
from xrayfuse.matching import sort_naturally, unify_spellings
from xrayfuse.tasks.base import Predictions, Task

MISSING = "(missing)"
BIN_COUNT = 4


class Breakdown(NamedTuple):
    """A column to stratify the scores by and, for numbers, the edges of its bins."""

    column: str
    edges: Sequence[float] = ()

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a `--by` value such as `sex` or `age=18/40/65`."""
        column, equals, edges = str(text).partition("=")
        try:
            return cls(column.strip(), sorted(set(map(float, edges.split("/")))) if equals else ())
        except ValueError:
            raise XrayfuseError(f"--by takes bands as in age=18/40/65, not '{text}'") from None

    def get_subgroups(self, cohort: Cohort, rows: np.ndarray | slice = slice(None)) -> pd.Series:
        """Return the subgroup of each of `rows`."""
        report_invalid_cells(parse_cohort_column(cohort, self.column, "--by"))
        cells = cohort.get_column(self.column, "--by").iloc[rows]
        return assign_subgroups(cells, self.edges).rename(cells.name)


def score_subgroups(
    task: Task, predictions: Predictions, subgroups: pd.Series
) -> list[dict[str, Any]]:
    """Return the summary metrics of each non-empty category of `subgroups`."""
    rows = []
    for name in subgroups.cat.categories:
        if (is_member := (subgroups == name).to_numpy()).any():
            members = predictions.select_rows(is_member)
            scores = task.metrics.compute_summary_metrics(members)
            counts = {"n": len(members.groups), "n_groups": len(set(members.groups))}
            rows.append({"value": name, **counts, **scores})
    return rows


def aggregate_by_patient(task: Task, predictions: Predictions, patients: np.ndarray) -> Predictions:
    """Return one row per patient, with the mean output of all their images."""

    def group_by_patient(values: np.ndarray) -> Any:
        return pd.DataFrame(values).groupby(patients)

    # A patient is in one fold, so all their images were decided by one threshold.
    return Predictions(
        task.labels.aggregate_patient_targets(predictions.targets, patients),
        group_by_patient(predictions.outputs).mean().to_numpy(),
        group_by_patient(predictions.thresholds).first().to_numpy(),
        group_by_patient(predictions.groups).first().to_numpy()[:, 0],
        group_by_patient(predictions.get_rankings()).mean().to_numpy(),
    )


def assign_subgroups(cells: pd.Series, edges: Sequence[float] = ()) -> pd.Series:
    """Return each cell's subgroup, as a categorical. Numbers are cut at `edges` or quartiles."""
    column = parse_column(cells.str.strip())
    if edges:
        column = parse_column(column.cells, ColumnType.NUMBER)
        if column.invalid_share >= 0.5:
            raise XrayfuseError(f"--by {cells.name}: bands need a column of numbers")
        inner_names = [f"{low:g} to under {high:g}" for low, high in pairwise(edges)]
        names = [f"under {edges[0]:g}", *inner_names, f"{edges[-1]:g} and over"]
        subgroups = pd.cut(column.numbers, [-np.inf, *edges, np.inf], right=False, labels=names)
    elif column.is_measurement:
        subgroups = bin_by_quantile(column.numbers, BIN_COUNT)
    else:
        text = unify_spellings(column.cells[~column.cells.isin(["", MISSING, *column.invalid])])
        # Spellings of one value, such as 1 and TRUE, are one subgroup.
        text = text.groupby(column.numbers[text.index]).transform("first").fillna(text)
        subgroups = text.reindex(cells.index).astype(pd.CategoricalDtype(sort_naturally(text)))
    return subgroups.cat.add_categories(MISSING).fillna(MISSING)


def parse_cohort_column(cohort: Cohort, name: str, option: str) -> Column:
    """Parse a covariate or a subgroup column. Refuse an identifier or an ambiguous number."""
    cells = cohort.manifest.index_by_row(cohort.get_column(name, option))
    column = parse_column(cells, patients=cohort.patients)
    if column.type is ColumnType.IDENTIFIER:
        raise XrayfuseError(
            f"{option} {name}: the column is an identifier, with {cells.nunique():,} different "
            f"values for {len(cells):,} images"
        )
    column.require_unambiguous()
    return column


def report_invalid_cells(column: Column) -> None:
    if len(column.invalid):
        print_note(f"Some cells count as missing: {column.describe_invalid()}.")
