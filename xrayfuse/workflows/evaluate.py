"""The `evaluate` command: scores a saved model on another data set."""

from collections.abc import Collection
from typing import Any

from xrayfuse.console import is_rank_zero
from xrayfuse.data.sources import Sources, StrPath
from xrayfuse.model.recipe import Recipe
from xrayfuse.report.pages import write_evaluation_report
from xrayfuse.results.detection import EVALUATION
from xrayfuse.results.output import open_output_directory
from xrayfuse.runtime.ranks import Ranks
from xrayfuse.stages.evaluate import (
    index_evaluation_data,
    predict_evaluation_data,
    score_evaluation,
)
from xrayfuse.stages.job import enforce_cache_limit, run_job
from xrayfuse.stages.report import write_exclusions, write_outcome
from xrayfuse.workflows.arguments import prepare_arguments


@prepare_arguments
@enforce_cache_limit
def evaluate(
    run: StrPath,
    source: Sources,
    out: StrPath,
    *,
    masks: str | None = None,
    match_patients: bool = True,
    allow: Collection[str] = (),
    overwrite: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Score a run's model on the images in `source` that it did not learn from.

    Args:
        run: A run, its directory, a loaded model, or a classifier such as
            `xrv:densenet121-res224-all`.
        source: A directory of class subdirectories, a table, a DataFrame, or a list of these.
        out: The directory for the scores and the report.
        masks: A directory of your own lung masks, for a model that uses masks.
        match_patients: Leave out patients whose id the run also had. Turn it off where both data
            sets number their own patients from 1.
        allow: Classes, modules or packages that the model may use, besides the trusted ones.
        overwrite: Replace an evaluation in `out`.
        **settings: The recipe's `data`, `by`, `metrics`, `skip_unreadable` and `trainer`.

    Returns:
        What `metrics.json` holds.

    Examples:
        >>> import xrayfuse
        >>> scores = xrayfuse.evaluate("runs/first", "other-hospital", "scores/other")
        >>> list(scores["accuracy"])
        ['value', 'low', 'high']
    """
    recipe = Recipe.from_settings(settings, {"source": source})

    def run_stages(ranks: Ranks) -> dict[str, Any] | None:
        with open_output_directory(out, EVALUATION, recipe.as_dict(), overwrite) as workspace:
            data = index_evaluation_data(run, recipe, settings, allow, match_patients)
            result, predictions = predict_evaluation_data(data, masks, ranks)
            if not is_rank_zero():
                return None
            outcome = score_evaluation(data, predictions, result.diagnostics)
            write_outcome(outcome, workspace.staging_directory, data.model.id)
            write_exclusions(data.cohort, workspace.staging_directory)
            write_evaluation_report(workspace.staging_directory, outcome, data.model, run)
        return outcome.metrics

    return run_job(recipe.trainer, run_stages)
