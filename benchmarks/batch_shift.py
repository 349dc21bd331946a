"""How often `predict` warns of a batch: python benchmarks/batch_shift.py DIRECTORY DIRECTORY..."""

import re
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from xrayfuse.data.view_classifier import map_thumbnails
from xrayfuse.evaluation.shift import compute_split_moments, is_foreign_batch
from xrayfuse.evaluation.summaries import summarize_thumbnails
from xrayfuse.io.files import find_images
from xrayfuse.io.images import Images
from xrayfuse.splits.groups import find_groups
from xrayfuse.splits.patient_names import parse_patient_ids

MAX_IMAGES, TRAINING_SIZES, BATCH_SIZES = 500, (40, 100, 300), (8, 20, 200)
rng = np.random.default_rng(0)


def read_set(directory: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return thumbnails, summaries, patients and classes. Shenzhen's names end in their class."""
    paths = rng.permutation(find_images(directory))[:MAX_IMAGES].tolist()
    thumbnails = Images(paths).thumbnails[np.arange(len(paths))]
    classes = [re.sub(r".*_([01])\.\w+$|/[^/]+$", r"\1", Path(path).as_posix()) for path in paths]
    patients = find_groups([parse_patient_ids(paths)])
    return thumbnails, map_thumbnails(summarize_thumbnails, thumbnails), patients, np.array(classes)


def main(directories: list[str]) -> None:
    sets, trials = {Path(directory).name: read_set(directory) for directory in directories}, []
    for name, training_size in product(sets, TRAINING_SIZES * 2):
        thumbnails, summaries, patients, classes = sets[name]
        rows = rng.permutation(len(patients))[:training_size]
        moments = compute_split_moments(thumbnails[rows], patients[rows])
        is_new = ~np.isin(patients, patients[rows])
        masks = [is_new, *(is_new & (classes == label) for label in np.unique(classes))]
        pools = [("the same set", summaries[mask], patients[mask]) for mask in masks]
        pools += [(other, *sets[other][1:3]) for other in sets if other != name]
        for (source, X, groups), size, _ in product(pools, BATCH_SIZES, range(5)):
            batch = rng.permutation(len(X))[:size]
            trials.append((name, source, size, is_foreign_batch(moments, X[batch], groups[batch])))
    table = pd.DataFrame(trials, columns=["trained on", "batch from", "images", "warned"])
    print(table.pivot_table("warned", ["trained on", "batch from"], "images").round(2).to_string())
    print(table[table["batch from"] == "the same set"]["warned"].agg(["sum", "count"]))


if __name__ == "__main__":
    main(sys.argv[1:])
