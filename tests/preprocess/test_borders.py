import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from xrayfuse.preprocess.borders import find_content_box
from xrayfuse.preprocess.options import PreprocessOptions
from xrayfuse.preprocess.preprocessor import Preprocessor

IMAGE = np.random.default_rng(0).uniform(0.2, 0.8, (180, 190)).astype(np.float32)
widths = st.tuples(st.integers(0, 200), st.integers(0, 200))


def trim(pixels, **options):
    return Preprocessor(PreprocessOptions(trim=True, **options))([torch.from_numpy(pixels)], [64])


@settings(max_examples=15)
@given(widths, widths, st.sampled_from([0, 0.5, 1]))
def test_constant_padding_does_not_affect_output(rows, columns, padding_value):
    padded = np.pad(IMAGE, [rows, columns], constant_values=padding_value)
    # With padding, `percentile` samples other pixels for the threshold of hot pixels.
    for contrast, tolerance in [("robust", 2e-5), ("percentile", 0.02)]:
        actual, expected = (trim(image, contrast=contrast).resized[64] for image in (padded, IMAGE))
        np.testing.assert_allclose(actual, expected, atol=tolerance)


def test_low_contrast_image_is_not_trimmed_as_blank():
    assert find_content_box(IMAGE / 50) == find_content_box(IMAGE) == [2, 2, 188, 178]


@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (200, 200)])
def test_blank_image_keeps_at_least_half_of_area(shape):
    left, top, right, bottom = trim(np.zeros(shape, np.float32)).boxes[0]
    assert (right - left) * (bottom - top) >= 0.5 * np.prod(shape)
