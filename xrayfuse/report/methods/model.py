"""Methods sentences about preprocessing, features, fusion and the head."""

from collections.abc import Iterable, Iterator, Sequence

from xrayfuse.heads.landmarks import MAX_LANDMARKS
from xrayfuse.heads.products import MAX_GRAM_ROWS
from xrayfuse.model.recipe import Recipe, to_list
from xrayfuse.preprocess.options import PreprocessOptions
from xrayfuse.references import get_display_name
from xrayfuse.registry import to_mapping
from xrayfuse.report.formatting import format_list
from xrayfuse.report.methods.parts import (
    Results,
    describe_part,
    describe_parts,
    format_range,
    format_value,
)
from xrayfuse.report.sections import make_section

SVM_HEADS, ENSEMBLE_HEADS = ("svm", "linear-svm"), ("bagging", "subspaces", "adaboost", "arc-x4")
CONTRAST_DESCRIPTIONS = {
    "percentile": (
        "scaled to about its 0.5th to 99.5th percentile, ignoring defective pixels, markers and "
        "padding"
    ),
    "robust": "scaled to its own range, ignoring defective pixels, markers and padding",
    "minmax": "scaled to its own range",
}
LUNG_MODE_DESCRIPTIONS = {
    "mask": "Everything but the lungs was blackened",
    "crop": "Images were cropped to the lungs",
    "outside": "The lungs and a margin were blackened",
}


def describe_preprocessing(options: PreprocessOptions, has_user_masks: bool) -> Iterator[str]:
    yield f"Each image was read as grey and {CONTRAST_DESCRIPTIONS[options.contrast]}."
    if options.uses_frame:
        yield (
            "It was cropped to the chest, wherever xrayfuse's framing network found one, and "
            "scaled again."
        )
    if options.uses_trim:
        yield "Blank borders and a further 1% were cut off each side, and the rest scaled again."
    if options.lungs:
        masks = "masks from xrayfuse's U-Net"
        if has_user_masks:
            masks = f"the supplied masks, or {masks} where there was none"
        description = LUNG_MODE_DESCRIPTIONS[options.lungs]
        yield f"{description}, using {masks}, unless the mask was implausible."
    low, high = options.window or (0, 1)
    steps = {
        f"a median filter of {options.median} pixels": options.median,
        f"a Gaussian blur (standard deviation {options.gaussian} pixels)": options.gaussian,
        f"an intensity window from {low:g} to {high:g}": options.window,
        "min–max normalisation": options.normalize == "minmax",
        "scaling to the mean ± 3 standard deviations": options.normalize == "standard",
        f"CLAHE (clip limit {options.clahe}, {options.clahe_tiles} tiles a side)": options.clahe,
    }
    enabled_steps = [step for step, is_enabled in steps.items() if is_enabled]
    resizing = "padded and resized" if options.keep_aspect else "resized"
    resizing = "centre-cropped and resized" if options.center_crop else resizing
    steps_clause = f" before {format_list(enabled_steps)}" if enabled_steps else ""
    yield f"Images were {resizing} to squares{steps_clause}."


def describe_features(parts: Sequence[Results]) -> Iterator[str]:
    if parts:
        descriptions = (
            f"the frozen backbone {describe_part(part)}" if "model" in part else describe_part(part)
            for part in parts
        )
        yield f"Fixed features came from {format_list(descriptions)}."


