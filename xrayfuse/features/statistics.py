"""Fourteen statistics of each of 22 maps derived from the image."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from xrayfuse.errors import InvalidValueError
from xrayfuse.features.base import Extractor, require_counts
from xrayfuse.features.fft import compute_magnitude_spectrum
from xrayfuse.features.glcm import count_cooccurrences
from xrayfuse.features.gldm import count_differences
from xrayfuse.features.lbp import compute_lbp_codes
from xrayfuse.features.levels import ANGLES, quantize_levels
from xrayfuse.features.summary import STATISTICS, compute_statistics
from xrayfuse.features.wavelet import BANDS, compute_wavelet_bands

GroupName = Literal["texture", "fft", "wavelet", "glcm", "gldm", "lbp"]

_WAVELET_LEVELS = (1, 2)
_GLCM_DISTANCE = 1
_GLDM_DISTANCE = 10
_LBP_NEIGHBOURS = 8
_LBP_RADII = (2, 3, 5, 7)


class Statistics(Extractor):
    """Fourteen statistics of the image and of maps derived from it, named `statistics` in a recipe.

    The image is first rounded to the grey levels 0 to 255. The maps come in six groups:

    | Group | Columns | Maps |
    |---|---|---|
    | `texture` | 14 | The image itself |
    | `fft` | 14 | Its magnitude spectrum |
    | `wavelet` | 112 | Four bands at each of two sym4 levels |
    | `glcm` | 56 | Co-occurrence counts at distance 1, at 0°, 45°, 90° and 135° |
    | `gldm` | 56 | Histograms of absolute differences at distance 10, at the same angles |
    | `lbp` | 56 | Local binary patterns of 8 neighbours, at radii 2, 3, 5 and 7 |

    The statistics of each map are:

    - `sum`, `mean`, `median`, `min` and `max`;
    - `energy`, the sum of squares, and `rms`, the root mean square;
    - `std`, `range` and `mad`, the mean absolute deviation from the mean;
    - `skewness` and excess `kurtosis`, which are 0 on a flat map;
    - `entropy`, −Σ p log₂ p, and `uniformity`, Σ p², where p is the frequency of each distinct
      value. Spectra and wavelet bands are quantised for these two.

    Args:
        groups: The groups to compute, in the order of their columns.
        size: `train`, `extract` and `transform` resize images to this many pixels a side.

    Shape:
        - Input: `(B, 1, H, W)`, floats from 0 to 1.
        - Output: `(B, D)`, where D is the sum of the groups' columns: 308 for all six.

    Examples:
        >>> import torch
        >>> from xrayfuse.features import Statistics
        >>> Statistics(groups=["texture", "wavelet"])(torch.rand(2, 1, 64, 64)).shape
        torch.Size([2, 126])
    """

    needs_float64 = True
    cpu_pixels = 8 * 224 * 224

    def __init__(
        self,
        groups: Sequence[GroupName] = ("texture", "fft", "wavelet", "glcm", "gldm", "lbp"),
        *,
        size: int = 224,
    ) -> None:
        super().__init__()
        if not groups or len(set(groups) & set(_GROUPS)) < len(groups):
            raise InvalidValueError(
                f"groups must be a list of distinct names from {', '.join(_GROUPS)}, got {groups!r}"
            )
        require_counts(size=size)
        self.groups = tuple(groups)
        self.size = size

    def extract(self, images: Tensor) -> Tensor:
        quantized = quantize_levels(images)
        stacks = (maps for name in self.groups for maps in _GROUPS[name].iterate_maps(quantized))
        return torch.cat(list(map(compute_statistics, stacks)), 1).flatten(1).float()

    def names(self) -> list[str]:
        return [
            f"{map_name}_{statistic}"
            for name in self.groups
            for map_name in _GROUPS[name].map_names
            for statistic in STATISTICS
        ]


def _iterate_texture_maps(quantized: Tensor) -> Iterator[Tensor]:
    yield quantized


def _iterate_fft_maps(quantized: Tensor) -> Iterator[Tensor]:
    yield compute_magnitude_spectrum(quantized.double())


def _iterate_wavelet_maps(quantized: Tensor) -> Iterator[Tensor]:
    bands = quantized.double()
    for _ in _WAVELET_LEVELS:
        bands = compute_wavelet_bands(bands[:, :1])
        yield bands


def _iterate_glcm_maps(quantized: Tensor) -> Iterator[Tensor]:
    for angle in ANGLES:
        yield count_cooccurrences(quantized, _GLCM_DISTANCE, angle)


def _iterate_gldm_maps(quantized: Tensor) -> Iterator[Tensor]:
    yield torch.stack([count_differences(quantized, _GLDM_DISTANCE, angle) for angle in ANGLES], 1)


def _iterate_lbp_maps(quantized: Tensor) -> Iterator[Tensor]:
    images = quantized / 255
    for radius in _LBP_RADII:
        yield compute_lbp_codes(images, _LBP_NEIGHBOURS, radius)


class _Group(NamedTuple):
    iterate_maps: Callable[[Tensor], Iterator[Tensor]]
    """Maps grey levels, (B, 1, H, W), to stacks (B, M, h, w), in the order of `map_names`."""
    map_names: list[str]


_GROUPS = {
    "texture": _Group(_iterate_texture_maps, ["texture"]),
    "fft": _Group(_iterate_fft_maps, ["fft"]),
    "wavelet": _Group(
        _iterate_wavelet_maps,
        [f"wavelet_l{level}_{band}" for level in _WAVELET_LEVELS for band in BANDS],
    ),
    "glcm": _Group(_iterate_glcm_maps, [f"glcm_{angle}deg" for angle in ANGLES]),
    "gldm": _Group(_iterate_gldm_maps, [f"gldm_{angle}deg" for angle in ANGLES]),
    "lbp": _Group(_iterate_lbp_maps, [f"lbp_r{radius}" for radius in _LBP_RADII]),
}
