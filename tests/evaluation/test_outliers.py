import hashlib
import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter, rotate
from skimage import color, data

from xrayfuse.data.phantoms import CLASSES, draw_phantom
from xrayfuse.evaluation.legacy_outliers import LegacyOutlierDetector
from xrayfuse.evaluation.outliers import EMBEDDING_WEIGHTS, REASONS, OutlierDetector
from xrayfuse.io.contrast import normalize_contrast
from xrayfuse.io.rendering import quantize_to_uint16
from xrayfuse.io.resizing import resize
from xrayfuse.model.storage import Packer, Unpacker

GRID_Y, GRID_X = np.mgrid[-1:1:64j, -1:1:64j]
UNLIKE_TRAINING = REASONS[-1]


def make_thumbnails(images):
    return quantize_to_uint16(
        np.stack([resize(normalize_contrast(image * 1.0), 64, 64) for image in images])
    )


def fit_detector(images):
    return OutlierDetector.fit(images, np.arange(len(images)))


def get_flagged_fraction(detector, images):
    return np.mean(detector.detect_outliers(images) != "")


@pytest.fixture(scope="module")
def chests():
    rng = np.random.default_rng(0)
    return make_thumbnails(draw_phantom(CLASSES[index % 3], 64, rng) for index in range(300))


@pytest.fixture(scope="module")
def photographs():
    rng, crops = np.random.default_rng(0), []
    for name in ("astronaut", "brick", "camera", "cat", "coffee", "coins", "moon", "rocket"):
        photo = getattr(data, name)()
        photo = color.rgb2gray(photo) if photo.ndim == 3 else photo
        for top, left in rng.integers(0, 150, (12, 2)):
            crops.append(photo[top : top + rng.integers(150, 400), left : left + 300])
    return make_thumbnails(crops)


@pytest.fixture(scope="module")
def detector(chests, photographs):
    """A detector fitted on 60 chests and five outliers."""
    outliers = [np.zeros_like(chests[0]), ~chests[0], *photographs[::40]]
    return fit_detector(np.vstack([chests[:60], outliers]))


def draw_screenshot(rng):
    background, foreground = rng.permutation([20, 240]).tolist()
    page = Image.new("L", (320, 200), background)
    canvas = ImageDraw.Draw(page)
    canvas.rectangle((0, 0, rng.integers(20, 120), 200), int(rng.integers(256)))
    canvas.rectangle((0, 0, 320, rng.integers(10, 40)), int(rng.integers(256)))
    for top in range(45, 190, 14):
        canvas.text((130, top), "Name: value " * rng.integers(4), foreground)
    return np.asarray(page)


def draw_noise(count, size):
    return make_thumbnails(np.random.default_rng(0).random((count, size, size)))


def crop_halves(chests):
    """Return the left half of each image: one lung, with the spine at the edge."""
    return make_thumbnails(chests[:, :, :32])


def test_photographs_and_screenshots_are_flagged_despite_training_outliers(detector, photographs):
    rng = np.random.default_rng(0)
    assert get_flagged_fraction(detector, photographs) >= 0.95
    assert (
        get_flagged_fraction(detector, make_thumbnails(draw_screenshot(rng) for _ in range(40)))
        >= 0.95
    )


def test_photographs_are_flagged_despite_ten_percent_contamination(chests, photographs):
    assert (
        get_flagged_fraction(fit_detector(np.vstack([chests[:80], photographs[::8]])), photographs)
        >= 0.95
    )


@pytest.mark.parametrize(
    "transform",
    [
        lambda image: image,
        lambda image: np.pad(image, [(0, 0), (18, 18)]),
        lambda image: np.pad(image, 8),
        lambda image: image[5:-5, 5:-5],
        lambda image: (image / 65535) ** 0.6,
        lambda image: rotate(image / 65535, 12, order=1, reshape=False),
    ],
    ids=["same", "bars", "frame", "cropped", "brighter", "tilted"],
)
def test_transformed_chests_are_inliers(detector, chests, transform):
    assert get_flagged_fraction(detector, make_thumbnails(map(transform, chests[200:]))) <= 0.05


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (np.invert, "it looks like a negative"),
        (lambda images: np.rot90(images, 1, (1, 2)), "it looks turned on its side"),
        (lambda images: np.rot90(images, 2, (1, 2)), "it looks upside down"),
        (np.zeros_like, "it is blank"),
        (lambda images: draw_noise(len(images), 64), "it does not look like a frontal chest X-ray"),
    ],
)
def test_reason_names_the_defect(detector, chests, transform, reason):
    assert np.mean(detector.detect_outliers(transform(chests[200:])) == reason) >= 0.9


def test_limbs_and_ct_slices_are_flagged(detector):
    limb, disc = np.abs(GRID_X + 0.2 * GRID_Y) < 0.15, np.hypot(GRID_Y, GRID_X) < 0.7
    assert (
        get_flagged_fraction(detector, make_thumbnails([limb, disc, data.shepp_logan_phantom()]))
        == 1
    )


