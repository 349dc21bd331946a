import pytest
import torch
from torch import nn

from xrayfuse.features import Frozen
from xrayfuse.networks.inference import optimize_for_inference

CPU = torch.device("cpu")


def assert_features_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def randomize_batch_norms(extractor):
    for module in extractor.modules():
        if isinstance(module, nn.BatchNorm2d):
            for values in (module.weight, module.bias, module.running_mean, module.running_var):
                values.uniform_(0.5, 1)
    return extractor


@pytest.mark.parametrize("layers", [None, [1, 2]])
@pytest.mark.parametrize("name", ["resnet18", "hrnet_w18_small", "test_efficientnet", "test_vit"])
def test_optimized_backbone_matches_and_preserves_original(name, layers):
    torch.manual_seed(0)
    extractor = randomize_batch_norms(Frozen(name, 64, layers, weights="random"))
    images, names = torch.rand(16, 1, 64, 64), list(extractor.state_dict())
    expected = extractor.network(images)
    assert_features_close(extractor.build_inference_function(CPU, 16)(images), expected)
    assert torch.equal(extractor.network(images), expected)
    assert list(extractor.state_dict()) == names


def test_optimized_resnet_has_no_batch_norm():
    module_types = set(
        map(type, optimize_for_inference(Frozen(weights="random").network).modules())
    )
    assert nn.BatchNorm2d not in module_types


def test_weight_change_invalidates_optimized_copy():
    extractor, images = Frozen("test_resnet", 32, weights="random"), torch.rand(16, 1, 32, 32)
    extractor.build_inference_function(CPU, 16)(images)
    assert_features_close(
        randomize_batch_norms(extractor).build_inference_function(CPU, 16)(images),
        extractor.network(images),
    )
