"""LBP, HOG and Gabor of one uint8 image, as a user of other libraries would write them."""

from functools import cache

import cv2
import numpy as np
from scipy import fft
from skimage.feature import hog, local_binary_pattern
from skimage.filters import gabor_kernel

SIZE, STRIDE = 256, 4
MARGIN = 32  # Covers the widest kernel, and gives a fast FFT length.
REGION = np.arange(SIZE) * 8 // SIZE
FIRST_BIN = (REGION[:, None] * 8 + REGION) * 59
HAS_OPENCV_HOG = hasattr(cv2, "HOGDescriptor")  # OpenCV 5 has dropped it.


@cache
def build_kernels() -> list[np.ndarray]:
    return [
        gabor_kernel(1 / wavelength, np.pi * orientation / 8, dtype=np.complex64)
        for wavelength in 4 * 2 ** (np.arange(5) / 2)
        for orientation in range(8)
    ]


def compute_lbp_skimage(image: np.ndarray) -> np.ndarray:
    bins = FIRST_BIN + local_binary_pattern(image, 8, 1, "nri_uniform").astype(int)
    return np.bincount(bins.ravel(), minlength=64 * 59) / (SIZE // 8) ** 2


def compute_hog_skimage(image: np.ndarray) -> np.ndarray:
    return hog(image, 9, (8, 8), (2, 2), block_norm="L2")


def compute_hog_opencv(image: np.ndarray) -> np.ndarray:
    """Compute as many features as scikit-image, but with interpolated votes."""
    return cv2.HOGDescriptor((SIZE, SIZE), (16, 16), (8, 8), (8, 8), 9).compute(image)


def compute_filtered_magnitude(grey: np.ndarray, kernel: np.ndarray, stride: int) -> np.ndarray:
    real, imaginary = (
        cv2.filter2D(grey, -1, part, borderType=cv2.BORDER_REFLECT)[::stride, ::stride]
        for part in (kernel.real, kernel.imag)
    )
    return cv2.magnitude(real, imaginary)


def compute_gabor_opencv(image: np.ndarray) -> np.ndarray:
    grey = image / np.float32(255)
    return np.stack(
        [compute_filtered_magnitude(grey, kernel, STRIDE) for kernel in build_kernels()]
    )


@cache
def compute_kernel_spectra() -> np.ndarray:
    """Transform each kernel, shifted so that the image's first pixel maps to the origin."""
    side = SIZE + 2 * MARGIN
    shifted = [
        np.roll(np.pad(kernel, (0, side - len(kernel))), -(len(kernel) // 2) - MARGIN, axis=(0, 1))
        for kernel in build_kernels()
    ]
    return fft.fft2(np.stack(shifted))


def compute_filtered_spectra(image: np.ndarray) -> np.ndarray:
    return compute_kernel_spectra() * fft.fft2(
        np.pad(image / np.float32(255), MARGIN, mode="symmetric")
    )


def compute_gabor_scipy(image: np.ndarray) -> np.ndarray:
    """Apply all filters in one batch."""
    return abs(
        fft.ifft2(compute_filtered_spectra(image), overwrite_x=True)[:, :SIZE:STRIDE, :SIZE:STRIDE]
    )


def compute_gabor_scipy_folded(image: np.ndarray) -> np.ndarray:
    """Fold the spectra, so that the inverse FFT computes only every `STRIDE`-th pixel."""
    spectra = compute_filtered_spectra(image)
    folded = spectra.reshape(len(spectra), STRIDE, spectra.shape[1] // STRIDE, STRIDE, -1)
    maps = fft.ifft2(folded.sum((1, 3)), overwrite_x=True)
    return abs(maps[:, : SIZE // STRIDE, : SIZE // STRIDE]) / STRIDE**2


@cache
def build_separable_kernel(wavelength: float, angle: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and the column whose outer product is the Gabor kernel."""
    kernel = gabor_kernel(1 / wavelength, np.radians(angle), dtype=np.complex64)
    centre = len(kernel) // 2
    return kernel[centre], kernel[:, centre] / kernel[centre, centre]


def compute_separable_magnitude(grey: np.ndarray, wavelength: float, angle: float) -> np.ndarray:
    row, column = build_separable_kernel(wavelength, angle)

    def apply_filter(kernel_x: np.ndarray, kernel_y: np.ndarray) -> np.ndarray | float:
        if min(abs(kernel_x).max(), abs(kernel_y).max()) < 1e-7:
            return 0.0
        return cv2.sepFilter2D(
            grey, -1, kernel_x.copy(), kernel_y.copy(), borderType=cv2.BORDER_REFLECT
        )

    real = apply_filter(row.real, column.real) - apply_filter(row.imag, column.imag)
    return cv2.magnitude(
        real, apply_filter(row.real, column.imag) + apply_filter(row.imag, column.real)
    )


def compute_scattering_opencv(image: np.ndarray) -> np.ndarray:
    def pool_regions(values: np.ndarray, regions: int) -> np.ndarray:
        return cv2.resize(values, (regions, regions), interpolation=cv2.INTER_AREA).ravel()

    grey, features = image / np.float32(255), []
    for wavelength in (4, 8, 16, 32):
        step = wavelength // 2
        for angle in np.arange(8) * 22.5:
            first = compute_separable_magnitude(grey, wavelength, angle)[::step, ::step].copy()
            level = pool_regions(first, 3) + 1e-4
            features.append(pool_regions(first, 8))
            features += [
                pool_regions(
                    compute_separable_magnitude(first, second_wavelength, second_angle)[
                        :: second_wavelength // 2, :: second_wavelength // 2
                    ],
                    3,
                )
                / level
                for second_wavelength in (4, 8, 16)
                for second_angle in (0, 45, 90, 135)
                if second_wavelength * step <= len(image) / 4
            ]
    return np.log(np.concatenate(features) + 1e-4)


def compute_gabor_map_opencv(image: np.ndarray) -> np.ndarray:
    grey, maps = image / np.float32(255), list(np.indices(image.shape, np.float32))
    for wavelength in 8**0.5 * 2 ** np.arange(7):
        for angle in (0, 90):
            magnitude, sigma = (
                compute_separable_magnitude(grey, wavelength, angle),
                1.5 * wavelength,
            )
            maps.append(cv2.GaussianBlur(magnitude, (0, 0), sigma, borderType=cv2.BORDER_REFLECT))
    rows = np.reshape(maps, (len(maps), -1))
    rows = (rows - rows.mean(1, keepdims=True)) / rows.std(1, keepdims=True)
    return np.linalg.eigh(rows @ rows.T).eigenvectors[:, -1] @ rows
