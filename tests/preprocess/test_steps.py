import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, stats

from xrayfuse.errors import XrayfuseError
from xrayfuse.preprocess.options import PreprocessOptions, UnroundedClaheOptions
from xrayfuse.preprocess.steps import apply_filters

EVERY_STEP = {
    "median": 3,
    "gaussian": 1.0,
    "window": (0.1, 0.9),
    "normalize": "standard",
    "clahe": 2,
}


def make_ramps(height=45, width=62):
    noise = np.random.default_rng(0).random((3, 1, height, width))
    return ((0.3 * noise + np.linspace(0.1, 0.6, width)) * 255).round().astype(np.float32) / 255


def filter_images(images, **options):
    return np.stack(
        [apply_filters(image, PreprocessOptions(**options))[None] for image in images[:, 0]]
    )


def test_default_options_leave_image_unchanged():
    assert_array_equal(filter_images(make_ramps()), make_ramps())


@pytest.mark.parametrize("side", [1, 3, 5, 7, 9])
def test_median_matches_scipy(side):
    expected = ndimage.median_filter(make_ramps(), side, mode="nearest", axes=(2, 3))
    assert_array_equal(filter_images(make_ramps(), median=side), expected)


@pytest.mark.parametrize("sigma", [0.1, 0.8, 2.0, 20.0])
def test_gaussian_matches_scipy(sigma):
    expected = ndimage.gaussian_filter(make_ramps(), sigma, mode="nearest", axes=(2, 3))
    assert_allclose(filter_images(make_ramps(), gaussian=sigma), expected, atol=1e-6)


def test_window_stretches_and_clips():
    expected = np.interp(make_ramps(), [0.3, 0.7], [0, 1])
    assert_allclose(filter_images(make_ramps(), window=(0.3, 0.7)), expected, atol=1e-6)


def test_minmax_matches_opencv():
    expected = [cv2.normalize(image, None, 0, 1, cv2.NORM_MINMAX) for image in make_ramps()[:, 0]]
    assert_allclose(filter_images(make_ramps(), normalize="minmax")[:, 0], expected, atol=1e-6)


def test_standard_keeps_three_deviations():
    images = make_ramps() ** 8
    expected = np.interp(stats.zscore(images, axis=(2, 3)), [-3, 3], [0, 1])
    assert_allclose(filter_images(images, normalize="standard"), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "clip_limit", "tiles"),
    [((224, 224), 2.0, 8), ((45, 62), 4.0, 4), ((32, 32), 2.0, 8), ((64, 96), 40.0, 1)],
)
@pytest.mark.parametrize(
    ("options_class", "levels"), [(PreprocessOptions, 1e-4), (UnroundedClaheOptions, 1)]
)
def test_clahe_matches_opencv_within_rounding(shape, clip_limit, tiles, options_class, levels):
    images = make_ramps(*shape)
    equaliser = cv2.createCLAHE(clip_limit, (tiles, tiles))
    expected = [equaliser.apply((image * 255).round().astype(np.uint8)) for image in images[:, 0]]
    options = options_class(clahe=clip_limit, clahe_tiles=tiles)
    actual = np.stack([apply_filters(image, options) for image in images[:, 0]]) * 255
    assert_allclose(actual, expected, atol=levels)
    assert np.allclose(actual, actual.round(), atol=1e-4) == (options_class is PreprocessOptions)


def test_clahe_rejects_more_tiles_than_pixels():
    with pytest.raises(XrayfuseError, match="clahe_tiles"):
        filter_images(make_ramps(), clahe=2.0, clahe_tiles=50)


def test_steps_run_in_documented_order():
    expected = make_ramps()
    for option, value in EVERY_STEP.items():
        expected = filter_images(expected, **{option: value})
    assert_array_equal(filter_images(make_ramps(), **EVERY_STEP), expected)


@pytest.mark.parametrize(("option", "value"), [*EVERY_STEP.items(), ("normalize", "minmax")])
class TestEachStep:
    def test_input_is_not_modified(self, option, value):
        images = make_ramps()
        filter_images(images, **{option: value})
        assert_array_equal(images, make_ramps())

    @pytest.mark.parametrize("grey", [0.0, 0.3, 1.0])
    def test_constant_image_stays_constant_and_in_range(self, option, value, grey):
        result = filter_images(np.full((1, 1, 32, 32), grey, np.float32), **{option: value})
        assert result.dtype == np.float32
        assert 0 <= result.min() == result.max() <= 1
