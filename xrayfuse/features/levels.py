"""Grey-level quantisation, histograms and pixel pairs."""

import math

import torch
from torch import Tensor

ANGLES = (0, 45, 90, 135)
"""Directions of pixel pairs in degrees. As in scikit-image, 45 points down and to the right."""


def quantize_levels(images: Tensor, levels: int = 256) -> Tensor:
    """Round intensities in [0, 1] to int32 from 0 to `levels` − 1."""
    return (images.float() * (levels - 1)).round_().clamp_(0, levels - 1).int()


def compute_histograms(maps: Tensor, bin_count: int) -> Tensor:
    """Count each value below `bin_count` in integer maps: (B, M, H, W) to (B, M, bin_count)."""
    batch_size, map_count = maps.shape[:2]
    total_bins = batch_size * map_count * bin_count
    offsets = torch.arange(0, total_bins, bin_count, dtype=torch.int32, device=maps.device)
    indices = (maps + offsets.view(batch_size, map_count, 1, 1)).flatten()
    # On a GPU, `bincount` synchronises with the host, and ONNX has no such operator.
    if maps.is_cpu and not torch.compiler.is_exporting():
        return indices.bincount(minlength=total_bins).view(batch_size, map_count, bin_count)
    counts = indices.new_zeros(total_bins)
    counts.scatter_add_(0, indices.long(), indices.new_ones(()).expand_as(indices))
    return counts.long().view(batch_size, map_count, bin_count)


def get_pixel_pairs(images: Tensor, distance: int, angle: int) -> tuple[Tensor, Tensor]:
    """Return two views of equal shape: pixels, and their neighbours at `distance` and `angle`."""
    dy = round(distance * math.sin(math.radians(angle)))
    dx = round(distance * math.cos(math.radians(angle)))
    return (
        images[..., _get_overlap_slice(-dy), _get_overlap_slice(-dx)],
        images[..., _get_overlap_slice(dy), _get_overlap_slice(dx)],
    )


def _get_overlap_slice(shift: int) -> slice:
    return slice(shift, None) if shift >= 0 else slice(None, shift)
