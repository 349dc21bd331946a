import numpy as np
import pytest
import pywt
import torch
from numpy.testing import assert_allclose

from xrayfuse.features.wavelet import compute_wavelet_bands


@pytest.mark.parametrize("shape", [(32, 32), (31, 44), (3, 5)])
def test_bands_match_pywavelets(shape):
    images = np.random.default_rng(0).random((2, 1, *shape))
    ll, (hl, lh, hh) = pywt.dwt2(images, "sym4")
    expected = np.concatenate([ll, lh, hl, hh], 1)
    assert_allclose(compute_wavelet_bands(torch.from_numpy(images)), expected, atol=1e-13)
