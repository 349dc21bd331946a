"""The two-dimensional discrete wavelet transform with Daubechies' symlet 4."""

import torch
from torch import Tensor

BANDS = ("ll", "lh", "hl", "hh")
"""Low or high pass down the columns, then along the rows: PyWavelets' cA, cV, cH and cD."""

_LOW_PASS = (
    0.0322231006040427,
    -0.012603967262037833,
    -0.09921954357684722,
    0.29785779560527736,
    0.8037387518059161,
    0.49761866763201545,
    -0.02963552764599851,
    -0.07576571478927333,
)
_HIGH_PASS = tuple((-1) ** tap * weight for tap, weight in enumerate(reversed(_LOW_PASS)))
_TAP_COUNT = len(_LOW_PASS)


def compute_wavelet_bands(images: Tensor) -> Tensor:
    """Map (B, 1, H, W) to the four `BANDS` of one level, (B, 4, (H + 7) // 2, (W + 7) // 2).

    The border is mirrored, as in PyWavelets' `dwt2(image, "sym4")`.
    """
    return _filter_columns(_filter_columns(images).mT).mT


def _filter_columns(maps: Tensor) -> Tensor:
    """Filter and downsample by 2 along the height, giving a low and a high band for each map."""
    batch_size, map_count, height, width = maps.shape
    output_height = (height + _TAP_COUNT - 1) // 2
    rows = torch.arange(2 - _TAP_COUNT, 2 * output_height, device=maps.device) % (2 * height)
    mirrored = maps.contiguous().index_select(2, torch.minimum(rows, 2 * height - 1 - rows))

    # On a CPU, summing shifted views is much faster than a float64 convolution.
    views = mirrored.unfold(2, _TAP_COUNT, 2).unbind(-1)
    bands = maps.new_zeros(batch_size, map_count, 2, output_height, width)
    for band, weights in zip(bands.unbind(2), (_LOW_PASS, _HIGH_PASS), strict=True):
        for view, weight in zip(views, weights, strict=True):
            band.add_(view, alpha=weight)
    return bands.flatten(1, 2)
