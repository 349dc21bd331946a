"""The `percentile` contrast: a window from the darkest to the brightest 0.5% of the anatomy.

The percentiles are taken over cells of 2 × 2 points of a grid. No cell may span more than the
median cell does, so hot pixels, lines and text do not count. Nor do constant cells, which are
padding or labels. The window is a constant for autograd.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from xrayfuse.io.cpu_kernels import sort_values
from xrayfuse.io.impulses import remove_impulses
from xrayfuse.io.regions import Regions

GRID_SIDE = 48
TAIL_PERMILLE, BODY_PERMILLE, MEDIAN_PERMILLE = 5, 100, 500
MAX_TAIL_LENGTH = 0.75  # Beyond the 10th and the 90th percentile, as a fraction of their distance.
MIN_TEXTURED_CELLS = 32  # With fewer, the image is a mask or a drawing, and all of it counts.
MIN_IMPULSE = 0.08  # Fraction of the window.


def clean_and_scale(images: Regions) -> Regions:
    """Remove the detector defects of `images` in place, and return a copy in [0, 1]."""
    low, high, noise = estimate_window(images)
    remove_impulses(images, torch.maximum(MIN_IMPULSE * (high - low), noise))
    return _apply_window(images, low, high)


def scale_to_window(images: Regions) -> Regions:
    """Return a copy in [0, 1], scaled by the pixels inside each box."""
    low, high, _ = estimate_window(images)
    return _apply_window(images, low, high)


def estimate_window(images: Regions) -> tuple[Tensor, Tensor, Tensor]:
    """Return each image's black and white values, and the median range within a cell."""
    points = images.sample_grid(GRID_SIDE)
    darkest, brightest = _pool(points, torch.minimum), _pool(points, torch.maximum)
    ranges = brightest - darkest
    # Resampling and JPEG blur the edge of a constant area, so its neighbours are left out too.
    is_textured = _pool(_pool(ranges, torch.minimum), torch.minimum).flatten(1) > 0
    count = is_textured.sum(1, keepdim=True)

    def select_quantiles(cells: Tensor, *permilles: int) -> Tensor:
        textured = cells[:, 1:-1, 1:-1].flatten(1).where(is_textured, torch.inf)
        ranks = torch.cat([count * permille // 1000 for permille in permilles], dim=1)
        return sort_values(textured).gather(1, ranks)

    noise = select_quantiles(ranges, MEDIAN_PERMILLE)[:, 0]
    spans = ranges.minimum(noise[:, None, None])
    # The first row holds the dark end, and the second the negated bright end.
    tails, body = torch.stack(
        [select_quantiles(n - spans, TAIL_PERMILLE, BODY_PERMILLE) for n in (brightest, -darkest)]
    ).unbind(2)
    ends = torch.maximum(tails, body + MAX_TAIL_LENGTH * body.sum(0).clamp(max=0))
    has_texture = (count[:, 0] >= MIN_TEXTURED_CELLS) & (ends.sum(0) < 0)
    low = ends[0].where(has_texture, points.amin((1, 2)))
    high = (-ends[1]).where(has_texture, points.amax((1, 2)))
    return low, high, noise.where(has_texture, torch.inf)


def _pool(values: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Combine each 2 × 2 neighbourhood of `values` (B, H, W). Returns (B, H − 1, W − 1)."""
    values = combine(values[:, 1:], values[:, :-1])
    return combine(values[:, :, 1:], values[:, :, :-1])


def _apply_window(images: Regions, low: Tensor, high: Tensor) -> Regions:
    span = torch.where(high > low, high - low, 1)
    pixels = (images.pixels - low[:, None, None]).div_(span[:, None, None]).clamp_(0, 1)
    return Regions(pixels, images.boxes)
