"""Score HOG, Fisher selection and 3-NN on the 55 Figure 1 images, with true and shuffled labels.

The `leaky` column is the accuracy when features are selected before the folds are split.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedKFold, cross_val_score

import xrayfuse
from xrayfuse.features import HOG
from xrayfuse.fusion.selection import Fisher
from xrayfuse.heads.neighbours import KNN

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path, help="holds metadata.csv and images/")
parser.add_argument("--shuffles", type=int, default=5)
options = parser.parse_args()

metadata = pd.read_csv(options.directory / "metadata.csv", encoding="cp1252")
files = {file.stem: file.resolve() for file in (options.directory / "images").iterdir()}
table = pd.DataFrame({"path": metadata["patientid"].map(files)})
table["patient"] = metadata["patientid"].str.rstrip("abcdef")
# The paper counts blank findings as negative.
true_labels = np.where(metadata["finding"] == "COVID-19", "COVID", "other")
features = HOG(size=512).transform(table["path"])

print("labels     honest  balanced  leaky")
for shuffle in range(options.shuffles + 1):
    labels = np.random.default_rng(shuffle).permutation(true_labels) if shuffle else true_labels
    with tempfile.TemporaryDirectory() as directory:
        table.assign(label=labels).to_csv(Path(directory, "labels.csv"), index=False)
        metrics = xrayfuse.train(
            Path(directory, "labels.csv"),
            Path(directory, "run"),
            features=[{"name": "hog", "size": 512}],
            select="fisher",
            head={"name": "knn", "k": 3},
            folds=10,
            data={"frontal_only": False},  # Both columns must score the same images.
        ).metrics
    selected = Fisher().fit_transform(features, labels)
    leaky = cross_val_score(KNN(3), selected, labels, cv=StratifiedKFold(10)).mean()
    honest, balanced = (metrics[name]["value"] for name in ("accuracy", "balanced_accuracy"))
    print(f"{'shuffled' if shuffle else 'true':9}{honest:8.1%}{balanced:10.1%}{leaky:7.1%}")