@pytest.mark.parametrize(
    "transform",
    [
        np.invert,
        crop_halves,
        lambda chests: draw_noise(len(chests), 32),
        lambda chests: chests * (np.hypot((np.abs(GRID_X) - 0.39) / 0.28, GRID_Y / 0.6) < 1),
        lambda chests: np.stack(
            [np.rot90(chest, rotation_count) for rotation_count, chest in enumerate(chests)]
        ),
        lambda chests: np.where(np.arange(300)[:, None, None] % 4, chests, crop_halves(chests)),
    ],
    ids=["negatives", "halves", "noise", "masked", "turned", "some halves"],
)
def test_non_chest_detector_accepts_training_distribution(chests, photographs, transform):
    images = transform(chests)
    detector = fit_detector(np.vstack([images[:150], photographs[:1], np.zeros_like(images[:1])]))
    assert get_flagged_fraction(detector, images[150:]) <= 0.05
    assert get_flagged_fraction(detector, photographs[12:]) >= 0.95


def test_non_chest_detector_flags_chests(chests):
    assert set(fit_detector(draw_noise(20, 32)).detect_outliers(chests)) == {UNLIKE_TRAINING}


@pytest.mark.parametrize("groups", [np.arange(4), np.zeros(4), np.array(list("aabb"))])
def test_detector_fits_on_four_images(chests, groups):
    for images in chests, draw_noise(40, 32), np.zeros_like(chests):
        detector = OutlierDetector.fit(images[:4], groups)
        assert get_flagged_fraction(detector, images[4:]) <= 0.1
        assert detector.detect_shift(images, np.arange(len(images))) is None


def test_cropping_and_blur_are_detected_as_shift(detector, chests):
    for transform in (lambda image: image[3:-3, 3:-3], lambda image: gaussian_filter(image, 0.6)):
        shift = detector.detect_shift(make_thumbnails(map(transform, chests[200:])), np.arange(100))
        assert shift["is_shifted"]
        assert shift["auroc"] > 0.8


def test_shift_ignores_prevalence_and_repeated_images(chests):
    rng, shifts = np.random.default_rng(0), []
    for _ in range(40):
        training, remaining = np.split(rng.permutation(300), [40])
        weights = np.where(remaining % 3, 1, 3)
        test = rng.choice(remaining, 20, replace=False, p=weights / weights.sum()).repeat(3)
        shifts.append(fit_detector(chests[training]).detect_shift(chests[test], test))
    assert np.mean([shift["is_shifted"] for shift in shifts]) <= 0.05
    assert np.mean([shift["auroc"] for shift in shifts]) == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("count", [0, 5])
def test_shift_is_none_for_tiny_test_set(detector, chests, count):
    assert detector.detect_shift(chests[:count], np.arange(count)) is None


def test_detector_round_trips_through_storage(chests, photographs, tmp_path):
    detector, packer = fit_detector(np.vstack([chests[:30], crop_halves(chests[:30])])), Packer()
    index = json.dumps(packer.pack(detector))
    packer.write(tmp_path)
    loaded = Unpacker(tmp_path).unpack(json.loads(index))
    images = np.vstack([chests[30:60], crop_halves(chests[30:60]), photographs])
    assert loaded.detect_outliers(images).tolist() == detector.detect_outliers(images).tolist()
    assert loaded.detect_shift(images, np.arange(156)) == detector.detect_shift(
        images, np.arange(156)
    )


def test_embedding_weights_are_unchanged():
    digest = hashlib.sha256(EMBEDDING_WEIGHTS.read_bytes()).hexdigest()
    assert digest.startswith("b7c9a128456f4272")


def test_fit_preserves_global_rng_state(chests):
    state = torch.get_rng_state()
    fit_detector(chests[:4])
    assert torch.equal(torch.get_rng_state(), state)


def test_legacy_detector_reports_reasons_and_no_shift(chests):
    # Standardised, 16×16 pixels are 16 from zero. Only a blank image is not.
    legacy = LegacyOutlierDetector(np.zeros(272), np.zeros((272, 1)), limit=15)
    assert legacy.detect_outliers(np.stack([chests[0], 0 * chests[0]])).tolist() == [
        UNLIKE_TRAINING,
        "",
    ]
    assert legacy.detect_shift(chests, np.arange(300)) is None


def test_detectors_run_on_meta_tensors(chests):
    with_neighbourhood = fit_detector(np.vstack([chests[:30], draw_noise(30, 32)]))
    assert with_neighbourhood.neighbourhood
    legacy = LegacyOutlierDetector(np.zeros(272), np.zeros((272, 1)), limit=15)
    for detector in fit_detector(chests[:30]), with_neighbourhood, legacy:
        codes = detector.to("meta")(torch.empty(3, 1, 64, 64, device="meta"))
        assert (codes.shape, codes.dtype) == ((3,), torch.int64)
