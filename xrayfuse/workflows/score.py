"""The `score` command: scores the predictions of any model."""

import os
from typing import Any, get_args

import pandas as pd

from xrayfuse.data.frames import InMemoryTable
from xrayfuse.data.prediction_table import Scale
from xrayfuse.data.sources import Sources, StrPath
from xrayfuse.errors import XrayfuseError, make_unknown_name_error
from xrayfuse.model.recipe import Recipe
from xrayfuse.report.pages import write_external_report
from xrayfuse.results.detection import SCORING
from xrayfuse.results.output import open_output_directory
from xrayfuse.stages.external import index_predictions, score_predictions
from xrayfuse.stages.report import write_exclusions, write_outcome
from xrayfuse.workflows.arguments import prepare_arguments


@prepare_arguments
def score(
    predictions: StrPath | pd.DataFrame,
    source: Sources,
    out: StrPath,
    *,
    score_column: str | None = None,
    scale: Scale | None = None,
    threshold: float | str | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Score any model's predictions against the labels in `source`. No image need be present.

    Args:
        predictions: A table or a DataFrame with the column `path`, and `p_<name>` for each class
            or finding. For two classes or a number, one column such as `score` is enough.
        source: The labels: a table, a DataFrame or a directory of class subdirectories.
        out: The directory for the scores and the report.
        score_column: The one column to score, if its header is not a usual one.
        scale: Whether the columns hold a `probability`, a `percent` or a `logit`.
        threshold: A probability, or a goal such as `sensitivity=0.9`, which is met by
            cross-validation. By default the table's own thresholds, or else 0.5.
        overwrite: Replace the scores in `out`.
        **settings: The recipe's `task`, `data`, `by` and `metrics`.

    Returns:
        What `metrics.json` holds.

    Examples:
        >>> import xrayfuse
        >>> table = xrayfuse.predict("runs/first", "other-hospital")
        >>> list(xrayfuse.score(table, "other-hospital", "scores/table")["auroc"])
        ['value', 'low', 'high']
    """
    if isinstance(predictions, pd.DataFrame):
        predictions = InMemoryTable.from_frame(predictions)
    if not isinstance(predictions, str | os.PathLike):
        raise XrayfuseError(
            f"`predictions` must be a path or a DataFrame, got {type(predictions).__name__}"
        )
    if scale not in (None, *get_args(Scale)):
        raise make_unknown_name_error("scale", str(scale), get_args(Scale))
    file, recipe = os.fspath(predictions), Recipe.from_settings(settings, {"source": source})
    with open_output_directory(out, SCORING, [file, recipe.as_dict()], overwrite) as workspace:
        data = index_predictions(file, recipe, settings, score_column, scale)
        outcome = score_predictions(data, recipe, threshold)
        write_outcome(outcome, workspace.staging_directory)
        write_exclusions(data.cohort, workspace.staging_directory)
        write_external_report(workspace.staging_directory, outcome, file)
    return outcome.metrics
