"""SURF's detector: blobs, as maxima of the Hessian's determinant over position and scale."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from xrayfuse.features.levels import quantize_levels

MAX_OCTAVES = 4
"""The filters of a fifth octave could overflow 32 bits."""

_LEVEL_COUNT = 2**16
_LEVELS_PER_8_BIT_LEVEL = 257
_LAYER_COUNT = 4
_SCALE_PER_LOBE = 1.2 / 3  # The 9 × 9 filter, of lobe 3, approximates a Gaussian of sigma 1.2.

_Stencil = dict[int, int]
"""Weights by offset along one axis of an integral image. Two of them make a box filter."""


class Keypoints(NamedTuple):
    """The keypoints of a whole batch; each field is (N,)."""

    image_index: Tensor
    y: Tensor
    x: Tensor
    scale: Tensor
    strength: Tensor

    def select(self, index: Tensor) -> "Keypoints":
        return Keypoints(*(field[index] for field in self))


def compute_integral_images(images: Tensor) -> Tensor:
    """Return summed-area tables of the 16-bit grey levels, as int32 of shape (B, H + 1, W + 1).

    The sums wrap around, but the response of a box filter is exact as long as it fits in 32 bits.
    kornia's `integral_image` uses floats, which accumulate rounding errors.
    """
    quantized = pad(quantize_levels(images[:, 0], _LEVEL_COUNT), [1, 0, 1, 0])
    return quantized.cumsum_(2).cumsum_(1)


def detect_keypoints(
    integrals: Tensor, octaves: int, threshold: float, mixed_weight: float = 0.9
) -> Keypoints:
    """Find every local maximum of Dxx Dyy − (`mixed_weight` Dxy)² above `threshold`.

    Derivatives are in 8-bit grey levels. Each octave is searched where all its filters fit.
    """
    parts = [
        _search_octave(octave, integrals, threshold, mixed_weight) for octave in range(octaves)
    ]
    return Keypoints(*(torch.cat(fields) for fields in zip(*parts, strict=True)))


def _search_octave(
    octave: int, integrals: Tensor, threshold: float, mixed_weight: float
) -> Keypoints:
    step = 2**octave
    lobes = [2 * step * layer + 1 for layer in range(1, _LAYER_COUNT + 1)]
    radius = 3 * lobes[-1] // 2
    start = radius + -radius % step
    rows, columns = (range(start, corners - 1 - radius, step) for corners in integrals.shape[1:])
    if min(len(rows), len(columns)) < 3:
        empty = integrals.new_empty(0, dtype=torch.float64)
        return Keypoints(empty.long(), empty, empty, empty, empty)

    layers = [_compute_determinants(integrals, lobe, rows, columns, mixed_weight) for lobe in lobes]
    image_index, position, cubes = _find_local_maxima(torch.stack(layers, 1), threshold)
    offset = _interpolate_peaks(cubes.double())
    layer, row, column = (position + offset).unbind(1)
    keypoints = Keypoints(
        image_index=image_index,
        y=start + step * row,
        x=start + step * column,
        scale=_SCALE_PER_LOBE * (lobes[0] + 2 * step * layer),
        strength=cubes[:, 1, 1, 1].double(),
    )
    # A missing peak, or one outside its neighbourhood, indicates a ridge rather than a blob.
    return keypoints.select((offset.abs() < 1).all(1))


def _compute_determinants(
    integrals: Tensor, lobe: int, rows: range, columns: range, mixed_weight: float
) -> Tensor:
    """Return the Hessian's determinant at `rows` and `columns`, by filters of side 3 × `lobe`."""
    inner, outer = lobe // 2, 3 * lobe // 2
    box = {lobe: 1, 1 - lobe: -1}
    first_derivative = {lobe + 1: 1, 1: -1, 0: -1, -lobe: 1}
    second_derivative = {outer + 1: 1, inner + 1: -3, -inner: 3, -outer: -1}

    def apply_box_filter(vertical: _Stencil, horizontal: _Stencil) -> Tensor:
        filtered = _apply_stencil(vertical, integrals.mT, rows).mT
        return _apply_stencil(horizontal, filtered, columns).float()

    unit = 1 / (_LEVELS_PER_8_BIT_LEVEL * (3 * lobe) ** 2)
    mixed = apply_box_filter(first_derivative, first_derivative).mul_(mixed_weight).square_()
    dyy, dxx = apply_box_filter(second_derivative, box), apply_box_filter(box, second_derivative)
    return dyy.mul_(dxx).sub_(mixed).mul_(unit**2)


def _apply_stencil(stencil: _Stencil, sums: Tensor, positions: range) -> Tensor:
    """Apply `stencil`, whose first weight must be 1, at `positions` on the last axis."""
    first, second, *others = (
        sums[..., positions[0] + offset : positions[-1] + offset + 1 : positions.step]
        for offset in stencil
    )
    _, second_weight, *other_weights = stencil.values()
    total = first.add(second, alpha=second_weight)
    for view, weight in zip(others, other_weights, strict=True):
        total.add_(view, alpha=weight)
    return total


def _find_local_maxima(volumes: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return each maximum's image index, position and 3×3×3 neighbourhood in (B, layers, h, w)."""
    maxima = cubes = volumes
    for axis in (1, 2, 3):
        before, centre, after = maxima.unfold(axis, 3, 1).unbind(-1)
        maxima = torch.maximum(before, centre).clamp_(min=after)
        cubes = cubes.unfold(axis, 3, 1)
    centres = cubes[..., 1, 1, 1]
    indices = ((centres == maxima) & (centres > threshold)).nonzero()
    return indices[:, 0], indices[:, 1:] + 1, cubes[indices.unbind(1)]


def _interpolate_peaks(cubes: Tensor) -> Tensor:
    """Return the offset from each cube's centre to its quadratic fit's peak; NaN if singular."""
    stencils = cubes.new_tensor([[0, 1, 0], [-0.5, 0, 0.5], [1, -2, 1]])  # By derivative order.

    def compute_derivative(*axes: int) -> Tensor:
        layer, row, column = (stencils[axes.count(axis)] for axis in range(3))
        return cubes.flatten(1) @ (layer[:, None, None] * row[:, None] * column).flatten()

    gradient = torch.stack([compute_derivative(axis) for axis in range(3)], 1)
    hessian = torch.stack([compute_derivative(i, j) for i in range(3) for j in range(3)], 1)
    offsets, singular = torch.linalg.solve_ex(hessian.view(-1, 3, 3), -gradient[..., None])
    return offsets[..., 0].masked_fill(singular[:, None] != 0, torch.nan)
