"""SURF's descriptor: sums of Haar wavelet responses around a keypoint, in its local frame.

Lengths are in units of the keypoint's scale. Directions are unit vectors (y, x), as (N, 2).
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from xrayfuse.features.surf_detector import Keypoints

CELLS = 4
"""The number of cells along each side of the descriptor's window."""

SUMS = ("along", "across", "abs_along", "abs_across")
"""Each cell's sums: the gradient along and across the orientation, and their absolute values."""

_SAMPLES_PER_CELL = 5
_DESCRIPTOR_SIGMA = 3.3
_DESCRIPTOR_HAAR_SIDE = 2

_ORIENTATION_RADIUS = 6
_ORIENTATION_SIGMA = 2.5
_ORIENTATION_HAAR_SIDE = 4
_SECTOR_COUNT = 72
_SECTORS_PER_WINDOW = _SECTOR_COUNT // 6


def compute_orientations(integrals: Tensor, keypoints: Keypoints) -> Tensor:
    """Return the direction of the largest sum of nearby gradients within a sliding 60° window."""
    offset_y, offset_x = _build_grid(_ORIENTATION_RADIUS, integrals.device)
    is_in_circle = offset_y**2 + offset_x**2 < _ORIENTATION_RADIUS**2
    offset_y, offset_x = offset_y[is_in_circle], offset_x[is_in_circle]
    scale = keypoints.scale[:, None]
    gradients = _compute_haar_gradients(
        integrals, keypoints, scale * offset_y, scale * offset_x, _ORIENTATION_HAAR_SIDE
    ).double()

    sectors = (gradients[:, 0].atan2(gradients[:, 1]) * (_SECTOR_COUNT / math.tau)).round_().long()
    # Integer weights make the sums exact, whatever a GPU's summation order.
    weights = (_compute_gaussian(offset_y, offset_x, _ORIENTATION_SIGMA) * 2**16).round()
    sums = gradients.new_zeros(len(gradients), 2, _SECTOR_COUNT)
    indices = (sectors % _SECTOR_COUNT)[:, None].expand_as(gradients)
    sums.scatter_add_(2, indices, gradients * weights)

    cumulative = torch.cat([sums, sums[..., :_SECTORS_PER_WINDOW]], 2).cumsum(2)
    windows = cumulative[..., _SECTORS_PER_WINDOW:] - cumulative[..., :_SECTOR_COUNT]
    longest = windows.square().sum(1, keepdim=True).argmax(2, keepdim=True)
    return normalize(windows.take_along_dim(longest, 2)[..., 0])


def compute_descriptors(integrals: Tensor, keypoints: Keypoints, directions: Tensor) -> Tensor:
    """Return unit vectors (N, 64): the `SUMS` of each cell. Rows advance along `directions`."""
    along, across = _build_grid(CELLS * _SAMPLES_PER_CELL // 2, integrals.device)
    cos, sin = (directions * keypoints.scale[:, None]).split(1, 1)
    offset_y, offset_x = cos * along - sin * across, sin * along + cos * across
    gradients = _compute_haar_gradients(
        integrals, keypoints, offset_y, offset_x, _DESCRIPTOR_HAAR_SIDE
    )
    dy, dx = (gradients * _compute_gaussian(along, across, _DESCRIPTOR_SIGMA).float()).unbind(1)

    cos, sin = directions.float().split(1, 1)
    rotated = torch.stack([cos * dy + sin * dx, cos * dx - sin * dy], 1)
    cells = torch.cat([_sum_cells(rotated), _sum_cells(rotated.abs())], 1)
    return normalize(cells.permute(0, 2, 3, 1).flatten(1))


def _sum_cells(samples: Tensor) -> Tensor:
    by_cell = samples.unflatten(2, (CELLS, _SAMPLES_PER_CELL, CELLS, _SAMPLES_PER_CELL))
    return by_cell.sum(3).sum(-1)


def _compute_haar_gradients(
    integrals: Tensor, keypoints: Keypoints, offset_y: Tensor, offset_x: Tensor, side: int
) -> Tensor:
    """Return the responses (dy, dx), of shape (N, 2, S), at S pixel offsets from each keypoint.

    A wavelet that crosses the border gives zero. Its `side` is rounded to an even number of pixels,
    so that its halves are equal and a constant offset cancels.
    """
    _, height, width = integrals.shape
    half_side = (keypoints.scale[:, None] * (side / 2)).round().clamp(min=1).int()
    # The corner nearest to a point between the pixel centres i and i + 1 is corner i + 1.
    y = (offset_y + (keypoints.y[:, None] + 1)).int()
    x = (offset_x + (keypoints.x[:, None] + 1)).int()
    clamped_y = y.clamp(half_side, height - 1 - half_side)
    clamped_x = x.clamp(half_side, width - 1 - half_side)
    sums = integrals.flatten()
    image_offsets = (keypoints.image_index[:, None] * (height * width)).int()
    centre = image_offsets + clamped_y * width + clamped_x

    def get_corner(sign_y: int, sign_x: int) -> Tensor:
        index = centre + half_side * (sign_y * width + sign_x)
        return sums.index_select(0, index.flatten()).view_as(index)

    diagonal = get_corner(1, 1) - get_corner(-1, -1)
    antidiagonal = get_corner(1, -1) - get_corner(-1, 1)
    dy = (diagonal - antidiagonal).sub_(get_corner(0, 1) - get_corner(0, -1), alpha=2)
    dx = (diagonal + antidiagonal).sub_(get_corner(1, 0) - get_corner(-1, 0), alpha=2)
    return torch.stack([dy, dx], 1).mul_(((y == clamped_y) & (x == clamped_x))[:, None])


def _build_grid(radius: int, device: torch.device) -> tuple[Tensor, ...]:
    """Return y and x of the integer points in [−radius, radius)², in row-major order."""
    steps = torch.arange(-radius, radius, dtype=torch.float64, device=device)
    return torch.cartesian_prod(steps, steps).T.contiguous().unbind()


def _compute_gaussian(y: Tensor, x: Tensor, sigma: float) -> Tensor:
    return torch.exp((y**2 + x**2) / (-2 * sigma**2))
