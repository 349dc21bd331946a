import numpy as np
import pytest
import torch
from mahotas.features import surf as mahotas
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from xrayfuse.features.surf import SURF
from xrayfuse.features.surf_descriptor import compute_descriptors, compute_orientations
from xrayfuse.features.surf_detector import Keypoints, compute_integral_images, detect_keypoints


def make_blobs(height, width, seed=0):
    """Return a uint8 image with blobs of many sizes."""
    noise = np.random.default_rng(seed).normal(size=(height, width))
    image = sum(sigma * ndimage.gaussian_filter(noise, sigma) for sigma in (2, 5, 12))
    return np.interp(image, [image.min(), image.max()], [0, 255]).astype(np.uint8)


def to_batch(*images):
    return torch.from_numpy(np.stack(images))[:, None] / 255


def describe_with_mahotas(image, scale, shift):
    """Return random keypoints, and mahotas's orientations and descriptors for them.

    mahotas centres its wavelets `shift` pixels above and left of the point.
    """
    points = np.zeros((200, 5))
    points[:, :2] = np.random.default_rng(0).uniform(90, 160, (200, 2))
    points[:, 2] = scale
    rows = torch.from_numpy(mahotas.descriptors(image, points))
    y, x, scales, strengths, _, angles = rows[:, :6].T
    keypoints = Keypoints(torch.zeros(200).long(), y - shift, x - shift, scales, strengths)
    return keypoints, torch.stack([angles.cos(), angles.sin()], 1), rows[:, 6:]


def test_keypoints_match_mahotas():
    image = make_blobs(512, 480)  # Large enough for the integral image to wrap around.
    expected = mahotas.interest_points(image, nr_octaves=4, nr_scales=4)
    actual = detect_keypoints(
        compute_integral_images(to_batch(image)), octaves=4, threshold=0.1, mixed_weight=0.6
    )

    # Both start from the same grid point, but mahotas interpolates away from the peak.
    distances = np.hypot(expected[:, :1] - actual.y.numpy(), expected[:, 1:2] - actual.x.numpy())
    is_match = (distances < expected[:, 2:3]) & np.isclose(
        expected[:, 3:4], actual.strength, 1e-5, 0
    )
    assert len(expected) > 500
    assert is_match.any(1).mean() > 0.97


@pytest.mark.parametrize("sigma", [3.0, 6.0, 12.0, 24.0])
def test_detector_has_subpixel_accuracy(sigma):
    y, x = np.ogrid[:320, :320]
    blob = np.exp(-((y - 160.3) ** 2 + (x - 150.6) ** 2) / (2 * sigma**2))
    keypoints = detect_keypoints(
        compute_integral_images(torch.tensor(blob)[None, None]), octaves=4, threshold=0.1
    )
    strongest = keypoints.select(keypoints.strength.argmax())
    assert_allclose([strongest.y, strongest.x], [160.3, 150.6], atol=0.02 * sigma)
    assert (
        0.6 < strongest.scale / sigma < 0.8
    )  # Box filters respond to more than their nominal scale.


@pytest.mark.parametrize("scale", [2.1, 2.9, 5.0])  # mahotas's wavelets have equal halves at these.
def test_descriptors_match_mahotas(scale):
    image = make_blobs(256, 250)
    keypoints, directions, expected = describe_with_mahotas(image, scale, shift=1)
    # Its gradients point from bright to dark.
    actual = compute_descriptors(
        compute_integral_images(to_batch(255 - image)), keypoints, directions
    )
    assert_allclose(actual, expected, atol=1e-6)


def test_orientations_approximate_mahotas():
    image = make_blobs(256, 250)
    keypoints, expected, _ = describe_with_mahotas(image, scale=2.0, shift=0.5)
    actual = compute_orientations(compute_integral_images(to_batch(255 - image)), keypoints)
    degrees = (actual * expected).sum(1).clamp(-1, 1).acos().rad2deg()
    assert degrees.median() < 3
    assert (degrees < 15).float().mean() > 0.85


def test_rotation_changes_only_upright_descriptors():
    image = make_blobs(129, 129)  # At this size, each octave's grid is invariant to rotation.
    images = to_batch(image, np.rot90(image))
    assert_allclose(*SURF(30)(images), atol=1e-5)
    assert not torch.allclose(*SURF(30, upright=True)(images), atol=0.1)


def test_descriptors_are_invariant_to_brightness():
    image = make_blobs(64, 80) // 2
    assert_array_equal(*SURF(20)(to_batch(image, image + 100)))


def test_keypoints_are_sorted_by_strength_and_zero_padded():
    images = to_batch(make_blobs(64, 80))
    strengths = detect_keypoints(compute_integral_images(images), octaves=4, threshold=0.1).strength
    features = SURF(100)(images).view(100, 64)
    assert_allclose(features.norm(dim=1), np.arange(100) < len(strengths), atol=1e-6)

    threshold = strengths.sort(descending=True).values[5].item()
    assert_array_equal(SURF(5, threshold=threshold)(images).view(5, 64), features[:5])


def test_features_are_independent_of_batch():
    images = to_batch(make_blobs(90, 70), np.zeros((90, 70), np.uint8), make_blobs(90, 70, seed=1))
    assert_array_equal(SURF(25)(images), torch.cat([SURF(25)(image[None]) for image in images]))


@pytest.mark.parametrize("side", [16, 32, 64])
@pytest.mark.parametrize("upright", [False, True])
def test_constant_image_gives_zeros(side, upright):
    features = SURF(3, upright=upright)(torch.full((2, 1, side, side), 0.3))
    assert_array_equal(features, np.zeros((2, 192), np.float32), strict=True)


@pytest.mark.parametrize("keypoints", [216, 488, 558])
def test_output_has_64_named_columns_per_keypoint(keypoints):
    extractor = SURF(keypoints)
    assert extractor(to_batch(make_blobs(32, 32))).shape == (1, 64 * keypoints)
    assert len(set(extractor.names())) == 64 * keypoints


@pytest.mark.parametrize(
    "options", [{"keypoints": 0}, {"octaves": 0}, {"octaves": 5}, {"threshold": -1}, {"size": 16}]
)
def test_error_names_invalid_option(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SURF(**options)
