"""Patch dropout (Liu et al. 2022) for vision transformers of any library.

timm's own cannot return feature maps, which `layers` and `grid` need.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xrayfuse.errors import InvalidValueError


class PatchDropout:
    """Runs a transformer's blocks on the same random subset of each image's patches.

    Each block's output still has every position: a dropped patch repeats the nearest kept one in
    its cell of the `grid`. So any pooling of a region sees that region's kept tokens.
    """

    def __init__(self, rate: float, grid: int = 1) -> None:
        self.rate, self.grid = rate, grid

    def run_block(
        self,
        is_first: bool,
        forward: Callable[..., Any],
        tokens: Tensor,
        *args: Any,
        **options: Any,
    ) -> Tensor:
        """Apply a block's `forward` to the kept ones of `tokens` (B, L, D)."""
        if is_first:
            self._sample_indices(tokens)
        output = forward(_select_rows(tokens, self.kept_indices), *args, **options)
        return _select_rows(output, self.source_indices)

    def _sample_indices(self, tokens: Tensor) -> None:
        """Choose the kept tokens, and each position's source among them, as flat indices."""
        if tokens.ndim != 3:
            raise InvalidValueError(f"expected tokens (B, L, D), got {tuple(tokens.shape)}")
        (batch_size, length, _), device = tokens.shape, tokens.device
        side = math.isqrt(length)
        prefix_count = length - side**2  # Class and register tokens, which are always kept.
        kept_count = max(1, round(side**2 * (1 - self.rate)))
        kept = torch.rand(batch_size, side**2, device=device).argsort()[:, :kept_count]
        sources = _compute_distances(side, self.grid, device)[kept].argmin(dim=1)
        prefix = torch.arange(prefix_count, device=device).expand(batch_size, -1)
        images = torch.arange(batch_size, device=device)[:, None]
        kept, sources = (torch.cat([prefix, rest + prefix_count], 1) for rest in (kept, sources))
        self.kept_indices = kept + images * length
        self.source_indices = sources + images * kept.shape[1]


def _compute_distances(side: int, grid: int, device: torch.device) -> Tensor:
    """Return the patches' squared distances (L, L). Other cells are farther than any in one."""
    positions = torch.arange(side, device=device, dtype=torch.int32)
    cells = (2 * positions + 1) * grid // (2 * side)
    steps = (positions[:, None] - positions) ** 2 + (cells[:, None] != cells).int() * 2 * side**2
    return (steps[:, None, :, None] + steps[None, :, None, :]).reshape(side**2, side**2)


def _select_rows(tokens: Tensor, indices: Tensor) -> Tensor:
    return tokens.flatten(0, 1).index_select(0, indices.flatten()).unflatten(0, indices.shape)
