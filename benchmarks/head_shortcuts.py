"""Measure the AUROC that the SVM loses to landmarks, and boosted trees to column selection.

Both sides of a row get the same standardised features and the same grouped folds.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold

from xrayfuse.fusion.scaling import Scaler
from xrayfuse.heads import landmarks, matrix
from xrayfuse.heads.base import build_estimator
from xrayfuse.heads.targets import adapt_to_targets
from xrayfuse.runtime.modules import as_tensor


def report_score(options: argparse.Namespace, title: str, part: dict) -> None:
    export = np.load(options.features)
    X, labels = export["X"], pd.Series(export["label"])
    targets = (
        labels.str.get_dummies("|").drop(columns="No Finding", errors="ignore").to_numpy(float)
    )
    has_findings = labels.str.contains("|", regex=False).any()
    y = targets if has_findings else targets.argmax(axis=1)
    target_type = "multilabel-indicator" if has_findings else "multiclass"
    folds = GroupKFold(options.folds, shuffle=True, random_state=0).split(X, groups=export["group"])
    scores, start_time = [], time.perf_counter()
    for train, test in list(folds)[: options.scored]:
        scaler = Scaler.fit(as_tensor(X[train]), takes_root=False)
        scaled = scaler.transform(X[train])
        head = adapt_to_targets(build_estimator("head", part, 0), target_type).fit(scaled, y[train])
        predict = head.compute_scores if has_findings else head.predict_proba
        scores.append(roc_auc_score(targets[test], predict(scaler.transform(X[test]))))
    seconds = (time.perf_counter() - start_time) / len(scores)
    print(
        f"{title:<26} {len(train):>7,} rows  AUROC {np.mean(scores):.4f} {seconds:6.1f} s a fit",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", type=Path, help="an .npz file from `xrayfuse extract`")
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--scored", type=int, help="the number of folds to score; by default all")
    parser.add_argument("--landmarks", type=int, nargs="*", default=[landmarks.MAX_LANDMARKS])
    parser.add_argument("--trees", nargs="*", default=[], help="such as lightgbm")
    options = parser.parse_args()
    for count in [0, *options.landmarks] if options.landmarks else ():
        matrix.MAX_GRAM_ROWS, landmarks.MAX_LANDMARKS = 0 if count else 10**6, count
        report_score(options, f"svm, {count} landmarks" if count else "svm, exact", {"name": "svm"})
    for name in options.trees:
        report_score(options, name, {"name": name})
        report_score(options, f"{name}, all columns", {"name": name, "columns": None})


if __name__ == "__main__":
    main()
