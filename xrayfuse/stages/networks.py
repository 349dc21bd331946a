"""The network stage: trains the recipe's network on one split, or loads the stored result."""

import copy
import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from torch import nn

from xrayfuse.console import is_rank_zero, print_note
from xrayfuse.data.datamodule import CachedInputs, XrayDataModule
from xrayfuse.data.plan import Split
from xrayfuse.features.blocks import BlockAfterPrefix, FeatureBlock, build_seeded
from xrayfuse.features.extraction import fill_cache, get_cached_features
from xrayfuse.fusion.fusion import Block
from xrayfuse.io.cache import hash_values
from xrayfuse.io.cache_space import require_space
from xrayfuse.model.recipe import Recipe
from xrayfuse.networks.learner import Learner
from xrayfuse.networks.training import fit_learner
from xrayfuse.networks.weights import load_weights, save_weights
from xrayfuse.options import serialize_options
from xrayfuse.references import get_display_name
from xrayfuse.results.output import Workspace
from xrayfuse.results.writing import write_json
from xrayfuse.runtime.global_state import preserve_random_state
from xrayfuse.runtime.ranks import Ranks
from xrayfuse.stages.block_features import cache_features, load_features
from xrayfuse.stages.decode import DecodedData
from xrayfuse.stages.fitted_start import fit_start
from xrayfuse.stages.head_comparison import HeadLosses, compare_heads, is_tuned_better


@dataclass(frozen=True)
class TrainedNetwork:
    """A split's network. Its weights stay on disk until `load_block` is called.

    Attributes:
        embeddings: Its features of every image, on the first rank. None on the others.
        frozen_embeddings: Those of the initial weights, if it was trained from a fitted start.
        record: `BestWeightsCallback.build_record()`, plus the training time in `seconds`. After a
            fitted start, `head_losses` has the `HeadLosses`.
        training_seconds: The part of `seconds` that this job spent, which is 0 after a resume.
    """

    load_block: Callable[[], FeatureBlock]
    embeddings: Block | None
    frozen_embeddings: Block | None
    record: dict[str, Any]
    training_seconds: float
    files: "NetworkFiles"

    @property
    def output_layer(self) -> tuple[np.ndarray, np.ndarray]:
        """The weights (D, K) and biases (K,) that map the embedding to the task's scores."""
        arrays = load_file(self.files.output_layer)
        return arrays["weights"], arrays["biases"]


class NetworkFiles(NamedTuple):
    checkpoint: Path
    weights: Path
    output_layer: Path
    record: Path


def train_network(
    untrained: FeatureBlock,
    data: DecodedData,
    split: Split,
    workspace: Workspace,
    ranks: Ranks,
    keeps_in_memory: bool = False,
) -> TrainedNetwork:
    """Train or resume the network, and cache its embeddings. Runs on every rank."""
    recipe = data.pipeline.recipe
    files = locate_files(untrained, data, split, workspace)
    build = partial(build_block, untrained, recipe, split.seed)
    frozen = build() if recipe.starts_fitted else None
    if frozen:
        cache_features([frozen], data, [split], ranks)

    load_block, training_seconds = partial(_load_block, build, files.weights), 0.0
    if all(ranks.map(lambda *_: workspace.resume and files.record.exists())):
        block, record = load_block(), json.loads(files.record.read_text())
    else:
        block = build()
        record = fit_block(block, frozen, data, split, workspace, ranks, files)
        training_seconds = record["seconds"]
    cache_features([block], data, [split], ranks)

    if frozen and record["start"] and not record["is_start_kept"]:
        # The output layer underrates the trained features, so the refitted head decides.
        compare = partial(_compare_heads, frozen, block, data, split)
        record["head_losses"] = losses = _run_on_first_rank(compare, ranks)
        if not is_tuned_better(losses):
            record |= {"is_start_kept": True, "best_epoch": 0, "interpolation": 0.0}
    if frozen and record["is_start_kept"]:
        block, load_block = frozen, build
        print_note(
            "Training did not clearly improve on the frozen network, so its weights are kept."
        )
    embeddings = load_features(block, data, split) if is_rank_zero() else None
    frozen_embeddings = load_features(frozen, data, split) if frozen and is_rank_zero() else None
    if keeps_in_memory:
        load_block = partial(copy.copy, block)
    return TrainedNetwork(
        load_block, embeddings, frozen_embeddings, record, training_seconds, files
    )


def locate_files(
    untrained: FeatureBlock, data: DecodedData, split: Split, workspace: Workspace
) -> NetworkFiles:
    stem = workspace.progress_directory / f"network-{_hash_training(untrained, data, split)}"
    return NetworkFiles(*map(stem.with_suffix, (".ckpt", ".safetensors", ".output", ".json")))


