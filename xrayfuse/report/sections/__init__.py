"""The task-specific parts of a report. Register a new task's section in `SECTIONS`."""

from collections.abc import Mapping
from typing import Any

from xrayfuse.report.sections.base import Section
from xrayfuse.report.sections.multiclass import MulticlassSection
from xrayfuse.report.sections.multilabel import MultilabelSection
from xrayfuse.report.sections.regression import RegressionSection

SECTIONS: dict[str, type[Section]] = {
    "multiclass": MulticlassSection,
    "multilabel": MultilabelSection,
    "regression": RegressionSection,
}


def make_section(results: Mapping[str, Any]) -> Section:
    """Return the section for a `metrics.json` or `audit.json`. The default task is multiclass."""
    return SECTIONS[results.get("task", "multiclass")](results)
