import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from skimage.feature import graycomatrix, graycoprops

from xrayfuse.features.glcm import Haralick, count_cooccurrences
from xrayfuse.features.levels import ANGLES, quantize_levels


def make_noisy_ramps(height=37, width=50):
    noise = torch.rand(3, 1, height, width, generator=torch.Generator().manual_seed(0))
    return 0.3 * noise + torch.linspace(0, 0.7, width)


@pytest.mark.parametrize("distance", [1, 4, 45])
@pytest.mark.parametrize("angle", ANGLES)
def test_counts_match_scikit_image(distance, angle):
    quantized = quantize_levels(make_noisy_ramps())
    expected = [
        graycomatrix(image, [distance], [np.radians(angle)], 256)
        for image in quantized[:, 0].numpy()
    ]
    assert_array_equal(count_cooccurrences(quantized, distance, angle)[:, 0], np.squeeze(expected))


@pytest.mark.parametrize("levels", [8, 256])
@pytest.mark.parametrize("image", [make_noisy_ramps()[0], torch.full((1, 32, 32), 0.3)])
def test_named_properties_match_scikit_image(image, levels):
    extractor = Haralick(distances=[1, 3], levels=levels)
    quantized = np.rint(image[0].numpy() * (levels - 1)).astype(np.uint8)
    for name, value in zip(extractor.names(), extractor(image[None])[0], strict=True):
        distance, angle, prop = name.split("_")
        angle = np.radians(int(angle.removesuffix("deg")))
        matrix = graycomatrix(quantized, [int(distance[1:])], [angle], levels, symmetric=True)
        expected = graycoprops(matrix, prop.replace("asm", "ASM")).item()
        assert_allclose(value, expected, rtol=1e-6, atol=1e-12, err_msg=name)


def test_default_output_has_40_named_columns():
    features = Haralick()(make_noisy_ramps(256, 256))
    assert features.dtype == torch.float32
    assert features.shape == (3, 40)
    assert len(set(Haralick().names())) == 40


def test_features_are_independent_of_batch():
    assert_array_equal(Haralick()(make_noisy_ramps())[1:2], Haralick()(make_noisy_ramps()[1:2]))


@pytest.mark.parametrize(
    "options",
    [{"distances": []}, {"distances": [0]}, {"distances": [1, 1]}, {"levels": 300}, {"size": 1}],
)
def test_error_names_invalid_option(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Haralick(**options)
