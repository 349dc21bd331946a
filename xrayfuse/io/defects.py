"""Correct detector defects: isolated pixels and straight lines at either end of the value range.

Even clipped, they would dominate the texture around them. Markers, wires and metal are kept.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from xrayfuse.io.cpu_kernels import find_candidates, is_at_least, sort_values, supports_numpy

MAX_LINE_WIDTH = 3
MIN_LINE_LENGTH = 0.25  # Fraction of the image's side.
SAMPLES_PER_LINE = 48


def correct_defects(images: Tensor, low: Tensor, high: Tensor, min_jump: Tensor) -> bool:
    """Interpolate defects in contiguous `images` (B, H, W), in place. False if none was found.

    A defect is at or beyond `low` or `high`. An isolated pixel also differs from its neighbours by
    more than `min_jump`. All three have shape (B,).
    """
    values, changes = images.detach(), []
    bright, dark = is_at_least(values, high[:, None, None]), is_at_least(low[:, None, None], values)
    for is_extreme, sign in ((bright, 1), (dark, -1)):
        changes += [
            _correct_columns(images, is_extreme),
            _correct_columns(images.transpose(1, 2), is_extreme.transpose(1, 2)),
            _correct_isolated_pixels(images, is_extreme.flatten(1), sign, min_jump),
        ]
    return any(changes)


def _correct_columns(images: Tensor, is_extreme: Tensor) -> bool:
    sample = is_extreme[:, :: torch.sym_max(1, images.shape[1] // SAMPLES_PER_LINE)]
    fraction = sample.sum(1, dtype=torch.float32) / images.new_full((), sample.shape[1])
    padded = pad(fraction, [MAX_LINE_WIDTH] * 2, value=1)
    sides = torch.maximum(padded[:, : -2 * MAX_LINE_WIDTH], padded[:, 2 * MAX_LINE_WIDTH :])
    is_defective = fraction - sides >= MIN_LINE_LENGTH
    if not (candidates := find_candidates(is_defective)):
        return False
    # The distances to the nearest intact columns, which are at most MAX_LINE_WIDTH.
    flags = pad(is_defective.long(), [2, 2])
    left = (flags[:, 2:-2] * (1 + flags[:, 1:-3] * (1 + flags[:, :-4])))[candidates]
    right = (flags[:, 2:-2] * (1 + flags[:, 3:-1] * (1 + flags[:, 4:])))[candidates]
    (image, column), lines, span = candidates, images.transpose(1, 2), (left + right).clamp(min=1)
    from_left = (right / span)[:, None] * lines[image, column - left]
    from_right = (left / span)[:, None] * lines[image, column + right]
    is_replaced = is_extreme.transpose(1, 2)[candidates] & (left > 0)[:, None]
    lines[candidates] = torch.where(is_replaced, from_left + from_right, lines[candidates])
    return True


def _correct_isolated_pixels(
    images: Tensor, is_extreme: Tensor, sign: int, min_jump: Tensor
) -> bool:
    """A pixel is isolated if at most one of its eight neighbours is similar. On a wire, two are."""
    flat, steps = images.flatten(1), torch.arange(-1, 2, device=images.device)
    is_run_end = (is_extreme[:, :-2] & is_extreme[:, 2:]).bitwise_not_()
    is_run_end &= is_extreme[:, 1:-1]
    if supports_numpy(flat):  # The two horizontal neighbours exclude most candidates cheaply.
        for mask, row, jump in zip(is_run_end.numpy(), flat.numpy(), min_jump.numpy(), strict=True):
            starts = np.flatnonzero(mask)
            before, values, after = (sign * row[offset:].take(starts) for offset in range(3))
            mask[starts] = values - np.minimum(before, after) > jump
    if not (candidates := find_candidates(is_run_end)):
        return False
    image, index = candidates[0], candidates[1] + 1
    offsets = (steps[:, None] * images.shape[2] + steps).flatten()
    indices = (index[:, None] + offsets).clamp(0, flat.shape[1] - 1)
    windows = flat[image[:, None], indices]
    center, sorted_values = windows[:, 4], sort_values(sign * windows)
    # An isolated pixel is among the two largest of its window, so ranks 0 to 6 are neighbours.
    is_isolated = is_run_end[candidates] & (sign * center - sorted_values[:, 6] > min_jump[image])
    flat[image, index] = torch.where(is_isolated, sign * sorted_values[:, 3], center)
    return True
