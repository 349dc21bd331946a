"""The grey-level difference method (GLDM)."""

from torch import Tensor

from xrayfuse.features.levels import compute_histograms, get_pixel_pairs


def count_differences(quantized: Tensor, distance: int, angle: int, levels: int = 256) -> Tensor:
    """Count each absolute difference between a pixel and the one at `distance` and `angle`.

    Maps grey levels, (B, 1, H, W), to (B, 1, levels). Only pairs inside the image count.
    """
    pixels, neighbours = get_pixel_pairs(quantized, distance, angle)
    return compute_histograms((pixels - neighbours).abs_(), levels)