def fit_block(
    block: FeatureBlock,
    frozen: FeatureBlock | None,
    data: DecodedData,
    split: Split,
    workspace: Workspace,
    ranks: Ranks,
    files: NetworkFiles,
) -> dict[str, Any]:
    """Train `block` in place, write `files`, and return the record."""
    recipe, output = data.pipeline.recipe, None
    datamodule = _build_datamodule(block, data, split, ranks)
    objective = datamodule.objective(recipe.training.balance)
    if frozen:
        output, datamodule.offsets = _run_on_first_rank(
            lambda: fit_start(_load_inputs(frozen, data, split), data, split, objective), ranks
        )
    with preserve_random_state():
        torch.manual_seed(split.seed)
        learner = Learner(block.module, objective, recipe.training, output)

    name = split.name if split.seed == recipe.seed else f"{split.name}-seed-{split.seed}"
    network_name = get_display_name(block.part["name"])
    print_note(f"Training {network_name} ({name}) on {len(split.train):,} images.")
    start_time, log_directory = time.perf_counter(), workspace.staging_directory / "logs" / name
    with ranks.guard_collectives():
        best_weights = fit_learner(
            learner, datamodule, recipe.trainer, log_directory, files.checkpoint, workspace.resume
        )
    record = best_weights.build_record() | {"seconds": time.perf_counter() - start_time}
    if ranks.count == 1 or is_rank_zero():
        save_weights(block.module, files.weights)
        if isinstance(layer := learner.output, nn.Linear):
            weights = (layer.weight.detach().numpy() * objective.scale).T.copy()
            biases = layer.bias.detach().numpy() * objective.scale + objective.offset
            save_file({"weights": weights, "biases": biases}, files.output_layer)
        write_json(record, files.record)
        files.checkpoint.unlink(missing_ok=True)
    return record


def _compare_heads(
    frozen: FeatureBlock, tuned: FeatureBlock, data: DecodedData, split: Split
) -> HeadLosses:
    frozen_inputs, tuned_inputs = (_load_inputs(block, data, split) for block in (frozen, tuned))
    return compare_heads(frozen_inputs, tuned_inputs, data, split)


def _load_inputs(network: FeatureBlock, data: DecodedData, split: Split) -> list[Block]:
    return [load_features(block, data, split) for block in (*data.pipeline.fixed_blocks, network)]


def _run_on_first_rank[Result](work: Callable[[], Result], ranks: Ranks) -> Result:
    return ranks.map(lambda rank, _: [] if rank else [work()])[0][0]


def build_block(untrained: FeatureBlock, recipe: Recipe, seed: int) -> FeatureBlock:
    if seed == recipe.seed:
        module = copy.deepcopy(untrained.module)
    else:
        module = build_seeded("network", untrained.part, seed)
    block_class = BlockAfterPrefix if recipe.caches_prefix else FeatureBlock
    return block_class(untrained.name, untrained.part, module, "network", recipe.precision)


def _load_block(build: Callable[[], FeatureBlock], weights_file: Path) -> FeatureBlock:
    block = build()
    load_weights(block.module, weights_file)
    return block


def _build_datamodule(
    block: FeatureBlock, data: DecodedData, split: Split, ranks: Ranks
) -> XrayDataModule:
    recipe, device, resized = data.pipeline.recipe, data.pipeline.device, data.resized[block.size]
    batch_size, workers = recipe.training.batch_size, recipe.training.workers
    arguments = (data.cohort, resized, split, recipe.augment, batch_size, workers, split.seed)
    if not (prefix := block.prefix):
        return XrayDataModule(*arguments)
    missing_count = len(prefix.open_store(resized, device).find_missing_indices(resized.keys))
    require_space(2 * prefix.width * missing_count, "the frozen backbone's maps")
    fill = partial(fill_cache, [prefix], data.resized)
    ranks.map(partial(fill, device))
    return CachedInputs(fill, partial(get_cached_features, prefix, resized), *arguments)


def _hash_training(untrained: FeatureBlock, data: DecodedData, split: Split) -> str:
    """Hash the initial weights, the training data and the options."""
    recipe, resized = data.pipeline.recipe, data.resized[untrained.size]
    arrays = (split.train, split.val, data.cohort.table["label"])
    options = [asdict(recipe.training), asdict(recipe.augment), serialize_options(recipe.trainer)]
    if recipe.starts_fitted:
        options.append(serialize_options({"features": recipe.features, "network": recipe.network}))
    return hash_values(
        untrained.open_store(resized, data.pipeline.device).name,
        resized.keys,
        [hash_values(array.tolist()) for array in arrays],
        [*options, split.seed],
    )
