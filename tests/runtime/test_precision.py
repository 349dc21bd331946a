import numpy as np
import pytest
import torch

import xrayfuse
from xrayfuse.features import Frozen
from xrayfuse.runtime import precision
from xrayfuse.runtime.precision import use_full_precision

VIT = {"name": "test_vit", "size": 64, "layers": [1], "weights": "random"}


@pytest.mark.filterwarnings("ignore")
def test_tf32_is_restored_only_by_last_overlapping_context(tf32):
    framing, extraction = (use_full_precision(torch.device("cuda")) for _ in range(2))
    framing.__enter__()
    with extraction:
        framing.__exit__(None, None, None)
        assert tf32.fp32_precision == "ieee"
    assert tf32.fp32_precision == "tf32"


@pytest.fixture
def bfloat16(monkeypatch):
    """Enable bfloat16, which any CPU can emulate."""
    monkeypatch.setattr(precision, "has_cpu_bfloat16", lambda: True)


@pytest.mark.usefixtures("bfloat16", "empty_cache")
def test_mixed_precision_applies_only_to_backbones_and_is_in_cache_key(phantoms, tmp_path, cli):
    def extract_blocks(*flags):
        out = tmp_path / "features.npz"
        cli("extract", phantoms, "--features", f"[lbp, {VIT}]", "--out", out, "--overwrite", *flags)
        return np.split(np.load(out)["X"], [3776], axis=1)

    mixed, exact, cached = (
        extract_blocks(),
        extract_blocks("--precision", "float32"),
        extract_blocks(),
    )
    np.testing.assert_array_equal(mixed[0], exact[0])
    np.testing.assert_array_equal(mixed[1], cached[1])
    assert 1e-5 < np.abs(mixed[1] - exact[1]).max() < 0.02 * np.abs(exact[1]).max()


@pytest.mark.usefixtures("bfloat16")
@pytest.mark.parametrize("precision_name", ["mixed", "float32"])
def test_model_stores_precision_and_predicts_consistently_across_hardware(
    phantoms, tmp_path, monkeypatch, precision_name
):
    run = xrayfuse.train(phantoms, tmp_path, features=["lbp", VIT], precision=precision_name)
    model = xrayfuse.load(tmp_path)
    assert [block.precision for block in model.blocks] == ["float32", precision_name]
    monkeypatch.setattr(precision, "has_cpu_bfloat16", lambda: False)
    predictions = model.predict(list(run.predictions["path"]))
    tolerance = 0.02 if precision_name == "mixed" else 1e-4
    np.testing.assert_allclose(predictions["p_clear"], run.predictions["p_clear"], atol=tolerance)


@pytest.mark.usefixtures("bfloat16")
def test_gradients_are_taken_in_float32():
    mixed, images = Frozen("test_vit", 64, weights="random"), torch.rand(2, 1, 64, 64)
    exact = Frozen("test_vit", 64, weights="random", precision="float32")
    exact.load_state_dict(mixed.state_dict())
    assert not torch.equal(mixed(images), exact(images))
    assert torch.equal(mixed(images.requires_grad_()), exact(images))


@pytest.mark.usefixtures("bfloat16")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("test_vit", [torch.bfloat16, torch.float16, torch.float32]),
        ("test_resnet", [torch.float32, torch.float16, torch.float32]),
    ],
)
def test_compute_dtype_depends_on_architecture_and_device(name, expected):
    backbone = Frozen(name, 32, weights="random").network
    assert [
        backbone.get_compute_dtype(torch.device(device_type))
        for device_type in ("cpu", "cuda", "mps")
    ] == expected


def test_first_convolutions_stay_in_float32():
    network = torch.nn.Sequential(*(torch.nn.Conv2d(1, 1, 1) for _ in range(8)))
    dtypes, images = [], torch.rand(1, 1, 4, 4)
    for layer in network:
        layer.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    with precision.use_mixed_precision(network, images.device, torch.bfloat16):
        network(images)
    network(images)
    assert dtypes == [torch.float32] * 2 + [torch.bfloat16] * 6 + [torch.float32] * 8
