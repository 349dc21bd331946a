import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from scipy.signal import fftconvolve
from skimage.filters import gabor_kernel

from xrayfuse.features.gabor_map import GaborMap


def make_noise_ramp(*shape):
    """Return noise whose amplitude increases from left to right."""
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    return 0.5 + (noise - 0.5) * torch.linspace(0, 1, shape[-1])


def compute_reference(image, scales, angles, smoothing):
    maps = []
    for wavelength in 4 / np.sqrt(2) * 2 ** np.arange(scales):
        for angle in angles:
            kernel = gabor_kernel(1 / wavelength, np.radians(angle))
            padded = np.pad(image, len(kernel) // 2, mode="symmetric")
            magnitude = abs(fftconvolve(padded, kernel, "valid"))
            maps.append(gaussian_filter(magnitude, smoothing * wavelength / 2))
    table = np.stack([*maps, *np.indices(image.shape)]).reshape(-1, image.size).T
    table = (table - table.mean(0)) / table.std(0)
    loadings = np.linalg.svd(table, full_matrices=False).Vh[0]
    return table @ loadings * np.sign(loadings[:-2].sum())


@pytest.mark.parametrize(
    ("shape", "scales", "angles", "smoothing"),
    [
        ((32, 32), 3, [0, 90], 3),
        ((64, 64), 4, [0, 126], 3),
        ((45, 70), 3, [30, 150, 90], 1.5),
        ((5, 7), 1, [0], 1),
    ],
)
def test_map_matches_scikit_image_and_scipy(shape, scales, angles, smoothing):
    image = make_noise_ramp(*shape)
    expected = compute_reference(image.double().numpy(), scales, angles, smoothing)
    features = GaborMap(angles, smoothing)(image[None, None])
    np.testing.assert_allclose(features[0], expected, atol=2e-4)


def test_output_has_published_width():
    features = GaborMap()(make_noise_ramp(1, 1, 512, 512))
    assert features.shape == (1, 262144)
    assert features.dtype == torch.float32
    assert len(set(GaborMap().names())) == 262144


def test_map_increases_with_texture():
    image = make_noise_ramp(1, 1, 64, 64)
    rising, falling = GaborMap()(torch.cat([image, image.flip(3)])).view(2, 64, 64).mean(1)
    assert rising[0] < 0 < rising[-1]
    assert falling[0] > 0 > falling[-1]


@pytest.mark.parametrize("shape", [(1, 1), (32, 32), (200, 150)])
@pytest.mark.parametrize("intensity", [0.0, 0.3, 1.0])
def test_constant_image_gives_zeros(shape, intensity):
    assert not GaborMap()(torch.full((1, 1, *shape), intensity)).any()


def test_features_are_independent_of_batch():
    images = make_noise_ramp(5, 1, 33, 47)
    unbatched = torch.cat([GaborMap()(image[None]) for image in images])
    torch.testing.assert_close(GaborMap()(images), unbatched, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("option", "value"), [("angles", []), ("angles", [0, 200]), ("smoothing", 0), ("size", 0)]
)
def test_error_names_invalid_option(option, value):
    with pytest.raises(ValueError, match=option):
        GaborMap(**{option: value})
