"""116 numbers that describe a thumbnail's framing, exposure and texture, too coarse to identify.

Saved models hold statistics of them, so they may never change. The weights make each part vary
about as much as the others among chests.
"""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from xrayfuse.io.cpu_kernels import sort_values

EXTREME_RANKS = (0, 8, 40, 160)


def summarize_thumbnails(images: Tensor) -> Tensor:
    """Map thumbnails (B, 1, 64, 64) in [0, 1] to (B, 116)."""
    cells = avg_pool2d(images, 8).flatten(1)
    layout = cells - cells.mean(dim=1, keepdim=True)
    detail, edges = _measure_detail(images), _measure_edges(images)
    return torch.cat([5 * layout, _measure_intensities(images), 1.5 * detail, edges], dim=1)


def _measure_intensities(images: Tensor) -> Tensor:
    """Return 16 quantiles, and the distances of the extreme pixels from black and white."""
    sorted_pixels = sort_values(images.flatten(1))
    margins = [sorted_pixels[:, rank] for rank in EXTREME_RANKS]
    margins += [1 - sorted_pixels[:, -1 - rank] for rank in EXTREME_RANKS]
    log_margins = (torch.stack(margins, dim=1) + 0.01).log()
    return torch.cat([5 * sorted_pixels[:, 128::256], 0.7 * log_margins], dim=1)


def _measure_detail(images: Tensor) -> Tensor:
    """Return the high-frequency energy in 4×4 regions, and coarser first and second differences."""
    half = avg_pool2d(images, 2)
    finest = avg_pool2d((images[..., ::2, ::2] - half).abs(), 8).flatten(1)
    coarser = [
        resized.diff(order, dim).abs().mean(dim=(2, 3))
        for resized in (half, avg_pool2d(half, 2))
        for order in (1, 2)
        for dim in (2, 3)
    ]
    return (torch.cat([finest, *coarser], dim=1) + 0.002).log()


def _measure_edges(images: Tensor) -> Tensor:
    """Return the difference of the two outermost pixel lines at the top, bottom, left and right."""
    steps = [
        (images.select(dim, outer) - images.select(dim, inner)).abs().mean(dim=2)
        for dim in (2, 3)
        for outer, inner in ((0, 1), (-1, -2))
    ]
    return (torch.cat(steps, dim=1) + 0.002).log()
