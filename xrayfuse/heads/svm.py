"""Support vector machines."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from xrayfuse.heads.base import Head, encode_signs, require_positive
from xrayfuse.heads.landmarks import fit_on_landmarks
from xrayfuse.heads.layers import RBFKernel
from xrayfuse.heads.least_squares import FIT_TOLERANCE, get_validation_tolerance, solve_dual
from xrayfuse.heads.matrix import FeatureMatrix, Fold
from xrayfuse.heads.products import (
    compute_mean_norm,
    compute_rbf,
    compute_squared_norms,
)
from xrayfuse.heads.ridge import LeastSquaresHead
from xrayfuse.heads.solvers import (
    DualProblem,
    Loss,
    compute_squared_hinge_loss,
    compute_squared_loss,
    minimize_linear,
)
from xrayfuse.runtime.blas_threads import map_in_threads
from xrayfuse.runtime.modules import as_tensor

KERNEL_CHUNK_ROWS = 32  # A chunk stays in the core's cache between the elementwise steps.
MAX_KERNEL_BYTES = 2**30  # Of all the problems that are solved concurrently.


@dataclass(eq=False, repr=False)
class SVM(Head):
    """A one-versus-rest support vector machine.

    If the kernel matrix would not fit in memory, it minimises the squared hinge loss in the
    primal: on the features if the kernel is linear, else on Nyström features.

    Args:
        kernel: `rbf` or `linear`. Both are scaled by the rows' mean squared norm.
        C: The inverse regularisation strength. If None, it is tuned over 1, 10 and 100.
        gamma: The RBF kernel's coefficient, where 1 is scikit-learn's `scale`. If None, it is
            tuned over 0.25 and 1.
    """

    kernel: Literal["rbf", "linear"] = "rbf"
    C: float | None = None
    gamma: float | None = None
    random_state: int | None = None

    supports_out_of_core = True
    tunes_on_sample = True
    candidate_costs: ClassVar[tuple[float, ...]] = (1.0, 10.0, 100.0)

    def check_options(self) -> None:
        require_positive(C=self.C, gamma=self.gamma)

    def get_search_grid(self) -> dict[str, list[Any]]:
        costs = {"C": list(self.candidate_costs)} if self.C is None else {}
        return costs | ({"gamma": [0.25, 1.0]} if self.kernel == "rbf" and not self.gamma else {})

    def has_cheap_folds(self, features: FeatureMatrix) -> bool:
        return features.has_small_gram

    def fit_matrix(self, features: FeatureMatrix, y: np.ndarray) -> None:
        if not features.has_small_gram:
            self._fit_primal(features, y)
            return
        X, (dual_weights, self.bias_) = features.array, self._solve_dual(features, y)
        if self.kernel == "linear":
            self.weights_ = X.T @ dual_weights / self.scale_
        else:
            is_support = dual_weights.any(axis=1)
            self.rows_, self.norms_ = X[is_support], features.gram_array.diagonal()[is_support]
            self.weights_ = dual_weights[is_support]

    def build_module(self) -> nn.Module:
        output = self._build_output_layer(self.weights_, self.bias_)
        if self.kernel == "linear":
            return output
        kernel = RBFKernel(as_tensor(self.rows_), as_tensor(self.norms_), self._scaled_gamma)
        return nn.Sequential(kernel, output)

    @classmethod
    def score_folds(
        cls, heads: Sequence[Self], features: FeatureMatrix, folds: Sequence[Fold]
    ) -> list[np.ndarray] | None:
        if not features.has_small_gram:
            return None

        def solve_group(job: tuple[int, list[Self]]) -> dict[tuple[int, Self], np.ndarray]:
            index, group = job
            fold, solver = folds[index], replace(group[0])  # `scale_` differs by fold.
            problem = solver._build_dual_problem(features, fold.train, fold.y)
            kernel = solver._compute_kernel(*features.get_products(fold.held_out, fold.train))
            scores = {}
            for head in sorted(group, key=lambda head: head.C or 1.0):
                output_layer = head._build_output_layer(*problem.solve(head.C or 1.0))
                scores[index, head] = output_layer.transform(kernel)
            return scores

        jobs = list(product(range(len(folds)), _group_by_kernel(heads)))
        max_threads = max(1, MAX_KERNEL_BYTES // (8 * features.gram_array.size))
        results: list[dict] = map_in_threads(solve_group, jobs, max_threads)
        scores = {key: values for result in results for key, values in result.items()}
        return [np.array([scores[index, head] for head in heads]) for index in range(len(folds))]

    @property
    def _scaled_gamma(self) -> float:
        return (self.gamma or 1.0) / self.scale_

    def _solve_dual(self, features: FeatureMatrix, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._build_dual_problem(features, np.arange(len(y)), y).solve(self.C or 1.0)

    def _build_primal_problem(self, y: np.ndarray) -> tuple[np.ndarray, Loss]:
        return encode_signs(y), compute_squared_hinge_loss

    def _build_dual_problem(
        self, features: FeatureMatrix, train: np.ndarray, y: np.ndarray
    ) -> DualProblem:
        """Set `scale_`, and compute the kernel matrix of the rows `train`."""
        self.scale_ = compute_mean_norm(features.gram_array.diagonal()[train])
        kernel = np.empty((len(train), len(train)))

        def fill_chunk(start: int) -> None:
            rows = slice(start, start + KERNEL_CHUNK_ROWS)
            kernel[rows] = self._compute_kernel(*features.get_products(train[rows], train))

        map_in_threads(fill_chunk, range(0, len(kernel), KERNEL_CHUNK_ROWS))
        return DualProblem(kernel, encode_signs(y))

    def _fit_primal(self, features: FeatureMatrix, y: np.ndarray) -> None:
        X = features.array
        self.scale_ = compute_mean_norm(compute_squared_norms(X))
        (targets, loss), cost = self._build_primal_problem(y), self.C or 1.0
        if self.kernel == "linear":
            self.weights_, self.bias_ = minimize_linear(X, targets, cost / self.scale_, loss)
            return
        rng = np.random.default_rng(self.random_state)
        self.rows_, self.weights_, self.bias_ = fit_on_landmarks(
            X, targets, loss, cost, self._scaled_gamma, rng, features.device
        )
        self.norms_ = compute_squared_norms(self.rows_)

    def _compute_kernel[Array: (np.ndarray, Tensor)](
        self, products: Array, row_norms: Array, column_norms: Array
    ) -> Array:
        if self.kernel == "linear":
            return products / self.scale_
        return compute_rbf(products, row_norms, column_norms, self._scaled_gamma)


def _group_by_kernel[Model: SVM](heads: Sequence[Model]) -> list[list[Model]]:
    """Group the heads that have the same kernel matrix."""
    keys = dict.fromkeys((head.kernel, head.gamma) for head in heads)
    return [[head for head in heads if (head.kernel, head.gamma) == key] for key in keys]


@dataclass(eq=False, repr=False)
class LeastSquaresSVM(SVM, LeastSquaresHead):
    """The SVM for findings and numbers: the least-squares form, or kernel ridge regression."""

    target_types = ("multiclass", "multilabel-indicator", "continuous")
    candidate_costs = (0.5, 3.0, 30.0)
    tolerance = FIT_TOLERANCE

    @classmethod
    def score_folds(
        cls, heads: Sequence[Self], features: FeatureMatrix, folds: Sequence[Fold]
    ) -> list[np.ndarray] | None:
        def predict(targets: Tensor) -> Tensor:
            tolerance = get_validation_tolerance(len(features))
            fitted: dict[Self, Tensor] = {}
            for group in _group_by_kernel(heads):
                kernel = replace(group[0])._fit_kernel(features)
                penalties = [1 / (head.C or 1.0) for head in group]
                weights = solve_dual(kernel, targets, penalties, tolerance)
                fitted |= zip(group, kernel @ weights, strict=True)
            return torch.stack([fitted[head] for head in heads])

        if not features.has_small_gram:
            return None
        return heads[0]._cross_predict(predict, features, folds)

    def _fit_kernel(self, features: FeatureMatrix) -> Tensor:
        """Set `scale_`, and return the kernel matrix."""
        norms = features.gram.diagonal().contiguous()
        self.scale_ = compute_mean_norm(norms)
        return self._compute_kernel(features.gram, norms, norms)

    def _solve_dual(self, features: FeatureMatrix, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        kernel, (targets, means) = self._fit_kernel(features), self._build_targets(y)
        penalties = [1 / (self.C or 1.0)]
        weights = solve_dual(kernel, as_tensor(targets).to(kernel), penalties, self.tolerance)
        return weights[0].numpy(force=True), means

    def _build_primal_problem(self, y: np.ndarray) -> tuple[np.ndarray, Loss]:
        targets, means = self._build_targets(y)
        return targets + means.astype(np.float32), compute_squared_loss
