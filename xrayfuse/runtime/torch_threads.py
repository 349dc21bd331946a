"""Threads that each run torch on one core.

For small operations, that uses the cores much better than splitting each one among them.
"""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Barrier

import torch
from torch import Tensor


def apply_in_parallel_chunks(
    function: Callable[[Tensor], Tensor], images: Tensor, chunk_pixels: int
) -> Tensor:
    """Apply `function` to `images` (B, 1, H, W), without gradients.

    On a CPU, each thread takes chunks of about `chunk_pixels` pixels, which fit in its cache.
    """
    function = torch.no_grad()(function)
    chunk_length = max(1, chunk_pixels // images.shape[2:].numel())
    core_count = torch.get_num_threads()
    if not images.is_cpu or len(images) <= chunk_length:
        return function(images)
    chunks = images.split(min(chunk_length, math.ceil(len(images) / core_count)))
    return torch.cat(list((get_thread_pool().map if core_count > 1 else map)(function, chunks)))


def get_thread_pool() -> ThreadPoolExecutor:
    """Return a pool of `torch.get_num_threads()` workers that each run torch on one core."""
    return _create_pool(torch.get_num_threads(), os.getpid())


@cache
def _create_pool(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """`process_id` is part of the cache key, since threads do not survive a fork."""
    pool, barrier = ThreadPoolExecutor(thread_count), Barrier(thread_count)

    def initialize_worker(_: int) -> None:
        torch.get_num_threads()  # A thread's first call would undo the setting.
        torch.set_num_threads(1)
        barrier.wait()

    list(pool.map(initialize_worker, range(thread_count)))
    torch.set_num_threads(thread_count)  # The last call is the default for new threads.
    return pool
