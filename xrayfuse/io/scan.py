"""A decoded image, and the reference that stands for one in place of a path."""

import math
from dataclasses import dataclass

import numpy as np

from xrayfuse.references import Reference

MAX_PIXELS = 80_000_000  # The largest detectors give about 25 million.
TOO_LARGE = f"more than {MAX_PIXELS:,} pixels"


@dataclass(frozen=True)
class Scan:
    """An image, and what its DICOM header says. Unknown texts are "".

    Attributes:
        values: Grey (H, W) on any scale, with bone bright.
        kind: How the file stores it, such as "PNG RGB".
        patient: The PatientID.
        study: The StudyInstanceUID.
        age: In years, or NaN.
        sex: "F" or "M".
        view: The ViewPosition, in upper case.
        not_frontal: Why it is no frontal chest radiograph. Completes "DICOM says that it is …".
    """

    values: np.ndarray
    kind: str
    patient: str = ""
    study: str = ""
    age: float = math.nan
    sex: str = ""
    view: str = ""
    not_frontal: str = ""


class InMemoryImage(Reference[Scan]):
    """An array, tensor or PIL image. It is accepted wherever an image's path is."""
