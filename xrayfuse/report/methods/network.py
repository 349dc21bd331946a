"""Methods sentences about network training and augmentation."""

from collections.abc import Iterator, Sequence

from xrayfuse.data.plan import VALIDATION_FRACTION
from xrayfuse.features.view_average import CROP_MARGIN
from xrayfuse.model.recipe import Recipe
from xrayfuse.networks.options import TrainingOptions, has_callback
from xrayfuse.registry import to_mapping
from xrayfuse.report.formatting import format_count, format_list
from xrayfuse.report.methods.parts import Results, describe_part, describe_parts, format_range
from xrayfuse.report.sections import make_section

MONITOR_CRITERIA = {
    "val_loss": "lowest validation loss",
    "val_mae": "lowest validation mean absolute error",
    "val_accuracy": "highest validation accuracy",
    "val_balanced_accuracy": "highest validation balanced accuracy",
    "val_auroc": "highest validation AUROC",
}
WEIGHT_AVERAGING = {
    "EMAWeightAveraging": "An exponential moving average of the weights was validated and saved.",
    "WeightAveraging": "A running average of the weights was validated and saved.",
    "StochasticWeightAveraging": "The stochastic weight average of the last epochs was saved.",
}
ASYMMETRIC_LOSS = "the asymmetric loss (focusing 4 for negatives and 1 for positives, margin 0.05)"
TECHNIQUES = {
    "layer_decay": "a layer-wise learning-rate decay of {:g}",
    "drop_path": "drop path of up to {:g}",
    "patch_dropout": "patch dropout of {:g}",
    "lora_rank": "low-rank adapters (LoRA) of rank {} (merged afterwards)",
    "label_smoothing": "label smoothing of {:g}",
    "mixup": "mixup (alpha {:g})",
    "ema_decay": "an exponential moving average of the weights (decay {:g})",
    "gradient_checkpointing": "gradient checkpointing",
    "compile": "torch.compile",
}


def describe_network(recipe: Recipe, metrics: Results, records: Sequence[Results]) -> Iterator[str]:
    options, data, section = recipe.training, metrics["data"], make_section(metrics)
    loss = section.balanced_loss if options.balance else section.loss
    if options.asymmetric_loss:
        loss = loss.replace("binary cross-entropy", ASYMMETRIC_LOSS)
    network = to_mapping(recipe.network or {})
    warmup = f"warm-up for {100 * options.warmup:g}% of the steps and " if options.warmup else ""
    yield (
        f"We trained {describe_part(network)} with AdamW "
        f"(learning rate {options.learning_rate:g}, "
        f"{f'{warmup}cosine decay' if options.schedule == 'cosine' else 'constant'}, weight "
        f"decay {options.weight_decay:g}, {options.batch_size} images per batch and device) on "
        f"{loss}, with {_describe_augmentation(recipe)}."
    )
    if options.start == "fitted":
        yield (
            "It started from a ridge head, fitted to its frozen features"
            f"{' and the fixed features' if recipe.features else ''} on the training images."
        )
    is_backbone = network.get("model") == network["name"]
    epoch_counts = [len(record["history"]) for record in records]
    if is_backbone and max(epoch_counts) <= options.freeze_epochs:
        yield "Its backbone was frozen in every epoch."
    elif is_backbone:
        if frozen_count := options.freeze_epochs:
            yield f"Its backbone was frozen for the first {format_count(frozen_count, 'epoch')}."
        if options.backbone_rate != 1:
            yield f"Its backbone learnt at {options.backbone_rate:g} times that rate."
    yield from _describe_techniques(options)
    site_clause = (
        f", or one whole {data['fold_column']} where it could be spared,"
        if data["fold_column"]
        else ""
    )
    validation = (
        f"about {VALIDATION_FRACTION:.0%} of each fold's training images{site_clause}"
        if data["scoring"] == "folds"
        else f"{data['split']['val']:,} of the training images"
    )
    yield f"For validation, {validation} were set aside."
    yield f"Epochs run: {format_range(epoch_counts)}."
    if averaging := records[0].get("averaging"):
        yield WEIGHT_AVERAGING.get(averaging, f"The weights were averaged by {averaging}.")
    start_count = sum(record.get("is_start_kept", False) for record in records)
    best_epochs = [record["best_epoch"] for record in records]
    if sum(map(bool, best_epochs)) + start_count == len(records):
        has_custom_callback = has_callback(recipe.trainer, "EarlyStopping")
        rule = (
            "early stopping by the given callback"
            if has_custom_callback
            else f"patience {options.patience}"
        )
        monitor = records[0].get("monitor", "val_loss")
        criterion = MONITOR_CRITERIA.get(monitor, f"best {monitor}")
        epochs = format_range(best_epochs)
        yield f"The weights with the {criterion} were kept (epoch {epochs}; {rule})."
    if records[0].get("start"):
        yield (
            "The frozen weights, as epoch 0, were kept instead in "
            f"{start_count} of {format_count(len(records), 'fit')}."
        )
    if options.interpolation:
        fractions = sorted({record["interpolation"] for record in records})
        yield (
            "Validation then chose among those weights and their weighted means with the initial "
            f"weights, in which they had a share of {_format_numbers(options.interpolation)} "
            f"(chosen: {_format_numbers(fractions)})."
        )
    yield from _describe_inference(recipe, records)


