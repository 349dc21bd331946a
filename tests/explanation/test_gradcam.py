import numpy as np
import pytest
import torch

from xrayfuse.explanation.gradcam import compute_grad_cam
from xrayfuse.features.blocks import build_blocks
from xrayfuse.networks.cnn import CNN


def make_noise(size):
    return torch.rand(1, 1, size, size, generator=torch.Generator().manual_seed(0))


def test_grad_cam_equals_cam_with_average_pooling():
    torch.manual_seed(0)
    network, gradient = CNN(32, [4, 3]).eval(), torch.tensor([1, -2, 0.5])
    with torch.no_grad():
        maps = network.stages(make_noise(32) * 2 - 1)[0].numpy()
    expected = np.tensordot(gradient.numpy(), maps, 1)
    actual = compute_grad_cam(network, make_noise(32), gradient)
    assert actual == pytest.approx((expected - expected.mean()).clip(min=0), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "side"),
    [("test_convnext", 5), ("test_mambaout", 5), ("test_vit3", 10), ("levit_128s", 4)],
)
def test_last_spatial_layer_is_found_in_any_layout(name, side):
    (block,) = build_blocks([{"name": name, "weights": "random"}])
    features = block.extractor(make_noise(block.size)).detach()
    assert compute_grad_cam(block.module, make_noise(block.size), features[0]).shape == (side, side)
    assert all(weight.grad is None for weight in block.module.parameters())
    assert (block.extractor(make_noise(block.size)) == features).all()


def test_network_without_spatial_layers_has_no_map():
    assert compute_grad_cam(CNN(8, [], dense=[2]).eval(), make_noise(8), torch.ones(2)) is None
