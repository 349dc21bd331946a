"""The record that is cached for each image: hashes, size and DICOM header fields."""

import hashlib
import math

import cv2
import numpy as np
from xxhash import xxh3_128_hexdigest

from xrayfuse.io.scan import Scan
from xrayfuse.matching import normalize_identifier

# Saved runs hold pixel hashes, so a change to `hash_pixels` needs a new format.
HASHED_PIXELS = 2**18
# `pixels`, `patient` and `study` are hashes. `Scan` describes the other fields.
METADATA_DTYPE = np.dtype(
    [
        ("pixels", "S32"),
        ("patient", "S32"),
        ("height", "i4"),
        ("width", "i4"),
        ("kind", "S24"),
        ("study", "S32"),
        ("age", "f4"),
        ("sex", "S1"),
        ("view", "S8"),
        ("not_frontal", "S64"),
    ]
)


def collect_metadata(scan: Scan) -> tuple:
    """Return the fields of `METADATA_DTYPE`."""
    return (
        hash_pixels(scan.values),
        hash_patient_id(normalize_identifier(scan.patient)),
        *scan.values.shape,
        scan.kind,
        hash_patient_id(scan.study),
        scan.age,
        scan.sex,
        scan.view.encode("ascii", "replace"),
        scan.not_frontal,
    )


def hash_patient_id(patient: str) -> str:
    return hashlib.sha256(patient.encode()).hexdigest()[:32] if patient else ""


def hash_pixels(values: np.ndarray) -> str:
    """Hash evenly spaced rows that hold at most about `HASHED_PIXELS` pixels."""
    rows = values[:: math.ceil(values.size / HASHED_PIXELS)]
    return xxh3_128_hexdigest(_quantize_to_8_bits(rows).data)


def hash_all_pixels(values: np.ndarray) -> str:
    """Return the pixel hash that runs of formats 1 to 3 hold."""
    return hashlib.sha256(_quantize_to_8_bits(values).data).hexdigest()[:32]


def _quantize_to_8_bits(values: np.ndarray) -> np.ndarray:
    """Scale the range to 8 bits, so that copies with other bit depths have the same hash."""
    low, high, is_8_bit = np.float32(values.min()), np.float32(values.max()), values.dtype == "u1"
    inputs = np.arange(256).clip(low, high) if is_8_bit else values
    levels = np.subtract(inputs, low, dtype=np.float32, order="C")
    levels /= high - low or 1
    levels *= 255
    levels += 0.5
    return cv2.LUT(values, levels.astype(np.uint8)) if is_8_bit else levels.astype(np.uint8)
