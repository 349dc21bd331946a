"""Selectors that keep the columns with the highest univariate scores."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, xlogy
from sklearn.utils import Tags

from xrayfuse.errors import InvalidValueError
from xrayfuse.heads.base import Selector
from xrayfuse.heads.layers import ColumnSelection
from xrayfuse.heads.moments import compute_class_moments, encode_classes
from xrayfuse.runtime.blas_threads import map_column_chunks
from xrayfuse.runtime.modules import as_tensor

QUANTILE_COUNT = 4


class Ranking(Selector):
    columns_: np.ndarray

    def score_columns(self, X: np.ndarray, y: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def fit_validated(self, X: np.ndarray, y: np.ndarray | None) -> None:
        if y is None:
            raise InvalidValueError(
                "this selector requires y to be passed, but the target y is None"
            )
        total_scores = np.zeros(X.shape[1])
        for rows, classes in _iterate_class_labels(np.asarray(y)):
            scores = self.score_columns(X[rows], classes)
            total_scores += scores / (scores.sum() or 1)  # Each finding gets the same weight.
        self.columns_ = np.argsort(-total_scores, kind="stable")[: self.count].copy()

    def build_module(self) -> ColumnSelection:
        return ColumnSelection(as_tensor(self.columns_))


@dataclass(eq=False, repr=False)
class Fisher(Ranking):
    """Squared differences between all pairs of class means, over the sum of class variances.

    Args:
        count: The number of columns to keep.
        max_correlation: Of those, drop any that correlates more than this with a better one.
    """

    count: int = 500
    max_correlation: float = 0.9

    def score_columns(self, X: np.ndarray, y: np.ndarray) -> np.ndarray:
        means, variances = compute_class_moments(X, y)
        return len(means) ** 2 * means.var(axis=0) / (variances.sum(axis=0) + 1e-12)

    def fit_validated(self, X: np.ndarray, y: np.ndarray | None) -> None:
        super().fit_validated(X, y)
        top_columns = X.take(self.columns_, axis=1)
        top_columns = top_columns - top_columns.mean(axis=0)
        top_columns /= np.linalg.norm(top_columns, axis=0) + 1e-12
        is_redundant = abs(top_columns.T @ top_columns).clip(max=1) > self.max_correlation
        selected: list[int] = []
        for column in range(top_columns.shape[1]):
            if not is_redundant[column, selected].any():
                selected.append(column)
        self.columns_ = self.columns_[selected]


@dataclass(eq=False, repr=False)
class Entropy(Ranking):
    """Information gain: by how many bits a column's value lowers the label's entropy.

    Args:
        count: The number of columns to keep.
        bins: A column is cut into this many bins, which a normal column would fill equally.
    """

    count: int = 1000
    bins: int = 8

    def check_options(self) -> None:
        super().check_options()
        if self.bins < 2:
            raise InvalidValueError(f"bins must be at least 2, got {self.bins}")

    def score_columns(self, X: np.ndarray, y: np.ndarray) -> np.ndarray:
        indicators = encode_classes(y)
        gains = map_column_chunks(lambda columns: self._compute_gain(X[:, columns], indicators), X)
        return np.concatenate(gains)

    def _compute_gain(self, X: np.ndarray, indicators: np.ndarray) -> np.ndarray:
        mean, deviation = X.mean(axis=0), X.std(axis=0)
        inner_edges = ndtri(np.arange(1, self.bins) / self.bins).tolist()
        below = [indicators @ (mean + edge * deviation >= X) for edge in inner_edges]
        totals = np.broadcast_to(indicators.sum(axis=1)[:, None], below[0].shape)
        joint = np.diff([0 * totals, *below, totals], axis=0).astype(float) / len(X)

        def compute_entropy(probabilities: np.ndarray) -> np.ndarray:
            return -xlogy(probabilities, probabilities).reshape(-1, X.shape[1]).sum(
                axis=0
            ) / np.log(2)

        marginals = compute_entropy(joint.sum(axis=0)) + compute_entropy(joint.sum(axis=1))
        return marginals - compute_entropy(joint)


def _iterate_class_labels(y: np.ndarray) -> Iterator[tuple[np.ndarray | slice, np.ndarray]]:
    """Yield rows and their classes: as given, for each finding's known rows, or by quartile."""
    if y.ndim == 2:
        for labels in y.T:
            is_known = ~np.isnan(labels)
            if len(np.unique(labels[is_known])) == 2:
                yield slice(None) if is_known.all() else is_known, labels[is_known]
    elif y.dtype.kind == "f" and len(np.unique(y)) > QUANTILE_COUNT:
        edges = np.quantile(y, np.arange(1, QUANTILE_COUNT) / QUANTILE_COUNT)
        yield slice(None), np.searchsorted(edges, y)
    else:
        yield slice(None), y
