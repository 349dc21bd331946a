"""Decode many files on all cores. Workers import this module, so it needs no torch or pandas."""

import copyreg
import math
import os
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np

from xrayfuse.errors import NotAnImageError, UnreadableImageError
from xrayfuse.io.metadata import collect_metadata
from xrayfuse.io.readers import read_scan
from xrayfuse.io.reduction import reduce_image
from xrayfuse.io.scan import InMemoryImage
from xrayfuse.io.worker_pool import WorkerPool

MAX_THREADS = 32
CHUNK_PIXELS, MAX_CHUNK_FILES = 2**21, 16  # One task holds about this much.
# Decoders release the GIL, so for fewer cores or files, threads are as fast as processes.
MIN_CORES_FOR_WORKERS, MIN_FILES_FOR_WORKERS = 4, 512


class DecodedImage(NamedTuple):
    """The fields of `METADATA_DTYPE`, and grey values (H, W) that the caller may overwrite."""

    metadata: tuple
    values: np.ndarray


type DecodeResult = DecodedImage | UnreadableImageError

for error_type in (UnreadableImageError, NotAnImageError):  # Workers return them.
    copyreg.pickle(error_type, lambda error: (type(error), (error.path, error.cause)))


def decode_files(
    paths: Sequence[str], min_side: int | None, prefetch_files: int, prefetch_pixels: int
) -> Generator[DecodeResult]:
    """Yield each file's reduced image or error, in order.

    Threads decode until the worker processes have started, and whatever a worker has crashed on.

    Args:
        min_side: Passed to `reduce_image`.
        prefetch_files, prefetch_pixels: Limit the results that wait for the caller.
    """
    thread_count, pool = get_thread_count(), WorkerPool(__name__)

    def run_task(chunk: Sequence[str]) -> list[DecodeResult]:
        if pool.idle_workers and not any(isinstance(path, InMemoryImage) for path in chunk):
            try:
                return pool.call(decode_chunk, list(map(str, chunk)), min_side)
            except ChildProcessError:
                pool.start_workers(1)
        return decode_chunk(chunk, min_side)

    pending: deque[Future[list[DecodeResult]]] = deque()
    # Until an image's size is known, each thread gets one file.
    chunk_length, max_pending, start, source_pixels, reduced_pixels = 1, thread_count, 0, 1, 1
    with ThreadPoolExecutor(thread_count) as executor, closing(pool):
        if thread_count >= MIN_CORES_FOR_WORKERS and len(paths) >= MIN_FILES_FOR_WORKERS:
            pool.start_workers(thread_count)
        try:
            while pending or start < len(paths):
                while len(pending) < max_pending and start < len(paths):
                    pending.append(executor.submit(run_task, paths[start : start + chunk_length]))
                    start += chunk_length
                for result in pending.popleft().result():
                    if isinstance(result, DecodedImage):
                        source_pixels = max(source_pixels, math.prod(result.metadata[2:4]))
                        reduced_pixels = max(reduced_pixels, result.values.size)
                    yield result
                share = len(paths) // (4 * thread_count)
                chunk_length = max(1, min(CHUNK_PIXELS // source_pixels, MAX_CHUNK_FILES, share))
                file_count = min(prefetch_files, prefetch_pixels // reduced_pixels)
                max_pending = thread_count + file_count // chunk_length
        finally:
            executor.shutdown(cancel_futures=True)


def decode_chunk(paths: Sequence[str], min_side: int | None) -> list[DecodeResult]:
    def decode_file(path: str) -> DecodeResult:
        try:
            scan = read_scan(path)
        except UnreadableImageError as error:
            return type(error)(error.path, error.cause)  # The traceback would hold the pixels.
        values = reduce_image(scan.values, min_side)
        values = np.require(values, values.dtype.newbyteorder("="), ["C", "W"])
        return DecodedImage(collect_metadata(scan), values)

    return list(map(decode_file, paths))


def get_thread_count() -> int:
    """Return this process's share of the cores, which torchrun's ranks on a node divide."""
    from joblib import cpu_count

    return min(math.ceil(cpu_count() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))), MAX_THREADS)
