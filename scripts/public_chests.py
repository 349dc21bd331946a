"""The images that the shipped networks may learn from, since their licences allow any use.

NIH holds `images/` of ChestX-ray14, and KERMANY holds `labels.csv` (columns `path`, `patient`).
"""

import zlib
from pathlib import Path

import pandas as pd


def is_held_out(patient: str) -> bool:
    """Reserve a fifth of the patients for the benchmarks."""
    return zlib.crc32(patient.encode()) % 5 == 0


def list_training_paths(nih: Path, kermany: Path) -> list[list[str]]:
    """Return a list of paths for each of the two data sets."""
    table = pd.read_csv(kermany / "labels.csv")
    adults = {path: path.name.partition("_")[0] for path in sorted(nih.glob("images/*"))}
    children = dict(zip(kermany / table["path"], table["patient"], strict=True))
    return [
        [str(path) for path, patient in patients.items() if not is_held_out(patient)]
        for patients in (adults, children)
    ]
