"""The options that change a network's layers, for each library's networks."""

import copy

import pytest
import timm
import torch
from timm.optim import param_groups_layer_decay

from xrayfuse.errors import XrayfuseError
from xrayfuse.networks.adaptation import Adaptation, validate_network
from xrayfuse.networks.backbone import Backbone
from xrayfuse.networks.blocks import find_blocks
from xrayfuse.networks.cnn import CNN
from xrayfuse.networks.custom_modules import adapt_module
from xrayfuse.networks.learner import Learner
from xrayfuse.networks.optimizer import build_optimizer
from xrayfuse.networks.options import TrainingOptions
from xrayfuse.networks.patch_dropout import PatchDropout

DINOV2 = {
    "config": {
        "model_type": "dinov2",
        "hidden_size": 16,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "patch_size": 8,
        "image_size": 32,
    },
    "size": 32,
    "mean": [0.5] * 3,
    "std": [0.5] * 3,
}
BUILDERS = {
    "vit": lambda: Backbone("test_vit", 64, weights="random"),
    "vit grid": lambda: Backbone("test_vit", 64, [1, 2], "avgstd", 2, weights="random"),
    "hf": lambda: Backbone("hf:a/b", 32, [1, 2], grid=2, weights="random", architecture=DINOV2),
    "resnet": lambda: Backbone("test_resnet", 32, weights="random"),
    "convnext": lambda: Backbone("test_convnext", 32, [2, 3], weights="random"),
    "cnn": lambda: CNN(32, [4, 4, 4]),
    "module": lambda: adapt_module(timm.create_model("test_resnet", num_classes=0), 32),
}


def build_network(kind):
    if kind == "hf":
        pytest.importorskip("transformers")
    torch.manual_seed(0)
    network = BUILDERS[kind]()
    for weight in network.parameters():  # Residual branches start at zero.
        weight.data += 0.1 * torch.randn_like(weight)
    return network


def make_images(network):
    return torch.rand(4, 1, network.size, network.size, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(
    ("name", "block_count"),
    [("resnet50", 16), ("convnext_tiny", 18), ("vit_tiny_patch16_224", 12), ("densenet121", 58)],
)
def test_blocks_match_the_published_depth(name, block_count):
    with torch.device("meta"):
        assert len(find_blocks(timm.create_model(name, features_only=True))) == block_count


def test_blocks_after_the_last_layer_in_use_are_not_counted():
    pytest.importorskip("transformers")
    network = Backbone("hf:a/b", 32, [1], weights="random", architecture=DINOV2)
    assert (len(find_blocks(network)), Adaptation(network, TrainingOptions()).depth) == (3, 2)


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_layer_decay_matches_timm(kind):
    learner = Learner(build_network(kind), [1, 1], TrainingOptions(1.0, layer_decay=0.5))
    groups = build_optimizer(learner, learner.adaptation, is_fused=False).param_groups
    rates = {weight: group["lr"] for group in groups for weight in group["params"]}
    backbone = learner.network.backbone
    reference = param_groups_layer_decay(backbone, layer_decay=0.5)
    scales = {weight: group["lr_scale"] for group in reference for weight in group["params"]}
    last_block_scale = scales[next(learner.adaptation.blocks[-1].parameters())]
    for weight in backbone.parameters():
        assert rates[weight] == min(1, scales[weight] / last_block_scale)
    assert rates[learner.output.weight] == 1


@pytest.mark.parametrize("kind", BUILDERS)
def test_frozen_blocks_are_outside_the_autograd_graph(kind):
    network = build_network(kind)
    adaptation = Adaptation(network, TrainingOptions(frozen_blocks=2))
    adaptation.freeze_parameters()
    tracks_gradients = []
    for block in adaptation.blocks[:3]:
        block.register_forward_hook(lambda *call: tracks_gradients.append(call[2].requires_grad))
    network(make_images(network))
    assert tracks_gradients == [False, False, True]
    adaptation.restore_network()
    assert all(weight.requires_grad for weight in network.parameters())


@pytest.mark.parametrize("kind", BUILDERS)
def test_checkpointing_saves_fewer_tensors_for_the_same_gradients(kind):
    network = build_network(kind)

    def compute_gradients(is_checkpointed):
        saved, options = [], TrainingOptions(gradient_checkpointing=is_checkpointed)
        with Adaptation(network, options).modify_blocks():
            hooks = (lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor)
            with torch.autograd.graph.saved_tensors_hooks(*hooks):
                loss = network(make_images(network)).square().sum()
            gradients = torch.autograd.grad(loss, network.parameters(), materialize_grads=True)
        return gradients, len(saved)

    (expected, full_count), (actual, count) = map(compute_gradients, (False, True))
    torch.testing.assert_close(actual, expected)
    assert count < full_count


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        *((kind, "drop_path") for kind in ("vit", "hf", "resnet", "convnext", "module")),
        *((kind, "patch_dropout") for kind in ("vit", "vit grid", "hf")),
    ],
)
def test_random_options_act_only_in_training_mode_and_leave_no_trace(kind, option):
    network = build_network(kind)
    original, images = copy.deepcopy(network), make_images(network)
    with Adaptation(network, TrainingOptions(**{option: 0.75})).modify_blocks():
        assert torch.equal(network.eval()(images), original.eval()(images))
        assert not torch.allclose(network.train()(images), original.train()(images))
    assert torch.equal(network(images), original(images))


