"""The report stage: describes the data and the splits, and writes the result files."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from xrayfuse.console import print_note
from xrayfuse.data import exclusions
from xrayfuse.data.cohort import Cohort
from xrayfuse.data.exclusions import ExclusionKind
from xrayfuse.data.manifest import SITE
from xrayfuse.data.plan import Plan, has_site_folds
from xrayfuse.report.formatting import describe_duplicates
from xrayfuse.report.outcome import Outcome
from xrayfuse.results.writing import write_csv, write_json


def write_outcome(outcome: Outcome, directory: Path, model_id: str = "") -> None:
    """Write `predictions.csv` and `metrics.json`."""
    table = outcome.to_frame()
    write_csv(table.assign(model=model_id) if model_id else table, directory / "predictions.csv")
    write_json(outcome.metrics, directory / "metrics.json")


def write_exclusions(cohort: Cohort, directory: Path) -> None:
    write_csv(cohort.exclusions.to_frame(), directory / exclusions.FILE)


def describe_data(cohort: Cohort, rows: np.ndarray) -> dict[str, Any]:
    """Describe the `rows` that are used. Every other file must be in `cohort.exclusions`."""
    manifest, excluded = cohort.manifest, cohort.exclusions
    distinct_count, has_patient = len(set(cohort.pixel_hashes[rows])), cohort.has_patient[rows]
    task, targets = cohort.task, cohort.targets[rows]
    source_indices = manifest.source_indices.to_numpy()[rows]
    return {
        "found": len(rows) + len(excluded.records),
        "images": len(rows),
        "counts": task.strata.count_labelled_images(targets),
        "unlabelled_targets": task.strata.list_unlabelled_targets(targets),
        "groups": len(set(cohort.groups[rows])),
        "patients": len(set(cohort.patients[rows][has_patient])) or None,
        "images_without_patient": int((~has_patient).sum()),
        "unmatched_patient_ids": _count_unmatched_patient_ids(cohort, rows[has_patient]),
        "exact_copies": len(rows) - distinct_count,
        "near_copies": distinct_count - len(set(cohort.duplicates[rows])),
        "sources": [
            {
                "name": source.name,
                "images": int((source_indices == index).sum()),
                "is_test": source.is_test,
            }
            for index, source in enumerate(manifest.sources)
        ],
        "excluded": excluded.count_by_reason(),
        "excluded_by_kind": excluded.count_by_kind(),
        "unlisted": manifest.unlisted,
        "merged_labels": manifest.merged_labels,
        "label_policies": manifest.policies,
    }


def _count_unmatched_patient_ids(cohort: Cohort, rows: np.ndarray) -> int:
    """Count the ids that several sources use, and that were taken for different people."""
    if len(cohort.manifest.sources) == 1:
        return 0
    patients = pd.Series(cohort.patients[rows])
    return max(
        int((patients.groupby(hashes[rows]).nunique().drop("", errors="ignore") > 1).sum())
        for hashes in cohort.identity_hashes[:-1]
    )


def describe_plan(cohort: Cohort, plan: Plan) -> dict[str, Any]:
    """Print the number of groups, and return `data` for `metrics.json`."""
    data, final = describe_data(cohort, plan.used_rows), plan.final
    print_note(
        f"{data['groups']:,} groups; each stays within one split ({describe_duplicates(data)})."
    )
    is_given = bool((cohort.table["split"] == "test").any())
    return data | {
        "scoring": "folds" if plan.is_cross_validation else "given" if is_given else "hold-out",
        "folds": len(plan.scored),
        "fold_column": None if plan.column is None else plan.column.name,
        "tuned_across_sites": sum(has_site_folds(cohort, split) for split in plan.scored),
        "split": {name: len(getattr(final, name)) for name in ("train", "val", "test")},
        "left_out_for_leaks": data["excluded_by_kind"].get(ExclusionKind.SPLIT_OVERLAP, 0),
    }


def build_splits_table(cohort: Cohort, plan: Plan, uses_validation: bool) -> pd.DataFrame:
    names = np.full(len(cohort), "", object)
    final = plan.final
    names[final.development], names[final.test] = "train", "test"
    if plan.is_cross_validation:
        for fold, split in enumerate(plan.scored):
            names[split.test] = str(fold)
    elif uses_validation or (cohort.table["split"].iloc[final.val] == "val").all():
        names[final.val] = "val"
    table = cohort.table[["path", "label"]].assign(group=cohort.groups, split=names)
    return table.join(cohort.table.filter([SITE]))[names != ""]
