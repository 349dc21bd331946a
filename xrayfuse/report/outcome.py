"""A model's scored predictions: the input of the result files and the report."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from xrayfuse.data.cohort import Cohort
from xrayfuse.data.manifest import SITE
from xrayfuse.model.diagnostics import clear_flagged_predictions
from xrayfuse.tasks.base import Predictions, Task


@dataclass
class Outcome:
    """A model's `metrics`, and its `predictions` for the scored `rows` of the cohort.

    Attributes:
        diagnostics: For each scored row, `unusual` and any of `unusual_reason`, `imputed` and
            `mask_warning`.
        used_rows: The scored rows, and those that the model was fitted on.
    """

    cohort: Cohort
    task: Task
    rows: np.ndarray
    predictions: Predictions
    diagnostics: pd.DataFrame
    metrics: dict[str, Any]
    used_rows: np.ndarray

    def to_frame(self) -> pd.DataFrame:
        """Return the contents of `predictions.csv`. An unusual image has no `prediction`."""
        manifest_rows = self.cohort.table.iloc[self.rows].reset_index(drop=True)
        predictions = self.predictions
        table = self.task.formatter.build_table(predictions.outputs, predictions.thresholds)
        if predictions.rankings is not None:
            table[self.task.formatter.ranking_columns] = predictions.rankings
        labels = manifest_rows.filter(["label", SITE])
        table = pd.concat([manifest_rows["path"], table, self.diagnostics, labels], axis=1)
        return clear_flagged_predictions(table).assign(group=predictions.groups)
