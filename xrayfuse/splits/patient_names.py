"""Parses patient ids from the file paths of common public data sets."""

import re
from collections.abc import Sequence

import numpy as np

# Names are often extended, as in `train_person1_virus_6` or `00000013_005 (1)`.
_START = r"(?<![a-z0-9])"
_END = r"(?![a-z0-9])[^/]*$"

# The groups of a match, together, identify the patient.
SCHEMES = [
    (scheme, re.compile(pattern))
    for scheme, pattern in [
        # Person numbers restart for bacteria and virus, and IM numbers for NORMAL2.
        ("kermany", rf"{_START}(person\d+)_(bacteria|virus)_\d+{_END}"),
        # DICOM viewers name any patient's first series IM-0001, so exclude that and .dcm files.
        ("kermany", rf"{_START}(?:(normal2)-)?(im-(?!0001)\d{{4}})(?:-\d{{4}})+{_END}(?<!dcm)"),
        ("kermany", rf"{_START}(bacteria|virus|normal)-(?!20[0-3]\d-)(\d{{4,7}})-00\d\d{_END}"),
        # NIH has 30,805 patients, so the leading zeros distinguish its ids from dates.
        ("nih", r"(?:^|/)(000[0-3]\d{4})_[01]\d\d" + _END),
        ("chexpert", rf"{_START}(patient\d{{5}})[/_]study\d+[/_]"),
    ]
]


def parse_patient_ids(paths: Sequence[str]) -> np.ndarray:
    """Return an id such as `nih:00000013` for each path, or "" if it matches no scheme."""
    return np.array([_parse_patient_id(path.replace("\\", "/").lower()) for path in paths], str)


def _parse_patient_id(path: str) -> str:
    for scheme, pattern in SCHEMES:
        if match := pattern.search(path):
            return f"{scheme}:{'-'.join(filter(None, match.groups()))}"
    return ""
