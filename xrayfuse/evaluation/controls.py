"""Controls: how well the label is predicted by things that show no disease."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from xrayfuse.data.cohort import Cohort
from xrayfuse.data.plan import INNER_FOLDS, Split, make_fold_masks
from xrayfuse.fusion.scaling import Scaler
from xrayfuse.heads.least_squares import get_validation_tolerance
from xrayfuse.heads.matrix import FeatureMatrix
from xrayfuse.heads.products import map_chunks
from xrayfuse.heads.svm import LeastSquaresSVM
from xrayfuse.io.large_arrays import allocate_zeros
from xrayfuse.io.scan import InMemoryImage
from xrayfuse.runtime.modules import as_tensor
from xrayfuse.tasks.base import Predictions

DESCRIPTIONS = {
    "border": "the image border alone",
    "thumbnail": "an 8×8 thumbnail",
    "file": "file properties alone",
}
# A control is a lower bound, and has to be quick.
MAX_TRAINING_ROWS = 2000


def score_image_controls(cohort: Cohort, splits: Sequence[Split]) -> dict[str, dict[str, Any]]:
    """Score the outer tenth of each side, an 8×8 thumbnail, and the size, mode and format."""
    is_border = np.ones((32, 32), bool)
    is_border[3:-3, 3:-3] = False
    thumbnails = cohort.images.thumbnails
    borders = allocate_zeros((len(cohort), int(is_border.sum())))
    miniatures = allocate_zeros((len(cohort), 64))
    for start in range(0, len(cohort), 1024):
        chunk = slice(start, start + 1024)
        downsampled = _downsample(thumbnails[chunk], 32)
        borders[chunk] = downsampled[:, is_border]
        miniatures[chunk] = _downsample(downsampled, 8).reshape(-1, 64)
    inputs = {"border": borders, "thumbnail": miniatures, "file": _encode_file_properties(cohort)}
    return {
        name: {"description": DESCRIPTIONS[name]} | score_control(X, cohort, splits)
        for name, X in inputs.items()
    }


def score_control(X: np.ndarray, cohort: Cohort, splits: Sequence[Split]) -> dict[str, Any]:
    """Score an untuned least-squares RBF SVM on float32 `X`, over the splits' test rows."""
    task = cohort.task

    def predict(rows: np.ndarray, test: np.ndarray) -> np.ndarray:
        values = as_tensor(X[rows])
        scaler = Scaler.fit(values, takes_root=False)
        head = LeastSquaresSVM(C=10 if task.target_type == "multiclass" else 1)
        head.target_type, head.tolerance = task.target_type, get_validation_tolerance(len(rows))
        head.fit_validated(FeatureMatrix(scaler(values)), task.to_y(cohort.targets[rows]))
        scores = map_chunks(lambda chunk: head.compute_scores(scaler.transform(X[chunk])), test)
        return task.apply_link_function(scores)

    return _score_splits(predict, cohort, splits)


def score_column_control(
    codes: np.ndarray, cohort: Cohort, splits: Sequence[Split]
) -> dict[str, Any]:
    """Score a predictor that maps each of `codes` to the mean label of its training images."""

    def predict(rows: np.ndarray, test: np.ndarray) -> np.ndarray:
        targets = pd.DataFrame(cohort.targets[rows])
        means = targets.groupby(codes[rows]).mean().reindex(codes[test])
        overall_mean = targets.mean().fillna(0)
        return cohort.task.balance_outputs(
            means.fillna(overall_mean).to_numpy(float), overall_mean.to_numpy(float)
        )

    return _score_splits(predict, cohort, splits)


def score_site_control(cohort: Cohort, sites: pd.Series, rows: np.ndarray) -> dict[str, Any]:
    """Use stratified folds of `rows`, since a site that is held out cannot predict its labels."""
    masks = make_fold_masks(cohort.task, cohort.targets[rows], cohort.groups[rows], INNER_FOLDS)
    folds = [Split(rows[~is_test], rows[:0], rows[is_test]) for is_test in masks]
    scores = score_column_control(pd.factorize(sites)[0], cohort, folds)
    return {"description": f"{sites.name} alone"} | scores


def _score_splits(
    predict: Callable[[np.ndarray, np.ndarray], np.ndarray], cohort: Cohort, splits: Sequence[Split]
) -> dict[str, Any]:
    task, targets = cohort.task, cohort.targets
    outputs = []
    for split in splits:
        training_rows = task.strata.sample_rows(targets, split.development, MAX_TRAINING_ROWS)
        outputs.append(predict(training_rows, split.test))
    rows = np.concatenate([split.test for split in splits])
    no_thresholds = np.full(targets[rows].shape, np.nan)
    predictions = Predictions(targets[rows], np.vstack(outputs), no_thresholds, cohort.groups[rows])
    scores = task.metrics.compute_summary_metrics(predictions)
    return {name: scores[name] for name in task.metrics.control_scores}


def _downsample(thumbnails: np.ndarray, side: int) -> np.ndarray:
    step = thumbnails.shape[1] // side
    averaging = np.eye(side, dtype=np.float32).repeat(step, axis=1) / step
    return averaging @ thumbnails.astype(np.float32) @ averaging.T


def _encode_file_properties(cohort: Cohort) -> np.ndarray:
    metadata = cohort.images.metadata
    sizes = [
        1 if isinstance(path, InMemoryImage) else os.stat(path).st_size
        for path in cohort.images.paths
    ]
    dimensions = np.vstack([metadata["height"], metadata["width"], sizes])
    height, width, size = np.log(dimensions)
    kinds = pd.get_dummies(metadata["kind"]).to_numpy()
    return np.c_[height, width, height - width, size - height - width, kinds].astype(np.float32)
