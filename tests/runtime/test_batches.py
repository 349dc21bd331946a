"""Tests of the GPU code path on a CPU. Reading a meta tensor's value on the host raises."""

import threading
from collections import Counter

import numpy as np
import pytest
import torch
from torch.nn.functional import adaptive_avg_pool2d
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from xrayfuse import registry
from xrayfuse.data.augment_options import AugmentOptions
from xrayfuse.data.augmentation import augment_randomly
from xrayfuse.errors import XrayfuseError
from xrayfuse.features import extraction
from xrayfuse.features.blocks import build_blocks, build_seeded
from xrayfuse.features.levels import compute_histograms
from xrayfuse.features.summary import compute_statistics
from xrayfuse.io.images import Images
from xrayfuse.io.rendering import to_unit_range
from xrayfuse.model.configs import find_recipe
from xrayfuse.model.recipe import Recipe, to_list
from xrayfuse.networks.chest_detector import load_chest_detector
from xrayfuse.networks.cnn import CNN
from xrayfuse.networks.learner import Learner
from xrayfuse.networks.pooling import compute_region_means
from xrayfuse.runtime.batches import run_batch, run_batches
from xrayfuse.runtime.devices import choose_device
from xrayfuse.tasks.objectives import BinaryCrossEntropy, CrossEntropy, Huber

CPU, META = torch.device("cpu"), torch.device("meta")
RESNET = {"name": "test_resnet", "size": 64, "weights": "random"}


