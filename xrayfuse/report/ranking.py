"""Tables, charts and caveats that compare several models."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from xrayfuse.evaluation.curves import average_curves, compute_class_curves
from xrayfuse.report.charts import (
    AnyChart,
    ForestPlot,
    build_decision_chart,
    build_ranking_charts,
    split_targets,
)
from xrayfuse.report.formatting import format_count, format_p_value
from xrayfuse.report.sections.base import Section
from xrayfuse.report.tables import FormattedScore, Row, Table
from xrayfuse.tasks.base import Predictions, Task

SIGNIFICANCE_LEVEL = 0.05


def build_leaderboard_table(section: Section, leaderboard: pd.DataFrame) -> Table:
    main_key = section.main_score
    keys = list(dict.fromkeys([main_key, *section.leaderboard_keys]))
    scored = leaderboard[leaderboard["error"] == ""].astype(object).replace({np.nan: None})
    has_repeats, rows = f"{main_key}_sd" in scored, []
    for rank, row in enumerate(scored.to_dict("records")):
        scores = {
            key: {"value": row[key], "low": row[f"{key}_low"], "high": row[f"{key}_high"]}
            for key in keys
        }
        main_score, *other_scores = (section.format_score(scores, key) for key in keys)
        cells: Row = [row["model"], main_score, format_p_value(row["p_holm"]) if rank else "best"]
        if has_repeats:
            mean, deviation = (row[f"{main_key}_{name}"] for name in ("mean", "sd"))
            cells.append(" ± ".join(map(main_score.format_number, (mean, deviation))))
        rows.append([*cells, *other_scores])
    headers = ["Model", section.get_title(main_key), "p", *(["Over seeds"] if has_repeats else [])]
    note = (
        f"All models on the same splits, with 95% intervals. p is from a paired test of "
        f"{section.get_inline_title(main_key)} against the best, with Holm's correction for the "
        "number of models."
    )
    all_headers = [*headers, *map(section.get_title, keys[1:])]
    return Table(
        "Leaderboard", all_headers, rows, note, plotted_column=1, terminal_column_count=len(headers)
    )


def build_paired_table(section: Section, scores: pd.DataFrame) -> Table:
    """Format the `scores` that `compare_runs` returns."""
    key, rows = section.main_score, []
    for rank, row in enumerate(scores.astype(object).replace({np.nan: None}).to_dict("records")):
        score = section.format_score({key: row}, key)
        bounds = {bound: row.get(f"difference_{bound}") for bound in ("low", "high")}
        difference = FormattedScore({"value": row.get("difference"), **bounds}, score.decimals)
        rows.append([row["run"], score, difference, format_p_value(row["p_holm"]) if rank else ""])
    note = (
        "Differences are from the first run, with 95% intervals. p is from a paired, two-sided "
        "test on whole groups" + (", with Holm's correction." if len(rows) > 2 else ".")
    )
    return Table("Paired tests", ["Run", section.get_title(key), "Difference", "p"], rows, note)


def build_model_charts(
    task: Task, predictions: Mapping[str, Predictions], paired_table: Table
) -> list[AnyChart]:
    """Return each model's macro-averaged curves, and a forest plot of the main score."""
    names = task.metrics.auroc_names
    targets = {
        model: split_targets(predictions[model], task.names, for_ranking=True)
        for model in predictions
        if names
    }
    curves = {
        model: average_curves(model_curves)
        for model, scores in targets.items()
        if (model_curves := [compute_class_curves(*scores[n]) for n in names if n in scores])
    }
    charts = build_ranking_charts(curves, " by model")
    if curves and len(names) == 1:
        positives = {
            model: split_targets(predictions[model], task.names)[names[0]] for model in curves
        }
        charts.append(build_decision_chart("Decision curve by model", positives))
    scores = {
        str(row[0]): row[1] for row in paired_table.rows if isinstance(row[1], FormattedScore)
    }
    return [*charts, ForestPlot("By model", paired_table.headers[1], scores)]


def list_ranking_caveats(leaderboard: pd.DataFrame) -> Iterator[str]:
    is_failed = leaderboard["error"] != ""
    other_models = leaderboard[~is_failed].iloc[1:]
    if len(other_models):
        tied_count = int((other_models["p_holm"] >= SIGNIFICANCE_LEVEL).sum())
        yield (
            f"{format_count(tied_count, 'other model')} cannot be told from it "
            f"(p ≥ {SIGNIFICANCE_LEVEL})."
            if tied_count
            else f"It is ahead of every other model (each p < {SIGNIFICANCE_LEVEL})."
        )
        yield "It was picked on the images that score it, so expect a little less on new ones."
    if is_failed.any():
        yield f"{format_count(int(is_failed.sum()), 'model')} failed."
