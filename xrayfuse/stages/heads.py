"""The head stage: fits a model on each split, and predicts its test rows."""

import json
import time
from dataclasses import asdict, dataclass, replace
from statistics import median
from typing import Any, TypedDict, cast

import numpy as np

from xrayfuse.console import show_progress
from xrayfuse.data.plan import Plan, Split, make_inner_folds
from xrayfuse.evaluation.outliers import MAX_ROWS, OutlierDetector
from xrayfuse.fusion.covariates import CovariateEncoder
from xrayfuse.fusion.fit_cache import MAX_CACHE_BYTES, FitCache
from xrayfuse.fusion.fitting import FitResult, Fitter
from xrayfuse.fusion.fusion import Block
from xrayfuse.fusion.predictor import Predictor
from xrayfuse.heads.products import map_chunks
from xrayfuse.io.cache import ShardedArray, hash_source_files, hash_values
from xrayfuse.model.inference import predict_rows
from xrayfuse.model.model import Model, name_thresholds
from xrayfuse.model.recipe import to_list
from xrayfuse.model.saving import count_model_bytes
from xrayfuse.options import to_strict_json
from xrayfuse.results.output import Workspace
from xrayfuse.results.writing import write_json
from xrayfuse.stages.decode import DecodedData
from xrayfuse.stages.extract import Features
from xrayfuse.tasks.labels import LabelRules

TIMED_PREDICTION_COUNT = 3


class SplitRecord(TypedDict):
    """One split's results. They are stored as JSON, so that a resumed run skips the split.

    Attributes:
        fit: The split's entry under `fits` in `metrics.json`.
        predictions: The test rows' `outputs` and the `thresholds`, for "model" and, if it has
            covariates, for the ablations "image" and "covariates".
    """

    fit: dict[str, Any]
    predictions: dict[str, dict[str, Any]]
    unusual_reasons: list[str]


@dataclass
class FittedHeads:
    """The record of each scored split, and the final model if it was among those fitted."""

    records: dict[Split, SplitRecord]
    final_model: Model | None = None
    seconds: float = 0.0


def fit_heads(
    features: Features, plans: list[Plan], workspace: Workspace, cache: FitCache | None = None
) -> FittedHeads:
    """Fit and test each scored split. Models on the same features may share a `cache`."""
    # A model can take gigabytes, so the only one that is kept comes last.
    splits = [split for plan in reversed(plans) for split in plan.scored]
    heads, cache, prediction_seconds = FittedHeads({}), cache or FitCache(), 0.0
    with show_progress("Fitting heads", len(splits)) as advance:
        for split in splits:
            file = workspace.progress_directory / f"split-{_hash_fit(features, split)}.json"
            if workspace.resume and file.exists():
                heads.records[split] = json.loads(file.read_text())
            else:
                fitter, is_final = build_fitter(features, split, cache), split is plans[0].final
                seconds_saved = cache.seconds_saved
                model, seconds = fit_split(features, split, fitter, is_final)
                heads.seconds += seconds
                # All splits' models take about the same time, so only the first is timed.
                prediction_seconds = prediction_seconds or _time_prediction(
                    model, features.data, split
                )
                timings = {
                    # Work that the cache saved still counts towards this model's time.
                    "fit_seconds": seconds + cache.seconds_saved - seconds_saved,
                    "prediction_seconds": prediction_seconds,
                }
                heads.records[split] = _test_model(features, split, fitter, model, timings)
                write_json(heads.records[split], file)
                heads.final_model = model if is_final else None
                del model
            advance(1)
    return heads


def build_fitter(features: Features, split: Split, cache: FitCache | None = None) -> Fitter:
    return build_recipe_fitter(features.load_blocks(split), features.data, split, cache)


def build_recipe_fitter(
    blocks: list[Block], data: DecodedData, split: Split, cache: FitCache | None = None
) -> Fitter:
    cache = cache or FitCache()
    if data.covariates is not None and not cache.max_bytes:
        cache = FitCache(MAX_CACHE_BYTES)  # The ablations reuse the fused features.
    return Fitter(
        blocks,
        data.task,
        data.cohort.targets,
        to_list(data.pipeline.recipe.select),
        split.seed,
        cache,
        data.covariates,
        data.pipeline.device,
    )


def fit_split(
    features: Features, split: Split, fitter: Fitter | None = None, detects_shift: bool = True
) -> tuple[Model, float]:
    """Return a model fitted on the split's development rows, and the seconds that it took."""
    data, pipeline = features.data, features.data.pipeline
    fitter, start_time = fitter or build_fitter(features, split), time.perf_counter()
    predictor, thresholds = fit_predictor(features, split, fitter)
    detector = fitter.cache.get(
        (split, detects_shift), lambda: fit_outlier_detector(data, split, detects_shift)
    )
    seconds = time.perf_counter() - start_time
    network = [features.networks[split].load_block()] if pipeline.network else []
    blocks, rules = pipeline.fixed_blocks + network, collect_label_rules(data)
    model = Model(data.task, pipeline.preprocessor, blocks, predictor, detector, thresholds, rules)
    return model, seconds


