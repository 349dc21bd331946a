import numpy as np
import pytest
import pywt
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import fft, ndimage, stats
from skimage.feature import graycomatrix

from xrayfuse.features.lbp import compute_lbp_codes
from xrayfuse.features.statistics import Statistics
from xrayfuse.features.summary import STATISTICS, compute_statistics, quantize_logarithmically


def make_textures(height, width):
    """Return three 16-bit images of increasing smoothness, with a black margin."""
    noise = np.random.default_rng(0).random((3, height, width))
    images = np.stack([ndimage.gaussian_filter(image, sigma) for sigma, image in enumerate(noise)])
    images[..., :4] = 0
    return torch.from_numpy(np.rint(images * 65535) / 65535).float()[:, None]


def compute_reference_statistics(array):
    values = array.ravel().astype(np.float64)
    rounded = np.sign(values) * np.rint(64 * np.log1p(np.abs(values)))
    counts = np.unique(rounded if array.dtype.kind == "f" else values, return_counts=True)[1]
    return {
        "sum": values.sum(),
        "mean": values.mean(),
        "std": values.std(),
        "skewness": stats.skew(values),
        "kurtosis": stats.kurtosis(values),
        "energy": np.sum(values**2),
        "entropy": stats.entropy(counts, base=2),
        "max": values.max(),
        "mad": np.abs(values - values.mean()).mean(),
        "median": np.median(values),
        "min": values.min(),
        "range": np.ptp(values),
        "rms": np.sqrt(np.mean(values**2)),
        "uniformity": np.sum((counts / values.size) ** 2),
    }


def compute_reference_maps(grey):
    maps = {"texture": grey, "fft": np.abs(fft.fft2(grey))}
    ll = grey
    for level in (1, 2):
        ll, (hl, lh, hh) = pywt.dwt2(ll, "sym4")
        for band, values in {"ll": ll, "lh": lh, "hl": hl, "hh": hh}.items():
            maps[f"wavelet_l{level}_{band}"] = values
    for angle in (0, 45, 90, 135):
        near, far = graycomatrix(grey, [1, 10], [np.radians(angle)])[..., 0].transpose(2, 0, 1)
        differences = np.abs(np.subtract(*np.indices(far.shape)))
        maps[f"glcm_{angle}deg"] = near
        maps[f"gldm_{angle}deg"] = np.bincount(differences.ravel(), far.ravel()).astype(int)
    # Rounding decides scikit-image's ties; test_lbp.py compares the codes away from those.
    for radius in (2, 3, 5, 7):
        images = torch.tensor(grey / 255)[None, None]
        maps[f"lbp_r{radius}"] = compute_lbp_codes(images, 8, radius).numpy()
    return maps


@pytest.mark.parametrize("shape", [(224, 224), (33, 47)])
def test_every_named_column_matches_the_reference_libraries(shape):
    images, extractor = make_textures(*shape), Statistics()
    for image, features in zip(images[:, 0].numpy(), extractor(images), strict=True):
        expected = {
            f"{map_name}_{statistic}": value
            for map_name, array in compute_reference_maps(
                np.rint(image * 255).astype(np.uint8)
            ).items()
            for statistic, value in compute_reference_statistics(array).items()
        }
        ordered = [expected[name] for name in extractor.names()]
        assert_allclose(features, ordered, rtol=2e-7, atol=1e-9)


@pytest.mark.parametrize(
    "values", [[0, 0, 9, 200], [3, 1, 2], [-50.0, -49.9, 0.2, 7e6], [1.0, 1.001, 1.002, -4.0, 1.0]]
)
def test_median_is_exact_within_and_between_bins(values):
    expected = compute_reference_statistics(np.array(values))
    summary = compute_statistics(torch.from_numpy(np.array(values)).view(1, 1, 1, -1))
    assert_allclose(summary[0, 0], [expected[name] for name in STATISTICS], atol=1e-12)


def test_integers_are_not_on_bin_edges():
    integers = torch.arange(-2000, 2000, dtype=torch.float64)
    assert_array_equal(
        quantize_logarithmically(integers - 1e-9), quantize_logarithmically(integers + 1e-9)
    )


@pytest.mark.parametrize(
    ("group", "width"),
    [("texture", 14), ("fft", 14), ("wavelet", 112), ("glcm", 56), ("gldm", 56), ("lbp", 56)],
)
def test_single_group_matches_columns_of_all_groups(group, width):
    images, single, full = make_textures(32, 32), Statistics([group]), Statistics()
    columns = [full.names().index(name) for name in single.names()]
    assert len(columns) == width
    assert_array_equal(single(images), full(images)[:, columns])


def test_default_output_has_308_named_columns():
    features = Statistics()(make_textures(64, 64))
    assert features.dtype == torch.float32
    assert features.shape == (3, 308)
    assert len(set(Statistics().names())) == 308


@pytest.mark.parametrize("side", [8, 32])
@pytest.mark.parametrize("grey", [0.0, 0.3, 1.0])
def test_constant_image_is_finite_without_wavelet_texture(grey, side):
    features = Statistics()(torch.full((1, 1, side, side), grey))[0]
    assert features.isfinite().all()
    for name, value in zip(Statistics().names(), features, strict=True):
        if name.startswith("wavelet") and name.endswith(("skewness", "kurtosis", "entropy")):
            assert value == 0, name


def test_features_are_independent_of_batch():
    images = make_textures(64, 50)
    assert_array_equal(
        Statistics()(images), torch.cat([Statistics()(image[None]) for image in images])
    )


@pytest.mark.parametrize(
    "options",
    [{"groups": []}, {"groups": ["hog"]}, {"groups": ["fft"] * 2}, {"groups": "fft"}, {"size": 0}],
)
def test_error_names_invalid_option(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Statistics(**options)
