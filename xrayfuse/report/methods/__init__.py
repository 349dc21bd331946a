"""The Methods paragraph of a report, generated from the recipe and the recorded results."""

from collections.abc import Iterable

from xrayfuse import __version__
from xrayfuse.model.model import Model
from xrayfuse.model.recipe import Recipe, to_list
from xrayfuse.report import statements
from xrayfuse.report.formatting import format_count, format_list
from xrayfuse.report.methods.data import (
    describe_data,
    describe_grouping,
    describe_holdout,
    describe_overlap,
    describe_scored_images,
    describe_splitting,
)
from xrayfuse.report.methods.model import describe_features, describe_head, describe_preprocessing
from xrayfuse.report.methods.network import describe_network
from xrayfuse.report.methods.parts import Results, describe_parts
from xrayfuse.report.methods.statistics import (
    describe_comparison,
    describe_label_check,
    describe_shortcuts,
    describe_statistics,
)


def describe_training_methods(
    metrics: Results, recipe: Recipe, has_user_masks: bool, model_count: int = 0
) -> str:
    """Describe training with a resolved `recipe`, the best of `model_count` in a comparison."""
    networks = [fit["network"] for fit in metrics["fits"]]
    return _join_sentences(
        describe_data(metrics),
        describe_grouping(metrics),
        describe_splitting(metrics, is_saved=not (model_count or recipe.training.ensemble)),
        [describe_comparison(metrics, model_count)] if model_count > 1 else [],
        describe_preprocessing(recipe.preprocess, has_user_masks),
        describe_features(to_list(recipe.features)),
        describe_network(recipe, metrics, networks) if recipe.network else [],
        describe_head(recipe, metrics),
        describe_holdout(metrics["checks"]),
        describe_scored_images(metrics),
        describe_statistics(metrics),
        [f"The analysis used xrayfuse {__version__} with seed {recipe.seed}."],
    )


def describe_evaluation_methods(metrics: Results, model: Model) -> str:
    # A loaded backbone's `weights` option is "random", because the saved weights replace those.
    parts = (block.part for block in model.blocks)
    inputs = describe_parts(
        part | {"weights": "as saved"} if "weights" in part else part for part in parts
    )
    unchanged_targets = metrics.get("not_refitted")
    if model.covariates:
        inputs += f", with the covariates {format_list(model.covariates)},"
    return _join_sentences(
        describe_data(metrics),
        describe_grouping(metrics),
        [describe_overlap(metrics["checks"])],
        describe_preprocessing(model.preprocessor.options, bool(model.preprocessor.masks)),
        [
            f"A saved model on {inputs} was applied without refitting, but for its calibration and "
            "any thresholds. Each image was scored with those from other folds of whole groups, "
            "and the new model has those from all images."
            if "before" in metrics
            else f"A saved model on {inputs} was applied without refitting or recalibration."
        ],
        [f"{format_list(unchanged_targets)} had too few cases, and stayed as before."]
        if unchanged_targets
        else [],
        statements.describe_unverified_weights(metrics["checks"]),
        describe_scored_images(metrics),
        describe_statistics(metrics),
        [f"The analysis used xrayfuse {__version__}."],
    )


def describe_external_methods(metrics: Results) -> str:
    groups = format_count(metrics["n_groups"], "group")
    return _join_sentences(
        [
            "A model's predictions were matched with the labels by file name.",
            statements.describe_prediction_rows(metrics),
        ],
        describe_data(metrics),
        [
            f"Keeping each known patient's images together gave {groups}. The images were not "
            "searched for copies, or for overlap with the model's training data."
        ],
        statements.describe_external_scores(metrics),
        describe_scored_images(metrics),
        describe_statistics(metrics),
        [f"The analysis used xrayfuse {__version__}."],
    )


def describe_audit_methods(audit: Results) -> str:
    screening = (
        "An image was called blank if nearly all of it had one brightness. xrayfuse's view "
        "classifier screened thumbnails for negatives and for images that are not frontal chests."
    )
    return _join_sentences(
        [*describe_data(audit), *describe_grouping(audit), screening],
        describe_shortcuts(audit["shortcuts"]) if audit["shortcuts"] else [],
        [describe_label_check(audit["label_check"])] if audit.get("label_check") else [],
        [f"The analysis used xrayfuse {__version__} with seed {audit['seed']}."],
    )


def _join_sentences(*sentence_groups: Iterable[str]) -> str:
    return " ".join(sentence for sentences in sentence_groups for sentence in sentences)
