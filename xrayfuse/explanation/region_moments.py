"""Attribution for a backbone that pools regional means, and optionally standard deviations.

The training mean of those features is the baseline of a patch in each region.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from xrayfuse.networks.pooling import compute_region_weights, compute_window_weights

MOMENT_COUNTS = {"avg": 1, "avgstd": 2, "gaussian": 2}


def pools_moments(network: Any) -> bool:
    return getattr(network, "pooling", None) in MOMENT_COUNTS and not len(network.dense)


def split_by_stage(network: Any, stages: list[Tensor], values: Tensor) -> Iterator[Tensor]:
    """Reshape one value for each feature to (moments, 1, C, grid, grid) for each stage."""
    moment_count, grid = MOMENT_COUNTS[network.pooling], network.grid
    widths = [moment_count * maps.shape[1] * grid**2 for maps in stages]
    for part in values.split(widths):
        yield part.view(moment_count, 1, -1, grid, grid)


def compute_pooling_weights(network: Any, maps: Tensor) -> Tensor:
    """Return (side, grid): the weight of each row or column of `maps` in each region."""
    compute = compute_window_weights if network.pooling == "gaussian" else compute_region_weights
    return compute(maps.shape[-1], network.grid, maps)


def pool_occluded(network: Any, maps: Tensor, opacities: Tensor, baseline: Tensor) -> Tensor:
    """Return a stage's features with baseline patches in each window of `opacities`."""
    offset = maps.mean(dim=(2, 3), keepdim=True)  # Avoids catastrophic cancellation.
    centred, baseline_mean = (maps - offset)[0], baseline[0] - offset
    pooling = compute_pooling_weights(network, maps)
    weights = torch.einsum("nyx,ya,xb->nabyx", 1 - opacities[:, 0], pooling, pooling)
    occluded = 1 - weights.sum(dim=(3, 4))[:, None]
    means = torch.einsum("nabyx,cyx->ncab", weights, centred) + occluded * baseline_mean
    if len(baseline) == 1:
        return (means + offset).flatten(1)
    squares = torch.einsum("nabyx,cyx->ncab", weights, centred.square())
    squares += occluded * (baseline_mean.square() + baseline[1].square())
    return torch.cat([means + offset, (squares - means.square()).clamp(min=0).sqrt()], 1).flatten(1)


def compute_activation_map(
    network: Any, maps: Tensor, gradient: Tensor, baseline: Tensor
) -> Tensor:
    """Return each patch's contribution through the means, above the baseline's: (1, 1, H, W)."""
    pooling, weights = compute_pooling_weights(network, maps), gradient[0, 0]
    excess = torch.einsum("cab,cyx->abyx", weights, maps[0])
    excess -= (weights * baseline[0, 0]).sum(dim=0)[..., None, None]
    return torch.einsum("abyx,ya,xb->yx", excess, pooling, pooling)[None, None] * maps[0, 0].numel()
