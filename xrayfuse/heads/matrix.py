"""The feature matrix that heads are fitted on, and its inner folds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xrayfuse.heads.products import MAX_GRAM_ROWS, compute_gram
from xrayfuse.io.large_arrays import allocate_zeros, take_rows
from xrayfuse.runtime.modules import CPU, as_tensor

MAX_GPU_MEMORY_FRACTION = 1 / 8
# A chunk on a CPU fits in a core's cache. On a GPU, it amortises the kernel launches.
CPU_CHUNK_VALUES, GPU_CHUNK_VALUES = 2**17, 2**26


class Fold(NamedTuple):
    """The indices of the training rows, whose labels are `y`, and of the held-out rows."""

    train: np.ndarray
    y: np.ndarray
    held_out: np.ndarray


@dataclass
class FeatureMatrix:
    """Finite float32 features (N, D), whose Gram matrix is computed once for all fits.

    Attributes:
        tensor: On `device`, in host memory, or memory-mapped.
        device: The device that heads compute on.
        load_gram: Returns the Gram matrix, if it can be derived from another one.
    """

    tensor: Tensor
    device: torch.device = CPU
    load_gram: Callable[[], Tensor] | None = None

    def __len__(self) -> int:
        return len(self.tensor)

    @property
    def width(self) -> int:
        return self.tensor.shape[1]

    @property
    def has_small_gram(self) -> bool:
        return len(self) <= MAX_GRAM_ROWS

    @cached_property
    def array(self) -> np.ndarray:
        return self.tensor.numpy(force=True)

    @cached_property
    def gram(self) -> Tensor:
        return self.load_gram() if self.load_gram else compute_gram(self.tensor, self.device)

    @cached_property
    def gram_array(self) -> np.ndarray:
        return self.gram.numpy(force=True)

    def get_products(
        self, rows: np.ndarray, columns: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the dot products between two sets of rows, and the squared norms of each."""
        norms = self.gram_array.diagonal()
        return self.gram_array[rows].take(columns, axis=1), norms[rows], norms[columns]

    def take_rows(self, rows: np.ndarray) -> "FeatureMatrix":
        load_gram = (lambda: self.gram[rows][:, rows]) if self.has_small_gram else None
        return FeatureMatrix(as_tensor(take_rows(self.array, rows)), self.device, load_gram)

    def append_columns(self, columns: np.ndarray) -> "FeatureMatrix":
        added = as_tensor(columns).to(self.device)
        tensor = concatenate_matrices([self.tensor, added], dim=1)
        return FeatureMatrix(tensor, self.device, lambda: self.gram.addmm(added, added.T))


def allocate_matrix(row_count: int, column_count: int, device: torch.device) -> Tensor:
    """Return a matrix on `device` if it fits there, or else in host memory or on disk."""
    if device.type == "cuda":
        max_bytes = MAX_GPU_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory
        if 4 * row_count * column_count <= max_bytes:
            return torch.empty(row_count, column_count, device=device)
    return torch.from_numpy(allocate_zeros((row_count, column_count)))


def concatenate_matrices(parts: Sequence[Tensor], dim: int) -> Tensor:
    sizes, shape = [part.shape[dim] for part in parts], list(parts[0].shape)
    shape[dim] = sum(sizes)
    matrix = allocate_matrix(shape[0], shape[1], parts[0].device)
    for target, part in zip(matrix.split(sizes, dim), parts, strict=True):
        target.copy_(part)
    return matrix


def split_rows(X: Tensor, min_rows: int = 1) -> Sequence[Tensor]:
    """Return views of consecutive rows. Matrix products need `min_rows` to be efficient."""
    chunk_values = CPU_CHUNK_VALUES * torch.get_num_threads() if X.is_cpu else GPU_CHUNK_VALUES
    return X.split(max(chunk_values // X.shape[1], min_rows))
