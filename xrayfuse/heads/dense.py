"""Heads made of dense layers: softmax regression and the multilayer perceptron."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy import linalg
from torch import nn

from xrayfuse.heads.base import Head, require_positive
from xrayfuse.heads.layers import Linear
from xrayfuse.heads.matrix import FeatureMatrix
from xrayfuse.heads.products import compute_mean_norm, compute_squared_norms
from xrayfuse.heads.solvers import compute_logistic_loss, minimize_linear
from xrayfuse.runtime.blas_threads import limit_blas_threads
from xrayfuse.runtime.modules import as_tensor

Layers = tuple[list[np.ndarray], list[np.ndarray]]  # Weights and biases.

# Keeps the Gram matrix positive definite in float32. A fraction of its mean diagonal.
JITTER = 1e-3


class DenseHead(Head):
    """With more columns than rows, it is fitted in the span of the rows, which is smaller."""

    def fit_layers(self, X: np.ndarray, y: np.ndarray) -> Layers:
        raise NotImplementedError

    def fit_matrix(self, features: FeatureMatrix, y: np.ndarray) -> None:
        from sklearn.exceptions import ConvergenceWarning

        inputs = X = features.array
        uses_gram = features.has_small_gram and len(X) < features.width
        gram = features.gram_array if uses_gram else None
        if gram is not None:
            jitter = JITTER * compute_mean_norm(gram.diagonal())
            inputs = linalg.cholesky(gram + jitter * np.eye(len(X)), lower=True).astype(np.float32)
        scale = (inputs.shape[1] / compute_mean_norm(compute_squared_norms(inputs))) ** 0.5
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # `epochs` is a fixed budget.
            weights, biases = self.fit_layers(inputs * scale, y)
        self.weights_ = [layer.astype(np.float32) for layer in weights]
        self.biases_ = [layer.astype(np.float32) for layer in biases]
        self.weights_[0] *= scale
        if gram is not None:
            dual_weights = linalg.solve_triangular(inputs, self.weights_[0], trans="T", lower=True)
            self.weights_[0] = X.T @ dual_weights

    def build_module(self) -> nn.Module:
        *hidden, output = zip(self.weights_, self.biases_, strict=True)
        layers = [nn.Sequential(Linear(*map(as_tensor, layer)), nn.ReLU()) for layer in hidden]
        return nn.Sequential(*layers, self._build_output_layer(*output))


@dataclass(eq=False, repr=False)
class Softmax(DenseHead):
    """Logistic regression, or ridge regression for a number.

    After a network alone, it is that network's output layer.

    Args:
        C: The inverse strength of the L2 penalty. If None, it is tuned.
    """

    C: float | None = None

    target_types = ("multiclass", "multilabel-indicator", "continuous")

    def check_options(self) -> None:
        require_positive(C=self.C)

    def get_search_grid(self) -> dict[str, list[Any]]:
        # Findings and measurements are noisier than classes, and often need a stronger penalty.
        costs = [0.01, 0.1, 1.0] if self.target_type == "multiclass" else [0.0003, 0.01, 0.3]
        return {"C": costs} if self.C is None else {}

    def fit_layers(self, X: np.ndarray, y: np.ndarray) -> Layers:
        from sklearn.linear_model import LogisticRegression, Ridge

        cost = self.C or 1.0
        if self.target_type == "multilabel-indicator":  # scikit-learn takes no unknown labels.
            weights, biases = minimize_linear(X, y, cost, compute_logistic_loss)
            return [weights], [biases]
        if self.target_type == "continuous":
            fitted = Ridge(alpha=1 / cost).fit(X, y)
        else:
            with limit_blas_threads():
                fitted = LogisticRegression(alpha=1 / cost, max_iter=300).fit(X, y)
        return [np.atleast_2d(fitted.coef_).T], [np.atleast_1d(fitted.intercept_)]


@dataclass(eq=False, repr=False)
class MLP(DenseHead):
    """Hidden layers of ReLU units, then a linear output.

    Args:
        hidden: The width of each hidden layer.
        solver: Adam on batches, or the quasi-Newton L-BFGS on all rows at once.
        epochs: The maximum number of passes over the rows.
        learning_rate: The learning rate of Adam.
        penalty: The strength of the L2 penalty.
    """

    hidden: Sequence[int] = (256, 64)
    solver: Literal["adam", "lbfgs"] = "adam"
    epochs: int = 100
    learning_rate: float = 1e-3
    penalty: float = 1.0
    random_state: int | None = None

    target_types = ("multiclass", "multilabel-indicator", "continuous")

    def check_options(self) -> None:
        min_width = min(self.hidden, default=0)
        require_positive(hidden=min_width, epochs=self.epochs, learning_rate=self.learning_rate)

    def fit_layers(self, X: np.ndarray, y: np.ndarray) -> Layers:
        return self._fit_multilabel(X, y) if y.ndim == 2 else self._fit_network(X, y)

    def _fit_multilabel(self, X: np.ndarray, y: np.ndarray) -> Layers:
        """Fit one network for each set of findings with the same known rows, and merge them."""
        masks, mask_indices = np.unique(~np.isnan(y), axis=1, return_inverse=True)
        networks = []
        for index, is_known in enumerate(masks.T):
            columns = np.flatnonzero(mask_indices == index)
            rows = is_known if is_known.any() else ~is_known
            labels = np.nan_to_num(y[rows][:, columns]).astype(int)
            # scikit-learn would take a single column for two classes.
            weights, biases = self._fit_network(X[rows], np.c_[labels, 1 - labels[:, 0]])
            projection = np.eye(y.shape[1])[columns]
            weights[-1], biases[-1] = weights[-1][:, :-1] @ projection, biases[-1][:-1] @ projection
            networks.append((weights, biases))
        (first, *middle, last), (*hidden, output) = (
            zip(*part, strict=True) for part in zip(*networks, strict=True)
        )
        weights = [
            np.hstack(first),
            *(linalg.block_diag(*blocks) for blocks in middle),
            np.vstack(last),
        ]
        return weights, [*map(np.concatenate, hidden), np.sum(output, axis=0)]

    def _fit_network(self, X: np.ndarray, y: np.ndarray) -> Layers:
        from sklearn.neural_network import MLPClassifier, MLPRegressor

        estimator_class = MLPRegressor if self.target_type == "continuous" else MLPClassifier
        fitted = estimator_class(
            hidden_layer_sizes=self.hidden,
            solver=self.solver,
            alpha=self.penalty,
            max_iter=self.epochs,
            learning_rate_init=self.learning_rate,
            random_state=self.random_state,
        )
        threads = limit_blas_threads() if self.solver == "lbfgs" else nullcontext()
        with threads, warnings.catch_warnings():
            # scikit-learn turns Ctrl-C into a warning, and returns a partly trained network.
            warnings.filterwarnings("error", message="Training interrupted")
            try:
                fitted.fit(X, y)
            except UserWarning as interruption:
                raise KeyboardInterrupt from interruption
        return fitted.coefs_, fitted.intercepts_
