"""Write large files of an image, and read them at 224 pixels with OpenCV or pydicom."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from joblib import cpu_count


def add_noise(image: np.ndarray, deviation: float) -> np.ndarray:
    """Add Gaussian noise, without which an upscaled image would compress better than a real one."""
    return image + deviation * np.random.default_rng(0).standard_normal(image.shape, np.float32)


def write_png(image: np.ndarray, stem: Path) -> str:
    pixels = add_noise(image, 1.5).clip(0, 255).astype(np.uint8)
    cv2.imwrite(f"{stem}.png", pixels, [cv2.IMWRITE_PNG_COMPRESSION, 6])
    return f"{stem}.png"


def write_dicom(image: np.ndarray, stem: Path, window: tuple[int, int] | None = None) -> str:
    """Write an uncompressed 12-bit file, of the size that is most common in MIMIC-CXR."""
    from pydicom import Dataset, uid

    pixels = add_noise(cv2.resize(image * np.float32(16), (2544, 3056)), 16).clip(0, 4095)
    scan = Dataset()
    scan.SOPClassUID = uid.DigitalXRayImageStorageForPresentation
    scan.set_pixel_data(pixels.astype(np.uint16), "MONOCHROME2", 12)
    if window:
        scan.WindowCenter, scan.WindowWidth = window
    scan.save_as(f"{stem}.dcm", enforce_file_format=True)
    return f"{stem}.dcm"


def read_png(path: str) -> np.ndarray:
    return cv2.imread(path, cv2.IMREAD_GRAYSCALE)


def read_dicom(path: str) -> np.ndarray:
    from pydicom.pixels import pixel_array

    return pixel_array(path)


def decode_to_file(read: Callable[[str], np.ndarray], paths: list[str], output_file: Path) -> None:
    def read_resized(path: str) -> np.ndarray:
        resized = cv2.resize(read(path), (224, 224), interpolation=cv2.INTER_AREA)
        return cv2.normalize(resized, None, 0, 65535, cv2.NORM_MINMAX, cv2.CV_16U)

    with ThreadPoolExecutor(cpu_count()) as pool:
        np.save(output_file, np.stack(list(pool.map(read_resized, paths))))


# Job, peer, files for each core, writer and reader. The peer ignores a DICOM window.
FORMATS = [
    ("PNG, 1,024 pixels", "OpenCV", 128, write_png, read_png),
    ("DICOM, 2,544 × 3,056", "pydicom, OpenCV", 32, write_dicom, read_dicom),
    (
        "DICOM with a window",
        "pydicom, OpenCV",
        32,
        partial(write_dicom, window=(2048, 4000)),
        read_dicom,
    ),
]
