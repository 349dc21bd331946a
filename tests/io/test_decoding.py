import hashlib
import os
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from xrayfuse.errors import UnreadableImageError
from xrayfuse.io import decoding, worker_pool
from xrayfuse.io.images import Images
from xrayfuse.io.metadata import hash_pixels
from xrayfuse.io.reduction import reduce_image
from xrayfuse.io.worker_pool import WorkerPool

RNG = np.random.default_rng(0)


@pytest.fixture
def paths(tmp_path):
    """Twenty-four files, of which the fourth is truncated and the sixth is missing."""
    files = [tmp_path / f"{index}.png" for index in range(24)]
    for index, file in enumerate(files):
        Image.fromarray(RNG.integers(0, 256, (40 + index, 50), np.uint8)).save(file)
    files[3].write_bytes(files[3].read_bytes()[:500])
    files[5].unlink()
    return list(map(str, files))


@pytest.fixture
def pools(monkeypatch):
    """Make `decode_files` wait for a worker process, and record its pools."""
    pools = []

    class ReadyPool(WorkerPool):
        def start_workers(self, count):
            pools.append(self)
            super().start_workers(count)
            while not self.idle_workers and self.workers[-1].poll() is None:
                time.sleep(0.01)

    monkeypatch.setattr(decoding, "WorkerPool", ReadyPool)
    monkeypatch.setattr(decoding, "get_thread_count", lambda: 1)
    monkeypatch.setattr(decoding, "MIN_CORES_FOR_WORKERS", 1)
    monkeypatch.setattr(decoding, "MIN_FILES_FOR_WORKERS", 1)
    return pools


def assert_same_results(results, expected):
    assert [index for index, item in enumerate(results) if isinstance(item, Exception)] == [3, 5]
    for result, reference in zip(results, expected, strict=True):
        if isinstance(reference, UnreadableImageError):
            assert (type(result), vars(result)) == (type(reference), vars(reference))
        else:
            assert result.metadata[:5] == reference.metadata[:5] and result.values.flags.writeable
            np.testing.assert_array_equal(result.values, reference.values)


def test_workers_match_threads_import_no_torch_and_are_stopped(paths, pools, monkeypatch):
    expected, children = decoding.decode_chunk(paths, 16), set(psutil.Process().children())
    monkeypatch.setattr(decoding, "read_scan", None)  # Fails unless a worker decodes.
    results = decoding.decode_files(paths, 16, 0, 0)
    first = next(results)
    modules = pools[0].call(eval, "set(__import__('sys').modules)")
    assert "cv2" in modules and not modules & {"torch", "pandas", "scipy"}
    assert_same_results([first, *results], expected)
    assert set(psutil.Process().children()) <= children


def test_killed_worker_loses_no_file_and_is_replaced(paths, pools):
    results = decoding.decode_files(paths, 16, 0, 0)
    first = next(results)
    pools[0].workers[0].kill()
    assert_same_results([first, *results], decoding.decode_chunk(paths, 16))
    assert len(pools) == 2


def test_closing_the_generator_stops_the_workers(paths, pools):
    results = decoding.decode_files(paths, None, 8, 10**6)
    next(results)
    [worker] = pools[0].workers
    results.close()
    assert worker.returncode is not None


def test_threads_decode_if_no_worker_starts(paths, monkeypatch):
    monkeypatch.setattr(decoding, "MIN_CORES_FOR_WORKERS", 1)
    monkeypatch.setattr(decoding, "MIN_FILES_FOR_WORKERS", 1)
    monkeypatch.setattr(sys, "executable", os.devnull)
    results = list(decoding.decode_files(paths, 16, 8, 10**6))
    assert_same_results(results, decoding.decode_chunk(paths, 16))


def test_small_job_starts_no_worker(paths, monkeypatch):
    monkeypatch.setattr(decoding, "get_thread_count", lambda: 16)
    monkeypatch.setattr(worker_pool, "Popen", None)
    assert len(list(decoding.decode_files(paths, None, 8, 10**6))) == len(paths)


def test_worker_that_exceeds_the_timeout_is_killed(monkeypatch):
    monkeypatch.setattr(worker_pool, "TIMEOUT_SECONDS", 0.05)
    with pytest.raises(ChildProcessError):
        WorkerPool("time").call(time.sleep, 60)


@pytest.mark.parametrize("dtype", ["u1", ">u2", "i2", "f4", "f8"])
def test_reduction_equals_average_pooling_and_is_idempotent(dtype):
    values = RNG.integers(0, 256, (70, 101)).astype(dtype)
    expected = torch.nn.functional.avg_pool2d(torch.tensor(values.astype("f4"))[None], 3)[0]
    reduced = reduce_image(values, 20)
    np.testing.assert_allclose(reduced, expected, rtol=1e-6)
    assert reduce_image(reduced, 20) is reduced


def test_pixel_hash_of_large_image_ignores_bit_depth_but_not_a_marker():
    image = RNG.integers(0, 256, (1500, 1200), np.uint8)
    marked = image.copy()
    marked[101:121, 50:60] = 255
    assert hash_pixels(image) == hash_pixels(image * np.uint16(257)) != hash_pixels(marked)


def test_full_pixel_hash_of_large_image_is_that_of_formats_1_to_3(tmp_path):
    image = RNG.integers(0, 256, (700, 600), np.uint8)
    Image.fromarray(image * np.uint16(16)).save(path := str(tmp_path / "a.png"), compress_level=0)
    assert Images([path]).full_pixel_hashes.tolist() == [hashlib.sha256(image).hexdigest()[:32]]
