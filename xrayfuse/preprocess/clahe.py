"""Contrast-limited adaptive histogram equalisation: OpenCV's, or the same without its rounding."""

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from xrayfuse.errors import XrayfuseError

_LEVELS = 256


def apply_clahe(
    image: np.ndarray, clip_limit: float, tiles: int, is_rounded: bool = True
) -> np.ndarray:
    """Equalise a `tiles` × `tiles` grid of an image (H, W), and interpolate between tiles.

    No grey level of a tile counts for more than `clip_limit` times the average level.
    """
    if tiles >= min(image.shape):
        raise XrayfuseError(
            f"preprocess.clahe_tiles must be less than the image's side, {min(image.shape)}, "
            f"got {tiles}"
        )
    if not is_rounded:
        return _equalize_unrounded(torch.tensor(image)[None, None], clip_limit, tiles)[0, 0].numpy()
    levels = cv2.convertScaleAbs(image, alpha=_LEVELS - 1)
    equalised = cv2.createCLAHE(clip_limit, (tiles, tiles)).apply(levels)
    return np.divide(equalised, _LEVELS - 1, dtype=np.float32)


def _equalize_unrounded(images: Tensor, clip_limit: float, tiles: int) -> Tensor:
    """Models saved before 0.3.0 need this, since rounding would make ties in LBP."""
    batch, _, height, width = images.shape
    levels = (images * (_LEVELS - 1)).round_().clamp_(0, _LEVELS - 1).int()
    padded = pad(levels, [0, -width % tiles, 0, -height % tiles], mode="reflect")
    tile_height, tile_width = padded.shape[2] // tiles, padded.shape[3] // tiles
    counts = _compute_tile_histograms(padded, tiles)
    curves = _compute_tone_curves(counts, clip_limit, tile_height * tile_width).to(images).flatten()

    above, below, row_weight = _find_nearest_tiles(height, tile_height, tiles, images)
    left, right, column_weight = _find_nearest_tiles(width, tile_width, tiles, images)
    first_tile = torch.arange(batch, dtype=torch.int32, device=images.device) * tiles**2
    positions = levels + first_tile.view(-1, 1, 1, 1) * _LEVELS

    def apply_curves(rows: Tensor, columns: Tensor) -> Tensor:
        index = positions + (rows[:, None] * tiles + columns) * _LEVELS
        return curves.index_select(0, index.flatten()).view_as(images)

    upper = apply_curves(above, left).lerp_(apply_curves(above, right), column_weight)
    lower = apply_curves(below, left).lerp_(apply_curves(below, right), column_weight)
    return upper.lerp_(lower, row_weight[:, None])


def _compute_tile_histograms(levels: Tensor, tiles: int) -> Tensor:
    """Return the level counts (B × tiles², 256), with the tiles in row-major order."""
    batch, _, height, width = levels.shape
    tile = torch.arange(batch * tiles**2, dtype=torch.int32, device=levels.device)
    by_tile = levels.reshape(batch * tiles, height // tiles, tiles, width // tiles)
    bins = by_tile + tile.view(-1, 1, tiles, 1) * _LEVELS
    return bins.flatten().bincount(minlength=len(tile) * _LEVELS).view(-1, _LEVELS)


def _compute_tone_curves(counts: Tensor, clip_limit: float, area: int) -> Tensor:
    """Return each tile's CDF, after redistributing the counts above `clip_limit`."""
    clipped = counts.clamp(max=max(1, int(min(clip_limit / _LEVELS, 1) * area)))
    excess = area - clipped.sum(1, keepdim=True)
    quotient, remainder = excess // _LEVELS, excess % _LEVELS
    spacing = _LEVELS // remainder.clamp(min=1)
    level = torch.arange(_LEVELS, device=counts.device)
    cumulative_remainder = torch.minimum(level // spacing + 1, remainder)
    return ((clipped + quotient).cumsum(1) + cumulative_remainder) / area


def _find_nearest_tiles(
    length: int, tile_length: int, tiles: int, like: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each pixel on an axis, the tiles centred before and after it, and the latter's weight."""
    position = (torch.arange(length).to(like) / tile_length - 0.5).clamp(0, tiles - 1)
    return position.floor().int(), position.ceil().int(), position.frac()
