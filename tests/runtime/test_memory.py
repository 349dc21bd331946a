import tracemalloc

import numpy as np
import psutil
import pytest

from xrayfuse.fusion import fitting
from xrayfuse.fusion.fitting import Fitter
from xrayfuse.fusion.fusion import Block
from xrayfuse.heads import landmarks, matrix
from xrayfuse.io import large_arrays
from xrayfuse.runtime import blas_threads, memory
from xrayfuse.tasks.multiclass import Multiclass


@pytest.mark.parametrize(
    ("cgroup_text", "files", "limit"),
    [
        (
            "0::/slurm/job/step",
            {"slurm/job/memory.max": 5000, "slurm/job/step/memory.max": "max"},
            5000,
        ),
        ("0::/", {"memory.max": 7000}, 7000),
        ("4:cpu:/a\n3:memory:/job", {"memory/job/memory.limit_in_bytes": 6000}, 6000),
        ("3:memory:/job", {"memory/job/memory.limit_in_bytes": 2**63}, None),
        ("0::/", {}, None),
    ],
)
def test_memory_limit_is_lowest_cgroup_limit(tmp_path, monkeypatch, cgroup_text, files, limit):
    for name, content in (files | {"cgroup": cgroup_text}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    assert memory.get_memory_limit() == (limit or psutil.virtual_memory().total)


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize(
    "head",
    ["svm", "linear-svm", "ridge", {"name": "lightgbm", "trees": 40, "columns": 20}],
    ids=str,
)
def test_head_fit_from_disk_matches_and_does_not_copy_features(head, monkeypatch):
    for module in (matrix, fitting):
        monkeypatch.setattr(module, "MAX_GRAM_ROWS", 200)
    monkeypatch.setattr(landmarks, "MAX_LANDMARKS", 100)
    monkeypatch.setattr(blas_threads, "CHUNK_VALUES", 2**16)
    monkeypatch.setattr(large_arrays, "CHUNK_BYTES", 2**18)
    rng, rows = np.random.default_rng(0), np.arange(9000)
    y = rows % 2
    parts = [rng.standard_normal((len(y), 300), np.float32) for _ in range(2)]
    parts[1][:, :5] += 2 * y[:, None]
    blocks = [Block(name, values) for name, values in zip("ab", parts, strict=True)]
    fitter = Fitter(blocks, Multiclass.from_classes(["no", "yes"], None), np.eye(2)[y])

    def fit_and_predict():
        predictor = fitter.fit(head, rows[200:], np.array_split(rows[200:], 5)).predictor
        return predictor.compute_outputs([values[rows[:200]] for values in parts])

    in_memory = fit_and_predict()
    monkeypatch.setattr(large_arrays, "get_memory_limit", lambda: 0)
    monkeypatch.setattr(large_arrays, "MIN_SPILL_BYTES", 2**18)
    tracemalloc.start()
    from_disk = fit_and_predict()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_allclose(from_disk, in_memory, atol=1e-5)
    assert (from_disk.argmax(axis=1) == y[:200]).mean() > 0.9
    assert peak < parts[0].nbytes / 2
