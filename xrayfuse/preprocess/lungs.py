"""Segment the lungs, check a mask's plausibility, and apply it to an image."""

from functools import cache
from threading import Lock
from typing import Literal, get_args

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from xrayfuse.errors import XrayfuseError, make_unknown_name_error
from xrayfuse.io.resizing import resize
from xrayfuse.networks.segmenter import INPUT_SIZE, Segmenter, load_segmenter

Mode = Literal["mask", "crop", "outside"]

MIN_REGION_AREA = 0.1  # Fraction of the largest region's area.
CROP_MARGIN = 0.03  # Fraction of the image's side.
OUTSIDE_MARGIN = 0.02

# Wide limits: an infant on a large plate and a collapsed lung must pass.
MIN_AREA, MAX_AREA = 0.04, 0.85  # Fraction of the image.
MIN_PAIRED_ROWS = 0.3  # Fraction of the mask's height.
MIN_BOX_FILL = 0.3  # Fraction of the mask's bounding box.

NO_LUNGS = "no lungs found"
UNPAIRED = "the mask does not show two lungs side by side"
SCATTERED = "scattered patches instead of lungs"
WRONG_AREA = "the lungs cover {:.0%} of the image"
MASK_WARNINGS = (NO_LUNGS, UNPAIRED, SCATTERED, *(WRONG_AREA.format(n / 100) for n in range(101)))

_load_cached_segmenter = cache(load_segmenter)
_load_lock = Lock()


def find_lungs(pixels: np.ndarray, device: torch.device | None = None) -> np.ndarray:
    """Segment the lungs of an upright frontal radiograph, including the part behind the heart.

    The segmenter's weights are for non-commercial research only. Check the result with
    `implausibility`. This function is thread-safe.

    Args:
        pixels: A float32 image of shape `(H, W)`, from 0 to 1, as `read_image` returns it.
        device: The device for the network. By default, the CPU.

    Returns:
        A boolean mask of shape `(H, W)`, without specks or holes.

    Examples:
        >>> import xrayfuse
        >>> from xrayfuse.preprocess.lungs import find_lungs
        >>> pixels = xrayfuse.read_image("scan.dcm")
        >>> find_lungs(pixels).shape == pixels.shape
        True
    """
    with _load_lock:
        segmenter = _load_cached_segmenter(device or torch.device("cpu"))
    return segment_lungs(pixels, segmenter)


def segment_lungs(pixels: np.ndarray, segmenter: Segmenter) -> np.ndarray:
    """As `find_lungs`, with a given network."""
    device = segmenter.head.weight.device
    image = torch.tensor(resize(pixels, INPUT_SIZE, INPUT_SIZE), device=device)
    with torch.inference_mode():
        logits = segmenter(image[None, None])[0, 0].float().cpu().numpy()
    # Clean at the network's size, where it is cheap, but enlarge logits for a smooth outline.
    signed = np.where(_clean_mask(logits > 0), abs(logits), -abs(logits))
    return resize(signed, *pixels.shape) > 0


def implausibility(mask: np.ndarray) -> str | None:
    """Check whether a mask looks like two lungs.

    Args:
        mask: A boolean mask of shape `(H, W)`.

    Returns:
        The reason why it does not, or None if it does.

    Examples:
        >>> import numpy as np
        >>> from xrayfuse.preprocess.lungs import implausibility
        >>> implausibility(np.ones((64, 64), bool))
        'the lungs cover 100% of the image'
    """
    area = mask.mean()
    if area == 0:
        return NO_LUNGS
    if not MIN_AREA <= area <= MAX_AREA:
        return WRONG_AREA.format(area)
    box = mask[_find_bounding_box(mask)]
    # A row through two lungs enters the mask twice, even where the lungs touch elsewhere.
    entries = (np.diff(box, prepend=False) & box).sum(axis=1)
    if np.mean(entries >= 2) < MIN_PAIRED_ROWS:
        return UNPAIRED
    if box.mean() < MIN_BOX_FILL or np.median(entries) > 2:
        return SCATTERED
    return None


def apply_lung_mask[Pixels: (np.ndarray, Tensor)](
    pixels: Pixels, mask: np.ndarray, mode: Mode
) -> Pixels:
    """Restrict an image (H, W) by a boolean mask of the same shape.

    `mask` blackens all but the lungs. `crop` cuts out their bounding box, with a margin. `outside`
    blackens the lungs, and a margin too, since their rim would still show disease.
    """
    if mask.shape != pixels.shape:
        raise XrayfuseError(f"the lung mask has shape {mask.shape}, but its image {pixels.shape}")
    if not mask.any():
        raise XrayfuseError("the lung mask is empty")
    if mode not in get_args(Mode):
        raise make_unknown_name_error("lung mode", mode, get_args(Mode))
    if mode == "crop":
        return pixels[_find_bounding_box(_dilate_mask(mask, CROP_MARGIN))]
    visible = mask if mode == "mask" else ~_dilate_mask(mask, OUTSIDE_MARGIN)
    weights = pixels.new_tensor(visible) if isinstance(pixels, Tensor) else visible
    return pixels * weights


def _clean_mask(mask: np.ndarray) -> np.ndarray:
    """Keep the two largest regions, unless the second is tiny, and fill their holes."""
    regions, _ = ndimage.label(mask)
    areas = np.bincount(regions.ravel())[1:]
    cleaned = np.zeros_like(mask)
    for index in np.argsort(areas)[-2:]:
        if areas[index] >= MIN_REGION_AREA * areas.max():
            cleaned |= ndimage.binary_fill_holes(regions == index + 1)
    return cleaned


def _dilate_mask(mask: np.ndarray, margin: float) -> np.ndarray:
    return ndimage.maximum_filter(mask, [2 * round(margin * side) + 1 for side in mask.shape])


def _find_bounding_box(mask: np.ndarray) -> tuple[slice, slice]:
    return ndimage.find_objects(mask.astype(np.uint8))[0]