class OperatorRecorder(TorchDispatchMode):
    """Counts the calls of each operator, and the host-to-device transfers."""

    def __init__(self):
        super().__init__()
        self.calls, self.dtypes, self.transfer_count = Counter(), set(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        tensors = [
            tensor for tensor in tree_leaves([args, result]) if isinstance(tensor, torch.Tensor)
        ]
        self.calls[operator.overloadpacket.__name__] += 1
        self.dtypes |= {tensor.dtype for tensor in tensors if tensor.is_meta}
        self.transfer_count += len({tensor.device for tensor in tensors if tensor.ndim}) > 1
        return result


def record_on_meta(function, *shape):
    """Record a second call's operators, after the first has uploaded any constants."""
    inputs = torch.empty(shape, device=META)
    with torch.no_grad():
        function(inputs)
        with OperatorRecorder() as operations:
            function(inputs)
    return operations


@pytest.mark.parametrize(
    "part", [*sorted(set(registry.BUILT_IN["feature"]) - {"surf"}), RESNET], ids=str
)
def test_feature_has_no_host_sync_or_per_image_loop(part):
    (block,) = build_blocks([registry.resolve_defaults("feature", part) | {"size": 64}])
    small_batch, large_batch = (
        record_on_meta(block.build_extract_function(META, 64), count, 1, 64, 64) for count in (2, 6)
    )
    assert small_batch.calls == large_batch.calls
    assert small_batch.transfer_count == 0
    assert (torch.float64 in small_batch.dtypes) == block.extractor.needs_float64


@pytest.mark.usefixtures("no_downloads")
@pytest.mark.parametrize("name", ["fast", "default", "finetune"])
def test_main_recipes_use_only_operators_supported_by_mps(name):
    recipe = Recipe.from_settings(find_recipe(name)).resolve_defaults()
    modules = [block.extractor for block in build_blocks(recipe.features)]
    modules += [build_seeded("network", part, 0) for part in to_list(recipe.network)]
    for module, size in [*((part, part.size) for part in modules), (load_chest_detector(), 128)]:
        operations = record_on_meta(module.to(META), 2, 1, size, size)
        assert torch.float64 not in operations.dtypes
        assert not [name for name in operations.calls if "adaptive" in name]


@pytest.mark.parametrize(
    ("objective", "targets"),
    [
        (CrossEntropy([3, 4]), torch.zeros(4, dtype=torch.int64)),
        (BinaryCrossEntropy(np.eye(3)), torch.zeros(4, 3)),
        (Huber(np.arange(3.0)), torch.zeros(4)),
    ],
    ids=["classes", "findings", "number"],
)
def test_training_step_has_no_host_sync(objective, targets, monkeypatch):
    learner = Learner(CNN(size=32, filters=[4]), objective).to(META)
    monkeypatch.setattr(learner, "log", lambda *_, **__: None)
    images, targets = torch.empty(4, 1, 32, 32, device=META), targets.to(META)
    with OperatorRecorder() as operations:
        images = augment_randomly(images, AugmentOptions(flip=True))
        learner.training_step((images, targets)).backward()
    assert operations.transfer_count == 0
    assert learner.output.weight.grad.is_meta


class NonCpuTensor(torch.Tensor):
    """Has values, but takes the path of any device other than a CPU."""

    is_cpu = False


def test_gpu_code_path_matches_cpu():
    torch.manual_seed(0)
    floats, integers = (
        50 * torch.randn(2, 3, 11, 14).double(),
        torch.randint(0, 40, (2, 3, 9, 8)).int(),
    )
    for function, maps in [
        (compute_statistics, floats),
        (compute_statistics, integers),
        (lambda maps: compute_histograms(maps, 50), integers),
    ]:
        actual = function(maps.as_subclass(NonCpuTensor)).as_subclass(torch.Tensor)
        torch.testing.assert_close(actual, function(maps))
    for grid in (1, 3, 4, 12):
        actual = compute_region_means(floats.as_subclass(NonCpuTensor), grid).as_subclass(
            torch.Tensor
        )
        torch.testing.assert_close(actual, adaptive_avg_pool2d(floats, grid))


def test_uint16_conversion_matches_host():
    every_level = np.arange(2**16, dtype=np.uint16).reshape(1, 256, 256)
    (floats,) = run_batch(lambda inputs: inputs, [every_level], CPU)
    np.testing.assert_array_equal(floats, to_unit_range(every_level))


def test_reading_computing_and_writing_overlap():
    barrier = threading.Barrier(3, timeout=30)

    def generate_batches():
        for index in range(5):
            if index == 2:
                barrier.wait()
            yield index, [np.full((1, 1), index, np.float32)]

    def step(inputs):
        if inputs[0].item() == 1:
            barrier.wait()
        return [2 * inputs[0]]

    written = []
    for index, (doubled,) in run_batches(step, generate_batches(), CPU):
        if index == 0:
            barrier.wait()
        written.append(doubled.item())
    assert written == [0, 2, 4, 6, 8]


def test_reader_error_propagates_and_leaks_no_thread():
    def generate_batches():
        yield 0, [np.ones((1, 1), np.float32)]
        raise XrayfuseError("unreadable")

    before = threading.active_count()
    with pytest.raises(XrayfuseError, match="unreadable"):
        list(run_batches(lambda inputs: inputs, generate_batches(), CPU))
    assert threading.active_count() <= before


@pytest.mark.parametrize("max_batch_size", [3, 0])
def test_batch_is_halved_on_out_of_memory(max_batch_size):
    def step(inputs):
        if len(inputs[0]) > max_batch_size:
            raise torch.OutOfMemoryError
        return [inputs[0] + inputs[1], inputs[0]]

    values = np.arange(11, dtype=np.float32)[:, None]
    if max_batch_size:
        np.testing.assert_array_equal(run_batch(step, [values, values], CPU), [2 * values, values])
    else:
        with pytest.raises(XrayfuseError, match="smaller --size"):
            run_batch(step, [values, values], CPU)


@pytest.mark.usefixtures("empty_cache")
def test_images_are_transferred_once_as_uint16(phantoms, monkeypatch):
    transferred = []

    def record_batches(step, batches, device):
        batches = list(batches)
        transferred.extend(array for _, inputs in batches for array in inputs)
        return run_batches(step, batches, CPU)

    blocks = build_blocks(
        [registry.resolve_defaults("feature", {"name": n, "size": 64}) for n in ("lbp", "hog")]
    )
    for block in blocks:
        monkeypatch.setattr(
            block,
            "build_extract_function",
            lambda *_, original=block.build_extract_function: original(CPU),
        )
    monkeypatch.setattr(extraction, "run_batches", record_batches)
    resized = Images(sorted(map(str, phantoms.rglob("*.png")))).load_resized([64])
    extraction.fill_cache(blocks, resized, META)
    assert [(array.dtype, len(array)) for array in transferred] == [(np.uint16, 60)]
    for block in blocks:
        cached = extraction.get_cached_features(block, resized[64], CPU)[:]
        np.testing.assert_array_equal(cached, block.compute_features(resized[64][:], CPU))


@pytest.mark.parametrize(
    ("devices", "visible", "expected_index"), [(4, 4, 2), ("1,3,0", 4, 0), (4, 1, 0)]
)
def test_local_rank_selects_gpu(monkeypatch, devices, visible, expected_index):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert choose_device({"devices": devices}) == torch.device("cuda", expected_index)