def test_patch_dropout_fills_each_region_with_its_own_kept_tokens():
    torch.manual_seed(0)
    tokens, inputs = torch.arange(5 * 65.0).view(5, 65, 1), []
    dropout = PatchDropout(0.5, grid=2)
    for is_first in (True, False):
        outputs = dropout.run_block(is_first, lambda kept: inputs.append(kept) or kept, tokens)
    assert inputs[0].shape == (5, 33, 1)
    assert torch.equal(*inputs)

    def split_regions(sequence):
        return sequence[1:].view(2, 4, 2, 4).transpose(1, 2).reshape(4, 16).tolist()

    for image, kept, output in zip(tokens, inputs[0], outputs, strict=True):
        assert output[0] == image[0]
        for patches, filled in zip(split_regions(image), split_regions(output), strict=True):
            assert set(filled) == set(patches) & set(kept.flatten().tolist())


@pytest.mark.parametrize("kind", BUILDERS)
def test_merged_adapters_give_the_same_output_with_the_original_keys(kind):
    pytest.importorskip("peft")
    network = build_network(kind).eval()
    keys, images = list(network.state_dict()), make_images(network)
    initial = network(images)
    adaptation = Adaptation(network, TrainingOptions(lora_rank=2, frozen_blocks=1))
    adaptation.freeze_parameters()
    for name, weight in adaptation.trunk.named_parameters():
        assert weight.requires_grad == (".lora_" in name)
        weight.data += 0.1 * weight.requires_grad * torch.randn_like(weight)
    expected = network(images)
    adaptation.restore_network()
    assert list(network.state_dict()) == keys
    assert not torch.allclose(expected, initial)
    torch.testing.assert_close(network(images), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("resnet", {"patch_dropout": 0.5}, "needs a vision transformer"),
        ("convnext", {"patch_dropout": 0.5}, "needs a vision transformer"),
        ("cnn", {"drop_path": 0.1}, "without residual blocks"),
        ("cnn", {"freeze_epochs": 1}, "without a `backbone`"),
        ("vit grid", {"frozen_blocks": 3}, "below the network's 3 blocks, got 3"),
    ],
)
def test_options_that_a_network_cannot_obey_are_refused(kind, options, message):
    with pytest.raises(XrayfuseError, match=message):
        validate_network(build_network(kind), TrainingOptions(**options))


@pytest.mark.parametrize(
    "options",
    [{"layer_decay": 0}, {"ema_decay": 1}, {"interpolation": [0.5, 1]}, {"mixup": float("nan")}],
    ids=str,
)
def test_values_out_of_range_are_refused(options):
    with pytest.raises(XrayfuseError, match=f"training.{next(iter(options))} must be"):
        TrainingOptions(**options)
