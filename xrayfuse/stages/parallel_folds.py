"""`training.parallel_folds`: each rank trains whole networks alone, instead of all under DDP."""

import gc
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from pytorch_lightning.utilities import rank_zero_only

from xrayfuse.console import is_rank_zero, print_note
from xrayfuse.data.plan import Split
from xrayfuse.errors import XrayfuseError
from xrayfuse.features.blocks import FeatureBlock
from xrayfuse.networks.options import has_callback
from xrayfuse.results.output import Workspace
from xrayfuse.runtime.ranks import Ranks
from xrayfuse.stages.block_features import cache_features
from xrayfuse.stages.decode import DecodedData
from xrayfuse.stages.networks import build_block, fit_block, locate_files

UNSHARED_OUTPUT = "training.parallel_folds needs --out on a disk that all nodes share"


def train_folds_in_parallel(
    untrained: FeatureBlock,
    data: DecodedData,
    splits: list[Split],
    workspace: Workspace,
    ranks: Ranks,
) -> float:
    """Store each split's network in `workspace`, and return the seconds that this took."""
    recipe = data.pipeline.recipe
    if not all(ranks.map(lambda *_: workspace.progress_directory.is_dir())):
        raise XrayfuseError(UNSHARED_OUTPUT)
    files = {split: locate_files(untrained, data, split, workspace) for split in splits}

    def list_pending_indices(*_: int) -> list[int]:
        # A listing, since a network disk may have cached that a file is missing.
        stored = set(workspace.progress_directory.iterdir())
        return [index for index, split in enumerate(splits) if files[split].record not in stored]

    pending = [splits[index] for index in ranks.map(list_pending_indices)[0]]
    if recipe.starts_fitted:
        for split in pending:
            cache_features([build_block(untrained, recipe, split.seed)], data, [split], ranks)

    local_recipe = replace(recipe, trainer=_get_local_options(recipe.trainer, data.pipeline.device))
    local_data = replace(data, pipeline=replace(data.pipeline, recipe=local_recipe))

    def train_share(rank: int, rank_count: int) -> None:
        for split in pending[rank::rank_count]:
            block = build_block(untrained, recipe, split.seed)
            frozen = build_block(untrained, recipe, split.seed) if recipe.starts_fitted else None
            with _enable_loggers():
                fit_block(block, frozen, local_data, split, workspace, Ranks(), files[split])
            gc.collect()  # A Trainer and its module form a reference cycle.

    if pending:
        print_note(
            f"Dividing {len(pending)} of {len(splits)} networks among {ranks.count} ranks. Only "
            "the first rank prints its progress."
        )
    start_time = time.perf_counter()
    ranks.map(train_share)
    if any(ranks.map(list_pending_indices)):
        raise XrayfuseError(UNSHARED_OUTPUT)
    return time.perf_counter() - start_time


def _get_local_options(options: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Return the Trainer `options` for this rank's `device` alone."""
    local = {name: options[name] for name in options if name not in ("num_nodes", "strategy")}
    local["devices"] = [device.index] if device.type == "cuda" else 1
    has_custom_bar = any(has_callback(options, f"{kind}ProgressBar") for kind in ("TQDM", "Rich"))
    return local if is_rank_zero() or has_custom_bar else local | {"enable_progress_bar": False}


@contextmanager
def _enable_loggers() -> Iterator[None]:
    """Lightning's loggers write on rank 0 only, which each rank is in its own Trainer."""
    rank, rank_zero_only.rank = rank_zero_only.rank, 0  # type: ignore[attr-defined]
    try:
        yield
    finally:
        rank_zero_only.rank = rank  # type: ignore[attr-defined]
