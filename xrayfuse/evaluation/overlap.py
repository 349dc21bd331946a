"""Finds duplicate images in a data set, and the overlap between its predefined splits."""

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from xrayfuse.data.cohort import Cohort

SPLITS = ("train", "val", "test")


def find_copies(cohort: Cohort, rows: np.ndarray) -> pd.DataFrame:
    """Return the images with duplicates among `rows`, indexed by row and sorted by `group`.

    A group `is_exact` if all its images have the same pixels, and `conflicts` if their labels
    differ.
    """
    rows = rows[pd.Index(cohort.duplicates[rows]).duplicated(keep=False)]
    table = cohort.table.loc[rows, ["path", "label"]].assign(pixels=cohort.pixel_hashes[rows])
    table["group"] = pd.factorize(cohort.duplicates[rows])[0]
    values = table[["pixels", "label"]]
    unique_counts = values.mask(values == "").groupby(table["group"]).transform("nunique")
    table = table.assign(
        is_exact=unique_counts["pixels"] == 1, conflicts=unique_counts["label"] > 1
    )
    return table.sort_values("group", kind="stable")


def count_split_classes(cohort: Cohort) -> dict[str, dict[str, int]]:
    """Count each class in each predefined split. Return {} with fewer than two splits."""
    splits, strata = _get_predefined_splits(cohort), cohort.task.strata.build_masks(cohort.targets)
    counts = {name: strata[splits == name].sum().to_dict() for name in SPLITS if name in splits}
    return counts if len(counts) > 1 else {}


def find_leaks(cohort: Cohort) -> list[dict[str, Any]]:
    """For each pair of splits, list the later one's duplicates and patients of the earlier one."""
    splits, paths = _get_predefined_splits(cohort), cohort.table["path"]

    def list_shared_paths(ids: np.ndarray, earlier: str, later: str) -> list[str]:
        return paths[(splits == later) & np.isin(ids, ids[splits == earlier])].tolist()

    return [
        {
            "split": later,
            "images": int((splits == later).sum()),
            "shared_with": earlier,
            "copies": list_shared_paths(cohort.duplicates, earlier, later),
            "patients": list_shared_paths(cohort.patients, earlier, later)
            if cohort.has_patient.any()
            else None,
        }
        for earlier, later in combinations([name for name in SPLITS if name in splits], 2)
    ]


def _get_predefined_splits(cohort: Cohort) -> np.ndarray:
    """Return each image's predefined split. The default is "train", as in training."""
    return cohort.table["split"].replace("", "train").to_numpy(str)
