"""Local binary patterns (LBP)."""

import math
from functools import lru_cache, reduce
from itertools import product, starmap
from operator import add
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xrayfuse.errors import InvalidValueError
from xrayfuse.features.base import Extractor
from xrayfuse.features.levels import compute_histograms
from xrayfuse.io.cpu_kernels import supports_numpy

# Interpolating in integers makes ties exact and codes the same on every device.
# MAX_LEVEL times the sum of four rounded weights fits in an int32.
MAX_LEVEL = 2**16 - 1
UNIT_WEIGHT = 2**15 - 8

MAX_NEIGHBOURS = 24  # The lookup table has 2**neighbours entries.


def compute_lbp_codes(images: Tensor, neighbours: int, radius: float) -> Tensor:
    """Map images (B, 1, H, W) in [0, 1] to int32 codes, as scikit-image's method "default".

    Bit p is set if the neighbour at 360° × p / `neighbours`, anticlockwise from the right, is at
    least as bright as the centre. Images are quantised to 16 bits, and padded with zeros.
    """
    _check_neighbourhood(neighbours, radius)
    height, width = images.shape[-2:]
    padding = math.ceil(radius)
    levels = images.float().clamp(0, 1).mul_(MAX_LEVEL).round_().int()
    # In a flattened image, every shifted view is contiguous. An extra row keeps it in bounds.
    flat: Any = F.pad(levels, [padding, padding, padding, padding + 1]).flatten(-2)
    stride = width + 2 * padding
    codes: Any = torch.zeros_like(flat[..., : height * stride])
    if supports_numpy(flat):  # NumPy compares and adds bytes several times faster than torch.
        flat, codes = flat.numpy(), np.zeros(codes.shape, np.min_scalar_type(2**neighbours - 1))
    scale = lru_cache(4)(lambda weight: flat if weight == 1 else flat * weight)

    def get_weighted_view(offset: tuple[int, int], weight: int) -> Any:
        start = (padding + offset[0]) * stride + padding + offset[1]
        return scale(weight)[..., start : start + height * stride]

    for bit in reversed(range(neighbours)):
        weights = _compute_bilinear_weights(2 * math.pi * bit / neighbours, radius)
        centre_weight = sum(weights.values()) - weights.pop((0, 0), 0)
        neighbour = reduce(add, starmap(get_weighted_view, weights.items() or [((0, 0), 0)]))
        codes += codes
        codes += neighbour >= get_weighted_view((0, 0), centre_weight)
    rows = codes.reshape(*images.shape[:-2], height, stride)[..., :width]
    return rows if isinstance(rows, Tensor) else torch.from_numpy(rows.astype(np.int32))


class LBP(Extractor):
    """Histograms of uniform local binary patterns in a grid of regions, named `lbp` in a recipe.

    A pixel's pattern records which points on a circle around it are at least as bright as it is.
    The pattern is uniform if those points form one unbroken arc, and all other patterns share one
    bin. Each region's bins sum to 1. They are in the order of scikit-image's method `nri_uniform`,
    or `uniform` if they are rotation invariant.

    Args:
        neighbours: The number of points on the circle, at most 24.
        radius: The circle's radius, in pixels.
        regions: The number of regions along each side of the image.
        rotation_invariant: Count arcs by their length alone, and not by their direction too.
        size: `train`, `extract` and `transform` resize images to this many pixels a side.

    Shape:
        - Input: `(B, 1, H, W)`, floats from 0 to 1.
        - Output: `(B, regions² × bins)`. With 8 neighbours there are 59 bins, or 10 if they are
          rotation invariant.

    Examples:
        >>> import torch
        >>> from xrayfuse.features import LBP
        >>> LBP()(torch.rand(2, 1, 256, 256)).shape
        torch.Size([2, 3776])
    """

    is_histogram = True
    cpu_pixels = 256 * 256
    bin_lookup: Tensor

    def __init__(
        self,
        neighbours: int = 8,
        radius: float = 1.0,
        regions: int = 8,
        rotation_invariant: bool = False,
        *,
        size: int = 256,
    ) -> None:
        super().__init__()
        _check_neighbourhood(neighbours, radius)
        if not 1 <= regions <= size:
            raise InvalidValueError(f"regions must be from 1 to size ({size}), got {regions}")
        self.neighbours = neighbours
        self.radius = radius
        self.regions = regions
        self.size = size

        bins = _group_uniform_codes(neighbours, rotation_invariant)
        self.bin_names = [*bins, "nonuniform"]
        bin_lookup = torch.full((2**neighbours,), len(bins), dtype=torch.int16)
        for index, codes in enumerate(bins.values()):
            bin_lookup[codes] = index
        self.register_buffer("bin_lookup", bin_lookup, persistent=False)

    def extract(self, images: Tensor) -> Tensor:
        codes = compute_lbp_codes(images, self.neighbours, self.radius)
        bins = self.bin_lookup.index_select(0, codes.flatten()).view_as(codes)
        shape = len(images), self.regions**2, len(self.bin_names)
        indices = self._compute_region_indices(images) * shape[2] + bins
        counts = compute_histograms(indices, shape[1] * shape[2]).view(shape)
        return (counts / counts.sum(2, keepdim=True).clamp(min=1)).flatten(1)

    def names(self) -> list[str]:
        grid = product(range(self.regions), range(self.regions), self.bin_names)
        return [f"row{row}_col{column}_{name}" for row, column, name in grid]

    def _compute_region_indices(self, images: Tensor) -> Tensor:
        """Return each pixel's region index, (H, W). Region sizes differ by at most one pixel."""
        row, column = (
            torch.arange(side, dtype=torch.int32, device=images.device) * self.regions // side
            for side in images.shape[2:]
        )
        return row[:, None] * self.regions + column


def _check_neighbourhood(neighbours: int, radius: float) -> None:
    if not 1 <= neighbours <= MAX_NEIGHBOURS:
        raise InvalidValueError(f"neighbours must be from 1 to {MAX_NEIGHBOURS}, got {neighbours}")
    if not 0 < radius < math.inf:
        raise InvalidValueError(f"radius must be positive, got {radius}")


def _compute_bilinear_weights(angle: float, radius: float) -> dict[tuple[int, int], int]:
    """Return the integer interpolation weights of a point on the circle, by offset (dy, dx)."""
    # Rounding, as in scikit-image, puts the points on the axes exactly on a pixel.
    y, x = round(-radius * math.sin(angle), 5), round(radius * math.cos(angle), 5)
    corners = product({math.floor(y), math.ceil(y)}, {math.floor(x), math.ceil(x)})
    unit = 1 if y.is_integer() and x.is_integer() else UNIT_WEIGHT
    return {(dy, dx): round(unit * (1 - abs(y - dy)) * (1 - abs(x - dx))) for dy, dx in corners}


def _group_uniform_codes(neighbours: int, rotation_invariant: bool) -> dict[str, list[int]]:
    """Return the codes by bin name. In "arc3_from2", bits 2, 3 and 4 are set."""
    bins = {"arc0": [0]}
    for length, rotation in product(range(1, neighbours), range(neighbours)):
        start = -rotation % neighbours
        name = f"arc{length}" if rotation_invariant else f"arc{length}_from{start}"
        code = sum(2 ** ((start + step) % neighbours) for step in range(length))
        bins.setdefault(name, []).append(code)
    return bins | {f"arc{neighbours}": [2**neighbours - 1]}
