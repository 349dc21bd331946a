"""Which pretrained backbones get the low learning rate under a random output layer."""

import pytest

from xrayfuse.networks.backbone import Backbone
from xrayfuse.networks.learner import Learner
from xrayfuse.networks.options import needs_low_rate


@pytest.mark.parametrize(
    ("name", "is_low_rate"),
    [
        ("test_resnet", False),
        ("test_efficientnet", False),
        ("test_convnext", True),
        ("test_vit", True),
    ],
)
def test_only_backbones_without_batch_norm_get_the_low_rate(name, is_low_rate, no_downloads):
    assert needs_low_rate({"name": name, "model": name, "weights": "pretrained"}) == is_low_rate
    learner = Learner(Backbone(name, 32), [1, 1])
    assert learner.options.learning_rate == (1e-4 if is_low_rate else 1e-3)
