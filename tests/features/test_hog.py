import numpy as np
import pytest
import torch
from skimage.feature import hog

from xrayfuse.features.hog import HOG


def make_noise(*shape, levels=256):
    return torch.randint(levels, shape, generator=torch.Generator().manual_seed(0)) / 255


# Three grey levels put many gradients exactly on the edge between two bins.
@pytest.mark.parametrize("levels", [3, 256])
@pytest.mark.parametrize("shape", [(32, 32), (45, 70)])
@pytest.mark.parametrize(
    ("orientations", "cell", "block", "norm"),
    [(9, 8, 2, "L2"), (8, 5, 3, "L2-Hys"), (12, 16, 1, "L1"), (1, 4, 2, "L1-sqrt")],
)
def test_features_match_scikit_image(levels, shape, orientations, cell, block, norm):
    image = make_noise(*shape, levels=levels)
    expected = hog(image.numpy(), orientations, (cell, cell), (block, block), norm)
    features = HOG(orientations, cell, block, norm)(image[None, None])
    np.testing.assert_allclose(features[0], expected, atol=1e-6)


@pytest.mark.parametrize(("size", "width"), [(256, 34596), (512, 142884)])
def test_output_has_published_width(size, width):
    extractor = HOG(size=size)
    features = extractor(torch.ones(1, 1, size, size))
    torch.testing.assert_close(features, torch.zeros(1, width))
    assert len(set(extractor.names())) == width


def test_names_give_position_and_orientation():
    image = torch.zeros(1, 1, 16, 16)
    image[..., 4:, 9:] = 1
    image[..., 12:, :] = 1
    extractor = HOG(block=1, size=16)
    features = dict(zip(extractor.names(), extractor(image)[0].tolist(), strict=True))
    assert features["row1_col0_cell0_angle80"] == pytest.approx(1)


def test_features_are_independent_of_batch_and_memory_layout():
    images = make_noise(5, 1, 33, 47).mT
    unbatched = [HOG()(image[None].contiguous()) for image in images]
    torch.testing.assert_close(HOG()(images), torch.cat(unbatched), rtol=0, atol=1e-7)


def test_image_smaller_than_block_is_rejected():
    with pytest.raises(ValueError, match="at least cell × block = 16, got 15"):
        HOG()(make_noise(1, 1, 15, 64))


@pytest.mark.parametrize(
    ("option", "value"),
    [("orientations", 0), ("cell", 0), ("block", -1), ("norm", "L3"), ("size", 15)],
)
def test_error_names_invalid_option(option, value):
    with pytest.raises(ValueError, match=option):
        HOG(**{option: value})
