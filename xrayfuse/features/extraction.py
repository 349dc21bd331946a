"""Runs feature blocks over batches of images, and caches the results."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing

import numpy as np
import torch

from xrayfuse.console import show_progress
from xrayfuse.features.blocks import FeatureBlock
from xrayfuse.io.cache import ShardedArray
from xrayfuse.runtime.batches import choose_batch_size, run_batches


def extract_features[Tag](
    blocks: Sequence[FeatureBlock],
    batches: Iterable[tuple[Tag, Mapping[int, np.ndarray]]],
    image_count: int,
    device: torch.device,
) -> Iterator[tuple[Tag, list[np.ndarray]]]:
    """Yield each batch's tag, and each block's features. The batches hold `image_count` images."""
    sizes = sorted({block.size for block in blocks})
    steps = [
        (block.build_extract_function(device, image_count), sizes.index(block.size))
        for block in blocks
    ]
    inputs = ((tag, [by_size[size] for size in sizes]) for tag, by_size in batches)
    results = run_batches(
        lambda batch: [step(batch[index]) for step, index in steps], inputs, device
    )
    with closing(results):
        for tag, features in results:
            yield tag, list(map(FeatureBlock.require_finite, blocks, features))


def fill_cache(
    blocks: Sequence[FeatureBlock],
    resized: Mapping[int, ShardedArray],
    device: torch.device,
    rank: int = 0,
    rank_count: int = 1,
) -> None:
    """Compute this rank's share of the features that the cache lacks."""
    groups, jobs = defaultdict(list), {}
    for block in blocks:
        images = resized[block.size]
        missing_rows = block.open_store(images, device).find_missing_indices(images.keys)
        # By position, not by what is missing: another rank may have written its share already.
        missing_rows = missing_rows[missing_rows % rank_count == rank]
        if len(missing_rows):
            inputs = get_cached_features(block.prefix, images, device) if block.prefix else images
            # On a GPU, blocks share one transfer of the images. On a CPU, each is timed alone.
            separate_block = block if device.type == "cpu" else None
            key = inputs.store.name, missing_rows.tobytes(), separate_block
            groups[key].append(block)
            jobs[key] = (images, inputs, missing_rows)
    for key, group in groups.items():
        _fill_stores(group, *jobs[key], device)


def get_cached_features(
    block: FeatureBlock, resized: ShardedArray, device: torch.device
) -> ShardedArray:
    """Return the features of all images in `resized`, computing those that the cache lacks."""
    store = block.open_store(resized, device)
    fill_cache([block], {block.size: resized}, device)
    return store.get_rows(resized.keys)


def _fill_stores(
    blocks: list[FeatureBlock],
    resized: ShardedArray,
    inputs: ShardedArray,
    missing_rows: np.ndarray,
    device: torch.device,
) -> None:
    size = blocks[0].size
    batch_size = choose_batch_size(size, device)
    batches = (
        (rows, {size: inputs[rows]})
        for rows in np.split(missing_rows, range(batch_size, len(missing_rows), batch_size))
    )
    with ExitStack() as stack:
        names = ", ".join(dict.fromkeys(block.name for block in blocks))
        advance = stack.enter_context(show_progress(f"Features: {names}", len(missing_rows)))
        stores = [block.open_store(resized, device) for block in blocks]
        writers = [stack.enter_context(store.open_writer(1 / len(stores))) for store in stores]
        for rows, features in extract_features(blocks, batches, len(missing_rows), device):
            keys = [resized.keys[row] for row in rows]
            for write, values in zip(writers, features, strict=True):
                write(keys, values)
            advance(len(rows))
    for block in blocks:
        block.extractor.cpu()
