"""Time each built-in estimator beside scikit-learn's, on features from `xrayfuse extract`.

Each side fits on four fifths of the rows, and is applied to the rest.
"""

import argparse
import time
import tracemalloc

import numpy as np
from sklearn import decomposition, kernel_ridge, multiclass, svm
from sklearn.preprocessing import scale

from xrayfuse.fusion.reduction import PCA, KernelPCA
from xrayfuse.heads.solvers import compute_squared_hinge_loss, minimize_linear
from xrayfuse.heads.svm import SVM
from xrayfuse.heads.targets import adapt_to_targets

FINDING_COUNT = 5


def measure_job(job) -> str:
    tracemalloc.start()
    start_time = time.process_time()
    job()
    seconds, peak = time.process_time() - start_time, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{seconds:7.2f} s {peak / 1e6:6.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", help="an .npz file with one class for each image")
    arrays, rng = np.load(parser.parse_args().features), np.random.default_rng(0)
    order = rng.permutation(len(arrays["label"]))
    rows = scale(arrays["X"][order].astype(float)).astype(np.float32)
    X_test, X = np.split(rows, [len(rows) // 5])
    y = np.unique(arrays["label"][order], return_inverse=True)[1][len(X_test) :]
    signs, gamma = np.where(y[:, None] == np.unique(y), 1.0, -1.0), 1 / X.shape[1]
    # As in CheXpert, the rows with unknown labels differ between findings.
    findings = np.where(rng.random((len(y), FINDING_COUNT)) < 0.1, np.nan, (y == 0)[:, None])

    def fit_ridge_per_finding() -> None:
        for labels in findings.T:
            ridge, is_known = kernel_ridge.KernelRidge(kernel="rbf", gamma=gamma), ~np.isnan(labels)
            ridge.fit(X[is_known], labels[is_known]).predict(X_test)

    def build_selector_job(selector):
        return lambda: (selector.fit_transform(X), selector.transform(X_test))

    def build_head_job(head):
        return lambda: head.fit(X, y).predict(X_test)

    jobs = {
        "PCA": map(build_selector_job, [PCA(256), decomposition.PCA(256)]),
        "Kernel PCA": map(
            build_selector_job,
            [KernelPCA(256), decomposition.KernelPCA(256, kernel="rbf", gamma=gamma)],
        ),
        "RBF SVM": map(build_head_job, [SVM(C=10), multiclass.OneVsRestClassifier(svm.SVC(C=10))]),
        "Least-squares SVM": [
            lambda: (
                adapt_to_targets(SVM(C=1), "multilabel-indicator")
                .fit(X, findings)
                .compute_scores(X_test)
            ),
            fit_ridge_per_finding,
        ],
        "Linear SVM": [
            lambda: X_test @ minimize_linear(X, signs, gamma, compute_squared_hinge_loss)[0],
            build_head_job(svm.LinearSVC(C=gamma)),
        ],
    }
    print(f"{X.shape[0]:,} rows × {X.shape[1]:,} columns. Processor time and memory: ours, theirs")
    for name, pair in jobs.items():
        print(f"{name:18}", *map(measure_job, pair), flush=True)


if __name__ == "__main__":
    main()
