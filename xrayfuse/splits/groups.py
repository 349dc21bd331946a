"""Groups of images that must stay in one split: those of one patient, and duplicates."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from xrayfuse.console import print_note
from xrayfuse.splits.near_duplicates import find_connected_components

# More than any patient has in the large public sets.
MAX_IMAGES_PER_PATIENT = 200
MIN_PLACEHOLDER_COUNT = 10


def find_groups(id_arrays: Sequence[np.ndarray], pairs: np.ndarray | None = None) -> np.ndarray:
    """Return each image's group index. `pairs` and equal ids other than "" link images."""
    indices = np.arange(len(id_arrays[0]))
    edges = [] if pairs is None else [pairs]
    for ids in id_arrays:
        _, first_indices, inverse = np.unique(ids, return_index=True, return_inverse=True)
        edges.append(np.c_[indices, np.where(ids == "", indices, first_indices[inverse])])
    return find_connected_components(np.vstack(edges), len(indices))


def drop_placeholder_ids(ids: np.ndarray, attribute: str = "PatientID") -> np.ndarray:
    """Replace with "" each DICOM id that is too frequent to identify one patient or study."""
    counts = pd.Series(ids[ids != ""]).value_counts()
    is_majority = (counts > counts.sum() / 2) & (counts >= MIN_PLACEHOLDER_COUNT)
    placeholders = counts[is_majority | (counts > MAX_IMAGES_PER_PATIENT)]
    for count in placeholders:
        print_note(
            f"{count:,} DICOM files share one {attribute}, which is ignored as a placeholder."
        )
    return np.where(np.isin(ids, list(placeholders.index)), "", ids)
