"""Store the result files of small runs, for `tests/workflows/test_stored_results.py`.

Run it with a release's code first on the path, and name the output directory after its format:

    PYTHONPATH=RELEASE python scripts/store_example_results.py tests/workflows/stored/format-3
"""

import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from PIL import Image

import xrayfuse
from xrayfuse.data.phantoms import draw_phantom

RESULT_FILES = ("metrics.json", "predictions.csv", "splits.csv", "leaderboard.csv")
FEATURES = [{"name": "hog", "size": 32}]
THRESHOLD = "sensitivity=0.9"


def write_dataset(name: str, patient_count: int, seed: int) -> str:
    """Write two images for each patient, and return the name of their table."""
    rng, rows = np.random.default_rng(seed), []
    Path(name).mkdir()
    for index in range(2 * patient_count):
        path, patient = f"{name}/{index}.png", index // 2
        label = ("clear", "consolidation")[patient % 2]
        Image.fromarray((255 * draw_phantom(label, 64, rng)).astype(np.uint8)).save(path)
        rows.append((path, label, f"{name}-{patient}", "FM"[patient // 2 % 2]))
    pd.DataFrame(rows, columns=["path", "label", "patient", "sex"]).to_csv(
        f"{name}.csv", index=False
    )
    return f"{name}.csv"


def write_results() -> None:
    internal, external = write_dataset("internal", 18, 0), write_dataset("external", 10, 1)
    for prefix, threshold in {"plain": None, "threshold": THRESHOLD}.items():
        options = {"threshold": threshold, "data": {"positive": "consolidation"}, "by": ["sex"]}
        for name, folds in {"holdout": None, "folds": 3}.items():
            out = f"results/{prefix}-{name}"
            xrayfuse.train(internal, out, features=FEATURES, head="svm", folds=folds, **options)
        xrayfuse.evaluate(out, external, f"results/{prefix}-evaluation")
        out, heads = f"results/{prefix}-comparison", ["svm", "knn"]
        xrayfuse.compare(internal, out, features=[FEATURES], heads=heads, folds=3, **options)


if __name__ == "__main__":
    output_directory = Path(sys.argv[1]).resolve()
    with TemporaryDirectory() as directory:
        os.chdir(directory)
        write_results()
        for file in Path("results").rglob("*"):
            if file.name in RESULT_FILES:
                destination = output_directory / file.relative_to("results")
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, destination)