def _describe_inference(recipe: Recipe, records: Sequence[Results]) -> Iterator[str]:
    if any("head_losses" in record for record in records):
        yield (
            "Trained weights were kept only if the refitted head validated better on them than on "
            "the frozen ones, by more than one bootstrap standard error."
        )
    if (view_count := to_mapping(recipe.network or {}).get("test_time_views", 1)) > 1:
        yield (
            f"After training, the embedding was averaged over {view_count} views of each image: "
            f"itself and fixed crops of {1 - CROP_MARGIN:.0%} of its side."
        )
    if recipe.training.ensemble:
        yield (
            f"The saved model averages the logits of the {len(records)} folds' models, and was "
            "calibrated on their held-out predictions. The scores are those of single members."
        )


def _format_numbers(numbers: Sequence[float]) -> str:
    return format_list([f"{number:g}" for number in numbers])


def _describe_techniques(options: TrainingOptions) -> Iterator[str]:
    values = vars(options) | {"layer_decay": options.layer_decay != 1 and options.layer_decay}
    if used := [text.format(values[name]) for name, text in TECHNIQUES.items() if values[name]]:
        yield f"Training used {format_list(used)}."
    if count := options.frozen_blocks:
        yield f"The stem and the first {format_count(count, 'block')} stayed frozen."
    if options.parallel_folds:
        yield "Each network was trained on a single device."
    if options.frozen_batch_norm:
        yield "Any batch normalisation kept its initial statistics."


def _describe_augmentation(recipe: Recipe) -> str:
    options = recipe.augment
    if not recipe.augments_images:
        return "no augmentation of the images"
    steps = []
    if options.tenfold:
        steps += ["ten fixed versions of each image (itself, six rotations, two noises and a zoom)"]
    if options.albumentations:
        steps += [f"augmentation by {describe_parts(options.albumentations)}"]
    scanner = f"simulated scanners in {100 * options.scanner:g}% of the images"
    scanner_steps = [scanner] if options.scanner else []
    if steps:
        return format_list(steps + scanner_steps)
    limits = {name: getattr(options, name) for name in ("shift", "zoom", "brightness", "contrast")}
    changes = [f"rotation ±{options.rotation:g}°"] if options.rotation else []
    changes += [f"{name} ±{100 * limit:g}%" for name, limit in limits.items() if limit]
    changes += ["mirroring"] if options.flip else []
    steps = [f"random {format_list(changes)}"] if changes else []
    return ", and ".join(steps + scanner_steps) or "no augmentation"
