"""Column statistics, computed without a copy of the feature matrix."""

import numpy as np
import torch
from torch import Tensor

from xrayfuse.heads.matrix import split_rows
from xrayfuse.runtime.blas_threads import map_column_chunks


def compute_column_moments(X: Tensor, takes_root: bool = False) -> tuple[Tensor, Tensor]:
    """Return the float64 mean and variance of each column, or of its square root, in one pass."""
    # Shifting by a rough mean avoids catastrophic cancellation in the variance.
    sample = X[:: max(1, len(X) // 16)]
    origin = (sample.sqrt() if takes_root else sample).double().mean(dim=0).float()
    sums, squares = X.new_zeros((2, X.shape[1]), dtype=torch.float64)
    for chunk in split_rows(X, min_rows=16):
        shifted = chunk.sqrt().sub_(origin) if takes_root else chunk - origin
        sums += shifted.sum(dim=0)
        squares += shifted.square_().sum(dim=0)
    return origin + sums / len(X), (squares / len(X) - (sums / len(X)) ** 2).clamp(min=0)


def compute_total_variance(X: Tensor) -> float:
    return float(compute_column_moments(X)[1].sum())


def encode_classes(y: np.ndarray) -> np.ndarray:
    """Return the one-hot encoding of `y`, transposed to shape (K, N)."""
    return (np.unique(y)[:, None] == y).astype(np.float32)


def compute_class_moments(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and the variances, each of shape (K, D)."""
    indicators = encode_classes(y)
    averaging = indicators / indicators.sum(axis=1, keepdims=True)
    class_indices = indicators.argmax(axis=0)

    def compute_moments(columns: slice) -> np.ndarray:
        means = averaging @ X[:, columns]
        deviations = X[:, columns] - means[class_indices]
        return np.stack([means, averaging @ np.square(deviations, out=deviations)])

    means, variances = np.concatenate(map_column_chunks(compute_moments, X), axis=2)
    return means, variances
