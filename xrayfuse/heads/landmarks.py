"""Fits an RBF model without the kernel matrix, on Nyström features.

scikit-learn's `Nystroem` takes random rows as landmarks, which span little of a wide feature space:
it loses 0.01 to 0.02 of AUROC. Here the landmarks are cluster means, and further ones are added
along the gradient of the loss.
"""

import numpy as np
import torch
from scipy import linalg

from xrayfuse.heads.layers import RBFKernel
from xrayfuse.heads.products import compute_squared_norms
from xrayfuse.heads.solvers import Loss, minimize_linear
from xrayfuse.io.large_arrays import allocate_zeros
from xrayfuse.runtime.blas_threads import sum_row_chunks
from xrayfuse.runtime.modules import as_tensor

MIN_LANDMARKS, MAX_LANDMARKS = 1000, 2000  # Between these, one for each column.
ROWS_PER_LANDMARK = 4
JITTER = 1e-3  # Keeps the landmarks' kernel matrix positive definite in float32.
REFINEMENT_COUNT = 3


def fit_on_landmarks(
    X: np.ndarray,
    targets: np.ndarray,
    loss: Loss,
    cost: float,
    gamma: float,
    rng: np.random.Generator,
    device: torch.device,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the landmarks, their weights and the bias. `X` may be memory-mapped."""

    def build_kernel(rows: np.ndarray) -> RBFKernel:
        return RBFKernel(as_tensor(rows), as_tensor(compute_squared_norms(rows)), gamma).to(device)

    landmark_count = min(max(X.shape[1], MIN_LANDMARKS), MAX_LANDMARKS)
    sample = rng.permutation(len(X))[: ROWS_PER_LANDMARK * landmark_count]
    landmarks = _compute_cluster_means(X[sample], landmark_count)
    refinement_count = REFINEMENT_COUNT if X.shape[1] > len(landmarks) / 2 else 0
    kernel = allocate_zeros((len(X), len(landmarks) + refinement_count * 2 * targets.shape[1]))
    build_kernel(landmarks).transform(X, out=kernel[:, : len(landmarks)])
    for remaining in reversed(range(refinement_count + 1)):
        features = kernel[:, : len(landmarks)]
        landmark_kernel = build_kernel(landmarks).transform(landmarks)
        basis, variances = _compute_basis(landmark_kernel, features[sample])
        # The part of a row that the landmarks do not span acts as additional regularisation.
        effective_cost = 1 / (1 / cost + max(0, 1 - float(variances.sum())))
        weights, bias = minimize_linear(
            features, targets, effective_cost, loss, basis, len(X) * variances
        )
        if remaining:
            _, gradients = loss(features @ weights + bias, np.nan_to_num(targets))
            added = _compute_gradient_landmarks(X, np.where(np.isnan(targets), 0, gradients), gamma)
            build_kernel(added).transform(X, out=kernel[:, len(landmarks) :][:, : len(added)])
            landmarks = np.vstack([landmarks, added])
    return landmarks, weights, bias


def _compute_cluster_means(rows: np.ndarray, cluster_count: int) -> np.ndarray:
    """Run one step of k-means, initialised with the first rows."""
    centres = rows[:cluster_count]
    nearest = (rows @ centres.T - compute_squared_norms(centres) / 2).argmax(axis=1)
    return np.stack([rows[nearest == cluster].mean(axis=0) for cluster in np.unique(nearest)])


def _compute_basis(
    landmark_kernel: np.ndarray, sample: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights of orthonormal, uncorrelated functions, and their mean squares."""
    identity = np.eye(len(landmark_kernel))
    factor = linalg.cholesky(landmark_kernel + JITTER * identity)
    whitening = linalg.solve_triangular(factor, identity).astype(np.float32)
    whitened = sample @ whitening
    variances, rotation = linalg.eigh(whitened.T @ whitened / len(sample), driver="evd")
    return (whitening @ rotation).astype(float), variances.clip(min=0)


def _compute_gradient_landmarks(X: np.ndarray, gradients: np.ndarray, gamma: float) -> np.ndarray:
    """Return two opposite landmarks for each output. Their kernels' difference is nearly linear."""
    gradients = gradients.astype(np.float32)
    directions = sum_row_chunks(lambda rows: gradients[rows].T @ X[rows], X).astype(np.float32)
    directions /= 2 * np.sqrt(gamma * compute_squared_norms(directions)).clip(min=1e-12)[:, None]
    return np.vstack([directions, -directions])
