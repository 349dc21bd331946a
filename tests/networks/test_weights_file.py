import pytest
import timm
import torch
from safetensors.torch import save_file

from xrayfuse.errors import XrayfuseError
from xrayfuse.networks.backbone import Backbone
from xrayfuse.networks.learner import Learner

IMAGES = torch.rand(2, 1, 64, 64, generator=torch.Generator().manual_seed(0))


def make_state(name="test_resnet", **options):
    state = timm.create_model(name, **options).state_dict()
    return {key: value + torch.rand(()).to(value) / 9 for key, value in state.items()}


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.fixture
def load_backbone(tmp_path):
    def save_and_load(content, name="test_resnet", file="weights.pt", **options):
        (save_file if file.endswith("safetensors") else torch.save)(content, tmp_path / file)
        return Backbone(name, weights=str(tmp_path / file), **options).eval()

    return save_and_load


@pytest.mark.parametrize(
    ("file", "wrap"),
    [
        ("a.safetensors", lambda state: add_prefix("model.", state)),
        ("a.pth", lambda state: add_prefix("module.", state)),
        ("a.pt", lambda state: {"model_state_dict": state, "epoch": 3}),
        ("a.ckpt", lambda state: {"state_dict": add_prefix("net._orig_mod.module.body.", state)}),
        ("a.pt", lambda state: state | {"fc.1.weight": torch.zeros(2, 3)}),
    ],
)
def test_wrapped_weights_load(load_backbone, file, wrap):
    state = make_state(num_classes=7)
    for name, value in load_backbone(wrap(state), file=file).backbone.state_dict().items():
        assert torch.equal(value, state[name])


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext"])
@pytest.mark.parametrize("layers", [None, [1]])
def test_layers_and_sizes_load_from_timm_state_and_learner_checkpoint(load_backbone, name, layers):
    state = make_state(name)
    backbone = load_backbone(add_prefix("model.", state), name, size=64, layers=layers)
    expected = Backbone(name, 64, layers, weights="random").eval()
    options = {"features_only": True, "out_indices": layers} if layers else {"num_classes": 0}
    options |= {"img_size": 64} if name == "test_vit" else {}
    overlay = {"state_dict": state}
    expected.backbone = timm.create_model(name, True, pretrained_cfg_overlay=overlay, **options)
    torch.testing.assert_close(backbone(IMAGES), expected.eval()(IMAGES))

    checkpoint = {"state_dict": Learner(backbone, [1, 1]).state_dict()}
    reloaded = load_backbone(checkpoint, name, size=64, layers=layers)
    torch.testing.assert_close(reloaded(IMAGES), backbone.eval()(IMAGES))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda state: {}, r" 0 of \d+ keys match"),
        (lambda state: {"other": torch.zeros(1)}, r" 0 of \d+ keys match"),
        (lambda state: dict(list(state.items())[:3]), r" 3 of \d+ keys match"),
        (lambda state: state | {"bn1.bias": torch.zeros(1)}, "'bn1.bias' is missing or has"),
        (lambda state: state | {"layer1.9.conv1.weight": torch.zeros(1)}, "1 unexpected keys"),
        (lambda state: {"teacher": state, "student": state}, "several networks"),
    ],
)
def test_mismatched_weights_are_rejected(load_backbone, corrupt, message):
    with pytest.raises(XrayfuseError, match=message):
        load_backbone(corrupt(make_state()))


def test_objects_are_never_unpickled(load_backbone, tmp_path):
    class TouchOnUnpickle:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    with pytest.raises(XrayfuseError, match="more than tensors"):
        load_backbone({"state_dict": make_state(), "extra": TouchOnUnpickle()})
    assert not (tmp_path / "touched").exists()
