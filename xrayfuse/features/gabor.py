"""Gabor magnitudes: the local amplitude at each wavelength and orientation.

An isotropic Gabor kernel is separable, and filtering along one axis is a product with a banded
matrix. That computes only the strided output pixels, and needs no padding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from xrayfuse.errors import InvalidValueError
from xrayfuse.features.base import Extractor, require_counts

# scikit-image's defaults: a bandwidth of one octave, and truncation at three standard deviations.
SIGMA_PER_WAVELENGTH = 3 / math.pi * math.sqrt(math.log(2) / 2)
TRUNCATION_SIGMAS = 3

TILE_ROWS = 32  # Input rows per matrix product. Fewer add calls; more multiply zeros.


class Gabor(Extractor):
    """The response magnitudes of a Gabor filter bank, named `gabor` in a recipe.

    The values are those of scikit-image's `gabor`, sampled on a grid of pixels.

    Args:
        scales: The number of wavelengths. Each is √2 times the one before.
        orientations: The number of directions, evenly spaced from 0° up to 180°.
        stride: Keep every `stride`-th row and column.
        wavelength: The shortest wavelength, in pixels; at least 2.
        size: `train`, `extract` and `transform` resize images to this many pixels a side.

    Shape:
        - Input: `(B, 1, H, W)`, floats from 0 to 1.
        - Output: `(B, scales × orientations × ⌈H / stride⌉ × ⌈W / stride⌉)`.

    Examples:
        >>> import torch
        >>> from xrayfuse.features import Gabor
        >>> Gabor()(torch.rand(2, 1, 256, 256)).shape
        torch.Size([2, 163840])
    """

    def __init__(
        self,
        scales: int = 5,
        orientations: int = 8,
        stride: int = 4,
        wavelength: float = 4.0,
        *,
        size: int = 256,
    ) -> None:
        super().__init__()
        require_counts(scales=scales, orientations=orientations, stride=stride, size=size)
        require_wavelength(wavelength)
        self.wavelengths = [wavelength * 2 ** (scale / 2) for scale in range(scales)]
        self.angles = compute_angles(orientations)
        self.banks = [GaborBank(length, self.angles, stride) for length in self.wavelengths]
        self.stride = stride
        self.size = size

    def extract(self, images: Tensor) -> Tensor:
        return torch.cat([bank(images) for bank in self.banks], dim=1).flatten(1)

    def names(self) -> list[str]:
        pixels = range(0, self.size, self.stride)
        filters = product(self.wavelengths, self.angles)
        prefixes = [f"wavelength{length:.3g}_angle{angle:g}" for length, angle in filters]
        return [f"{prefix}_y{y}_x{x}" for prefix, y, x in product(prefixes, pixels, pixels)]


def require_wavelength(wavelength: float) -> None:
    if not 2 <= wavelength < math.inf:
        raise InvalidValueError(f"wavelength must be at least 2 pixels, got {wavelength}")


def compute_angles(count: int) -> list[float]:
    """Return `count` evenly spaced angles in [0°, 180°)."""
    return [180 * index / count for index in range(count)]


class GaborBank:
    """The filters of one wavelength. Angles are in degrees, from 0 to 180."""

    def __init__(self, wavelength: float, angles: Sequence[float], stride: int = 1) -> None:
        self.wavelength, self.angles, self.stride = wavelength, angles, stride
        # The kernels at a and 180° − a differ only by conjugating the row, so they share the work.
        acute_angles = [round(min(angle, 180 - angle), 9) for angle in angles]
        unique_angles = sorted(set(acute_angles))
        self.filter_indices = [unique_angles.index(angle) for angle in acute_angles]
        self.signs = [1 if angle <= 90 else -1 for angle in angles]

        radians = np.radians(unique_angles)[:, None]
        sine, cosine = np.sin(radians), np.cos(radians)
        sigma = SIGMA_PER_WAVELENGTH * wavelength
        radii = np.ceil(TRUNCATION_SIGMAS * sigma * np.maximum(sine, cosine))
        offsets = np.arange(-radii.max(), radii.max() + 1)
        envelope = np.exp(-0.5 * (offsets / sigma) ** 2) / (sigma * math.sqrt(2 * math.pi))
        envelope = envelope * (abs(offsets) <= radii)

        def build_kernels(direction_cosine: np.ndarray) -> np.ndarray:
            phase = 2 * math.pi / wavelength * direction_cosine * offsets
            return np.stack([envelope * np.cos(phase), envelope * np.sin(phase)], axis=1)

        self.vertical = AxisFilter(build_kernels(sine).reshape(1, -1, len(offsets)), stride)
        self.horizontal = AxisFilter(build_kernels(cosine), stride)

    def __call__(self, images: Tensor) -> Tensor:
        """Map images (B, 1, H, W) to magnitudes (B, angles, H / stride, W / stride)."""
        columns = self.vertical(images.float())[:, 0].unflatten(1, (-1, 2)).flatten(2, 3)
        # (B, acute angle, cos or sin along x, x, cos or sin along y, y)
        products = self.horizontal(columns.mT).unflatten(-1, (2, -1))
        magnitudes = []
        for filter_index, sign in zip(self.filter_indices, self.signs, strict=True):
            cos_x, sin_x = products[:, filter_index].unbind(1)
            real = torch.sub(cos_x[:, :, 0], sin_x[:, :, 1], alpha=sign)
            imaginary = torch.add(cos_x[:, :, 1], sin_x[:, :, 0], alpha=sign)
            magnitudes.append(real.square_().addcmul_(imaginary, imaginary).sqrt_().mT)
        return torch.stack(magnitudes, dim=1)


@dataclass(frozen=True, eq=False)
class AxisFilter:
    """Correlates along the height with kernels of odd length, using symmetric padding.

    Attributes:
        kernels: (C, K, taps): K kernels for each of C channels.
        stride: Keep every `stride`-th row.
    """

    kernels: np.ndarray
    stride: int = 1

    def __call__(self, maps: Tensor) -> Tensor:
        """Map (B, C, H, W) to (B, C, K, H / stride, W)."""
        tiles = _build_banded_matrix(self, maps.shape[2], maps.device)
        chunks = [tile @ maps[:, :, rows] for rows, tile in tiles]
        return torch.cat([chunk.unflatten(2, (self.kernels.shape[1], -1)) for chunk in chunks], 3)


@lru_cache(maxsize=128)
@torch.inference_mode(False)  # The cached tensors must also work with autograd.
def _build_banded_matrix(
    axis_filter: AxisFilter, height: int, device: torch.device
) -> list[tuple[slice, Tensor]]:
    """Return the filter's matrix as tiles along its band: a slice of input rows, and weights."""
    kernels, stride = torch.from_numpy(axis_filter.kernels), axis_filter.stride
    channel_count, kernel_count, tap_count = kernels.shape
    mirrored = torch.from_numpy(np.pad(np.arange(height), tap_count // 2, mode="symmetric"))
    tiles = []
    for windows in mirrored.unfold(0, tap_count, stride).split(math.ceil(TILE_ROWS / stride)):
        start, stop = int(windows.min()), int(windows.max()) + 1
        tile = kernels.new_zeros(channel_count, kernel_count, len(windows), stop - start)
        positions, weights = torch.broadcast_tensors(windows - start, kernels[:, :, None])
        tile.scatter_add_(3, positions, weights)
        tiles.append((slice(start, stop), tile.flatten(1, 2).to(device, torch.float32)))
    return tiles