def describe_head(recipe: Recipe, metrics: Results) -> Iterator[str]:
    section, data, fits = make_section(metrics), metrics["data"], metrics["fits"]
    is_trained = [bool(fit["network"]) and not fit["network"].get("is_start_kept") for fit in fits]
    validation_data = "inner folds of whole groups"
    corrects_calibration = any(is_trained) and recipe.starts_fitted
    if any(is_trained) and not recipe.starts_fitted:
        validation_data = "the validation images"
    elif cross_site_fold_count := data["tuned_across_sites"]:
        validation_data = f"inner folds that each held out whole values of {data['fold_column']}"
        if cross_site_fold_count < data["folds"]:
            validation_data += (
                f" (in {cross_site_fold_count} of {data['folds']} fits; the others had too few "
                "to spare)"
            )
    if corrects_calibration:
        validation_data += " (using the frozen network's features)"
    if recipe.is_network_alone:
        yield "The network's own output layer gave the scores."
    else:
        yield _describe_fusion(recipe, fits[0]["features"].values())
        if (recipe.features or recipe.starts_fitted) and (copies := recipe.augment.scanner_copies):
            yield (
                f"Up to {copies:,} training images were copied with other framing, sharpness, "
                "contrast and noise, and the directions in which that moved "
                f"each {'' if recipe.starts_fitted else 'fixed '}block were "
                "damped (nuisance attribute projection)."
            )
        if recipe.covariates:
            yield (
                f"The covariates {format_list(recipe.covariates)} joined them: numbers "
                "standardised and imputed by the median, and categories one-hot, from each fit's "
                "training images."
            )
        tuned = fits[0]["tuned"]
        head = {key: value for key, value in to_mapping(recipe.head).items() if key not in tuned}
        feature_count, split_clause = format_range(fit["features_used"] for fit in fits), ""
        if recipe.network:
            is_held_out = any(fit["holds_out_validation"] for fit in fits)
            split_clause = f" of the training{'' if is_held_out else ' and validation'} images"
        yield (
            f"The head was {describe_part(head)}, fitted on {feature_count} features{split_clause}."
        )
        training_count = max(fit["training_images"] for fit in fits)
        yield from _describe_head_details(head, section.svm_description, training_count)
        if tuned:
            values = {
                key: dict.fromkeys(format_value(fit["tuned"][key]) for fit in fits) for key in tuned
            }
            selected_values = format_list(
                f"{key.replace('_', ' ')} = {' or '.join(values[key])}" for key in tuned
            )
            yield (
                f"A search for the {section.tuning_objective} on {validation_data} chose "
                f"{selected_values}."
            )
    yield section.calibration_template.format(validation_data=validation_data)
    if corrects_calibration:
        yield (
            "Where the trained weights were kept, that calibration was corrected on the validation "
            "images as needed, and any thresholds were set on them."
        )
    if recipe.threshold:
        yield f"The decision threshold was set there too, for {recipe.threshold.replace('=', ' ')}."


def _describe_head_details(
    head: Results, svm_description: str, training_count: int
) -> Iterator[str]:
    if head["name"] in ENSEMBLE_HEADS:
        yield "Its members' outputs were averaged with equal weights, and their options not tuned."
        head = to_mapping(head["base"])
    if head["name"] == "ridge" and training_count > MAX_GRAM_ROWS:
        yield f"In fits on more than {MAX_GRAM_ROWS:,} images, any tuning used a sample of them."
    if head["name"] in SVM_HEADS:
        yield svm_description
        if training_count > MAX_GRAM_ROWS:
            kernel = f"by Nyström's method on at most {MAX_LANDMARKS:,} cluster means"
            if head.get("kernel") == "linear":
                kernel = "on the features"
            yield (
                f"In fits on more than {MAX_GRAM_ROWS:,} images, it was approximated {kernel}, "
                "with a squared loss and L-BFGS, and any tuning used a sample of them."
            )


def _describe_fusion(recipe: Recipe, widths: Iterable[int]) -> str:
    blocks = to_list(recipe.features) + to_list(recipe.network)
    steps = ["standardised (any histograms after a square root)"]
    steps += [
        f"reduced within {get_display_name(block['name'])} by {describe_parts(block['select'])}"
        for block in blocks
        if block.get("select")
    ]
    if len(blocks) > 1:
        weights = [f"{block.get('fusion_weight', 1):g}" for block in blocks]
        weighted = f"total variances in the ratio {' : '.join(weights)}"
        equal = "equal total variance for each block"
        steps.append(f"joined with {weighted if len(set(weights)) > 1 else equal}")
    if recipe.select:
        steps.append(f"reduced by {describe_parts(to_list(recipe.select))}")
    counts = [f"{width:,}" for width in widths]
    if recipe.network:
        counts[-1] += " learnt"
    return f"The {' + '.join(counts)} features were {format_list(steps)}."
