"""Locate the chest, so that the anatomy has the same position and scale in every image."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from xrayfuse.io.regions import Regions, widen_dtype
from xrayfuse.networks.chest_detector import PREVIEW_SIZE, ChestDetector

# Left, top, right and bottom, as fractions of the lungs' box, which omits their faintest edges.
MARGINS = (-0.07, -0.1, 0.07, 0.11)
MIN_LOG_ODDS = 3  # Frontal chests get about 8.
MIN_EXTENT = 0.15  # Fraction of the image's side.
MIN_PIXELS = 8
NO_CHEST = "no upright chest found to crop to"


def find_chest_boxes(groups: Sequence[Regions], detector: ChestDetector) -> tuple[Tensor, Tensor]:
    """Return each image's box (B, 4) in pixels, and whether (B,) it shows a chest.

    An image without a chest gets its full box. `groups` holds whole images in [0, 1].
    """
    previews = torch.cat(
        [Regions(pixels.detach(), boxes).resize(PREVIEW_SIZE) for pixels, boxes in groups]
    )
    lungs, log_odds = detector(previews)
    extents = widen_dtype(lungs[:, 2:] - lungs[:, :2])
    margins = [margin * extents[:, edge % 2] for edge, margin in enumerate(MARGINS)]
    fractions = (lungs + torch.stack(margins, dim=1)).clamp(0, 1)
    full_boxes = torch.cat([group.get_boxes() for group in groups])
    boxes = (fractions * full_boxes[:, 2:].repeat(1, 2)).round().long()
    is_large = (fractions[:, 2:] - fractions[:, :2] >= MIN_EXTENT) & (
        boxes[:, 2:] - boxes[:, :2] >= MIN_PIXELS
    )
    has_chest = (log_odds > MIN_LOG_ODDS) & is_large[:, 0] & is_large[:, 1]
    return torch.where(has_chest[:, None], boxes, full_boxes), has_chest


def pad_to_square[Pixels: (np.ndarray, Tensor)](pixels: Pixels) -> Pixels:
    """Pad the last two dimensions to a square with zeros, keeping the image centred."""
    if isinstance(pixels, np.ndarray):
        return pad_to_square(torch.tensor(pixels)).numpy()
    rows, columns = (max(pixels.shape[-2:]) - side for side in pixels.shape[-2:])
    padding = [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2]
    return torch.nn.functional.pad(pixels, padding)
