"""Solvers for the weights of a linear model: in the dual, and in the primal."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from xrayfuse.heads.products import compute_squared_norms
from xrayfuse.runtime.blas_threads import limit_blas_threads, map_in_threads, sum_row_chunks

MAX_PRIMAL_COST = 1e6  # Replaces an infinite cost.

# Maps margins and targets to the elementwise loss and its gradient.
Loss = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class _Solution(NamedTuple):
    cost: float
    weights: np.ndarray
    bias: float

    def is_optimal_for(self, cost: float) -> bool:
        """If no weight has reached the cost, a higher cost has the same solution."""
        return abs(self.weights).max() < self.cost <= cost


class DualProblem:
    """libsvm on one float64 kernel matrix, with a binary SVM for each ±1 column of `targets`."""

    def __init__(self, kernel: np.ndarray, targets: np.ndarray) -> None:
        self.kernel, self.targets = kernel, targets
        self.solutions: list[_Solution] = []

    def solve(self, cost: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the dual weights, of shape (N, K), and the biases."""
        columns = range(self.targets.shape[1])
        self.solutions = map_in_threads(lambda column: self._solve_column(column, cost), columns)
        _, weights, biases = zip(*self.solutions, strict=True)
        return np.stack(weights, axis=1, dtype=np.float32), np.array(biases, np.float32)

    def _solve_column(self, column: int, cost: float) -> _Solution:
        from sklearn import config_context
        from sklearn.svm import SVC

        if self.solutions and self.solutions[column].is_optimal_for(cost):
            return self.solutions[column]
        # Shrinking saves kernel evaluations, which cost less here than it does.
        solver = SVC(C=cost, kernel="precomputed", shrinking=False, random_state=0)
        with config_context(assume_finite=True, skip_parameter_validation=True):
            solver.fit(self.kernel, self.targets[:, column])
        weights = np.zeros(len(self.kernel))
        weights[solver.support_] = solver.dual_coef_[0]
        return _Solution(cost, weights, solver.intercept_[0])


def compute_squared_hinge_loss(
    margins: np.ndarray, signs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    slack = (1 - signs * margins).clip(min=0)
    return np.square(slack), -2 * signs * slack


def compute_squared_loss(margins: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.square(margins - targets) / 2, margins - targets


def compute_logistic_loss(margins: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.logaddexp(0, margins) - labels * margins, expit(margins) - labels


def minimize_linear(
    X: np.ndarray,
    targets: np.ndarray,
    cost: float,
    loss: Loss,
    basis: np.ndarray | None = None,
    squares: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return L2-regularised weights and biases for all target columns. NaN targets are ignored.

    The solution is that of liblinear's primal solver, without its fourfold copy of `X`. Each step
    reads `X` once, sequentially, so `X` may be memory-mapped.

    Args:
        basis: Fit on `X @ basis`, whose columns have these sums of `squares`.
    """
    from scipy.optimize import minimize

    is_known, targets = ~np.isnan(targets), np.nan_to_num(targets).astype(np.float32)
    cost = min(cost, MAX_PRIMAL_COST)
    # Diagonal preconditioning saves most of the passes.
    squares = compute_squared_norms(X.T) if squares is None else squares
    curvatures = np.append(1 + 2 * cost * squares.astype(float), 2 * cost * len(X))
    preconditioner = 1 / np.sqrt(curvatures)[:, None]
    shape = (len(preconditioner), targets.shape[1])

    def unpack_parameters(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parameters = flat.reshape(shape) * preconditioner
        weights = parameters[:-1] if basis is None else basis @ parameters[:-1]
        return weights.astype(np.float32), parameters[-1].astype(np.float32)

    def compute_loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = unpack_parameters(flat)

        def sum_chunk(rows: slice) -> np.ndarray:
            losses, gradients = loss(X[rows] @ weights + bias, targets[rows])
            masked, losses = gradients * is_known[rows], losses * is_known[rows]
            return np.vstack([(masked.T @ X[rows]).T, masked.sum(0), losses.sum(0, dtype=float)])

        sums = cost * sum_row_chunks(sum_chunk, X)
        penalised = (flat.reshape(shape) * preconditioner)[:-1]
        data_gradients = sums[:-2] if basis is None else basis.T @ sums[:-2]
        total = np.square(penalised).sum() / 2 + sums[-1].sum()
        return total, (np.vstack([penalised + data_gradients, sums[-2]]) * preconditioner).ravel()

    options = {"maxiter": 100, "ftol": 1e-5}
    start = np.zeros(shape).ravel()
    with limit_blas_threads():
        result = minimize(compute_loss, start, jac=True, method="L-BFGS-B", options=options)
    return unpack_parameters(result.x)
