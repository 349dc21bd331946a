import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates
from skimage.feature import local_binary_pattern

from xrayfuse.features.lbp import LBP, compute_lbp_codes


def make_noise(shape, levels=256):
    return np.random.default_rng(0).integers(levels, size=shape)


def to_batch(image, max_level=255):
    return torch.from_numpy(image)[None, None] / max_level


def find_near_ties(image, neighbours, radius):
    """Return a mask of the bits whose neighbour equals the centre within rounding error."""
    y, x = np.indices(image.shape)
    bits = np.zeros_like(image)
    for bit in range(neighbours):
        angle = 2 * np.pi * bit / neighbours
        points = y - radius * np.sin(angle), x + radius * np.cos(angle)
        value = map_coordinates(image.astype(float), points, order=1, mode="grid-constant")
        bits |= (abs(value - image) < 5e-5 * image.max()) << bit
    return bits


@pytest.mark.parametrize("max_level", [255, 65535])
@pytest.mark.parametrize(("neighbours", "radius"), [(8, 1), (4, 1), (8, 2.5), (20, 1), (24, 7)])
def test_codes_match_scikit_image(neighbours, radius, max_level):
    image = make_noise((45, 70), max_level + 1)
    codes = compute_lbp_codes(to_batch(image, max_level), neighbours, radius)[0, 0].numpy()
    expected = local_binary_pattern(image, neighbours, radius).astype(int)
    assert not ((codes ^ expected) & ~find_near_ties(image, neighbours, radius)).any()
    assert (codes != expected).mean() < 0.002


@pytest.mark.parametrize("intensity", [0, 1 / 255, 0.3, 1])
def test_ties_set_their_bits(intensity):
    codes = compute_lbp_codes(torch.full((1, 1, 12, 12), intensity), 20, 2.5)
    assert (codes[..., 3:-3, 3:-3] == 2**20 - 1).all()


@pytest.mark.parametrize("max_level", [1, 1.1])
@pytest.mark.parametrize("radius", [2.5, 3, 7])
def test_maximum_contrast_does_not_overflow(max_level, radius):
    image = torch.zeros(1, 1, 15, 15)
    image[..., 7, 7] = max_level
    assert compute_lbp_codes(image, 24, radius)[0, 0, 7, 7] == 0


def test_codes_with_ties_are_invariant_to_brightness():
    image = make_noise((40, 40), levels=3)
    dark, bright = (compute_lbp_codes(to_batch(image + offset), 8, 1) for offset in (0, 201))
    assert torch.equal(dark[..., 1:-1, 1:-1], bright[..., 1:-1, 1:-1])


@pytest.mark.parametrize("shape", [(32, 32), (37, 50)])
@pytest.mark.parametrize(
    ("neighbours", "radius", "regions", "invariant"),
    [(8, 1, 8, False), (12, 2, 3, False), (20, 1, 10, True), (8, 1.5, 1, True)],
)
def test_histograms_match_scikit_image(shape, neighbours, radius, regions, invariant):
    image = make_noise(shape, 65536)
    method = "uniform" if invariant else "nri_uniform"
    bins = local_binary_pattern(image, neighbours, radius, method).astype(int)
    bin_count = neighbours + 2 if invariant else neighbours * (neighbours - 1) + 3
    rows, columns = (np.ceil(np.arange(1, regions) * side / regions).astype(int) for side in shape)
    expected = [
        np.bincount(region.ravel(), minlength=bin_count) / region.size
        for strip in np.vsplit(bins, rows)
        for region in np.hsplit(strip, columns)
    ]
    features = LBP(neighbours, radius, regions, invariant)(to_batch(image, 65535))
    np.testing.assert_allclose(features[0], np.concatenate(expected), atol=1e-7)


@pytest.mark.parametrize(
    ("lbp", "width"),
    [(LBP(), 3776), (LBP(20, regions=10, rotation_invariant=True, size=512), 2200)],
)
def test_output_has_published_width(lbp, width):
    features = lbp(torch.ones(1, 1, lbp.size, lbp.size))
    assert features.shape == (1, width)
    assert features.dtype == torch.float32
    assert features.isfinite().all()
    assert len(set(lbp.names())) == width
    assert not lbp.state_dict()


def test_names_describe_the_pattern():
    brighter_above = torch.linspace(1, 0.5, 16)[:, None].expand(1, 1, 16, 16)
    lbp = LBP(regions=1)
    assert lbp.names()[lbp(brighter_above).argmax()] == "row0_col0_arc5_from0"


def test_regions_without_pixels_are_zero():
    assert LBP()(to_batch(make_noise((1, 3)))).sum() == 3


def test_features_are_independent_of_batch():
    images = torch.from_numpy(make_noise((5, 1, 33, 47))) / 255
    assert torch.equal(LBP()(images), torch.cat([LBP()(image[None]) for image in images]))


@pytest.mark.parametrize(
    ("option", "value"),
    [("neighbours", 0), ("neighbours", 25), ("radius", 0), ("regions", 0), ("size", 4)],
)
def test_error_names_invalid_option(option, value):
    with pytest.raises(ValueError, match=option):
        LBP(**{option: value})


@pytest.mark.parametrize(("neighbours", "radius"), [(8, 1), (8, 3), (12, 1.5), (24, 0.5)])
def test_tensor_kernel_equals_numpy_kernel(neighbours, radius, monkeypatch):
    images = torch.randint(4, (2, 1, 19, 23), generator=torch.Generator().manual_seed(0)) / 3
    expected = compute_lbp_codes(images, neighbours, radius)
    monkeypatch.setattr("xrayfuse.features.lbp.supports_numpy", lambda _: False)
    assert torch.equal(compute_lbp_codes(images, neighbours, radius), expected)
