"""The preprocessing steps of one image. Floats in and out preserve a DICOM's bit depth."""

import cv2
import numpy as np


def apply_median(image: np.ndarray, side: int) -> np.ndarray:
    return cv2.medianBlur(image, side)


def apply_gaussian(image: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(image, (9, 9), 1, borderType=cv2.BORDER_REPLICATE)


def apply_window(image: np.ndarray) -> np.ndarray:
    return np.clip((image - 0.1) / 0.8, 0, 1)


def normalize_minmax(image: np.ndarray) -> np.ndarray:
    return cv2.normalize(image, None, 0, 1, cv2.NORM_MINMAX)


def normalize_standard(image: np.ndarray) -> np.ndarray:
    return np.clip((image - image.mean()) / (6 * image.std()) + 0.5, 0, 1)


def apply_clahe(image: np.ndarray) -> np.ndarray:
    levels = cv2.convertScaleAbs(image, alpha=255)
    return cv2.createCLAHE(2.0, (8, 8)).apply(levels) / np.float32(255)
