"""The default contrast: what it ignores, what it keeps, and how it reduces large images."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import gaussian_filter, maximum_filter

from xrayfuse.io.contrast import normalize_contrast
from xrayfuse.io.preprocessing import Preprocessing
from xrayfuse.io.reduction import reduce_image
from xrayfuse.io.regions import Regions
from xrayfuse.io.windowing import estimate_window

RANDOM = np.random.default_rng(0).random((256, 240))
WAVES = np.sin(np.arange(256) / 29)[:, None] * np.sin(np.arange(240) / 33)
ANATOMY = normalize_contrast(WAVES + gaussian_filter(RANDOM, 1), "minmax")
# The type, the anatomy's darkest value, its span, and white.
DEPTHS = {
    "8 bits": (np.uint8, 60, 120, 255),
    "12 in 16 bits": (np.uint16, 9000, 4095, 65535),
    "float": (np.float32, 5000, 2000, 1e30),
}


def draw_text():
    image = Image.new("L", ANATOMY.shape[::-1])
    ImageDraw.Draw(image).text((15, 15), "AP PORTABLE\nL", 255, ImageFont.load_default(26))
    return np.asarray(image) / 255


DEFECTS = {
    "pixel": np.s_[100, 100],
    "corner pixel": np.s_[0, 0],
    "pixels": RANDOM < 0.01,
    "column": np.s_[:, 91],
    "three columns": np.s_[:, 90:93],
    "half a column": np.s_[:128, 91],
    "row": np.s_[121],
}
MARKERS = {
    "label": np.s_[20:50, 20:110],
    "text": draw_text() > 0.5,
    "padding": np.s_[150:],
    "corners": np.hypot(*np.ogrid[-128:128, -120:120]) > 125,
}


def build_image(depth, anatomy=ANATOMY):
    dtype, darkest, span, _ = DEPTHS[depth]
    return np.rint(darkest + span * anatomy).astype(dtype)


def scale(values):
    return normalize_contrast(values, "percentile")


def preprocess(values, sizes=(128,)):
    return Preprocessing()([torch.from_numpy(values)], sizes)


def test_window_is_close_to_percentiles():
    low, high, _ = estimate_window(Regions(torch.from_numpy(ANATOMY)[None]))
    assert [low.item(), high.item()] == pytest.approx(np.percentile(ANATOMY, [0.5, 99.5]), abs=0.04)


def test_window_ignores_pixels_outside_the_box():
    box, images = torch.tensor([[30, 40, 200, 220]]), torch.from_numpy(ANATOMY)[None]
    changed = torch.from_numpy(9 * RANDOM).float()[None]
    changed[:, 40:220, 30:200] = images[:, 40:220, 30:200]
    assert estimate_window(Regions(changed, box)) == estimate_window(Regions(images, box))


@pytest.mark.parametrize("is_white", [True, False])
@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("defect", DEFECTS)
def test_defects_are_corrected(defect, depth, is_white):
    values = build_image(depth)
    values[DEFECTS[defect]] = DEPTHS[depth][-1] if is_white else 0
    assert np.mean(np.abs(scale(values) - scale(build_image(depth))) > 0.08) < 1e-3


@pytest.mark.parametrize("depth", DEPTHS)
def test_defects_of_a_large_image_are_harmless_after_reduction(depth):
    anatomy = np.asarray(Image.fromarray(ANATOMY).resize((1024, 1100), Image.Resampling.BICUBIC))
    values = build_image(depth, anatomy)
    expected = preprocess(values).resized[128]
    values[np.random.default_rng(0).random(values.shape) < 0.005] = DEPTHS[depth][-1]
    values[:, 500] = 0
    assert (preprocess(values).resized[128] - expected).abs().mean() < 0.01


@pytest.mark.parametrize("is_white", [True, False])
@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("marker", MARKERS)
def test_markers_are_kept_and_do_not_affect_contrast(marker, depth, is_white):
    values, expected = build_image(depth), scale(build_image(depth))
    values[MARKERS[marker]] = DEPTHS[depth][-1] if is_white else 0
    expected[MARKERS[marker]] = is_white
    is_marker = np.zeros(values.shape, bool)
    is_marker[MARKERS[marker]] = True
    is_changed = abs(scale(values) - expected) > 0.03
    is_outline = maximum_filter(is_marker, 5) & maximum_filter(~is_marker, 5)
    assert is_changed[~is_outline].mean() < 1e-3
    assert is_changed[is_marker].mean() < 0.25  # A sharp corner looks like a hot pixel.


def test_antialiased_text_and_jpeg_padding_do_not_affect_contrast():
    marked = build_image("8 bits") * (1 - draw_text()) + 255 * draw_text()
    file = io.BytesIO()
    Image.fromarray(np.pad(marked, 27, constant_values=255).astype(np.uint8)).save(file, "JPEG")
    pixels = scale(np.asarray(Image.open(file)))[27:-27, 27:-27]
    assert np.median(np.abs(pixels - scale(ANATOMY))) < 0.03


@settings(max_examples=20)
@given(st.floats(-4, 4), st.floats(-5, 5))
def test_rescaled_values_give_same_output(log_gain, offset):
    values = build_image("8 bits")
    values[MARKERS["label"]], values[DEFECTS["pixel"]] = 200, 255
    rescaled = 10**log_gain * (values + 255 * offset)
    np.testing.assert_allclose(scale(rescaled), scale(values), atol=1e-5)


def test_output_is_continuous_in_a_marker_level_and_a_hot_pixel():
    values, outputs = ANATOMY.copy(), []
    for level in np.arange(0.5, 1.6, 0.01):
        values[MARKERS["label"]] = values[DEFECTS["pixel"]] = level
        outputs.append(scale(values))
    assert np.abs(np.diff(outputs, axis=0)).max() < 0.04


def test_wire_is_kept():
    values, diagonal = ANATOMY.copy(), np.arange(40, 200)
    values[diagonal, diagonal] = 2
    assert (scale(values)[diagonal, diagonal][2:-2] == 1).all()


def test_spine_of_a_small_image_is_kept():
    values = np.array(Image.fromarray(ANATOMY).resize((96, 96)))
    values[:, 47:50] += 0.2
    pixels = scale(values)
    assert np.median(pixels[:, 48] - pixels[:, [45, 51]].mean(axis=1)) > 0.15


def test_drawing_is_scaled_to_its_extremes():
    mask = np.zeros((200, 200), np.uint8)
    mask[50:90, 30:60], mask[100, 100], mask[:, 150:160] = 1, 2, 2
    np.testing.assert_array_equal(scale(mask), mask / 2)


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 1), (5, 7), (20, 20), (60, 60)])
def test_tiny_image_is_normalized(shape):
    pixels = preprocess(np.arange(np.prod(shape)).reshape(shape), [8]).resized[8]
    assert pixels.max() - pixels.min() >= (0.8 if np.prod(shape) > 1 else 0)


def test_reduction_by_the_decoder_leaves_the_output_unchanged():
    values = np.random.default_rng(0).integers(4096, size=(701, 1030), dtype=np.uint16)
    reduced = reduce_image(values, Preprocessing().get_min_side([64, 256]))
    full_output, reduced_output = preprocess(values, [64, 256]), preprocess(reduced, [64, 256])
    assert reduced.shape == (350, 515)
    torch.testing.assert_close(full_output[:2], reduced_output[:2], rtol=0, atol=0)
    assert full_output.boxes.tolist() == [[0, 0, 1030, 700]]


def test_large_output_keeps_detail_and_does_not_change_other_sizes():
    stripes = np.tile([0, 0.02], (800, 400)) + np.arange(800)[:, None] / 800
    output = preprocess(stripes, [64, 800])
    assert Preprocessing().get_min_side([64, 800]) is None
    assert (output.resized[800][..., 1::2] - output.resized[800][..., ::2]).median() > 0.015
    assert torch.equal(output.resized[64], preprocess(stripes, [64]).resized[64])
