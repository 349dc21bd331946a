"""Finds images that decode but are unusable: blank or inverted."""

from xrayfuse.data.cohort import Cohort
from xrayfuse.data.exclusions import ExclusionKind
from xrayfuse.data.view_classifier import View


def find_defective_images(cohort: Cohort) -> dict[str, list[str]]:
    """Return the paths that are `blank`, excluded or not, and those that look `inverted`."""
    paths = cohort.table["path"]
    excluded = [record.path for record in cohort.exclusions.select(ExclusionKind.BLANK)]
    return {
        "blank": excluded + paths[cohort.views == View.BLANK].tolist(),
        "inverted": paths[cohort.views == View.NEGATIVE].tolist(),
    }
