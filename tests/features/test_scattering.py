import numpy as np
import pytest
import torch
from skimage.filters import gabor

from xrayfuse.features import Scattering

IMAGE = np.random.default_rng(0).random((64, 96))


def compute_magnitude(image, wavelength, angle):
    """Return the Gabor magnitude, sampled at two pixels per wavelength."""
    stride = wavelength // 2
    return np.hypot(*gabor(image, 1 / wavelength, np.radians(angle)))[::stride, ::stride]


@pytest.fixture(scope="module")
def features():
    extractor = Scattering(scales=2, regions=2, second_regions=2, size=64)
    values = extractor(torch.from_numpy(IMAGE).float()[None, None])[0].exp() - 1e-4
    return dict(zip(extractor.names(), values.tolist(), strict=True))


def average_top_right(values):
    return values[: len(values) // 2, values.shape[1] // 2 :].mean()


@pytest.mark.parametrize(("wavelength", "angle"), [(4, 0), (4, 112.5), (8, 45)])
def test_both_orders_match_scikit_image(features, wavelength, angle):
    first, name = (
        compute_magnitude(IMAGE, wavelength, angle),
        f"wavelength{wavelength}_angle{angle}",
    )
    assert features[f"{name}_row0_col1"] == pytest.approx(average_top_right(first), rel=1e-4)
    second = average_top_right(compute_magnitude(first, 4, 135)) / (average_top_right(first) + 1e-4)
    name += f"_then{2 * wavelength}_angle135_row0_col1"
    assert features[name] == pytest.approx(second, rel=1e-4)


@pytest.mark.parametrize("size", [8, 50, 192])
def test_columns_are_named_and_finite_for_black_image(size):
    extractor = Scattering(size=size)
    values = extractor(torch.zeros(2, 1, size, size))
    assert values.isfinite().all()
    assert values.shape == (2, len(set(extractor.names())))


@pytest.mark.parametrize("option", ["scales", "regions", "second_regions", "wavelength"])
def test_error_names_invalid_option(option):
    with pytest.raises(ValueError, match=option):
        Scattering(**{option: 0})