def fit_predictor(features: Features, split: Split, fitter: Fitter) -> tuple[Predictor, np.ndarray]:
    """Return the predictor and its thresholds."""
    cohort, recipe = features.data.cohort, features.data.pipeline.recipe
    network = features.networks.get(split)

    def fit_with_inner_folds(fitter: Fitter) -> FitResult:
        folds = fitter.cache.get(("folds", split), lambda: make_inner_folds(cohort, split))
        return fitter.fit(recipe.head, split.development, folds)

    if network and recipe.is_network_alone:
        result = fitter.calibrate_output_layer(*network.output_layer, split.val)
    elif network and features.has_trained_weights(split):
        # A network overfits its training rows, so only its few validation rows score it honestly.
        # Inner folds are honest for the frozen weights, and choose the options more reliably.
        reference = None
        if frozen := network.frozen_embeddings:
            blocks = [frozen if block is network.embeddings else block for block in fitter.blocks]
            reference = fit_with_inner_folds(replace(fitter, blocks=blocks)).predictor
        result = replace(fitter, reference=reference).fit(
            recipe.head, split.development, [split.val]
        )
    else:
        result = fit_with_inner_folds(fitter)
    targets = cohort.targets[result.held_out_rows]
    return result.predictor, fitter.task.decisions.fit_thresholds(result.held_out_outputs, targets)


def fit_outlier_detector(
    data: DecodedData, split: Split, detects_shift: bool = True
) -> OutlierDetector:
    cohort, rows = data.cohort, np.random.default_rng(0).permutation(split.development)[:MAX_ROWS]
    thumbnails = cohort.images.thumbnails[rows]
    return OutlierDetector.fit(thumbnails, cohort.groups[rows], cohort.views[rows], detects_shift)


def collect_label_rules(data: DecodedData) -> dict[str, Any]:
    """Return the rules that `evaluate` reapplies. Those of one among several sources are not."""
    manifest, recipe = data.cohort.manifest, data.pipeline.recipe
    has_one_source = len(recipe.sources) < 2
    options = asdict(manifest.sources[0].data if has_one_source else recipe.data)
    rules = {name: options[name] for name in LabelRules._fields}
    if has_one_source and manifest.positive:
        rules["positive"] = manifest.positive
    return rules | {"frontal_only": all(source.data.frontal_only for source in manifest.sources)}


def _hash_fit(features: Features, split: Split) -> str:
    data, network = features.data, features.networks.get(split)
    embeddings = network and network.embeddings
    arrays = (split.train, split.val, split.test, data.cohort.table["label"])
    stores = [
        block.open_store(data.resized[block.size], data.pipeline.device)
        for block in data.pipeline.fixed_blocks
    ]
    return hash_values(
        [[store.name for store in stores], embeddings and embeddings.key],
        [resized.keys for resized in data.resized.values()],
        [array.tolist() for array in arrays],
        [split.seed, None if data.covariates is None else data.covariates.to_numpy().tolist()],
        replace(data.pipeline.recipe, by=[], metrics=[]).as_dict(),
        hash_source_files("stages/heads.py", "heads/*.py", "fusion/*.py", "tasks/*.py"),
    )


def _test_model(
    features: Features, split: Split, fitter: Fitter, model: Model, timings: dict[str, float]
) -> SplitRecord:
    data, network = features.data, features.networks.get(split)
    fit = {
        "features": {block.name: block.width for block in model.blocks},
        "features_used": model.predictor.width,
        "tuned": to_strict_json(model.predictor.tuned),
        "thresholds": model.named_thresholds,
        "training_images": len(split.development),
        "holds_out_validation": features.has_trained_weights(split)
        and model.task.decisions.needs_score_quantiles,
        "network": network and network.record,
        "extraction_seconds": sum(
            cast(ShardedArray, block.values).seconds for block in fitter.blocks
        ),
        **timings,
        "model_bytes": count_model_bytes(model),
    }
    model.predictor.to(data.pipeline.device)
    predictions = {"model": predict_test(data, split, fitter, model.predictor, model.thresholds)}
    for name, ablation in _build_ablations(split, fitter).items():
        fitted = fit_predictor(features, split, ablation)
        predictions[name] = predict_test(data, split, ablation, *fitted)

    def detect_outliers(rows: np.ndarray) -> np.ndarray:
        detector = cast(OutlierDetector, model.outlier_detector)
        return detector.detect_from_views(
            data.cohort.images.thumbnails[rows], data.cohort.views[rows]
        )

    reasons = fitter.cache.get(
        ("outliers", split), lambda: map_chunks(detect_outliers, split.test).tolist()
    )
    return SplitRecord(fit=fit, predictions=predictions, unusual_reasons=reasons)


def _build_ablations(split: Split, fitter: Fitter) -> dict[str, Fitter]:
    """With covariates, return a fitter for the images alone and one for the covariates alone."""
    if (table := fitter.covariates) is None:
        return {}
    block = Block(
        "covariates", CovariateEncoder.fit(table.iloc[split.development]).transform(table)
    )
    return {
        "image": replace(fitter, covariates=None),
        "covariates": Fitter([block], fitter.task, fitter.targets, seed=split.seed),
    }


def predict_test(
    data: DecodedData, split: Split, fitter: Fitter, predictor: Predictor, thresholds: np.ndarray
) -> dict[str, Any]:
    def compute_outputs(rows: np.ndarray) -> np.ndarray:
        blocks = [block.values[rows] for block in fitter.blocks]
        if predictor.covariates and data.covariates is not None:
            blocks.append(predictor.covariates.transform(data.covariates.iloc[rows]))
        return predictor.compute_outputs(blocks)

    return {
        "outputs": map_chunks(compute_outputs, split.test).tolist(),
        "thresholds": name_thresholds(fitter.task, thresholds),
    }


def _time_prediction(model: Model, data: DecodedData, split: Split) -> float:
    """Return the median seconds from one file to its prediction."""
    seconds = []
    for row in split.test[:TIMED_PREDICTION_COUNT]:
        start_time = time.perf_counter()
        predict_rows(model, data.cohort.table.iloc[[row]], data.pipeline.device)
        seconds.append(time.perf_counter() - start_time)
    return median(seconds)
