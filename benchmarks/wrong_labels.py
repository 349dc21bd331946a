"""Flip some labels at random, and count how many of them `audit` finds."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import xrayfuse
from xrayfuse.data.manifest import read_manifest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", help="each with one class for each image")
    parser.add_argument("--share", type=float, default=0.05)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    for data in options.data:
        table = read_manifest(data).table
        flipped = table.sample(frac=options.share, random_state=0)
        classes = table["label"].unique()
        wrong_labels = [rng.choice(classes[classes != label]) for label in flipped["label"]]
        table.loc[flipped.index, "label"] = wrong_labels
        with tempfile.TemporaryDirectory() as out:
            xrayfuse.audit(table, out, check_labels=True)
            ranked = pd.read_csv(Path(out, "doubtful-labels.csv"))
        is_planted, count = ranked["path"].isin(flipped["path"]), len(flipped)
        top, is_doubtful = is_planted[: 2 * count], ranked["doubtful"]
        print(
            f"{data}: {count} of {len(table)} flipped. The first {count} hold "
            f"{top[:count].sum()}, and the first {2 * count} hold {top.sum()}. "
            f"Of {is_doubtful.sum()} doubtful labels, {is_planted[is_doubtful].sum()} were flipped."
        )


if __name__ == "__main__":
    main()
