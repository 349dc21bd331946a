"""The cache key depends on an extractor's output, but not on its rounding errors."""

import pytest
import torch

from xrayfuse.features import Extractor, Frozen
from xrayfuse.features.cache_key import compute_cache_key

pytestmark = pytest.mark.usefixtures("empty_cache")


class DelegatingExtractor(Extractor):
    size = 32

    def __init__(self, helper):
        super().__init__()
        self.helper = helper

    def extract(self, images):
        brightness = 1e6 * images.mean(dim=(2, 3))
        return torch.cat([brightness, self.helper(images).mean(dim=3).flatten(1)], dim=1)


def compute_key(helper):
    return compute_cache_key(DelegatingExtractor(helper), {})


def test_changed_helper_changes_key():
    helpers = [
        lambda images: images,
        lambda images: images * 1.002,
        lambda images: images.clamp(max=0.95),
        lambda images: images.clamp(min=0.02),
        lambda images: images.flip(2),
    ]
    keys = [compute_key(helper) for helper in helpers]
    assert len(set(keys)) == len(helpers)
    assert [compute_key(helper) for helper in helpers] == keys


def test_rounding_error_keeps_key():
    assert compute_key(lambda images: images) == compute_key(lambda images: images * (1 + 2e-6))


def test_cache_version_changes_the_key():
    extractor = DelegatingExtractor(torch.sqrt)
    before, extractor.cache_version = compute_cache_key(extractor, {}), 2
    assert compute_cache_key(extractor, {}) != before


@pytest.mark.filterwarnings("ignore:TF32")
def test_backbone_key_depends_on_weights_and_not_on_convolution_kernels():
    extractor = Frozen("test_resnet", size=32, weights="random")
    key = compute_cache_key(extractor, {})
    with torch.backends.mkldnn.flags(enabled=False):
        assert compute_cache_key(extractor, {}) == key
    assert compute_cache_key(Frozen("test_resnet", size=32, weights="random"), {}) != key
