"""Fuses feature blocks into one matrix: scale, damp, select, weight, concatenate, select."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils import assert_all_finite
from torch import Tensor, nn

from xrayfuse.errors import prefix_errors
from xrayfuse.fusion.nuisance import NuisanceDamping
from xrayfuse.fusion.scaling import Scaler
from xrayfuse.heads.adapters import as_selector_module
from xrayfuse.heads.base import build_estimator
from xrayfuse.heads.matrix import allocate_matrix, concatenate_matrices, split_rows
from xrayfuse.heads.moments import compute_total_variance
from xrayfuse.io.large_arrays import RowSource
from xrayfuse.registry import Part
from xrayfuse.runtime.modules import (
    CHUNK_ROWS,
    CPU,
    FittedModule,
    apply_in_chunks,
    as_tensor,
    get_device,
)


@dataclass
class Block:
    """One extractor's features of every image.

    Attributes:
        key: Identifies the content of `values`.
        copied: The indices of the rows that have a scanner copy.
        copies: The features of those copies.
    """

    key: str
    values: RowSource
    is_histogram: bool = False
    select: Sequence[Part] = field(default_factory=list)
    weight: float = 1.0
    copied: np.ndarray = field(default_factory=lambda: np.arange(0))
    copies: RowSource | None = None


class Fusion(FittedModule):
    """Each block's total variance is proportional to its weight, whatever its width.

    Args:
        block_steps: For each block, a `Scaler` and further modules or fitted selectors.
        weights: The factor of each block's output.
        selectors: Modules or fitted selectors for the concatenated blocks.
    """

    chunk_values = 2**20

    def __init__(self, block_steps: Sequence[Any], weights: list[float], selectors: Any) -> None:
        self.block_steps = nn.ModuleList(map(_build_sequential, block_steps))
        self.weights, self.selectors = weights, _build_sequential(selectors)

    @classmethod
    def fit_transform(
        cls,
        blocks: Sequence[Block],
        select: Sequence[Part],
        rows: np.ndarray,
        y: np.ndarray,
        seed: int,
        device: torch.device = CPU,
    ) -> tuple[Self, Tensor]:
        """Fit on `rows`, whose labels are `y`. No other row is read.

        The features are fused in place, on `device` if they fit in its memory.
        """
        widths = [block.values[rows[:1]].shape[1] for block in blocks]
        fused = allocate_matrix(len(rows), sum(widths), device)
        block_steps, parts = [], []
        for block, X in zip(blocks, fused.split(widths, dim=1), strict=True):
            steps = _standardize_block(block, rows, out=X)
            selectors, X = _fit_selectors(block.select, X, y, seed)
            block_steps.append(steps + selectors)
            parts.append(X)
        # The mean column variance becomes 1, as heads from other libraries expect.
        unit = sum(X.shape[1] for X in parts) / sum(block.weight for block in blocks)
        weights = []
        for block, X in zip(blocks, parts, strict=True):
            weights.append((unit * block.weight / (compute_total_variance(X) or unit)) ** 0.5)
            X *= weights[-1]
        if any(block.select for block in blocks):
            fused = concatenate_matrices(parts, dim=1)
        del parts, X  # Frees their memory before selection starts.
        selectors, fused = _fit_selectors(select, fused, y, seed)
        return cls(block_steps, weights, selectors).to(fused.device), fused

    @property
    def scalers(self) -> list[Scaler]:
        return [next(steps.children()) for steps in self.block_steps]  # type: ignore[misc]

    def forward(self, *blocks: Tensor) -> Tensor:
        parts = zip(self.block_steps, self.weights, blocks, strict=True)
        return self.selectors(torch.cat([steps(X) * weight for steps, weight, X in parts], dim=1))

    def transform_blocks(self, blocks: Sequence[np.ndarray]) -> np.ndarray:
        return apply_in_chunks(self, blocks, get_device(self), chunk_values=self.chunk_values)


def _build_sequential(steps: Any) -> nn.Sequential:
    return nn.Sequential(*map(as_selector_module, steps))


def _standardize_block(block: Block, rows: np.ndarray, out: Tensor) -> list[Any]:
    """Write the scaled and damped features of `rows` to `out`, and return the fitted steps."""

    def read_rows(source: RowSource, indices: np.ndarray) -> Tensor:
        return as_tensor(source[indices]).to(out.device)

    step = len(split_rows(out, min_rows=64)[0])
    for start in range(0, len(rows), step):
        out[start : start + step] = read_rows(block.values, rows[start : start + step])
    scaler = Scaler.fit(out, block.is_histogram)
    for chunk in split_rows(out):
        chunk.copy_(scaler(chunk))
    usable = np.flatnonzero(np.isin(block.copied, rows))
    if block.copies is None or not len(usable):
        return [scaler]
    differences = scaler(read_rows(block.copies, usable))
    differences -= scaler(read_rows(block.values, block.copied[usable]))
    damping = NuisanceDamping.fit(differences, float((scaler.factor > 0).sum()))
    for chunk in split_rows(out, CHUNK_ROWS):
        damping(chunk, out=chunk)
    return [scaler, damping]


def _fit_selectors(
    parts: Sequence[Part], X: Tensor, y: np.ndarray, seed: int
) -> tuple[list[Any], Tensor]:
    selectors = [build_estimator("selector", part, seed) for part in parts]
    for selector in selectors:
        with prefix_errors(type(selector).__name__, ValueError):
            selected = np.asarray(selector.fit_transform(X.numpy(force=True), y), np.float32)
            assert_all_finite(selected)
        X = as_tensor(selected)
    return selectors, X
