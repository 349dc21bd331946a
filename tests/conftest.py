import gc
import json
import os
import platform
import random
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from PIL import Image

from xrayfuse.cli import main
from xrayfuse.data.phantoms import write_phantoms

# So that the tests compute alike on processors with and without bfloat16. torch reads it lazily.
if platform.machine() in ("x86_64", "AMD64"):
    os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],  # It measures wall time, so it fails under load.
)
settings.load_profile("quick")

MODULES_WITH_CHARTS = ("test_audit", "test_charts", "test_pages", "test_papers", "test_tasks")
SLOWEST_MODULES = (
    "test_browser",
    "test_export",
    "test_manual",
    "test_processes",
    "test_shipped_recipes",
)


def pytest_collection_modifyitems(items):
    """The files that take longest go first, so that no worker is left alone with one at the end."""
    items.sort(
        key=lambda item: (
            item.path.stem not in SLOWEST_MODULES,
            item.path.parent.name != "workflows",
        )
    )


@pytest.fixture(scope="module", autouse=True)
def _freeze_heap():
    """Each full garbage collection would otherwise traverse all the imported modules' objects."""
    gc.set_threshold(20_000, 10, 100)  # As in the command line's entry point.
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Otherwise nanobind reports the frozen objects as leaks at exit.


@pytest.fixture(scope="session", autouse=True)
def _reduce_fixed_costs():
    with pytest.MonkeyPatch.context() as patch:
        # Each Trainer would scan the metadata of all installed packages for callbacks.
        patch.setattr("lightning_fabric.utilities.registry.entry_points", cache(entry_points))
        patch.setattr("xrayfuse.stages.heads.TIMED_PREDICTION_COUNT", 1)
        yield


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XRAYFUSE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XRAYFUSE_KEY", str(tmp_path_factory.mktemp("secret") / "key"))
        yield


def seed_global_generators():
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


@pytest.fixture(scope="module", autouse=True)
def _isolate_module(tmp_path_factory):
    """Which modules share an xdist worker varies, so none inherits a cache or a random state."""
    seed_global_generators()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XRAYFUSE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _seed_test():
    seed_global_generators()


@pytest.fixture(scope="module", autouse=True)
def _skip_charts(request):
    """Drawing a report's charts doubles the time of a small run, so only some modules do."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.stem not in MODULES_WITH_CHARTS:
            patch.setattr("xrayfuse.report.plotting.render_svg", lambda chart: "")
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XRAYFUSE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """A folder of 3 × 20 images. Do not change it."""
    return write_phantoms(tmp_path_factory.mktemp("phantoms"), per_class=20, size=96)


@pytest.fixture
def write_noise():
    """Writes unrelated images, a folder for each class, and returns their paths."""

    def write(folder, counts, size=32, seed=0):
        rng, paths = np.random.default_rng(seed), []
        for name, count in counts.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                paths.append(folder / name / f"scan{number}.png")
                Image.fromarray(rng.integers(0, 256, (size, size), np.uint8)).save(paths[-1])
        return paths

    return write


@pytest.fixture
def no_downloads(monkeypatch):
    """Pretrained backbones get random weights."""
    import timm
    import torchvision

    create, alexnet = timm.create_model, torchvision.models.alexnet
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **kw: create(name, **kw))
    monkeypatch.setattr(torchvision.models, "alexnet", lambda weights: alexnet())


@pytest.fixture
def tf32():
    """Turns it on. pytest's monkeypatch cannot undo this setting."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield matmul
    matmul.fp32_precision = before


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def error(self):
        """The one line that a failed command ends with."""
        assert self.code != 0
        assert "Traceback" not in self.err
        return self.err.splitlines()[-1]


@pytest.fixture
def cli(capsys):
    """Runs the real command line, in this process."""

    def run(*arguments, check=True):
        outcome = Outcome(main([str(argument) for argument in arguments]), *capsys.readouterr())
        assert not check or outcome.code == 0, outcome.err
        return outcome

    return run


@pytest.fixture
def metrics_of():
    return lambda folder: json.loads((folder / "metrics.json").read_text())
