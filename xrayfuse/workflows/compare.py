"""The `compare` command: ranks many models on the same folds."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from xrayfuse.console import is_rank_zero, print_note
from xrayfuse.data.cohort import Cohort
from xrayfuse.data.plan import Plan
from xrayfuse.data.sources import Sources, StrPath
from xrayfuse.errors import XrayfuseError, format_one_line
from xrayfuse.fusion.fit_cache import MAX_CACHE_BYTES, FitCache
from xrayfuse.model.command_settings import require_applicable_to_data
from xrayfuse.model.recipe import Recipe, to_list
from xrayfuse.registry import Part
from xrayfuse.report.pages import write_comparison_report
from xrayfuse.report.sections import make_section
from xrayfuse.results.detection import COMPARISON, get_candidate_directory
from xrayfuse.results.leaderboard import Candidate, build_leaderboard, rank_candidates
from xrayfuse.results.output import Workspace, open_output_directory
from xrayfuse.results.writing import write_csv, write_json
from xrayfuse.runtime.ranks import Ranks
from xrayfuse.stages.candidates import build_candidates
from xrayfuse.stages.decode import decode_images
from xrayfuse.stages.extract import compute_features
from xrayfuse.stages.heads import fit_heads
from xrayfuse.stages.index import index_images, require_columns
from xrayfuse.stages.job import enforce_cache_limit, run_job
from xrayfuse.stages.pipeline import build_pipeline
from xrayfuse.stages.report import (
    build_splits_table,
    describe_plan,
    write_exclusions,
    write_outcome,
)
from xrayfuse.stages.score import score_splits, score_study_controls
from xrayfuse.stages.split import list_splits, split_cohort
from xrayfuse.workflows.arguments import prepare_arguments


@prepare_arguments
@enforce_cache_limit
def compare(
    source: Sources | None = None,
    out: StrPath = "comparison",
    config: StrPath | None = None,
    *,
    features: str | Sequence[str | Sequence[Part]] = (),
    heads: str | Sequence[Part] = (),
    recipes: str | Sequence[str] = (),
    overwrite: bool = False,
    **settings: Any,
) -> pd.DataFrame:
    """Rank models by the task's main score. After an interruption, it resumes.

    Args:
        source: A directory of class subdirectories, a table, a DataFrame, or a list of these.
        out: The directory for the leaderboard and each model's predictions.
        config: The recipe that `features` and `heads` vary. `heads` alone vary `default`.
        features: Feature sets, such as `["lbp", "lbp+resnet18"]`. Each is tried with each head.
            `none` is the network alone.
        heads: Names, parts with options, or scikit-learn estimators.
        recipes: Recipe files, and shipped names, directories or patterns such as `handefu/lbp-*`.
        overwrite: Replace a comparison in `out`.
        **settings: Override every recipe.

    Returns:
        The leaderboard, with the best model first.

    Examples:
        >>> import xrayfuse
        >>> board = xrayfuse.compare("xrays", "ranking", features=["lbp"], heads=["svm", "knn"])
        >>> sorted(board["model"])
        ['lbp-knn', 'lbp-svm']
    """
    candidates = build_candidates(source, config, features, heads, recipes, settings)
    recipe = candidates[0].recipe
    inputs = [config, to_list(recipes), [candidate.recipe.as_dict() for candidate in candidates]]

    def run_stages(ranks: Ranks) -> pd.DataFrame | None:
        with open_output_directory(out, COMPARISON, inputs, overwrite, resume=True) as workspace:
            cohort = index_images(recipe)
            require_applicable_to_data(cohort.manifest.inapplicable_options, settings)
            for candidate in candidates:
                require_columns(cohort.manifest, candidate.recipe)
            cohort = _decode_cohort(cohort, recipe)
            plans = split_cohort(cohort, recipe)
            _score_candidates(candidates, cohort, plans, workspace, ranks)
            if not is_rank_zero():
                return None
            return _write_comparison(candidates, cohort, plans[0], workspace.staging_directory)

    return run_job(recipe.trainer, run_stages)


def _decode_cohort(cohort: Cohort, recipe: Recipe) -> Cohort:
    """Decode at the first model's sizes, so that grouping needs no separate pass."""
    try:
        return decode_images(build_pipeline(recipe), cohort).cohort
    except Exception:  # An error of that model is recorded later; one of the data is raised here.
        return cohort.decode(skip_unreadable=recipe.skip_unreadable)


def _score_candidates(
    candidates: list[Candidate],
    cohort: Cohort,
    plans: list[Plan],
    workspace: Workspace,
    ranks: Ranks,
) -> None:
    """Set each candidate's `outcome` or `error`. Those with equal inputs share fused features."""
    description, cache = describe_plan(cohort, plans[0]), FitCache()

    def score_candidate(candidate: Candidate) -> str:
        data = decode_images(build_pipeline(candidate.recipe), cohort)
        if data.cohort is not cohort:
            raise XrayfuseError("it cannot read images that the other models can")
        features = compute_features(data, list_splits(plans), workspace, ranks)
        if not is_rank_zero():
            return ""
        outcome = score_splits(data, plans, fit_heads(features, plans, workspace, cache).records)
        outcome.metrics["data"] = description
        directory = workspace.staging_directory / get_candidate_directory(candidate.name)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "config.yaml").write_text(data.pipeline.recipe.to_yaml(), encoding="utf-8")
        write_outcome(outcome, directory)
        candidate.outcome = outcome
        return make_section(outcome.metrics).format_main_result()

    groups: dict[str, list[Candidate]] = {}
    for candidate in candidates:
        recipe = candidate.recipe
        key = repr([recipe.features, recipe.network, recipe.select, recipe.preprocess])
        groups.setdefault(key, []).append(candidate)
    finished_count = 0
    for group in groups.values():
        cache.evict_arrays(max_bytes=MAX_CACHE_BYTES if len(group) > 1 else 0)
        for candidate in group:
            try:
                # Through `map`, a failure on one rank moves all ranks to the next candidate.
                status = ranks.map(lambda *_: score_candidate(candidate))[0]  # noqa: B023
            except Exception as error:
                kind = "" if isinstance(error, XrayfuseError) else f"{type(error).__name__}: "
                candidate.error = kind + format_one_line(error)
                status = f"failed: {candidate.error}"
            finished_count += 1
            print_note(f"[{finished_count}/{len(candidates)}] {candidate.name}: {status}")


def _write_comparison(
    candidates: list[Candidate], cohort: Cohort, plan: Plan, directory: Path
) -> pd.DataFrame:
    """Write the files that cover all candidates, and return the leaderboard."""
    best, *_ = candidates = rank_candidates(candidates, cohort.task)
    if not best.outcome:
        raise XrayfuseError(f"every model failed; {best.name}: {best.error}")
    leaderboard = build_leaderboard(candidates, cohort.task)
    metrics = {"best": best.name, **best.outcome.metrics}
    metrics["controls"] = score_study_controls(cohort, plan)
    metrics["verdict"] = make_section(metrics).format_full_verdict()
    uses_validation = any(candidate.recipe.network for candidate in candidates)
    write_csv(build_splits_table(cohort, plan, uses_validation), directory / "splits.csv")
    write_exclusions(cohort, directory)
    write_csv(leaderboard, directory / "leaderboard.csv")
    outcome = replace(best.outcome, metrics=metrics)
    write_comparison_report(directory, outcome, best.recipe.resolve_defaults(), leaderboard)
    write_json(metrics, directory / "metrics.json")
    return leaderboard
