import pytest
import torch
from kornia.feature import MKDDescriptor

from xrayfuse.features import MKD, DenseSIFT

IMAGES = torch.rand(2, 1, 48, 64, generator=torch.Generator().manual_seed(0))


def test_single_patch_region_matches_kornia():
    actual = MKD(patch=32, regions=2)(IMAGES[..., :48]).view(2, -1, 2, 2)
    expected = MKDDescriptor(32, whitening=None)(IMAGES[..., 16:48, :32])
    torch.testing.assert_close(actual[:, :, 1, 0], expected)


def test_sift_names_give_position_and_orientation():
    image = torch.zeros(1, 1, 64, 64)
    image[..., :32, 32:] = torch.linspace(0, 1, 32)
    sift = DenseSIFT(block=1, regions=2, size=64)
    assert sift.names()[sift(image).argmax()] == "angle0_cell0_row0_col1"


@pytest.mark.parametrize("extractor", [DenseSIFT(), MKD()], ids=type)
def test_descriptors_are_invariant_to_brightness_and_contrast(extractor):
    torch.testing.assert_close(extractor(IMAGES), extractor(IMAGES / 2 + 0.2), atol=2e-3, rtol=0)
    assert not extractor.state_dict()


@pytest.mark.parametrize("build", [lambda: DenseSIFT(size=8), lambda: MKD(size=16)])
def test_size_below_descriptor_size_is_rejected(build):
    with pytest.raises(ValueError, match="size must be at least"):
        build()
