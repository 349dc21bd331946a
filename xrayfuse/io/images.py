"""A list of image files, decoded once into the cache."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np

from xrayfuse import __version__
from xrayfuse.console import print_note, show_progress
from xrayfuse.errors import UnreadableImageError, XrayfuseError
from xrayfuse.io.cache import ShardedArray, Store, hash_file
from xrayfuse.io.cache_space import require_space
from xrayfuse.io.decoding import get_thread_count
from xrayfuse.io.file_keys import get_file_keys
from xrayfuse.io.metadata import hash_all_pixels
from xrayfuse.io.preprocessing import THUMBNAIL_SIZE, Preprocessing
from xrayfuse.io.readers import read_scan
from xrayfuse.io.rendering import DecodedBatch, decode_batches, render_batch
from xrayfuse.io.scan import InMemoryImage
from xrayfuse.matching import format_truncated_list

# Increase it when a change to decoding or preprocessing alters any image or metadata field.
PIXEL_VERSION = 2
DEVICE_TYPES = ("cpu", "cuda", "mps")


class UnreadableImagesError(XrayfuseError):
    def __init__(self, failures: Mapping[int, UnreadableImageError]) -> None:
        super().__init__(
            f"{summarize_failures(failures.values())}. Pass --skip_unreadable to leave them out"
        )
        self.failures = failures


class Images:
    """Files are keyed by content, so a moved file is found and a changed one is decoded again."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = list(paths)
        self.keys = get_file_keys(self.paths)
        self._metadata = _open_store("facts")

    @cached_property
    def metadata(self) -> np.ndarray:
        """A `metadata.METADATA_DTYPE` record for each image."""
        if len(self._metadata.find_missing_indices(self.keys)):
            self.decode()
        return self._metadata.get_rows(self.keys)[:]

    @cached_property
    def thumbnails(self) -> ShardedArray:
        """Always with the default contrast. Devices may round differently, so each has a store."""
        for device_type in DEVICE_TYPES:
            store = _open_store("thumbnails", device_type)
            if not len(store.find_missing_indices(self.keys)):
                return store.get_rows(self.keys)
        self.decode()
        return _open_store("thumbnails", "cpu").get_rows(self.keys)

    @cached_property
    def full_pixel_hashes(self) -> np.ndarray:
        """The hashes by which runs of formats 1 to 3 recognise their training images."""
        return self._hash_images("pixels", lambda path: hash_all_pixels(read_scan(path).values))

    @cached_property
    def file_digests(self) -> np.ndarray:
        """The hashes by which checkpoints of 0.3.0 recognise their training images."""
        return self._hash_images(
            "files", lambda path: "" if isinstance(path, InMemoryImage) else hash_file(path)
        )

    def _hash_images(self, kind: str, hash_path: Callable[[str], str]) -> np.ndarray:
        def hash_rows(rows: np.ndarray) -> np.ndarray:
            with ThreadPoolExecutor(get_thread_count()) as pool:
                return np.array(list(pool.map(hash_path, [self.paths[row] for row in rows])), "S32")

        store = _open_store("sha256", kind)
        return store.get_or_compute(self.keys, hash_rows, 1024)[:].astype(str)

    def load_resized(
        self, sizes: Collection[int], preprocessing: Preprocessing | None = None
    ) -> dict[int, ShardedArray]:
        """Return every image at each of `sizes`, and print the preprocessing's warnings."""
        keys, stores, warnings = self.decode(sizes, preprocessing)
        texts = warnings.get_rows(keys)[:]
        rows = np.flatnonzero(texts != b"")
        report_warnings([self.paths[row] for row in rows], texts[rows].astype(str))
        return {size: store.get_rows(keys) for size, store in stores.items()}

    def decode(
        self,
        sizes: Collection[int] = (),
        preprocessing: Preprocessing | None = None,
        features: int = 0,
    ) -> tuple[list[str], dict[int, Store], Store]:
        """Fill the cache, if it has space for the images and `features` floats for each.

        Returns the images' keys, the store of each size, and the store of warnings.
        """
        preprocessing = preprocessing or Preprocessing()
        keys = list(map(preprocessing.get_cache_key, self.paths, self.keys))
        device, min_side = preprocessing.device, preprocessing.get_min_side(sizes)
        settings, plain = preprocessing.get_cache_settings(), Preprocessing().to(device)
        has_plain_thumbnails = preprocessing.contrast == plain.contrast
        stores = {size: _open_store("images", size, settings) for size in sizes}
        warnings = _open_store("warnings", settings)
        thumbnails = _open_store("thumbnails", device.type)
        store_keys = dict.fromkeys([self._metadata, thumbnails], self.keys)
        store_keys |= dict.fromkeys([warnings, *stores.values()], keys)

        def compute_rows(decoded: DecodedBatch, sizes: list[int]) -> dict[Store, np.ndarray]:
            batch = render_batch(decoded, sizes, preprocessing, inplace=has_plain_thumbnails)
            if not has_plain_thumbnails:
                batch.thumbnails = render_batch(decoded, (), plain, inplace=True).thumbnails
            rows = {self._metadata: batch.metadata, thumbnails: batch.thumbnails}
            return rows | {warnings: batch.warnings} | {stores[n]: batch.resized[n] for n in sizes}

        errors: dict[str, UnreadableImageError] = {}
        for shard_index, shard_count in warnings.iterate_partitions(keys):
            missing = {store: store.find_missing_indices(store_keys[store]) for store in store_keys}
            if not len(pending_rows := np.unique(np.concatenate(list(missing.values())))):
                break
            missing_sizes = [size for size in stores if len(missing[stores[size]])]
            row_bytes = sum(2 * n * n for n in [*missing_sizes, THUMBNAIL_SIZE]) + 4 * features
            require_space(len(pending_rows) * row_bytes, f"{len(pending_rows):,} images")
            is_missing = {
                store: np.isin(np.arange(len(keys)), rows) for store, rows in missing.items()
            }
            pending_rows = pending_rows[pending_rows % shard_count == shard_index]
            paths = [self.paths[row] for row in pending_rows]
            failures: dict[int, UnreadableImageError] = {}
            with ExitStack() as stack:
                advance = stack.enter_context(show_progress("Decoding", len(pending_rows)))
                writers = {store: stack.enter_context(store.open_writer()) for store in store_keys}
                for decoded in decode_batches(paths, preprocessing, failures, min_side):
                    rows = pending_rows[decoded.indices]
                    for store, values in compute_rows(decoded, missing_sizes).items():
                        is_new = is_missing[store][rows]
                        new_keys = [store_keys[store][row] for row in rows[is_new].tolist()]
                        writers[store](new_keys, values[is_new])
                    advance(len(rows))
            errors |= {keys[pending_rows[index]]: failure for index, failure in failures.items()}
        if errors:
            errors_by_row = {row: errors[key] for row, key in enumerate(keys) if key in errors}
            raise UnreadableImagesError(
                {
                    row: type(error)(self.paths[row], error.cause)
                    for row, error in errors_by_row.items()
                }
            )
        return keys, stores, warnings


def _open_store(kind: str, *settings: Any) -> Store:
    return Store(kind, __version__, PIXEL_VERSION, *settings)


def summarize_failures(failures: Collection[UnreadableImageError]) -> str:
    """Return one line for any number of unreadable files."""
    causes = _group_by_cause((failure.path, failure.cause) for failure in failures)
    return f"{len(failures):,} {'file' if len(failures) == 1 else 'files'} cannot be read: {causes}"


def report_warnings(paths: Iterable[str], warnings: Iterable[str]) -> None:
    if warned := [pair for pair in zip(paths, warnings, strict=True) if pair[1]]:
        print_note(f"Images that are used whole, for lack of plausible lungs ({len(warned):,}): "
             + _group_by_cause((path, cause.split(" (")[0]) for path, cause in warned))  # fmt: skip


def _group_by_cause(pairs: Iterable[tuple[str, str]]) -> str:
    paths_by_cause = defaultdict(list)
    for path, cause in pairs:
        paths_by_cause[cause].append(path)
    return "; ".join(
        f"{format_truncated_list(paths)} ({cause})" for cause, paths in paths_by_cause.items()
    )
