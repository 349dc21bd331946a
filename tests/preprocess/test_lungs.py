from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy import ndimage

from xrayfuse.errors import XrayfuseError
from xrayfuse.networks.segmenter import INPUT_SIZE, WEIGHTS, Segmenter, load_segmenter
from xrayfuse.preprocess.lungs import apply_lung_mask, find_lungs, implausibility, segment_lungs

SHAPE = (200, 240)


def draw_ellipse(x, y, half_width, half_height, shape=SHAPE):
    """Coordinates are fractions of the image's sides."""
    rows, columns = np.ogrid[0 : 1 : shape[0] * 1j, 0 : 1 : shape[1] * 1j]
    return ((columns - x) / half_width) ** 2 + ((rows - y) / half_height) ** 2 < 1


def draw_lungs(shape=SHAPE):
    domes = draw_ellipse(0.3, 0.62, 0.17, 0.48, shape) | draw_ellipse(0.7, 0.62, 0.17, 0.48, shape)
    return domes & ~draw_ellipse(0.5, 1.2, 0.8, 0.46, shape)


def draw_chest(shape=SHAPE):
    """A bright trunk and spine, with dark, ribbed lungs."""
    ribs = 0.06 * np.sin(np.linspace(0, 70, shape[0]))[:, None]
    trunk = 0.7 * draw_ellipse(0.5, 0.7, 0.46, 0.72, shape) + 0.2 * draw_ellipse(
        0.5, 0.5, 0.04, 2, shape
    )
    pixels = np.where(draw_lungs(shape), 0.25 + ribs, trunk)
    return ndimage.gaussian_filter(pixels, np.array(shape) / 100).astype(np.float32)


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def segment_with_stub(mask):
    """Run `segment_lungs` with a network that predicts `mask`."""
    network = Segmenter()
    network.forward = lambda _: torch.tensor(mask * 2.0 - 1)[None, None]
    return segment_lungs(np.zeros(mask.shape, np.float32), network)


@pytest.mark.parametrize("shape", [(64, 64), (128, 128), (299, 299), (700, 450)])
def test_lungs_are_found_at_any_size(shape):
    mask = find_lungs(draw_chest(shape))
    assert (mask.shape, mask.dtype) == (shape, bool)
    assert compute_dice(mask, draw_lungs(shape)) > 0.85
    assert implausibility(mask) is None


def test_mask_is_invariant_to_brightness_and_contrast():
    assert compute_dice(find_lungs(draw_chest()), find_lungs(draw_chest() * 0.3 + 0.6)) > 0.99


@pytest.mark.parametrize(
    "pixels",
    [np.zeros(SHAPE), np.ones(SHAPE), np.zeros((1, 1)), np.random.default_rng(0).random(SHAPE)],
    ids=["black", "white", "one pixel", "noise"],
)
def test_image_without_chest_is_flagged(pixels):
    assert implausibility(find_lungs(pixels.astype(np.float32)))


def test_find_lungs_is_thread_safe():
    images = [np.roll(draw_chest(), shift, axis=1) for shift in range(0, 24, 4)]
    with ThreadPoolExecutor(3) as pool:
        masks = list(pool.map(find_lungs, images))
    np.testing.assert_array_equal(masks, [find_lungs(image) for image in images])


def test_weights_are_small_and_loading_preserves_rng_state():
    before = torch.get_rng_state()
    load_segmenter(torch.device("cpu"))
    assert torch.equal(torch.get_rng_state(), before)
    assert WEIGHTS.stat().st_size < 5e6


def test_specks_and_holes_are_removed():
    shape = (INPUT_SIZE, INPUT_SIZE)
    lungs = draw_lungs(shape)
    speck, hole = (
        draw_ellipse(0.1, 0.9, 0.03, 0.03, shape),
        draw_ellipse(0.3, 0.5, 0.05, 0.05, shape),
    )
    np.testing.assert_array_equal(segment_with_stub((lungs | speck) & ~hole), lungs)


def test_small_region_is_not_kept_as_second_lung():
    shape = (INPUT_SIZE, INPUT_SIZE)
    lung, speck = (
        draw_ellipse(0.3, 0.5, 0.15, 0.3, shape),
        draw_ellipse(0.7, 0.5, 0.03, 0.03, shape),
    )
    np.testing.assert_array_equal(segment_with_stub(lung | speck), lung)


PLAUSIBLE = {
    "adult": draw_lungs(),
    "infant": draw_ellipse(0.4, 0.4, 0.08, 0.13) | draw_ellipse(0.6, 0.4, 0.08, 0.13),
    "off centre": draw_ellipse(0.13, 0.4, 0.1, 0.2) | draw_ellipse(0.37, 0.4, 0.1, 0.2),
    "effusion": draw_ellipse(0.3, 0.5, 0.15, 0.33) | draw_ellipse(0.68, 0.33, 0.11, 0.15),
    "touching": draw_lungs() | draw_ellipse(0.5, 0.4, 0.1, 0.05),
}
IMPLAUSIBLE = [
    ("no lungs", np.zeros(SHAPE, bool)),
    ("cover 1%", draw_ellipse(0.4, 0.5, 0.03, 0.05) | draw_ellipse(0.6, 0.5, 0.03, 0.05)),
    ("cover 100%", np.ones(SHAPE, bool)),
    ("side by side", draw_ellipse(0.3, 0.5, 0.15, 0.3)),
    ("side by side", draw_ellipse(0.5, 0.3, 0.3, 0.15) | draw_ellipse(0.5, 0.7, 0.3, 0.15)),
    ("scattered", np.random.default_rng(0).random(SHAPE) > 0.5),
    ("scattered", draw_ellipse(0.1, 0.5, 0.04, 0.3) | draw_ellipse(0.9, 0.5, 0.04, 0.3)),
]


@pytest.mark.parametrize("name", PLAUSIBLE)
def test_unusual_chests_are_plausible(name):
    assert implausibility(PLAUSIBLE[name]) is None


@pytest.mark.parametrize(("reason", "mask"), IMPLAUSIBLE)
def test_implausible_mask_has_reason(reason, mask):
    assert reason in implausibility(mask)


def test_mask_keeps_only_the_lungs():
    pixels, lungs = draw_chest(), draw_lungs()
    masked = apply_lung_mask(pixels, lungs, "mask")
    assert masked.dtype == np.float32
    np.testing.assert_array_equal(masked, np.where(lungs, draw_chest(), 0))
    np.testing.assert_array_equal(pixels, draw_chest())


def test_outside_masks_lungs_with_margin():
    lungs = draw_lungs()
    hidden = apply_lung_mask(np.ones(SHAPE, np.float32), lungs, "outside") == 0
    assert hidden[ndimage.binary_dilation(lungs, iterations=3)].all()
    assert not hidden[~ndimage.binary_dilation(lungs, iterations=10)].any()


def test_crop_margin_is_clipped_to_image():
    pixels, mask = draw_chest((100, 200)), np.zeros((100, 200), bool)
    mask[1:60, 50:150] = True
    np.testing.assert_array_equal(apply_lung_mask(pixels, mask, "crop"), pixels[:63, 44:156])


@pytest.mark.parametrize(
    ("mask", "mode", "message"),
    [
        (np.zeros(SHAPE, bool), "mask", "empty"),
        (draw_lungs((50, 50)), "crop", "shape"),
        (draw_lungs(), "cropp", "Did you mean 'crop'"),
    ],
)
def test_invalid_mask_or_mode_is_rejected(mask, mode, message):
    with pytest.raises(XrayfuseError, match=message):
        apply_lung_mask(draw_chest(), mask, mode)
