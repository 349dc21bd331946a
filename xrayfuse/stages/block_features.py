"""Caches the features of blocks on all ranks, and loads them as the fusion's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from heapq import nsmallest

import numpy as np
import torch

from xrayfuse.data.plan import Split
from xrayfuse.data.scanners import get_scanner_copies
from xrayfuse.features.blocks import FeatureBlock
from xrayfuse.features.extraction import fill_cache, get_cached_features
from xrayfuse.fusion.fusion import Block
from xrayfuse.io.cache import ShardedArray
from xrayfuse.io.cache_space import require_space
from xrayfuse.runtime.ranks import Ranks
from xrayfuse.stages.decode import DecodedData


def extract_blocks(
    blocks: Sequence[FeatureBlock],
    resized: Mapping[int, ShardedArray],
    device: torch.device,
    ranks: Ranks,
) -> None:
    """Compute the features that the cache lacks, with each rank taking a share of the images."""
    byte_count = 0
    for block in blocks:
        images = resized[block.size]
        byte_count += (
            4
            * block.width
            * len(block.open_store(images, device).find_missing_indices(images.keys))
        )
    require_space(byte_count, "the features")
    ranks.map(partial(fill_cache, blocks, resized, device))


def cache_features(
    blocks: Sequence[FeatureBlock], data: DecodedData, splits: list[Split], ranks: Ranks
) -> None:
    """Cache the features of all images, and of the scanner copies that `splits` use."""
    device, copies = data.pipeline.device, {}
    extract_blocks(blocks, data.resized, device, ranks)
    blocks = [block for block in blocks if _uses_scanner_copies(block, data)]
    for size in sorted({block.size for block in blocks}):
        resized = data.resized[size]
        rows = np.concatenate([_choose_copied_rows(data, resized, split) for split in splits])
        copies[size] = get_scanner_copies(resized, np.unique(rows), device)
    if blocks:
        extract_blocks(blocks, copies, device, ranks)


def load_features(block: FeatureBlock, data: DecodedData, split: Split) -> Block:
    resized, device = data.resized[block.size], data.pipeline.device
    values = get_cached_features(block, resized, device)
    selectors, weight = block.part.get("select", []), block.part.get("fusion_weight", 1)
    features = Block(values.store.name, values, block.extractor.is_histogram, selectors, weight)
    if not _uses_scanner_copies(block, data):
        return features
    rows = _choose_copied_rows(data, resized, split)
    copies = get_cached_features(block, get_scanner_copies(resized, rows, device), device)
    return replace(features, copied=rows, copies=copies)


def _uses_scanner_copies(block: FeatureBlock, data: DecodedData) -> bool:
    recipe = data.pipeline.recipe
    return bool(recipe.augment.scanner_copies) and (block.kind == "feature" or recipe.starts_fitted)


def _choose_copied_rows(data: DecodedData, resized: ShardedArray, split: Split) -> np.ndarray:
    """Choose by content hash, which is random and yet mostly the same in every fold."""
    count = data.pipeline.recipe.augment.scanner_copies
    return np.array(nsmallest(count, split.development, key=resized.keys.__getitem__))
