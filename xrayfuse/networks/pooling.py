"""Pools feature maps into vectors."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, adaptive_max_pool2d

from xrayfuse.runtime.precision import use_full_precision

Pooling = Literal["avg", "max", "avgmax", "avgstd", "gaussian", "flatten"]

WINDOW_SIGMA = 0.5  # Of a Gaussian window, as a fraction of a region's side.


def pool_features(maps: Tensor, pooling: Pooling, grid: int) -> Tensor:
    """Pool `maps` (B, C, H, W) over `grid` × `grid` regions into features (B, D)."""
    if pooling == "flatten":
        return maps.flatten(1)
    if pooling == "gaussian":
        return _compute_window_moments(maps, grid)
    pools = {
        "avg": compute_region_means,
        "max": adaptive_max_pool2d,
        "std": _compute_region_deviations,
    }
    selected_names = [name for name in pools if name in pooling]
    return torch.cat([pools[name](maps, grid).flatten(1) for name in selected_names], dim=1)  # type: ignore[operator]


def compute_region_means(maps: Tensor, grid: int) -> Tensor:
    """Equal `adaptive_avg_pool2d`, which MPS and ONNX support only if `grid` divides the size."""
    if (maps.is_cpu or maps.is_cuda) and not torch.compiler.is_exporting():
        return adaptive_avg_pool2d(maps, grid)
    row_weights, column_weights = (
        compute_region_weights(side, grid, maps) for side in maps.shape[2:]
    )
    return row_weights.mT @ (maps @ column_weights)


def compute_region_weights(length: int, region_count: int, like: Tensor) -> Tensor:
    """Return (length, region_count): the weight of each row or column in each region's mean."""
    positions = torch.arange(length, device=like.device)[:, None] * region_count
    starts = torch.arange(region_count, device=like.device) * length
    overlaps = ((positions + region_count > starts) & (positions < starts + length)).to(like.dtype)
    return overlaps / overlaps.sum(dim=0)


def compute_window_weights(length: int, window_count: int, like: Tensor) -> Tensor:
    """Return (length, window_count): a normalised Gaussian around the centre of each region."""
    positions = (torch.arange(length, device=like.device) + 0.5) * window_count / length
    centres = torch.arange(window_count, device=like.device) + 0.5
    distances = (positions[:, None] - centres) / WINDOW_SIGMA
    return (-0.5 * distances.square()).softmax(dim=0).to(like.dtype)


def _compute_window_moments(maps: Tensor, grid: int) -> Tensor:
    """Return the weighted means, then the standard deviations, in overlapping windows.

    Unlike those of disjoint regions, they change smoothly as a finding moves across a boundary.
    """
    offset = maps.mean(dim=(2, 3), keepdim=True)  # Avoids cancellation in the variance.
    centred, offset = (maps - offset).flatten(2), offset.flatten(2)
    rows, columns = (compute_window_weights(side, grid, centred) for side in maps.shape[2:])
    weights = (rows[:, None, :, None] * columns[:, None]).reshape(-1, grid**2)
    with use_full_precision(maps.device):
        means, squares = centred @ weights, centred.square() @ weights
    deviations = (squares - means.square()).clamp(min=1e-12).sqrt()
    return torch.cat([means + offset, deviations], dim=1).flatten(1)


def _compute_region_deviations(maps: Tensor, grid: int) -> Tensor:
    """Return each region's standard deviation, which a small lesion changes more than the mean."""
    centred = maps - maps.mean(dim=(2, 3), keepdim=True)  # Avoids cancellation in the variance.
    means = compute_region_means(centred, grid)
    variances = compute_region_means(centred.square(), grid) - means.square()
    return variances.clamp(min=1e-12).sqrt()
