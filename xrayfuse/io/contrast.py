"""Scale grey values of any range to [0, 1]. Files do not state reliably how many bits they use.

This file has the `robust` and `minmax` rules, and `windowing.py` has `percentile`. For `robust`,
the anatomy's values fill their range without a gap, and hot pixels, markers and padding lie beyond
one. The range is a constant for autograd.
"""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from xrayfuse.errors import make_unknown_name_error
from xrayfuse.io.cpu_kernels import find_range, is_at_least, sort_values, supports_numpy
from xrayfuse.io.defects import correct_defects
from xrayfuse.io.regions import Regions, crop
from xrayfuse.io.windowing import clean_and_scale

Contrast = Literal["percentile", "robust", "minmax"]

TILES, TILE_SIDE = 16, 6  # The image is sampled in 16 × 16 tiles of 6 × 6 pixels.
MIN_TEXTURED_TILES = 8  # With fewer, the image is a mask or a drawing.
TILES_PER_MARKER = 20  # Markers may cover one in 20 of the textured tiles.
GAP_WIDTH = 0.06  # Fraction of the range that is certainly anatomy.
MAX_SAMPLES_IN_GAP = 18  # 0.2% of the sample.
MIN_DEFECT_JUMP = 3  # How far a hot or dead pixel differs from its neighbours, in gap widths.
# Integer values often tie with the gap width, and rounding must not decide that after rescaling.
GAP_TOLERANCE = 2e-5
BLOCK_PIXELS = 2**17


def normalize_contrast(values: np.ndarray, contrast: Contrast = "robust") -> np.ndarray:
    """Return a float32 copy in [0, 1] of one image (H, W), at its full size."""
    images = torch.from_numpy(values.astype(np.float32, order="C"))[None]
    if contrast == "percentile":
        return clean_and_scale(Regions(images)).pixels[0].numpy()
    return normalize_images([images], contrast)[0].pixels[0].numpy()


def normalize_images(groups: Sequence[Tensor], contrast: Contrast) -> list[Regions]:
    """Scale groups of same-size float32 images, each (B, H, W), to [0, 1], in place.

    `minmax` maps the extremes to 0 and 1. `robust` maps those of the anatomy, clips the rest, and
    corrects detector defects.
    """
    limits = _estimate_limits(groups, [Regions(group).get_boxes() for group in groups], contrast)
    for images, rows in zip(
        groups, limits.split([group.shape[0] for group in groups]), strict=True
    ):
        floor, ceiling, gap = rows.unbind(1)
        low, high = find_range(images.detach(), floor, ceiling)
        # In a range narrower than the jump, noise would be mistaken for defects.
        min_jump = MIN_DEFECT_JUMP * gap
        margin = torch.where(min_jump < high - low, 0, torch.inf)
        if contrast == "robust" and correct_defects(images, low - margin, high + margin, min_jump):
            extremes = find_range(images.detach(), low - torch.inf, high + torch.inf)
            low, high = (extreme.clamp(low, high) for extreme in extremes)
        _rescale(images, low, high)
    return list(map(Regions, groups))


def normalize_crops(groups: Sequence[Tensor], boxes: Tensor, contrast: Contrast) -> list[Regions]:
    """Crop normalised images as `crop` does, and scale each crop to [0, 1] again, in place."""
    group_boxes = boxes.split([images.shape[0] for images in groups])
    limits = _estimate_limits(groups, group_boxes, contrast)
    pairs = zip(groups, group_boxes, strict=True)
    crops = [region for pair in pairs for region in crop(*pair)]
    for region, rows in zip(
        crops, limits.split([region.pixels.shape[0] for region in crops]), strict=True
    ):
        _rescale(region.pixels, *find_range(region.pixels.detach(), rows[:, 0], rows[:, 1]))
    return crops


def _rescale(images: Tensor, low: Tensor, high: Tensor) -> None:
    """Map [low, high] to [0, 1] and clip the rest, in place."""
    low, span, blocks = low[:, None, None], torch.where(high > low, high - low, 1), [images]
    if supports_numpy(images):  # A block stays in the processor's cache for all three passes.
        blocks = list(images.chunk(1 + images.numel() // BLOCK_PIXELS, dim=1))
    for block in blocks:
        block.sub_(low).div_(span[:, None, None]).clamp_(0, 1)


def _estimate_limits(
    groups: Sequence[Tensor], boxes: Sequence[Tensor], contrast: Contrast
) -> Tensor:
    """Return (B, 3): the least and the greatest value that can be anatomy, and the gap width."""
    if contrast not in get_args(Contrast):
        raise make_unknown_name_error("contrast", contrast, get_args(Contrast))
    infinity = torch.cat([images.new_full((images.shape[0], 1), torch.inf) for images in groups])
    unlimited = torch.cat([-infinity, infinity, infinity], dim=1)
    if contrast == "minmax":
        return unlimited
    regions = map(Regions, groups, boxes)
    samples = torch.cat([region.sample_grid(TILES * TILE_SIDE) for region in regions]).flatten(1)
    tiles = samples.reshape(-1, TILES, TILE_SIDE, TILES, TILE_SIDE).transpose(2, 3).flatten(3)
    sorted_values, quarter = sort_values(tiles), TILE_SIDE**2 // 4
    lower, upper = sorted_values[..., quarter], sorted_values[..., -1 - quarter]
    # Only tiles that touch neither the edge nor a flat tile count as textured.
    is_textured = upper > lower
    is_textured = is_textured[:, :-2] & is_textured[:, 1:-1] & is_textured[:, 2:]
    is_textured = is_textured[..., :-2] & is_textured[..., 1:-1] & is_textured[..., 2:]
    textured_count = is_textured.flatten(1).sum(1, keepdim=True)

    def select_rank(values: Tensor, rank: Tensor) -> Tensor:
        textured = values[:, 1:-1, 1:-1].where(is_textured, torch.inf).flatten(1)
        return sort_values(textured).gather(1, rank.clamp(min=0))

    marker_count = textured_count // TILES_PER_MARKER
    dark, bright = (
        select_rank(upper, marker_count),
        select_rank(lower, textured_count - 1 - marker_count),
    )
    # A noisy or coarsely quantised image has wider spaces among its own values.
    gap = torch.maximum(
        GAP_WIDTH * (bright - dark), select_rank(upper - lower, textured_count // 4)
    )
    gap, sorted_values = gap * (1 + GAP_TOLERANCE), sort_values(samples)
    limits = [
        -_find_gap(-sorted_values.flip(1), -dark, gap),
        _find_gap(sorted_values, bright, gap),
        gap,
    ]
    return torch.where(textured_count >= MIN_TEXTURED_TILES, torch.cat(limits, dim=1), unlimited)


def _find_gap(sorted_values: Tensor, start: Tensor, width: Tensor) -> Tensor:
    """Return the upper end of the first nearly empty interval of `width` above `start`."""
    shifted = pad(sorted_values[:, MAX_SAMPLES_IN_GAP:], [0, MAX_SAMPLES_IN_GAP], value=torch.inf)
    ends = sorted_values + width
    opens_gap = is_at_least(sorted_values, start) & ~is_at_least(ends, shifted)
    return ends.where(opens_gap, torch.inf).amin(1, keepdim=True)
