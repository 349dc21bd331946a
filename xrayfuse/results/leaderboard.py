"""Rank the models of a comparison, and test each against the best."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from xrayfuse.model.recipe import Recipe
from xrayfuse.report.outcome import Outcome
from xrayfuse.report.sections import make_section
from xrayfuse.stats.paired import apply_holm_correction
from xrayfuse.tasks.base import Task


@dataclass
class Candidate:
    name: str
    recipe: Recipe
    outcome: Outcome | None = None
    error: str = ""


def rank_candidates(candidates: Sequence[Candidate], task: Task) -> list[Candidate]:
    """Sort from best to worst, with failed candidates last."""

    def get_sort_key(candidate: Candidate) -> tuple[float, ...]:
        outcome = candidate.outcome
        return task.metrics.get_ranking_key(outcome.metrics) if outcome else (-np.inf,)

    return sorted(candidates, key=get_sort_key, reverse=True)


def build_leaderboard(candidates: Sequence[Candidate], task: Task) -> pd.DataFrame:
    """Return one row per candidate. `candidates` must be sorted by `rank_candidates`."""
    table = pd.DataFrame([_build_row(candidate, candidates[0], task) for candidate in candidates])
    table.insert(table.columns.get_loc("p_value") + 1, "p_holm", correct_p_values(table))
    return table.astype({"features": "Int64", "features_used": "Int64"})


def correct_p_values(table: pd.DataFrame) -> pd.Series:
    """Return the column `p_value` with Holm's correction. The first row is the reference."""
    corrected, p_values = table["p_value"].copy(), table["p_value"].iloc[1:].dropna()
    corrected[p_values.index] = apply_holm_correction(p_values.tolist())
    return corrected


def _build_row(candidate: Candidate, best: Candidate, task: Task) -> dict[str, Any]:
    row: dict[str, Any] = {"model": candidate.name}
    if candidate.outcome and best.outcome:
        metrics = candidate.outcome.metrics
        for name in make_section(metrics).leaderboard_keys:
            value, low, high = metrics[name].values()
            row |= {name: value, f"{name}_low": low, f"{name}_high": high}
        if repeats := metrics.get("repeats", {}).get(task.metrics.main_score):
            row |= {f"{task.metrics.main_score}_{key}": repeats[key] for key in ("mean", "sd")}
        fits = pd.DataFrame(metrics["fits"])
        training_seconds = [network["seconds"] if network else 0 for network in fits["network"]]
        pair = candidate.outcome.predictions, best.outcome.predictions
        row |= {
            "p_value": task.metrics.compute_paired_p_value(*pair),
            "features": sum(fits["features"][0].values()),
            "features_used": round(fits["features_used"].mean()),
            "extraction_seconds": fits["extraction_seconds"].mean(),
            "fit_seconds": fits["fit_seconds"].mean() + np.mean(training_seconds),
            "prediction_ms": 1000 * fits["prediction_seconds"].median(),
            "model_mb": fits["model_bytes"].mean() / 1e6,
        }
    return row | {"error": candidate.error}
