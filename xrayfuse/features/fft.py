"""The magnitude spectrum."""

import torch
from torch import Tensor


def compute_magnitude_spectrum(images: Tensor) -> Tensor:
    """Return the unnormalised Fourier magnitudes of (..., H, W), with zero frequency centred."""
    width = images.shape[-1]
    spectrum = torch.fft.rfft2(images)
    nonnegative = spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag).sqrt_()
    # A real image has the same magnitude at (−u, −v) as at (u, v).
    negative = nonnegative[..., 1 : width // 2 + 1].flip(-2, -1).roll(1, -2)
    magnitudes = torch.cat([negative, nonnegative[..., : (width + 1) // 2]], -1)
    return torch.fft.fftshift(magnitudes, -2)
