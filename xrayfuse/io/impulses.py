"""Remove hot and dead pixels and lines, by their difference from their neighbours.

Area reduction dilutes a defect, so its value says nothing. Markers, wires and metal are kept.
"""

from functools import reduce
from itertools import starmap

import torch
from torch import Tensor
from torch.nn.functional import pad

from xrayfuse.io.cpu_kernels import find_candidates, is_at_least, measure_residuals
from xrayfuse.io.regions import Regions, space_evenly

MAX_LINE_WIDTH = 3
SAMPLES_PER_LINE, MIN_DEFECTIVE_SAMPLES = 16, 7
SMALL_SIDE = 224  # In a smaller image, the spine can be as narrow as a defective line.
DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))


def remove_impulses(images: Regions, threshold: Tensor) -> None:
    """Correct contiguous `images` in place. Differences under `threshold` (B,) are kept."""
    left, top, right, bottom = images.get_boxes().unbind(1)
    sides = torch.minimum(right - left, bottom - top)
    line_threshold = threshold * (SMALL_SIDE / sides).clamp(min=1) ** 2
    _remove_columns(images.pixels, space_evenly(top, bottom, SAMPLES_PER_LINE), line_threshold)
    _remove_columns(images.pixels.mT, space_evenly(left, right, SAMPLES_PER_LINE), line_threshold)
    _remove_isolated_pixels(images.pixels, threshold)


def _remove_columns(images: Tensor, sampled_rows: Tensor, threshold: Tensor) -> None:
    width = images.shape[2]
    sample = images.detach()[
        torch.arange(images.shape[0], device=images.device)[:, None], sampled_rows
    ]
    padded = pad(sample, [MAX_LINE_WIDTH] * 2, mode="replicate")
    before, after = padded[..., : -2 * MAX_LINE_WIDTH], padded[..., 2 * MAX_LINE_WIDTH :]
    is_impulse = is_at_least(_measure_excess(sample, before, after), threshold[:, None, None])
    if candidates := find_candidates(is_line := is_impulse.sum(1) >= MIN_DEFECTIVE_SAMPLES):
        (image, column), lines = candidates, images.mT
        values = lines[candidates]
        before, after = (
            lines[image, (column + offset).clamp(0, width - 1)]
            for offset in (-MAX_LINE_WIDTH, MAX_LINE_WIDTH)
        )
        excess = _measure_excess(values, before, after) * is_line[candidates][:, None]
        lines[candidates] = _blend(values, (before + after) / 2, excess, threshold[image, None] / 2)


def _remove_isolated_pixels(images: Tensor, threshold: Tensor) -> None:
    """A pixel on a wire or an edge has a direction in which both neighbours are like it."""
    residuals = measure_residuals(images.detach())
    if not (candidates := find_candidates(is_at_least(residuals, threshold[:, None, None]))):
        return
    (image, row, column), (_, height, width) = candidates, images.shape
    rows = [image * height + (row + step).clamp(0, height - 1) for step in (0, 1, -1)]
    columns = [(column + step).clamp(0, width - 1) for step in (0, 1, -1)]
    pairs = [[rows[n * dy] * width + columns[n * dx] for n in (1, -1)] for dy, dx in DIRECTIONS]
    residuals, threshold = residuals[candidates], threshold[image]
    for _ in range(2):  # Three defects in a row look like a wire until its ends are removed.
        flat, values = images.flatten(), images[candidates]
        neighbours = [(flat[first], flat[second]) for first, second in pairs]
        ceiling = reduce(torch.maximum, starmap(torch.minimum, neighbours))
        floor = reduce(torch.minimum, starmap(torch.maximum, neighbours))
        excess = torch.maximum(values - ceiling, floor - values).minimum(residuals)
        images[candidates] = _blend(values, (ceiling + floor) / 2, excess, threshold)


def _measure_excess(values: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Return how far `values` lie outside the interval between `first` and `second`."""
    return (values - values.clamp(first.minimum(second), first.maximum(second))).abs()


def _blend(values: Tensor, replacements: Tensor, excess: Tensor, threshold: Tensor) -> Tensor:
    """Move from `values` to `replacements` as `excess` goes from `threshold` to twice that."""
    weights = (excess.detach() / threshold - 1).clamp(0, 1)
    return (1 - weights) * values + weights * replacements
