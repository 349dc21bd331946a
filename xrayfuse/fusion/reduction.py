"""Selectors that replace the columns with fewer combinations of them.

They are refitted in every inner fold, and scikit-learn's take over twice the time and memory on
wide features (`benchmarks/estimators.py`).
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg
from torch import nn

from xrayfuse.heads.base import Selector
from xrayfuse.heads.layers import Linear, RBFKernel
from xrayfuse.heads.products import (
    MAX_GRAM_ROWS,
    compute_mean_norm,
    compute_rbf,
    compute_squared_norms,
)
from xrayfuse.runtime.modules import as_tensor


@dataclass(eq=False, repr=False)
class PCA(Selector):
    """Principal component analysis.

    Args:
        count: The number of components.
    """

    count: int = 256

    def fit_validated(self, X: np.ndarray, y: np.ndarray | None) -> None:
        self.mean_ = X.mean(axis=0)
        if X.shape[1] <= len(X):
            centred = X - self.mean_
            self.axes_ = _compute_eigenpairs(centred.T @ centred, self.count)[1]
        else:
            X = _subsample_rows(X, MAX_GRAM_ROWS)
            self.axes_ = X.T @ _compute_dual_axes(X @ X.T, self.count)

    def build_module(self) -> nn.Module:
        return _build_projection(self.mean_, self.axes_)


@dataclass(eq=False, repr=False)
class KernelPCA(Selector):
    """Principal components of an RBF kernel. The model then holds the training rows.

    Args:
        count: The number of components.
        gamma: The kernel's coefficient, which is divided by the rows' mean squared norm.
    """

    count: int = 1000
    gamma: float = 1.0

    def fit_validated(self, X: np.ndarray, y: np.ndarray | None) -> None:
        self._fit_kernel(X)

    def fit_transform(self, X: np.ndarray, y: np.ndarray | None = None, **_: object) -> np.ndarray:
        kernel = self._fit_kernel(X := self._validate_training_data(X))
        if len(kernel) < len(X) or X.dtype != np.float32:
            return self.transform(X)
        return _build_projection(self.mean_, self.weights_).transform(kernel)

    def build_module(self) -> nn.Module:
        kernel = RBFKernel(as_tensor(self.rows_), as_tensor(self.norms_), self._scaled_gamma)
        return nn.Sequential(kernel, _build_projection(self.mean_, self.weights_))

    @property
    def _scaled_gamma(self) -> float:
        return self.gamma / compute_mean_norm(self.norms_)

    def _fit_kernel(self, X: np.ndarray) -> np.ndarray:
        self.rows_ = _subsample_rows(X, MAX_GRAM_ROWS)
        self.norms_ = compute_squared_norms(self.rows_)
        gram = self.rows_ @ self.rows_.T
        kernel = compute_rbf(gram, self.norms_, self.norms_, self._scaled_gamma)
        del gram  # Frees its memory before the eigendecomposition.
        self.mean_ = kernel.mean(axis=0)
        self.weights_ = _compute_dual_axes(kernel, self.count)
        return kernel


def _build_projection(mean: np.ndarray, axes: np.ndarray) -> Linear:
    return Linear(as_tensor(axes), as_tensor(-mean @ axes))


def _subsample_rows(X: np.ndarray, max_rows: int) -> np.ndarray:
    return X if len(X) <= max_rows else X[np.linspace(0, len(X) - 1, max_rows).astype(int)]


def _compute_dual_axes(kernel: np.ndarray, count: int) -> np.ndarray:
    """Return each principal axis as a combination of the rows. The weights of each sum to zero."""
    means = kernel.mean(axis=0)
    values, vectors = _compute_eigenpairs(kernel - means - means[:, None] + means.mean(), count)
    return (vectors - vectors.mean(axis=0)) / np.sqrt(values)


def _compute_eigenpairs(symmetric: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `count` leading eigenvalues above rounding error, and their eigenvectors."""
    values, vectors = linalg.eigh(symmetric, driver="evd")
    count = max(1, min(count, int((values > 1e-6 * values[-1]).sum())))
    values, vectors = values[::-1][:count].clip(min=1e-12), vectors[:, ::-1][:, :count]
    return values, vectors * np.sign(vectors[abs(vectors).argmax(axis=0), np.arange(count)])
