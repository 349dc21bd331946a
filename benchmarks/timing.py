"""Shared helpers: loading images, timing jobs, and printing rows of speed ratios."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import torch
from threadpoolctl import threadpool_limits

Peer = Callable[[np.ndarray], object]
"""A picklable function of one image (H, W)."""

ROW_FORMAT = "{:<22} {:<26} {:>7} {:>11} {:>11} {:>8}"


def load_images(directory: Path, count: int, size: int) -> np.ndarray:
    """Return up to `count` evenly spaced images of `directory`, as uint8 (N, size, size)."""
    suffixes = {".png", ".jpg", ".jpeg"}
    paths = sorted(path for path in directory.rglob("*") if path.suffix.lower() in suffixes)
    if not paths:
        raise SystemExit(f"{directory}: no PNG or JPEG files")
    sampled_paths = paths[:: max(1, len(paths) // count)][:count]
    images = [np.asarray(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)) for path in sampled_paths]
    return np.stack(
        [cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA) for image in images]
    )


def measure_best_time(
    job: Callable[[], object], repeats: int = 3, max_seconds: float = 4.0
) -> float:
    """Return the seconds of the fastest repeat. Repeating stops after `max_seconds` in total."""
    times: list[float] = []
    while len(times) < repeats and sum(times) < max_seconds:
        start = time.perf_counter()
        job()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def time_peer(peer: Peer, images: np.ndarray) -> float:
    """Time `peer` on as many cores as torch uses, with the faster of threads and processes."""
    core_count = torch.get_num_threads()
    chunk_size = max(1, len(images) // (2 * core_count))

    def time_pool(pool: ThreadPoolExecutor | ProcessPoolExecutor) -> float:
        with pool:
            list(pool.map(peer, images[:core_count]))
            return measure_best_time(
                lambda: list(pool.map(peer, images, chunksize=chunk_size)), max_seconds=1
            )

    cv2.setNumThreads(1)
    with threadpool_limits(1, user_api="blas"):
        return min(
            time_pool(ThreadPoolExecutor(core_count)), time_pool(ProcessPoolExecutor(core_count))
        )


def run_python(*arguments: object, cache: Path | None = None) -> tuple[float, str]:
    """Return the seconds and the stdout of a Python process. `cache` defaults to an empty one."""
    with tempfile.TemporaryDirectory() as empty_cache:
        path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
        environment = os.environ | {"XRAYFUSE_CACHE": str(cache or empty_cache), "PYTHONPATH": path}
        command, start = [sys.executable, *map(str, arguments)], time.perf_counter()
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - start
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{process.stderr}")
    return seconds, process.stdout


def run_xrayfuse(*arguments: object, cache: Path | None = None) -> float:
    return run_python("-m", "xrayfuse", *arguments, cache=cache)[0]


def print_header() -> None:
    print(ROW_FORMAT.format("job", "peer", "images", "peer", "ours", "faster"))


def print_row(
    job: str, peer: str, image_count: int, peer_seconds: float, our_seconds: float
) -> None:
    times = (
        f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
        for seconds in (peer_seconds, our_seconds)
    )
    print(
        ROW_FORMAT.format(
            job, peer, image_count or "", *times, f"{peer_seconds / our_seconds:.2f}×"
        ),
        flush=True,
    )
