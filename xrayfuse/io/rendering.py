"""Decode files in batches, and preprocess them."""

from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from joblib import cpu_count
from torch import Tensor

from xrayfuse.errors import UnreadableImageError
from xrayfuse.io.decoding import decode_files
from xrayfuse.io.metadata import METADATA_DTYPE
from xrayfuse.io.metadata import hash_patient_id as hash_patient_id
from xrayfuse.io.preprocessing import THUMBNAIL_SIZE as THUMBNAIL_SIZE
from xrayfuse.io.preprocessing import WHITE as WHITE
from xrayfuse.io.preprocessing import Preprocessing, compute_levels
from xrayfuse.runtime.precision import use_full_precision

BATCH_SIZE, DEVICE_BATCH_SIZE = 64, 256
BATCH_PIXELS_PER_CORE = 2**23  # Bounds the memory of a batch of full-size images.


class DecodedBatch(NamedTuple):
    """Readable files: their indices in `paths`, metadata records, raw (H, W) values and masks."""

    indices: list[int]
    metadata: np.ndarray
    images: list[Tensor]
    masks: list[Tensor | None]


@dataclass
class Batch:
    """A `Preprocessed` on the host, with images as uint16 (B, S, S) and warnings as bytes.

    `boxes` are in the files' own pixels.
    """

    indices: list[int]
    metadata: np.ndarray
    thumbnails: np.ndarray
    warnings: np.ndarray
    resized: dict[int, np.ndarray]
    boxes: np.ndarray


def decode_batches(
    paths: Sequence[str],
    preprocessing: Preprocessing,
    failures: dict[int, UnreadableImageError],
    min_side: int | None = None,
) -> Generator[DecodedBatch]:
    """Decode each file once, one batch ahead. Unreadable files are added to `failures`.

    Args:
        min_side: Passed to `reduce_image`. By default, images keep their full size.
    """
    batch_size = BATCH_SIZE if preprocessing.device.type == "cpu" else DEVICE_BATCH_SIZE
    max_pixels, pixel_count, rows = BATCH_PIXELS_PER_CORE * cpu_count(), 0, []
    with closing(decode_files(paths, min_side, batch_size, max_pixels)) as results:
        for index, result in enumerate(results):
            try:
                if isinstance(result, UnreadableImageError):
                    raise result
                mask = preprocessing.read_mask(paths[index])
                rows.append((index, result.metadata, torch.from_numpy(result.values), mask))
                pixel_count += result.values.size
            except UnreadableImageError as failure:
                failures[index] = failure.with_traceback(None)
            is_full = len(rows) == batch_size or pixel_count >= max_pixels
            if rows and (is_full or index == len(paths) - 1):
                indices, metadata, images, masks = map(list, zip(*rows, strict=True))
                pixel_count, rows = 0, []
                yield DecodedBatch(indices, np.array(metadata, METADATA_DTYPE), images, masks)


def render_batch(
    decoded: DecodedBatch,
    sizes: Collection[int],
    preprocessing: Preprocessing,
    inplace: bool = False,
) -> Batch:
    with torch.no_grad(), use_full_precision(preprocessing.device):
        output = preprocessing(decoded.images, sizes, decoded.masks, inplace)
    factors = decoded.metadata["height"] // [len(image) for image in decoded.images]
    return Batch(
        decoded.indices,
        decoded.metadata,
        _to_levels(output.thumbnails),
        preprocessing.describe_warnings(output.warnings.cpu().numpy()).astype("S80"),
        {size: _to_levels(images) for size, images in output.resized.items()},
        output.boxes.cpu().numpy() * factors[:, None],
    )


def render_batches(
    paths: Sequence[str],
    sizes: Collection[int],
    preprocessing: Preprocessing,
    failures: dict[int, UnreadableImageError],
) -> Iterator[Batch]:
    """Decode and preprocess `paths`. Unreadable files are added to `failures`."""
    for decoded in decode_batches(
        paths,
        preprocessing,
        failures,
        preprocessing.get_min_side(sizes),
    ):
        yield render_batch(decoded, sizes, preprocessing, inplace=True)


def render_one(path: str, sizes: Collection[int], preprocessing: Preprocessing) -> Batch:
    """Return a batch of one file, or raise `UnreadableImageError`."""
    failures: dict[int, UnreadableImageError] = {}
    batches = list(render_batches([path], sizes, preprocessing, failures))
    if failures:
        raise failures[0]
    return batches[0]


def quantize_to_uint16(images: np.ndarray | Tensor) -> np.ndarray:
    """Convert values in [0, 1] to uint16 on the host."""
    tensor = images if isinstance(images, Tensor) else torch.from_numpy(images.copy())
    return compute_levels(tensor).cpu().numpy().astype(np.uint16)


def _to_levels(images: Tensor) -> np.ndarray:
    """Convert (B, 1, S, S) that are already rounded to 16 bits to uint16 (B, S, S) on the host."""
    levels = images[:, 0].mul(WHITE).add_(0.5)
    if levels.is_cuda:  # Halves the bytes to copy.
        return levels.to(torch.uint16).cpu().numpy()
    return levels.cpu().numpy().astype(np.uint16)


def to_unit_range(resized: np.ndarray) -> np.ndarray:
    """Convert uint16 images (B, H, W) to float32 (B, 1, H, W) in [0, 1]."""
    images = resized[:, None]
    return np.divide(images, WHITE, dtype=np.float32)
