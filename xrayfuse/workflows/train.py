"""The `train` command: from a data set to a scored, saved model."""

import os
from pathlib import Path
from typing import Any

from xrayfuse.console import is_rank_zero, print_note
from xrayfuse.data.plan import Plan
from xrayfuse.data.sources import Sources, StrPath
from xrayfuse.data.training_index import TrainingIndex
from xrayfuse.errors import XrayfuseError
from xrayfuse.model.command_settings import require_applicable_to_data
from xrayfuse.model.configs import find_recipe, load_base_recipe
from xrayfuse.model.model import Model
from xrayfuse.model.recipe import Recipe
from xrayfuse.model.saving import attach_directory, save_model
from xrayfuse.model.source_runs import list_source_files
from xrayfuse.references import get_display_name, is_object_name
from xrayfuse.report.formatting import format_list
from xrayfuse.report.model_card import write_model_card
from xrayfuse.report.outcome import Outcome
from xrayfuse.report.pages import write_training_report
from xrayfuse.report.sections import make_section
from xrayfuse.results.detection import RUN, detect_layout
from xrayfuse.results.output import Workspace, open_output_directory, require_same_settings
from xrayfuse.results.run import Run
from xrayfuse.results.writing import write_csv
from xrayfuse.runtime.ranks import Ranks
from xrayfuse.runtime.slurm import was_requeued
from xrayfuse.stages.checks import list_pretraining_indexes, measure_dataset_shift
from xrayfuse.stages.decode import decode_images
from xrayfuse.stages.ensemble import fit_fold_ensemble
from xrayfuse.stages.extract import Features, compute_features
from xrayfuse.stages.heads import fit_heads, fit_split
from xrayfuse.stages.index import hash_cohort, index_images
from xrayfuse.stages.job import enforce_cache_limit, run_job
from xrayfuse.stages.learning_curve import compute_learning_curve
from xrayfuse.stages.pipeline import Pipeline, build_pipeline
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
def train(
    source: Sources | None = None,
    out: StrPath = "run",
    config: StrPath | None = None,
    *,
    overwrite: bool = False,
    resume: bool = False,
    learning_curve: bool = False,
    **settings: Any,
) -> Run:
    """Fit a recipe, score it on images that it never saw, and save it in `out`.

    Args:
        source: A directory of class subdirectories, a table, a DataFrame, or a list of these.
        out: The directory for the model, its scores and the report.
        config: A recipe file, or a shipped recipe's name. By default `default`, unless
            `features` is given.
        overwrite: Replace a run in `out`.
        resume: Continue from the last epoch or fold that an interrupted run finished.
        learning_curve: Also score the head on 1/16, 1/8, 1/4 and 1/2 of the training groups.
        **settings: Override the recipe, as in `features=["lbp"]` or `trainer={"max_epochs": 5}`.
            A feature or network may be an `nn.Module` or a trained `Learner`, a head or selector
            a scikit-learn estimator, and `metrics` a list of functions.

    Returns:
        The run, with its `metrics`, `predictions` and `model`.

    Examples:
        >>> import xrayfuse
        >>> run = xrayfuse.train("xrays", "runs/texture", features=["lbp"])
        >>> run.model.classes
        ['clear', 'consolidation', 'diffuse']
    """
    base = load_base_recipe(config, "features" in settings)
    recipe = Recipe.from_settings(base, settings, {"source": source} if source else {})
    if learning_curve and recipe.network:
        raise XrayfuseError(
            "--learning_curve needs fixed features, since a network has learnt from every "
            "training image. Pass --network none"
        )
    run, resume = Run(Path(out)), resume or was_requeued()

    def run_stages(ranks: Ranks) -> Run | None:
        if resume and not overwrite and _is_finished(run, recipe):
            if learning_curve and "learning_curve" not in run.metrics:
                raise XrayfuseError(f"{out} finished without --learning_curve. Pass --overwrite")
            print_note(f"{os.fspath(out)} is already finished.")
            return run
        inputs = [config, recipe.as_dict(), list_source_files(recipe)]
        with open_output_directory(out, RUN, inputs, overwrite, resume) as workspace:
            cohort = index_images(recipe)
            require_applicable_to_data(cohort.manifest.inapplicable_options, settings)
            pipeline, digest = build_pipeline(recipe), hash_cohort(cohort)
            workspace.require_same_job(_describe_job(pipeline.recipe, digest))
            data = decode_images(pipeline, cohort)
            plans = split_cohort(data.cohort, recipe)
            description = describe_plan(data.cohort, plans[0]) | {"digest": digest}
            splits = list_splits(plans, include_final=not pipeline.recipe.training.ensemble)
            features = compute_features(data, splits, workspace, ranks)
            if not is_rank_zero():
                return None
            model, outcome = _fit_and_score(features, plans, workspace, description)
            if learning_curve:
                outcome.metrics["learning_curve"] = compute_learning_curve(
                    features, plans[0], outcome.predictions
                )
            _write_run(pipeline, plans[0], model, outcome, workspace.staging_directory, out)
        run.opened_model = attach_directory(model, run.folder / "model")
        _report_custom_modules(model, out)
        return run

    return run_job(recipe.trainer, run_stages)


