"""The `audit` command: checks a data set before any model is trained on it."""

import time
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from xrayfuse.console import print_note
from xrayfuse.data.cohort import Cohort
from xrayfuse.data.directories import PATIENT_NAME
from xrayfuse.data.exclusions import ExclusionKind
from xrayfuse.data.manifest import Manifest, read_manifest
from xrayfuse.data.sources import Sources, StrPath
from xrayfuse.data.view_classifier import View
from xrayfuse.errors import NoLabelsError, XrayfuseError
from xrayfuse.evaluation.checks import Check, build_check
from xrayfuse.evaluation.defects import find_defective_images
from xrayfuse.evaluation.overlap import count_split_classes, find_copies, find_leaks
from xrayfuse.evaluation.shortcuts import CheckSkipped, find_shortcuts
from xrayfuse.io.images import UnreadableImagesError, summarize_failures
from xrayfuse.model.command_settings import require_applicable_to_data
from xrayfuse.model.configs import load_base_recipe
from xrayfuse.model.recipe import Recipe
from xrayfuse.report.pages import write_audit_report
from xrayfuse.report.sections import make_section
from xrayfuse.results.detection import AUDIT
from xrayfuse.results.output import open_output_directory
from xrayfuse.results.writing import write_csv, write_json
from xrayfuse.runtime.devices import choose_device
from xrayfuse.stages.checks import check_data
from xrayfuse.stages.job import enforce_cache_limit
from xrayfuse.stages.label_errors import find_label_errors
from xrayfuse.stages.report import (
    describe_data,
    write_exclusions,
)
from xrayfuse.workflows.arguments import prepare_arguments

LABEL_TOPICS = ("Shortcuts", "Doubtful labels", "Conflicting labels", "Class balance")


