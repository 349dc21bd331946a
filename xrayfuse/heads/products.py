"""Norms, distances and kernels from dot products."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from xrayfuse.runtime.modules import CHUNK_ROWS, CPU
from xrayfuse.runtime.precision import use_full_precision

# Above this row count, the Gram matrix and the solver's copies of it take more than about 1 GB.
MAX_GRAM_ROWS = 8000
GRAM_BLOCK_ROWS, GRAM_BLOCK_COLUMNS = 256, 2**14


def compute_gram(X: Tensor, device: torch.device = CPU) -> Tensor:
    """Return `X @ X.T` on `device`, in full float32. Each value of `X` is copied there once."""
    gram = torch.zeros(len(X), len(X), device=device)
    with use_full_precision(device):
        for columns in X.split(GRAM_BLOCK_COLUMNS, dim=1):
            columns = columns.to(device)
            # The matrix is symmetric, so only the blocks of its lower triangle are computed.
            for start in range(0, len(X), GRAM_BLOCK_ROWS):
                stop = start + GRAM_BLOCK_ROWS
                gram[start:stop, :stop].addmm_(columns[start:stop], columns[:stop].T)
    for start in range(0, len(X), GRAM_BLOCK_ROWS):
        stop = start + GRAM_BLOCK_ROWS
        gram[:start, start:stop] = gram[start:stop, :start].T
    return gram


def compute_squared_norms(X: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", X, X)


def compute_mean_norm(norms: np.ndarray | Tensor) -> float:
    """Return the mean of the squared `norms`, or 1 if it is 0. Kernels are scaled by it."""
    return float(norms.mean()) or 1.0


def compute_squared_distances[Array: (np.ndarray, Tensor)](
    products: Array, row_norms: Array, column_norms: Array
) -> Array:
    distances = products * -2
    distances += row_norms[:, None]
    distances += column_norms
    if isinstance(distances, np.ndarray):
        return distances.clip(min=0)
    return distances.clamp_(min=0)


def compute_rbf[Array: (np.ndarray, Tensor)](
    products: Array, row_norms: Array, column_norms: Array, gamma: float
) -> Array:
    """Solvers call this with arrays, in threads of their own, and modules with tensors."""
    exponents = compute_squared_distances(products, row_norms, column_norms)
    exponents *= -gamma
    return exponents.exp_() if isinstance(exponents, Tensor) else np.exp(exponents, out=exponents)


def map_chunks(function: Callable[[np.ndarray], np.ndarray], X: np.ndarray) -> np.ndarray:
    starts = range(0, len(X), CHUNK_ROWS)
    return np.concatenate([function(X[start : start + CHUNK_ROWS]) for start in starts])