def _fit_and_score(
    features: Features, plans: list[Plan], workspace: Workspace, description: dict[str, Any]
) -> tuple[Model, Outcome]:
    """Return the model to save, and the scores with all that `metrics.json` holds."""
    heads, cohort = fit_heads(features, plans, workspace), features.data.cohort
    outcome = score_splits(features.data, plans, heads.records)
    model, final_seconds = heads.final_model, 0.0
    if features.data.pipeline.recipe.training.ensemble:
        model, final_seconds = fit_fold_ensemble(features, plans[0])
    elif model is None:
        model, final_seconds = fit_split(features, plans[0].final)
    metrics = outcome.metrics
    if description["scoring"] == "given":
        metrics["shift"] = measure_dataset_shift(cohort, outcome.rows, model.outlier_detector)
    metrics |= {
        "thresholds": model.named_thresholds,
        "controls": score_study_controls(cohort, plans[0]),
        "data": description,
        "seconds": features.seconds | {"fit": heads.seconds + final_seconds},
    }
    metrics["verdict"] = make_section(metrics).format_full_verdict()
    return model, outcome


def _write_run(
    pipeline: Pipeline, plan: Plan, model: Model, outcome: Outcome, directory: Path, out: StrPath
) -> None:
    cohort, recipe = outcome.cohort, pipeline.recipe
    splits = build_splits_table(cohort, plan, bool(recipe.network))
    pretraining = list_pretraining_indexes(pipeline.blocks)
    TrainingIndex.from_cohort(cohort, plan.final, pretraining, splits["split"]).save(directory)
    (directory / "config.yaml").write_text(recipe.to_yaml(), encoding="utf-8")
    write_csv(splits, directory / "splits.csv")
    write_exclusions(cohort, directory)
    save_model(model, directory / "model")
    write_model_card(directory / "model", model, outcome.metrics)
    write_training_report(directory, outcome, recipe, out)
    write_outcome(outcome, directory)


def _report_custom_modules(model: Model, out: StrPath) -> None:
    part_names = [block.part["name"] for block in model.blocks]
    if names := [get_display_name(name) for name in part_names if is_object_name(name)]:
        print_note(
            f"The run holds the weights of {format_list(names)}, but not the code. To open it "
            f"later, pass a new instance of each: xrayfuse.load({os.fspath(out)!r}, modules=[...])."
        )


def _describe_job(recipe: Recipe, digest: str) -> dict[str, Any]:
    """Return all that the fits depend on, which excludes paths and reporting options."""
    settings = recipe.as_dict()
    ignored_keys = ("source", "by", "metrics")
    fitted = {key: repr(value) for key, value in settings.items() if key not in ignored_keys}
    return fitted | {"images or labels": digest}


def _is_finished(run: Run, recipe: Recipe) -> bool:
    """Raise if `run` is finished, but with another recipe or on other data."""
    if detect_layout(run.folder) != RUN or not (run.folder / "metrics.json").exists():
        return False
    digest = hash_cohort(cohort := index_images(recipe))
    if (stored_digest := run.metrics["data"].get("digest", digest)) != digest:
        digest = hash_cohort(cohort, uses_sha256=True)  # As in runs of format 3.
    stored_recipe = Recipe.from_settings(find_recipe(run.folder / "config.yaml")).resolve_defaults()
    stored_job = _describe_job(stored_recipe, stored_digest)
    job = _describe_job(recipe.resolve_defaults(), digest)
    require_same_settings(stored_job, job, f"the finished run in {run.folder}")
    return True
