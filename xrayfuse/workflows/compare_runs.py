"""Paired tests between finished runs that were scored on the same images."""

import filecmp
import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path, PurePath

import numpy as np
import pandas as pd

from xrayfuse.console import print_note
from xrayfuse.data.path_matching import match_paths
from xrayfuse.data.sources import StrPath
from xrayfuse.errors import XrayfuseError
from xrayfuse.matching import format_truncated_list
from xrayfuse.results.migrations import assume_correlated_groups
from xrayfuse.results.run import Run
from xrayfuse.splits.groups import find_groups
from xrayfuse.stats.paired import apply_holm_correction, estimate_paired_difference
from xrayfuse.tasks.base import Predictions, Task
from xrayfuse.tasks.multilabel import Multilabel
from xrayfuse.workflows.arguments import prepare_arguments

COMPARED_FILE_COUNT = 10


@prepare_arguments
def compare_runs(runs: Sequence[StrPath]) -> pd.DataFrame:
    """Test each run against the first, on the images that they all scored.

    The score is the task's main one: AUROC, accuracy for more than two classes, or the mean
    absolute error. The tests and intervals take whole groups as the units.

    Args:
        runs: Two or more runs or evaluations, or their directories.

    Returns:
        A row for each run: its `score` with `value`, `low` and `high`; its `difference` from the
        first, with `difference_low` and `difference_high`; `p_value`; and `p_holm`, which is
        corrected for the number of runs.

    Examples:
        >>> import xrayfuse
        >>> other = xrayfuse.train("xrays", "runs/knn", features=["lbp"], head="knn")
        >>> again = xrayfuse.train("xrays", "runs/bayes", features=["lbp"], head="naive-bayes")
        >>> xrayfuse.compare_runs([other, again])["run"].tolist()
        ['knn', 'bayes']
    """
    if (run_count := 1 if isinstance(runs, str | os.PathLike) else len(runs)) < 2:
        raise XrayfuseError(f"a paired test needs two runs or more, got {run_count}")
    runs_by_name = open_runs(runs)
    return compute_paired_scores(runs_by_name, *align_predictions(runs_by_name))


def open_runs(directories: Sequence[StrPath]) -> dict[str, Run]:
    """Map the shortest distinguishing suffix of each path to its run."""
    paths = [Path(directory).resolve() for directory in directories]
    if len(set(paths)) < len(paths):
        raise XrayfuseError(f"a run is named twice in {', '.join(map(str, paths))}")
    names = _strip_common_directory([str(path) for path in paths])
    return {name: Run(Path(directory)) for name, directory in zip(names, directories, strict=True)}


def align_predictions(runs: dict[str, Run]) -> tuple[Task, dict[str, Predictions]]:
    """Return the task, and each run's predictions with identical rows, columns and groups."""
    first_name, first = next(iter(runs.items()))
    task = first.task
    images, aligned = _get_image_keys(first), {}
    for name, run in runs.items():
        if run.task.kind != task.kind or set(run.task.names) != set(task.names):
            raise XrayfuseError(
                f"{first_name} predicts {format_truncated_list(task.names, 8)}, but {name} "
                f"predicts {format_truncated_list(run.task.names, 8)}"
            )
        rows = (run_images := _get_image_keys(run)).get_indexer(images)
        if (rows < 0).any():  # A table may name fewer directories, or another file type.
            matches = match_paths(images.to_series(), run.predictions["path"].tolist())
            matches = matches.mask(matches.duplicated(), "")
            rows = pd.Index(run.predictions["path"]).get_indexer(matches)
        if len(run_images) != len(images) or (rows < 0).any():
            raise XrayfuseError(
                f"{first_name} scored {len(images):,} images and {name} {len(run_images):,}, of "
                f"which {(rows >= 0).sum():,} are the same. A paired test needs the same images: "
                "train with the same data, --folds and --seed, or score both on the same labels"
            )
        _require_same_files(first.predictions["path"], run.predictions["path"].iloc[rows])
        aligned[name] = run.to_predictions(task.names).select_rows(rows)
        if not np.array_equal(aligned[name].targets, aligned[first_name].targets, equal_nan=True):
            raise XrayfuseError(f"{first_name} and {name} have different labels for some images")
    if isinstance(task, Multilabel):  # A mean is comparable only over the same findings.
        scored_names = set(task.names).intersection(
            *(run.task.metrics.auroc_names for run in runs.values())
        )
        task = replace(task, too_rare=[name for name in task.names if name not in scored_names])
    recorded = [aligned[name].groups.astype(str) for name in runs if runs[name].groups is not None]
    groups = find_groups(recorded) if recorded else np.arange(len(images))
    return task, {name: replace(scored, groups=groups) for name, scored in aligned.items()}


def compute_paired_scores(
    runs: dict[str, Run], task: Task, predictions: dict[str, Predictions]
) -> pd.DataFrame:
    """Return each run's recorded score, and its paired difference from the first run."""
    first, rows = next(iter(predictions.values())), []
    if is_grouping_unknown := all(run.groups is None for run in runs.values()):
        print_note(
            "These results do not say which images share a patient, so tests are conservative."
        )
    for name, current in predictions.items():
        score = runs[name].current_metrics[task.metrics.main_score]
        auroc_names = runs[name].task.metrics.auroc_names
        if task.is_multilabel and set(auroc_names) != set(task.metrics.auroc_names):
            print_note(f"The mean of {name} is restricted to the findings that every run scored.")
            score = task.metrics.estimate_main_score(current).score
        rows.append({"run": name, "score": task.metrics.main_score, **score})
        if current is first:
            continue
        pair, groups = [current, first], first.groups
        if is_grouping_unknown:
            influences = [task.metrics.estimate_main_score(scored).influence for scored in pair]
            differences = np.subtract(*influences) if len(influences[0]) else groups
            groups = assume_correlated_groups(differences, runs[name].metrics["n_groups"])
            pair = [replace(scored, groups=groups) for scored in pair]
        estimate, reference = map(task.metrics.estimate_main_score, pair)
        value, low, high = estimate_paired_difference(estimate, reference, groups).score.values()
        rows[-1] |= {"difference": value, "difference_low": low, "difference_high": high}
        rows[-1]["p_value"] = task.metrics.compute_paired_p_value(*pair)
    table = pd.DataFrame(rows)
    return table.assign(p_holm=[np.nan, *apply_holm_correction(table["p_value"].iloc[1:].tolist())])


def _require_same_files(paths: pd.Series, other_paths: pd.Series) -> None:
    """Compare a sample of the files that still exist, since data sets may share file names."""
    step = max(1, len(paths) // COMPARED_FILE_COUNT)
    for pair in zip(paths[::step], other_paths[::step], strict=True):
        if all(map(os.path.isfile, pair)) and not filecmp.cmp(*pair, shallow=False):
            raise XrayfuseError(f"the runs scored different images: {pair[0]} is not {pair[1]}")


def _get_image_keys(run: Run) -> pd.Index:
    """Return the image paths without their common directory, which may differ between runs."""
    return pd.Index(_strip_common_directory(run.predictions["path"].tolist()))


def _strip_common_directory(paths: list[str]) -> list[str]:
    components = [PurePath(path).parts for path in paths]
    levels = zip(*(parts[:-1] for parts in components), strict=False)
    common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return ["/".join(parts[common_depth:]) for parts in components]
