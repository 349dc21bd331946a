"""Wavelet scattering (Mallat 2012)."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from xrayfuse.features.base import Extractor, require_counts
from xrayfuse.features.gabor import GaborBank, compute_angles, require_wavelength
from xrayfuse.networks.pooling import compute_region_means

# In pixels of a first-order map, which is sampled at two pixels per wavelength.
SECOND_WAVELENGTHS = (4, 8, 16)
SECOND_ANGLES = (0, 45, 90, 135)
EPSILON = 1e-4  # Keeps the logarithm of a flat region finite.


class Scattering(Extractor):
    """Wavelet scattering (Mallat 2012) with Gabor filters, named `scattering` in a recipe.

    The first order is the magnitude of the filtered image, and measures how strong a texture is.
    The second order measures how patchy it is: each first-order map is filtered again, with
    wavelengths of up to a quarter of `size`, and divided by its own mean to cancel the contrast.
    The features are the logarithms of the means in a grid of regions, so they change little when
    an image is shifted slightly or compressed differently.

    Args:
        scales: The number of first-order wavelengths. Each is twice the one before.
        orientations: The number of first-order directions, evenly spaced from 0° up to 180°.
        wavelength: The shortest wavelength, in pixels; at least 2.
        regions: The number of regions along each side of the image, for the first order.
        second_regions: The same for the second order.
        size: `train`, `extract` and `transform` resize images to this many pixels a side.

    Shape:
        - Input: `(B, 1, H, W)`, floats from 0 to 1.
        - Output: `(B, D)`, where D depends on the options but not on H or W.

    Examples:
        >>> import torch
        >>> from xrayfuse.features import Scattering
        >>> Scattering()(torch.rand(2, 1, 192, 192)).shape
        torch.Size([2, 3776])
    """

    cpu_pixels = 8 * 192 * 192

    def __init__(
        self,
        scales: int = 4,
        orientations: int = 8,
        wavelength: float = 4.0,
        regions: int = 8,
        second_regions: int = 3,
        *,
        size: int = 192,
    ) -> None:
        super().__init__()
        require_counts(
            scales=scales,
            orientations=orientations,
            regions=regions,
            second_regions=second_regions,
            size=size,
        )
        require_wavelength(wavelength)
        self.regions, self.second_regions, self.size = regions, second_regions, size
        angles = compute_angles(orientations)
        lengths = [wavelength * 2**scale for scale in range(scales)]
        self.first_banks = [GaborBank(n, angles, stride=int(n / 2)) for n in lengths]
        self.second_banks = [GaborBank(n, SECOND_ANGLES, stride=n // 2) for n in SECOND_WAVELENGTHS]

    def extract(self, images: Tensor) -> Tensor:
        means = []
        for first in self.first_banks:
            maps = first(images).flatten(0, 1)[:, None]
            means.append(compute_region_means(maps, self.regions))
            normalizer = compute_region_means(maps, self.second_regions) + EPSILON
            for second in self._select_second_banks(first):
                means.append(compute_region_means(second(maps), self.second_regions) / normalizer)
        return (torch.cat([mean.reshape(len(images), -1) for mean in means], 1) + EPSILON).log()

    def names(self) -> list[str]:
        return [
            f"{path}_row{row}_col{column}"
            for path, regions in self._iterate_paths()
            for row, column in product(range(regions), repeat=2)
        ]

    def _select_second_banks(self, first: GaborBank) -> list[GaborBank]:
        limit = self.size / 4
        return [bank for bank in self.second_banks if bank.wavelength * first.stride <= limit]

    def _iterate_paths(self) -> Iterator[tuple[str, int]]:
        """Yield the name of each scattering path, and its number of regions along each side."""
        for first in self.first_banks:
            prefixes = [f"wavelength{first.wavelength:g}_angle{angle:g}" for angle in first.angles]
            yield from ((prefix, self.regions) for prefix in prefixes)
            second_banks = self._select_second_banks(first)
            for second, prefix, angle in product(second_banks, prefixes, SECOND_ANGLES):
                length = second.wavelength * first.stride
                yield f"{prefix}_then{length:g}_angle{angle}", self.second_regions
