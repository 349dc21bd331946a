"""Histograms of oriented gradients (HOG)."""

import math
from itertools import product
from typing import Literal, get_args

import torch
from torch import Tensor

from xrayfuse.errors import InvalidValueError
from xrayfuse.features.base import Extractor, require_counts

Norm = Literal["L1", "L1-sqrt", "L2", "L2-Hys"]

EPSILON = 1e-5  # Avoids division by zero in a constant block.
L2_HYS_MAX = 0.2


class HOG(Extractor):
    """Histograms of oriented gradients, named `hog` in a recipe.

    Each pixel adds its gradient's magnitude to one orientation bin of its cell. Blocks of cells,
    one cell apart, are then normalised. Pixels beyond the last whole cell are left out. The values
    and their order are those of scikit-image's `hog`.

    Args:
        orientations: The number of bins between 0° and 180°.
        cell: The side of a cell, in pixels.
        block: The side of a block, in cells.
        norm: How a block is normalised: `L1`, `L1-sqrt`, `L2` or `L2-Hys`. The last is L2,
            clipping at 0.2, and L2 again.
        size: `train`, `extract` and `transform` resize images to this many pixels a side.

    Shape:
        - Input: `(B, 1, H, W)`, floats from 0 to 1.
        - Output: `(B, blocks × block² × orientations)`, with `H // cell − block + 1` rows of
          blocks, and likewise for the columns.

    Examples:
        >>> import torch
        >>> from xrayfuse.features import HOG
        >>> HOG()(torch.rand(2, 1, 256, 256)).shape
        torch.Size([2, 34596])
    """

    needs_float64 = True

    def __init__(
        self,
        orientations: int = 9,
        cell: int = 8,
        block: int = 2,
        norm: Norm = "L2",
        *,
        size: int = 256,
    ) -> None:
        super().__init__()
        require_counts(orientations=orientations, cell=cell, block=block)
        if norm not in get_args(Norm):
            raise InvalidValueError(
                f"norm must be one of {', '.join(get_args(Norm))}, got {norm!r}"
            )
        self.orientations = orientations
        self.cell = cell
        self.block = block
        self.norm = norm
        self.size = size
        self._check_size(size)

    def extract(self, images: Tensor) -> Tensor:
        self._check_size(min(images.shape[2:]))
        cells = self._compute_cell_histograms(images[:, 0].detach().float())
        blocks = cells.unfold(1, self.block, 1).unfold(2, self.block, 1).movedim(3, -1)
        return _normalize_blocks(blocks.flatten(3), self.norm).flatten(1)

    def names(self) -> list[str]:
        blocks, cells = range(self.size // self.cell - self.block + 1), range(self.block**2)
        angles = [f"{180 * index / self.orientations:g}" for index in range(self.orientations)]
        return [
            f"row{row}_col{column}_cell{cell}_angle{angle}"
            for row, column, cell, angle in product(blocks, blocks, cells, angles)
        ]

    def _check_size(self, size: int) -> None:
        if size < (min_size := self.cell * self.block):
            raise InvalidValueError(
                f"image size must be at least cell × block = {min_size}, got {size}"
            )

    def _compute_cell_histograms(self, images: Tensor) -> Tensor:
        """Map images (B, H, W) to mean gradient magnitudes (B, rows, columns, orientations)."""
        batch_size, rows, columns = len(images), *(side // self.cell for side in images.shape[1:])
        height, width = rows * self.cell, columns * self.cell
        magnitudes, bins = (
            values[:, :height, :width].reshape(batch_size, rows, self.cell * width)
            for values in _compute_polar_gradient(images, self.orientations)
        )
        cell_offsets = torch.arange(width, device=images.device) // self.cell * self.orientations
        indices = bins.add_(cell_offsets.repeat(self.cell).float()).long()
        # Sum in float64, so that a GPU's summation order does not affect the float32 result.
        sums = images.new_zeros(batch_size, rows, columns * self.orientations, dtype=torch.float64)
        sums.scatter_add_(2, indices, magnitudes.double())
        return sums.float().div_(self.cell**2).view(batch_size, rows, columns, self.orientations)


def compute_central_difference(images: Tensor, dim: int) -> Tensor:
    """Return the unscaled central difference along `dim`, which is zero at the border."""
    gradient = torch.zeros_like(images, memory_format=torch.contiguous_format)
    if (inner_length := images.shape[dim] - 2) > 0:
        after, before = images.narrow(dim, 2, inner_length), images.narrow(dim, 0, inner_length)
        torch.sub(after, before, out=gradient.narrow(dim, 1, inner_length))
    return gradient


def _compute_polar_gradient(images: Tensor, orientations: int) -> tuple[Tensor, Tensor]:
    """Return the magnitude and the orientation bin of each pixel's gradient."""
    dy, dx = compute_central_difference(images, 1), compute_central_difference(images, 2)
    magnitudes = dy.square().addcmul_(dx, dx).sqrt_()
    # The cotangent decreases monotonically from 0° to 180°. Comparing it with each bin edge is
    # faster than `atan2`, and rounds identically on every device. Either infinity means 0°.
    cotangent = dx.div_(dy).nan_to_num_(nan=math.inf, posinf=math.inf, neginf=math.inf)
    bins, is_past_edge = torch.zeros_like(dy), dy  # Reusing memory avoids page faults.
    for edge in range(1, orientations):
        bins += torch.le(cotangent, 1 / math.tan(math.pi * edge / orientations), out=is_past_edge)
    return magnitudes, bins


def _normalize_blocks(blocks: Tensor, norm: Norm) -> Tensor:
    if norm == "L1":
        return blocks / (blocks.sum(-1, keepdim=True) + EPSILON)
    if norm == "L1-sqrt":
        return _normalize_blocks(blocks, "L1").sqrt_()
    if norm == "L2-Hys":
        blocks = _normalize_blocks(blocks, "L2").clamp_(max=L2_HYS_MAX)
    return blocks / (blocks.square().sum(-1, keepdim=True) + EPSILON**2).sqrt_()
