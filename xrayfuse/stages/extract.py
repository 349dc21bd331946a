"""The extract stage: fills the cache with every block's features, on all ranks."""

import gc
import time
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from xrayfuse.data.plan import Split
from xrayfuse.fusion.fusion import Block
from xrayfuse.model.recipe import to_list
from xrayfuse.results.output import Workspace
from xrayfuse.runtime.ranks import Ranks
from xrayfuse.stages.block_features import cache_features, load_features
from xrayfuse.stages.checks import require_unseen_test_rows
from xrayfuse.stages.decode import DecodedData

if TYPE_CHECKING:
    from xrayfuse.stages.networks import TrainedNetwork


@dataclass(frozen=True)
class Features:
    """The cached features of `data`, and each split's network. Only the first rank reads them."""

    data: DecodedData
    networks: "dict[Split, TrainedNetwork]"
    seconds: dict[str, float]

    def load_blocks(self, split: Split) -> list[Block]:
        """Return the fusion's inputs for `split`. A network's embedding comes last."""
        data, network = self.data, self.networks.get(split)
        blocks = [load_features(block, data, split) for block in data.pipeline.fixed_blocks]
        return blocks + ([network.embeddings] if network and network.embeddings else [])

    def has_trained_weights(self, split: Split) -> bool:
        """Whether any feature of `split` depends on the labels of its training rows."""
        return split in self.networks and not self.networks[split].record["is_start_kept"]


def compute_features(
    data: DecodedData, splits: list[Split], workspace: Workspace, ranks: Ranks
) -> Features:
    """Cache the fixed features, then train a network for each split and cache its embeddings."""
    pipeline, start_time, networks = data.pipeline, time.perf_counter(), {}
    require_unseen_test_rows(data, np.concatenate([split.test for split in splits]))
    if pipeline.network:  # Refuses an option that the task lacks, before the long extraction.
        options = pipeline.recipe.training
        objective = data.task.build_objective(data.cohort.targets, options.balance)
        objective.with_options(options.label_smoothing, options.asymmetric_loss)
    cache_features(pipeline.fixed_blocks, data, splits, ranks)
    training_seconds = 0.0
    if pipeline.network and pipeline.recipe.training.parallel_folds:
        from xrayfuse.stages.parallel_folds import train_folds_in_parallel

        training_seconds = train_folds_in_parallel(pipeline.network, data, splits, workspace, ranks)
        workspace = replace(workspace, resume=True)  # So that the networks are loaded below.
    for untrained, split in product(to_list(pipeline.network), splits):
        from xrayfuse.stages.networks import train_network  # Lightning is slow to import.

        networks[split] = train_network(untrained, data, split, workspace, ranks, len(splits) == 1)
        if len(splits) > 1:
            gc.collect()  # A Trainer and its module form a reference cycle.
    training_seconds += sum(network.training_seconds for network in networks.values())
    extraction_seconds = time.perf_counter() - start_time - training_seconds
    seconds = {"decode": data.seconds, "train": training_seconds, "extract": extraction_seconds}
    return Features(data, networks, seconds)
