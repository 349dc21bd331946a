"""One texture map per image, condensed from Gabor magnitudes at every scale."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from xrayfuse.errors import InvalidValueError
from xrayfuse.features.base import Extractor, require_counts
from xrayfuse.features.gabor import AxisFilter, GaborBank

MIN_WAVELENGTH = 4 / math.sqrt(2)
GAUSSIAN_TRUNCATION_SIGMAS = 4  # SciPy's default.
MIN_DEVIATION = 1e-6  # A map with a smaller standard deviation is constant up to rounding.


class GaborMap(Extractor):
    """One texture value for each pixel, from Gabor filters. Its name in a recipe is `gabor-map`.

    The wavelengths double from 4/√2 pixels up to a quarter of the diagonal, which gives 7 of them
    at 512×512. The magnitude maps are smoothed, joined by the two pixel coordinates, standardised,
    and reduced to their first principal component. The component is computed within each image, so
    nothing is fitted on other images. Its sign is chosen so that it rises with the sum of the
    magnitudes. A flat image gives zeros.

    Args:
        angles: The filters' directions, in degrees from 0 to 180.
        smoothing: The standard deviation of the smoothing Gaussian, in half wavelengths.
        size: `train`, `extract` and `transform` resize images to this many pixels a side.

    Shape:
        - Input: `(B, 1, H, W)`, floats from 0 to 1.
        - Output: `(B, H × W)`.

    Examples:
        >>> import torch
        >>> from xrayfuse.features import GaborMap
        >>> GaborMap(angles=[0, 126])(torch.rand(2, 1, 64, 48)).shape
        torch.Size([2, 3072])
    """

    needs_float64 = True

    def __init__(
        self, angles: Sequence[float] = (0.0, 90.0), smoothing: float = 3.0, *, size: int = 512
    ) -> None:
        super().__init__()
        if not angles or not all(0 <= angle <= 180 for angle in angles):
            raise InvalidValueError(f"angles must be one or more from 0 to 180, got {list(angles)}")
        if not 0 < smoothing < math.inf:
            raise InvalidValueError(f"smoothing must be positive, got {smoothing}")
        require_counts(size=size)
        self.angles = tuple(angles)
        self.smoothing = smoothing
        self.size = size

    def extract(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        wavelengths = _compute_wavelengths(height, width)
        maps = [self._smooth_magnitudes(images, wavelength) for wavelength in wavelengths]
        textures = _standardize_rows(torch.cat(maps, dim=1).flatten(2))
        y, x = (torch.arange(side, device=images.device).float() for side in (height, width))
        coordinates = _standardize_rows(torch.cartesian_prod(y, x).T).expand(len(images), -1, -1)

        variables = torch.cat([textures, coordinates], dim=1)
        loadings = torch.linalg.eigh((variables @ variables.mT).double()).eigenvectors[..., -1]
        # The sign is 0 for a constant image, whose two leading eigenvalues are equal.
        sign = loadings[:, :-2].sum(1, keepdim=True).sign()
        return ((sign * loadings).float()[:, None] @ variables)[:, 0]

    def names(self) -> list[str]:
        return [f"y{y}_x{x}" for y, x in product(range(self.size), repeat=2)]

    def _smooth_magnitudes(self, images: Tensor, wavelength: float) -> Tensor:
        """Map images (B, 1, H, W) to smoothed magnitudes (B, angles, H, W)."""
        bank, gaussian = _build_filters(wavelength, self.angles, self.smoothing)
        return gaussian(gaussian(bank(images).mT)[:, :, 0].mT)[:, :, 0]


def _compute_wavelengths(height: int, width: int) -> list[float]:
    # Squaring keeps the logarithm exact where the ratio is a power of two, as at 512×512.
    octave_count = int(math.log2((height**2 + width**2) / round(MIN_WAVELENGTH**2)) / 2)
    return [MIN_WAVELENGTH * 2**octave for octave in range(max(1, octave_count - 1))]


@lru_cache(maxsize=32)
def _build_filters(
    wavelength: float, angles: tuple[float, ...], smoothing: float
) -> tuple[GaborBank, AxisFilter]:
    sigma = smoothing * wavelength / 2
    radius = round(GAUSSIAN_TRUNCATION_SIGMAS * sigma)
    gaussian = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return GaborBank(wavelength, angles), AxisFilter(gaussian[None, None] / gaussian.sum())


def _standardize_rows(rows: Tensor) -> Tensor:
    """Scale the last axis to zero mean and unit variance. A constant row becomes zeros."""
    centred = rows - rows.mean(-1, keepdim=True)
    deviation = centred.square().mean(-1, keepdim=True).sqrt()
    return centred * torch.where(deviation > MIN_DEVIATION, 1 / deviation, 0)
