import hashlib
import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import gaussian_filter

from xrayfuse.errors import XrayfuseError
from xrayfuse.io.contrast import normalize_contrast
from xrayfuse.io.images import Images
from xrayfuse.io.preprocessing import Preprocessing
from xrayfuse.io.readers import read_image
from xrayfuse.io.rendering import quantize_to_uint16, render_one
from xrayfuse.io.resizing import resize
from xrayfuse.preprocess.options import PreprocessOptions
from xrayfuse.preprocess.preprocessor import Preprocessor

RANDOM = np.random.default_rng(0).random((256, 240))
WAVES = np.sin(np.arange(256) / 19)[:, None] * np.sin(np.arange(240) / 23)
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
    "pixels": RANDOM < 0.002,
    "column": np.s_[:, 91],
    "three columns": np.s_[:, 90:93],
    "half a column": np.s_[:128, 91],
    "row": np.s_[121],
}
MARKERS = {
    "label": np.s_[20:50, 20:110],
    "text": draw_text() > 0.5,
    "corners": np.hypot(*np.ogrid[-128:128, -120:120]) > 125,
}


def build_image(depth):
    dtype, darkest, span, _ = DEPTHS[depth]
    return np.rint(darkest + span * ANATOMY).astype(dtype)


def build_corrupted_image(depth, index, is_white):
    values = build_image(depth)
    values[index] = DEPTHS[depth][-1] if is_white else 0
    return values


@pytest.mark.parametrize("depth", DEPTHS)
def test_clean_image_matches_minmax(depth):
    np.testing.assert_array_equal(
        normalize_contrast(build_image(depth)), normalize_contrast(build_image(depth), "minmax")
    )


@pytest.mark.parametrize("is_white", [True, False])
@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("defect", DEFECTS)
def test_defects_are_corrected(defect, depth, is_white):
    pixels = normalize_contrast(build_corrupted_image(depth, DEFECTS[defect], is_white))
    assert np.mean(np.abs(pixels - normalize_contrast(build_image(depth))) > 0.08) < 1e-4
    assert (pixels.min(), pixels.max()) == (0, 1)


def test_dead_column_is_corrected_within_black_anatomy():
    values = ANATOMY.copy()
    values[:, 91] = 0
    np.testing.assert_allclose(normalize_contrast(values), ANATOMY, atol=0.05)


@pytest.mark.parametrize("is_white", [True, False])
@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("marker", MARKERS)
def test_markers_are_kept_and_do_not_affect_contrast(marker, depth, is_white):
    pixels, expected = (
        normalize_contrast(build_corrupted_image(depth, MARKERS[marker], is_white)),
        normalize_contrast(build_image(depth)),
    )
    expected[MARKERS[marker]] = is_white
    assert np.mean(np.abs(pixels - expected) > 0.02) < 1e-3
    np.testing.assert_allclose(normalize_contrast(pixels).mean(), pixels.mean(), atol=0.01)


def test_antialiased_text_and_jpeg_padding_do_not_affect_contrast():
    marked = build_image("8 bits") * (1 - draw_text()) + 255 * draw_text()
    file = io.BytesIO()
    Image.fromarray(np.pad(marked, 27, constant_values=255).astype(np.uint8)).save(file, "JPEG")
    pixels = normalize_contrast(np.asarray(Image.open(file)))[27:-27, 27:-27]
    assert np.median(np.abs(pixels - ANATOMY)) < 0.05


def test_rescaled_integers_give_same_contrast():
    values = build_image("8 bits")
    for level in range(170, 210):
        values[MARKERS["label"]] = level
        np.testing.assert_allclose(
            normalize_contrast(values / 255), normalize_contrast(values), atol=1e-5
        )


def test_wire_is_kept():
    values, diagonal = ANATOMY.copy(), np.arange(40, 200)
    values[diagonal, diagonal] = 2
    assert (normalize_contrast(values)[diagonal, diagonal][1:-1] == 1).all()


def test_sparse_image_falls_back_to_minmax():
    mask = np.zeros((200, 200), np.uint8)
    mask[50:90, 30:60], mask[100, 100], mask[:, 150] = 1, 2, 2
    np.testing.assert_array_equal(normalize_contrast(mask), mask / 2)


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 1), (5, 7), (20, 20)])
def test_tiny_image_is_normalized(shape):
    pixels = normalize_contrast(np.arange(np.prod(shape)).reshape(shape))
    assert pixels.shape == shape
    assert (pixels.min(), pixels.max()) == (0, pixels.size > 1)


@pytest.mark.parametrize("padding_value", [0, 65535])
@pytest.mark.parametrize("widths", [2, 30, ((0, 0), (200, 150))], ids=str)
def test_trim_removes_padding_and_hot_pixel(tmp_path, widths, padding_value):
    Image.fromarray(build_image("12 in 16 bits")).save(tmp_path / "a.tiff")
    hot = build_corrupted_image("12 in 16 bits", DEFECTS["pixel"], is_white=True)
    Image.fromarray(np.pad(hot, widths, constant_values=padding_value)).save(tmp_path / "b.tiff")
    trim = Preprocessor(PreprocessOptions(trim=True))
    a, b = (render_one(str(tmp_path / n), [64], trim).resized[64] for n in ("a.tiff", "b.tiff"))
    np.testing.assert_allclose(a / 65535, b / 65535, atol=0.01)


def test_marker_does_not_affect_contrast_after_trim():
    inner = ANATOMY / 2
    inner[MARKERS["label"]] = 1
    trim = Preprocessor(PreprocessOptions(trim=True))
    padded = np.pad(inner, 9, constant_values=1)
    pixels = trim([torch.from_numpy(padded)], [128]).resized[128]
    assert np.median(pixels) == pytest.approx(np.median(ANATOMY), abs=0.03)


def test_minmax_matches_stored_models(tmp_path, empty_cache):
    values, path = (
        build_corrupted_image("12 in 16 bits", DEFECTS["pixel"], is_white=True),
        str(tmp_path / "a.png"),
    )
    Image.fromarray(values).save(path)
    expected = (values.astype(np.float32) - 9000) / np.float32(65535 - 9000)
    np.testing.assert_array_equal(read_image(path, contrast="minmax"), expected)

    minmax = Preprocessor(PreprocessOptions(contrast="minmax"))
    minmax_batch, robust_batch = (
        render_one(path, [64], minmax),
        render_one(path, [64], Preprocessing()),
    )
    np.testing.assert_array_equal(
        minmax_batch.thumbnails[0], quantize_to_uint16(resize(expected, 64, 64))
    )
    digest = hashlib.sha256((expected * 255 + 0.5).astype(np.uint8)).hexdigest()[:32]
    assert minmax_batch.metadata["pixels"] == robust_batch.metadata["pixels"]
    assert Images([path]).full_pixel_hashes == [digest]

    images = Images([path])
    np.testing.assert_array_equal(
        images.load_resized([64], minmax)[64][:], minmax_batch.resized[64]
    )
    np.testing.assert_array_equal(images.load_resized([64])[64][:], robust_batch.resized[64])
    np.testing.assert_array_equal(images.thumbnails[:], robust_batch.thumbnails)


def test_unknown_contrast_is_rejected():
    with pytest.raises(XrayfuseError, match="Did you mean 'minmax'"):
        normalize_contrast(ANATOMY, "min-max")
    with pytest.raises(XrayfuseError, match=r"preprocess\.contrast"):
        PreprocessOptions(contrast="auto")
