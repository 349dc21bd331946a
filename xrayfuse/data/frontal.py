"""Detects images that are not frontal chest X-rays, from the table, DICOM header or pixels.

Each function returns a reason for each image, such as "it looks like a lateral view", or "".
"""

from functools import cache

import numpy as np
import pandas as pd

from xrayfuse.data.columns import find_view_columns
from xrayfuse.data.view_classifier import VIEW_REASONS, View
from xrayfuse.io.views import describe_non_frontal_view

FRONTAL_ONLY_HINT = "To keep such images, pass --data.frontal_only false."
# From this fraction upwards, unrecognised images are treated as intended, not as outliers.
MIN_INTENDED_FRACTION = 0.25


def find_metadata_reasons(table: pd.DataFrame, metadata: np.ndarray) -> np.ndarray:
    """Return reasons from the view columns of `table`, overridden by the DICOM `metadata`."""
    descriptions_by_origin = [
        ("the table", table[name].map(cache(describe_non_frontal_view)))
        for name in find_view_columns(table.columns)
    ]
    reasons = np.full(len(table), "", object)
    for origin, descriptions in [*descriptions_by_origin, ("DICOM", metadata["not_frontal"])]:
        descriptions = np.asarray(descriptions).astype(str)
        is_stated = descriptions != ""
        reasons[is_stated] = f"{origin} says that it is " + descriptions[is_stated]
    return reasons


def find_pixel_reasons(views: np.ndarray) -> np.ndarray:
    """Return reasons to exclude images from training, given the `View` of each image.

    A negative or rotated chest is still frontal. A data set of other images keeps them all.
    """
    unrecognized_fraction = np.isin(views, [View.OTHER, View.BLANK]).mean()
    excluded = [View.LATERAL] if unrecognized_fraction < 0.5 else []
    if unrecognized_fraction < MIN_INTENDED_FRACTION:
        excluded += [View.OTHER, View.BLANK]
    reasons = [VIEW_REASONS[view] if view in excluded else "" for view in View]
    return np.array(reasons, object)[views]
