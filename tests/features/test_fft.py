import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import fft

from xrayfuse.features.fft import compute_magnitude_spectrum


@pytest.mark.parametrize("shape", [(32, 32), (31, 44), (20, 37), (1, 1)])
def test_spectrum_matches_scipy(shape):
    images = np.random.default_rng(0).random((2, 1, *shape))
    expected = fft.fftshift(np.abs(fft.fft2(images)), (2, 3))
    assert_allclose(compute_magnitude_spectrum(torch.from_numpy(images)), expected, atol=1e-11)
