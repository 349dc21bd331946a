"""Reads the outputs of any model from a table, as the columns of a task."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from xrayfuse.data.manifest import Manifest
from xrayfuse.data.tables import find_column
from xrayfuse.errors import XrayfuseError
from xrayfuse.io.column_types import ColumnType, format_cells, parse_column, resolve_separators
from xrayfuse.matching import format_truncated_list, match_spellings, normalize_header
from xrayfuse.tasks.base import Task
from xrayfuse.tasks.findings import NO_SELECTED_FINDING, is_no_finding
from xrayfuse.tasks.multiclass import Multiclass
from xrayfuse.tasks.multilabel import Multilabel

Scale = Literal["probability", "percent", "logit"]

# Header prefixes, as in `p_Effusion`, in order of priority.
PREFIXES = ("p", "prob", "proba", "probability", "score", "logit", "pred")
# Patterns for the header of the only score column, in order of priority.
SCORE_HEADERS = (
    "(y|model|pred|predicted)?(p|prob|proba|probability|score|logit|risk|output)s?",
    "y?(pred|prediction|predicted|hat)s?",
)
ROUNDING_TOLERANCE = 0.0051  # Of a probability with two decimals.
MIN_TOP_CLASS_ROWS = 10


@dataclass(frozen=True)
class ModelOutputs:
    """A prediction table's numbers, indexed by row, with NaN for a blank cell.

    Attributes:
        values: Has `task.formatter.output_columns`.
        thresholds: Has the table's own threshold, if any, for each of `task.names`.
        headers: The columns that `values` came from.
        scale: The scale of those columns. None for regression.
    """

    task: Task
    values: pd.DataFrame
    thresholds: pd.DataFrame
    headers: list[str]
    scale: Scale | None = None


def infer_task_settings(table: pd.DataFrame) -> dict[str, str]:
    """Return the `task` or the `positive` label that the columns of `predict` imply."""
    if {"prediction", "low", "high"} <= set(table):
        return {"task": "regression"}
    names = list(_find_prefixed_columns(table, "p"))
    if any(f"threshold_{name}" in table for name in names):
        return {"task": "multilabel"}
    positives = [name for name in names if f"not {name}" in names]
    return {"positive": positives[0]} if positives and len(names) == 2 else {}


def read_outputs(
    table: pd.DataFrame, manifest: Manifest, score_column: str | None, scale: Scale | None
) -> ModelOutputs:
    """Return the outputs in `table`, whose columns are named after the labels of `manifest`."""
    task, columns = manifest.task, _find_output_columns(table, manifest.task, score_column)
    if isinstance(task, Multiclass):
        return _read_classes(table, manifest, task, columns, scale)
    if isinstance(task, Multilabel):
        return _read_findings(table, task, columns, scale)
    if scale:
        raise XrayfuseError(f"--scale does not apply to {task.kind}")
    header = columns.get(task.names[0]) or columns[""]
    headers = {"prediction": header, "low": "low", "high": "high", "estimate": "estimate"}
    numbers = _parse_columns(table, headers)
    numbers["prediction"] = numbers["prediction"].fillna(numbers.pop("estimate"))
    return ModelOutputs(task, numbers, _parse_columns(table, {task.names[0]: ""}), [header])


def _find_output_columns(table: pd.DataFrame, task: Task, header: str | None) -> dict[str, str]:
    """Map each class or finding to its column. A score column without one has the name ""."""
    headers = [find_column(table, header, "--score_column")] if header else list(table)
    for prefix in PREFIXES:
        columns = _find_prefixed_columns(headers, prefix)
        spellings = match_spellings(columns, task.names)
        if set(spellings.values()) & set(task.names):
            return {spellings[name]: column for name, column in columns.items()}
    spellings = match_spellings(headers, task.names)
    named = {name: column for column, name in spellings.items() if name in task.names}
    if len(task.names) <= (2 if isinstance(task, Multiclass) else 1):
        for pattern in () if header or len(named) > 1 else SCORE_HEADERS:
            matches = [name for name in headers if re.fullmatch(pattern, normalize_header(name))]
            if len(matches) > 1:
                raise XrayfuseError(
                    f"the score could be in any of the columns {format_truncated_list(matches)}. "
                    "Choose with --score_column"
                )
            if matches:
                return {"": matches[0]}
        named = named or ({"": headers[0]} if header else {})
    if not named:
        raise XrayfuseError(
            f"none of the columns {format_truncated_list(headers, 10)} is named after a label, "
            f"as in {format_truncated_list((f'p_{name}' for name in task.names), 5)}. Rename "
            "them. For one column of scores, name it with --score_column and, unless there are "
            "two classes, pass --data.positive LABEL or --task regression"
        )
    return named


def _find_prefixed_columns(headers: Sequence[str] | pd.DataFrame, prefix: str) -> dict[str, str]:
    matches = (re.fullmatch(rf"(?is){prefix}s?_(.+)", str(header)) for header in headers)
    return {match[1]: match[0] for match in matches if match}


def _read_findings(
    table: pd.DataFrame, task: Multilabel, columns: dict[str, str], scale: Scale | None
) -> ModelOutputs:
    columns = {name or task.names[0]: columns[name] for name in columns if not is_no_finding(name)}
    values, scale = _read_probabilities(table, columns, scale, is_exclusive=False)
    names = values.dropna(axis=1, how="all").columns.tolist()
    given = _find_prefixed_columns(table, "threshold")
    headers = dict.fromkeys(names, "threshold")
    headers |= {
        name: given[key] for key, name in match_spellings(given, names).items() if name in names
    }
    thresholds, _ = _read_probabilities(table, headers, scale, is_exclusive=False)
    # `predict` leaves the threshold of a finding blank if it was too rare to learn.
    too_rare = [name for name in names if headers[name] in table and thresholds[name].isna().all()]
    negative_label = NO_SELECTED_FINDING if set(task.names) - set(names) else task.negative_label
    task = Multilabel(names, too_rare, negative_label=negative_label)
    return ModelOutputs(task, values[names], thresholds, [columns[name] for name in names], scale)


def _read_classes(
    table: pd.DataFrame,
    manifest: Manifest,
    task: Multiclass,
    columns: dict[str, str],
    scale: Scale | None,
) -> ModelOutputs:
    is_exclusive = len(columns) > 1
    if manifest.positive:  # The other columns are either the other classes, or other findings.
        labels = list(chain(task.names, *manifest.merged_labels.values()))
        is_exclusive &= set(match_spellings(columns, labels).values()) <= set(labels)
        is_exclusive &= not any("|" in label for label in labels)
    values, scale = _read_probabilities(table, columns, scale, is_exclusive)
    headers = list(columns.values())
    if (manifest.positive and set(columns) != set(task.names)) or len(columns) == 1:
        name = next(name for name in [task.positive, *task.names, ""] if name in columns)
        task, headers = _choose_positive(task, name), [columns[name]]
        if not name and values[name].count() >= MIN_TOP_CLASS_ROWS and values[name].min() >= 0.5:
            raise XrayfuseError(
                f"every '{headers[0]}' is at least 0.5, as the probability of the predicted class "
                f"is. If it is that of {task.positive}, rename the column to p_{task.positive}"
            )
        scores, scored_class = values[name], name or task.positive
        values = pd.DataFrame(
            {key: scores if key == scored_class else 1 - scores for key in task.names}
        )
    elif set(columns) != set(task.names):
        if set(columns) - set(task.names) and set(task.names) - set(columns):
            raise XrayfuseError(
                f"it has the classes {format_truncated_list(columns, 10)}, but the labels are "
                f"{format_truncated_list(task.names, 10)}. Rename the columns, or the labels with "
                "--data.classes"
            )
        task = Multiclass.from_classes(list(columns), counts=manifest.table["label"].value_counts())
    has_threshold = task.positive and (task.positive in columns or "" in columns)
    threshold_headers = {
        name: "threshold" if has_threshold and name == task.positive else "" for name in task.names
    }
    thresholds, _ = _read_probabilities(table, threshold_headers, scale, is_exclusive=False)
    return ModelOutputs(task, values[task.names], thresholds, headers, scale)


def _choose_positive(task: Multiclass, name: str | None) -> Multiclass:
    """Return the binary task for one score column, which is that of the class `name` if known."""
    if task.positive is None or (task.is_positive_guessed and not name):
        raise XrayfuseError(
            f"it has one score column, and the labels are {format_truncated_list(task.names, 10)}. "
            "Name the class that high scores stand for with --data.positive"
        )
    return Multiclass(task.names, name) if task.is_positive_guessed else task


def _read_probabilities(
    table: pd.DataFrame, columns: dict[str, str], scale: Scale | None, is_exclusive: bool
) -> tuple[pd.DataFrame, Scale]:
    """Return `columns` as probabilities, which sum to 1 if `is_exclusive`, and their scale."""
    values, cells = _parse_columns(table, columns), table.filter(columns.values())
    totals = values.dropna().sum(axis=1)
    if not scale and all(normalize_header(header).startswith("logit") for header in cells):
        scale = "logit"
    elif not scale:
        has_percent_sign = any(column.str.endswith("%").any() for _, column in cells.items())
        is_percent = has_percent_sign or (is_exclusive and abs(totals.median() - 100) < 1)
        scale = "percent" if is_percent else "probability"
    if scale == "logit":
        values[:] = softmax(values.to_numpy(), axis=1) if is_exclusive else expit(values)
        return values, scale
    maximum = 100 if scale == "percent" else 1
    for name, column in values.items():
        if (is_invalid := (column < 0) | (column > maximum * (1 + 1e-6))).any():
            raise XrayfuseError(
                f"the column '{columns[name]}' should be from 0 to {maximum}, but holds "
                f"{format_cells(table[columns[name]][is_invalid])}. Pass --scale logit for logits, "
                "log-probabilities and decision values, or --scale percent"
            )
    is_off = (totals / maximum - 1).abs() > ROUNDING_TOLERANCE * len(columns)
    if is_exclusive and is_off.any():
        raise XrayfuseError(
            f"the columns {format_truncated_list(cells, 10)} sum to {totals[is_off.idxmax()]:.3g} "
            f"in row {is_off.idxmax()}, not to {maximum}. Pass --task multilabel if each is a "
            "finding of its own, --scale logit if they are logits, or --score_column to use one"
        )
    return (values / maximum).clip(upper=1), scale


def _parse_columns(table: pd.DataFrame, columns: dict[str, str]) -> pd.DataFrame:
    """Parse the column for each name. A column that `table` lacks is all NaN."""
    numbers = {
        name: _parse_numbers(table[header]) for name, header in columns.items() if header in table
    }
    return pd.DataFrame(numbers, table.index, list(columns), dtype=float)


def _parse_numbers(cells: pd.Series) -> pd.Series:
    # Most cells are plain numbers, which `parse_column` would take seconds to read.
    is_plain = np.isfinite(pd.to_numeric(cells, errors="coerce"))
    if is_plain.all():
        return cells.astype(object).astype(float)
    column = parse_column(resolve_separators(cells), ColumnType.NUMBER)
    column.require_valid("Correct those cells, or name the scores with --score_column")
    return column.numbers
