"""Parses one source's labels with a task, and summarises the labelled rows."""

import pandas as pd

from xrayfuse.console import print_note
from xrayfuse.data.columns import are_image_ids
from xrayfuse.data.exclusions import Exclusions
from xrayfuse.data.listing import Listing
from xrayfuse.errors import NoLabelsError, XrayfuseError, prefix_errors
from xrayfuse.matching import format_truncated_list, normalize_identifier
from xrayfuse.tasks.base import Task
from xrayfuse.tasks.labels import NO_LABEL, Labels


def read_labels(listing: Listing, task_class: type[Task], labelled: bool) -> Labels:
    path, cells = listing.source.path, listing.cells
    if labelled and not cells.are_flags and (cells.text == "").all():
        raise NoLabelsError(
            f"{path}: no image has a label. Give one subfolder for each class, a table of labels, "
            "or --data.pattern with a group 'label'"
        )
    with prefix_errors(path, XrayfuseError):
        labels = task_class.labels_class.read_labels(cells, listing.rules)
    if labelled and labels.text.empty:
        raise NoLabelsError(f"{path}: no labelled rows are left")
    if policies := " ".join(labels.policies):
        print_note(f"{policies} --data.blank, --data.uncertain and --data.readers set such rules.")
    return labels


def select_labelled_rows(
    listing: Listing, labels: Labels, task: Task, exclusions: Exclusions, labelled: bool
) -> pd.DataFrame:
    labels = _align_labels(listing, labels, task)
    rows = listing.rows.assign(label=labels.text.reindex(listing.rows.index, fill_value=""))
    excluded = labels.excluded
    excluded = excluded if labelled else excluded[excluded["reason"] != NO_LABEL]
    kept, paths = rows.drop(index=excluded.index), rows["path"][excluded.index]
    is_dropped = ~paths.isin(kept["path"]) & ~paths.duplicated()
    exclusions.add_rows(paths, excluded[is_dropped])
    return kept


def print_summary(listing: Listing, rows: pd.DataFrame, task: Task) -> None:
    labels, splits = (rows[role][rows[role] != ""] for role in ("label", "split"))
    listed = f" from {listing.row_count:,} rows" if listing.row_count != len(rows) else ""
    clauses = [f"{len(rows):,} images{listed}"]
    if len(labels):
        counts = task.strata.count_labelled_images(task.labels.encode_targets(labels))
        items = (f"{name!r} ({count:,})" for name, count in counts.items())
        clauses.append(f"{task.kind} labels {format_truncated_list(items, 16)}")
    patients = rows["patient"].map(normalize_identifier)
    if are_image_ids(patients, rows):
        clauses.append("patients are not known, since their ids only repeat the images' names")
    elif len(patients := patients[patients != ""]):
        clauses.append(f"{patients.nunique():,} patients")
        if unknown_count := len(rows) - len(patients):
            clauses.append(f"{unknown_count:,} images without a patient")
    if len(splits):
        items = (f"'{name}' ({count:,})" for name, count in splits.value_counts().items())
        clauses.append(f"splits {', '.join(items)}")
    print_note(f"{listing.source.path}: {'; '.join(clauses)}.")


def _align_labels(listing: Listing, labels: Labels, task: Task) -> Labels:
    if labels.text.empty:
        return labels
    source = listing.source
    with prefix_errors(source.path, XrayfuseError):
        aligned = task.labels.align_labels(labels)
    unknown_labels = labels.text.drop(aligned.text.index)
    if aligned.text.empty or (source.is_test and unknown_labels.isin(labels.names).any()):
        raise XrayfuseError(
            f"{source.path} has the labels {format_truncated_list(unknown_labels.unique(), 10)}, "
            f"but the model knows {format_truncated_list(task.names, 20)}. "
            "--data.classes can rename labels"
        )
    return aligned