@prepare_arguments
@enforce_cache_limit
def audit(
    source: Sources | None = None,
    out: StrPath = "audit",
    config: StrPath | None = None,
    *,
    check_labels: bool | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Look for copies, leaks, faulty images, shortcuts and wrong labels.

    Args:
        source: A directory, a table, a DataFrame, or a list of these. Labels are optional.
        out: The directory for the findings and the report.
        config: A recipe whose sources to audit, and whose features and head check the labels.
        check_labels: Whether to fit a model that ranks likely wrong labels. By default, for up to
            10,000 images.
        overwrite: Replace an audit in `out`.
        **settings: The recipe's `task`, `data`, `test`, `seed` and `trainer`.

    Returns:
        What `audit.json` holds.

    Examples:
        >>> import xrayfuse
        >>> xrayfuse.audit("xrays", "checked", check_labels=False)["copy_sets"]
        0
    """
    recipe = Recipe.from_settings(
        load_base_recipe(config, True), settings, {"source": source} if source else {}
    )
    with open_output_directory(out, AUDIT, [config, recipe.as_dict()], overwrite) as workspace:
        timestamps = [time.perf_counter()]
        cohort = _read_cohort(recipe, settings, bool(check_labels))
        timestamps.append(time.perf_counter())

        rows = np.arange(len(cohort))
        copies = find_copies(cohort, rows)
        results: dict[str, Any] = {
            "task": cohort.task.kind,
            "data": describe_data(cohort, rows),
            "splits": count_split_classes(cohort),
            "copy_sets": copies["group"].nunique(),
            "conflicts": [
                dict(zip(members["path"], members["label"], strict=True))
                for _, members in copies[copies["conflicts"]].groupby("group")
            ],
            "leaks": find_leaks(cohort),
            "unreadable": [
                {"path": record.path, "cause": record.cause or record.reason}
                for record in cohort.exclusions.select(ExclusionKind.UNREADABLE)
            ],
            "not_frontal": _list_non_frontal_images(cohort),
            **find_defective_images(cohort),
        }
        timestamps.append(time.perf_counter())

        labelled_rows = rows[cohort.table["label"] != ""]
        labelled = (
            cohort.select_rows(labelled_rows) if 0 < len(labelled_rows) < len(rows) else cohort
        )
        shortcuts: dict[str, Any] = {}
        skipped = dict.fromkeys(LABEL_TOPICS, "No image has a label.")
        if len(labelled_rows):
            shortcuts, skipped = find_shortcuts(
                labelled, recipe.seed, choose_device(recipe.trainer)
            )
        timestamps.append(time.perf_counter())

        suspects = pd.DataFrame(columns=["path", "label", "prediction", "disagreement", "doubtful"])
        try:
            if len(labelled_rows):
                suspects, results["label_check"] = find_label_errors(labelled, recipe, check_labels)
        except CheckSkipped as reason:
            skipped["Doubtful labels"] = str(reason)
        timestamps.append(time.perf_counter())

        seconds = zip(
            ("decoding", "copies", "shortcuts", "labels"), np.diff(timestamps), strict=True
        )
        if not results["leaks"]:
            skipped["Leaks"] = "The data has no splits of its own."
        results |= {"shortcuts": shortcuts, "skipped": skipped}
        checks = check_data(cohort, rows)
        results["checks"] = checks | _build_checks(results, checks["patient_ids"])
        results |= {"seed": recipe.seed, "seconds": dict(seconds)}
        write_csv(copies[["path", "group"]], workspace.staging_directory / "duplicates.csv")
        write_csv(suspects, workspace.staging_directory / "doubtful-labels.csv")
        write_exclusions(cohort, workspace.staging_directory)
        write_audit_report(workspace.staging_directory, cohort, results, suspects)
        write_json(results, workspace.staging_directory / "audit.json")
    return results


def _list_non_frontal_images(cohort: Cohort) -> list[str]:
    """Return the excluded paths, then those that stayed, as they do in a test split."""
    excluded = [record.path for record in cohort.exclusions.select(ExclusionKind.NOT_FRONTAL)]
    is_other = np.isin(cohort.views, [View.LATERAL, View.OTHER])
    return excluded + cohort.table["path"][is_other].tolist()


def _build_checks(results: dict[str, Any], patient_ids: Check) -> dict[str, Check]:
    def build_unless_skipped(topic: str, count: int | None, caveat: str = "") -> Check:
        reason = results["skipped"].get(topic)
        return build_check(None, reason) if reason else build_check(count, caveat)

    leaks = [leak["copies"] + (leak["patients"] or []) for leak in results["leaks"]]
    shortcuts = list(filter(make_section(results).is_shortcut, results["shortcuts"].values()))
    return {
        "leaks": build_unless_skipped("Leaks", len(set().union(*leaks)), patient_ids["reason"]),
        "shortcuts": build_unless_skipped("Shortcuts", len(shortcuts)),
        "doubtful_labels": build_unless_skipped(
            "Doubtful labels", results.get("label_check", {}).get("doubtful")
        ),
        "conflicts": build_unless_skipped("Conflicting labels", len(results["conflicts"])),
    } | {
        name: build_check(len(results[name]))
        for name in ("unreadable", "not_frontal", "blank", "inverted")
    }


def read_optional_labels(
    recipe: Recipe, keep_missing: bool, needs_labels: bool = False
) -> tuple[Manifest, str]:
    """Return the manifest, and why it has no labels. Raise instead if a setting needs them."""
    read = partial(
        read_manifest, recipe.build_sources(), task=recipe.task, keep_missing=keep_missing
    )
    data = recipe.data
    if any([needs_labels, recipe.task, data.label_column, data.classes, data.positive is not None]):
        return read(), ""
    try:
        manifest = read()
        if not all(map(PATIENT_NAME.fullmatch, manifest.task.names)):
            return manifest, ""
        reason = "The subfolders are patients, so the images have no labels"
    except NoLabelsError as error:
        reason = str(error)
    return read(labelled=False), reason


def _read_cohort(recipe: Recipe, settings: dict[str, Any], check_labels: bool) -> Cohort:
    manifest, reason = read_optional_labels(recipe, keep_missing=True, needs_labels=check_labels)
    if reason:
        print_note(f"{reason}. Only the checks that need no labels run.")
    require_applicable_to_data(manifest.inapplicable_options, settings)
    if len(set(manifest.table["label"]) - {""}) > 1:
        manifest.require_learnable(is_named=bool(recipe.task))
    try:
        cohort = Cohort(manifest).decode(skip_unreadable=True)
    except UnreadableImagesError as error:
        raise XrayfuseError(
            f"nothing is left to audit. {summarize_failures(error.failures.values())}"
        ) from None
    cohort.set_task(cohort.task.restrict_to_targets(cohort.targets))
    return cohort
