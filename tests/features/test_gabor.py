import numpy as np
import pytest
import torch
from scipy.signal import fftconvolve
from skimage.filters import gabor, gabor_kernel

from xrayfuse.features.gabor import Gabor


def make_noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("shape", "scales", "orientations", "stride", "wavelength"),
    [((32, 32), 5, 8, 4, 4), ((45, 70), 2, 3, 1, 2.5), ((75, 38), 3, 7, 3, 3)],
)
def test_features_match_scikit_image(shape, scales, orientations, stride, wavelength):
    image = make_noise(*shape)
    expected = [
        np.hypot(*gabor(image.double().numpy(), 2 ** (-scale / 2) / wavelength, theta))
        for scale in range(scales)
        for theta in np.arange(orientations) * np.pi / orientations
    ]
    features = Gabor(scales, orientations, stride, wavelength)(image[None, None])
    np.testing.assert_allclose(
        features[0], np.stack(expected)[:, ::stride, ::stride].ravel(), atol=2e-7
    )


@pytest.mark.parametrize("shape", [(1, 1), (3, 7)])
def test_kernel_wider_than_image_uses_symmetric_padding(shape):
    image, kernel = make_noise(*shape), gabor_kernel(1 / 16)
    padded = np.pad(image.double().numpy(), len(kernel) // 2, mode="symmetric")
    features = Gabor(scales=1, orientations=1, stride=1, wavelength=16)(image[None, None])
    expected = abs(fftconvolve(padded, kernel, "valid"))
    np.testing.assert_allclose(features[0], expected.ravel(), atol=2e-7)


def test_output_has_published_width():
    features = Gabor()(torch.ones(1, 1, 256, 256, dtype=torch.float64))
    assert features.shape == (1, 163840)
    assert features.dtype == torch.float32
    assert features.isfinite().all()
    assert len(set(Gabor().names())) == 163840


def test_names_give_wavelength_and_angle():
    stripes = 0.5 + 0.5 * torch.cos(2 * torch.pi * (torch.arange(64) + 0.5) / 8)
    extractor = Gabor(size=64)
    strongest = extractor(stripes[:, None].expand(1, 1, 64, 64)).argmax()
    assert extractor.names()[strongest].startswith("wavelength8_angle90_")


def test_features_are_independent_of_batch():
    images, extractor = make_noise(5, 1, 33, 47), Gabor()
    unbatched = torch.cat([extractor(image[None]) for image in images])
    torch.testing.assert_close(extractor(images), unbatched, rtol=0, atol=1e-7)


def test_cached_filters_work_in_other_grad_modes_and_devices():
    images, extractor = make_noise(1, 1, 20, 20), Gabor(scales=1)
    with torch.inference_mode():
        expected = extractor(images)
    torch.testing.assert_close(extractor(images.requires_grad_()), expected)
    assert extractor.to("meta")(images.to("meta")).shape == expected.shape


@pytest.mark.parametrize("option", ["scales", "orientations", "stride", "wavelength", "size"])
def test_error_names_invalid_option(option):
    with pytest.raises(ValueError, match=option):
        Gabor(**{option: 0})
