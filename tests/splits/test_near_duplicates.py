import io

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import affine_transform, gaussian_filter

from xrayfuse.data.phantoms import CLASSES, draw_phantom
from xrayfuse.io.rendering import THUMBNAIL_SIZE, WHITE
from xrayfuse.io.resizing import resize
from xrayfuse.splits.fingerprints import (
    FINGERPRINT_BYTES,
    FINGERPRINT_VERSION,
    compute_fingerprints,
)
from xrayfuse.splits.near_duplicates import find_connected_components, find_near_duplicates

SIZE = 160


def draw_ellipses(seed, size=SIZE, jitter=0.02, noise=0):
    """Draw a body and two lungs."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:size, :size] / size
    ellipses = [[0.5, 0.55, 0.45, 0.52], [0.32, 0.48, 0.14, 0.28], [0.68, 0.48, 0.14, 0.28]]
    body, left, right = (
        np.hypot((x - centre_x) / width, (y - centre_y) / height) < 1
        for centre_x, centre_y, width, height in ellipses + rng.uniform(-jitter, jitter, (3, 4))
    )
    return 0.2 + 0.5 * body - 0.3 * (left | right) + rng.normal(0, noise, x.shape)


def make_texture(seed):
    return gaussian_filter(np.random.default_rng(seed).normal(0, 0.4, (SIZE, SIZE)), 2.5)


def draw_chest(seed):
    return (draw_ellipses(seed) + make_texture(seed)).clip(0, 1)


def compress_jpeg(image):
    file = io.BytesIO()
    Image.fromarray(np.uint8(image * 255)).save(file, "JPEG", quality=50)
    return np.asarray(Image.open(file)) / 255


def resize_image(image, height=100, width=120):
    return resize(image.clip(0, 1).astype(np.float32), height, width)


def warp_image(image, degrees=0.0, zoom=1.0, shift_y=0.0, shift_x=0.0, **fill):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    matrix, size = np.array([[cos, -sin], [sin, cos]]) / zoom, np.array(image.shape)
    offset = size / 2 - matrix @ (size / 2 + size * [shift_y, shift_x])
    return affine_transform(image, matrix, offset, order=1, **fill)


def augment_image(image, rng):
    limits = np.array([15, 0.15, 0.15, 0.15])
    parameters = rng.uniform(-limits, limits) + np.array([0, 1, 0, 0])
    image = warp_image(image, *parameters, mode=rng.choice(["constant", "nearest", "reflect"]))
    image = np.rot90(image[:, :: rng.choice([1, -1])], rng.integers(4))
    return compress_jpeg(resize_image(image ** rng.uniform(0.7, 1.4)))


def find_duplicate_groups(fingerprints):
    return find_connected_components(find_near_duplicates(fingerprints), len(fingerprints))


def fingerprint_images(images):
    thumbnails = [resize_image(image, THUMBNAIL_SIZE, THUMBNAIL_SIZE) * WHITE for image in images]
    return compute_fingerprints(np.array(thumbnails, np.uint16))


CHESTS = [draw_chest(seed) for seed in range(40)]
TRANSFORMS = {
    "identical": lambda image: image,
    "resized": resize_image,
    "jpeg": compress_jpeg,
    "contrast": lambda image: 0.3 + 0.4 * image,
    "gamma": lambda image: image**1.6,
    "cropped evenly": lambda image: image[8:-8, 8:-8],
    "cropped unevenly": lambda image: image[8:, :-8],
    "resaved": lambda image: compress_jpeg(resize_image(image[3:-7, 8:-1] ** 0.7)),
    "mirrored": np.fliplr,
    "upside down": np.flipud,
    "rotated 90": np.rot90,
    "rotated": lambda image: warp_image(image, 15),
    "rotated oblong": lambda image: warp_image(resize_image(image, 120, 160), -15),
    "zoomed in": lambda image: warp_image(image, zoom=1.15),
    "zoomed out, on white": lambda image: warp_image(image, zoom=0.85, cval=1),
    "shifted, reflected": lambda image: warp_image(
        image, shift_y=0.15, shift_x=-0.15, mode="reflect"
    ),
    "all": lambda image: compress_jpeg(warp_image(image.T**0.7, -15, 0.85, 0.15, 0.15)),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_exactly_the_duplicates_are_found(transform):
    originals, copies = fingerprint_images(CHESTS), fingerprint_images(map(transform, CHESTS[:10]))
    pairs = find_near_duplicates(np.vstack([originals, copies]))
    assert pairs.tolist() == [[i, 40 + i] for i in range(10)]
    assert find_near_duplicates(copies[::-1], originals).tolist() == [[i, 9 - i] for i in range(10)]


def test_duplicates_of_one_image_form_one_group():
    versions = fingerprint_images(transform(CHESTS[0]) for transform in TRANSFORMS.values()).repeat(
        10, axis=0
    )
    fingerprints = np.vstack([versions, fingerprint_images(CHESTS[1:])])
    assert np.bincount(find_duplicate_groups(fingerprints)).tolist() == [len(versions)] + [1] * 39


@pytest.mark.parametrize("copies", [2, 6])
def test_augmented_copies_match_without_original(copies):
    rng = np.random.default_rng(0)
    fingerprints = fingerprint_images(
        augment_image(image, rng) for image in CHESTS for _ in range(copies)
    )
    groups = find_duplicate_groups(fingerprints).reshape(len(CHESTS), copies)
    assert (groups == groups[:, :1]).all(axis=1).mean() >= 0.95
    assert np.bincount(groups.ravel()).max() == copies


def test_shared_padding_and_text_do_not_match():
    images = np.array([warp_image(image, 15, 0.85, 0.15, 0.15) for image in CHESTS])
    images[:, 5:25, 5:85] = make_texture(99)[:20, :80] > 0
    assert not len(find_near_duplicates(fingerprint_images(images)))


def test_every_duplicate_in_either_set_is_paired():
    single, duplicates = (
        fingerprint_images(CHESTS[:1]),
        fingerprint_images([compress_jpeg(CHESTS[0])] * 12),
    )
    assert (
        len(find_near_duplicates(single, duplicates))
        == len(find_near_duplicates(duplicates, single))
        == 12
    )


def make_chain(step):
    """Return images in which each is a small perturbation of the previous one."""
    textures = [make_texture(0)]
    for seed in range(1, 60):
        textures.append(np.cos(step) * textures[-1] + np.sin(step) * make_texture(seed))
    return [0.5 + texture for texture in textures]


def test_chain_of_similar_images_is_broken():
    fingerprints = fingerprint_images(make_chain(0.4))
    assert len(find_near_duplicates(fingerprints[:2])) == 1
    assert np.bincount(find_duplicate_groups(fingerprints)).max() < 20


def test_duplicates_within_chain_share_a_group():
    images = make_chain(0.55)
    groups = find_duplicate_groups(fingerprint_images([*images, *map(np.fliplr, images)]))
    assert np.bincount(groups).max() < 40
    assert groups[:60].tolist() == groups[60:].tolist()


@pytest.mark.parametrize("size", [64, 96, 128])
def test_distinct_phantoms_do_not_match(size):
    rng = np.random.default_rng(0)
    images = [draw_phantom(name, size, rng) for name in CLASSES * 50]
    assert not len(find_near_duplicates(fingerprint_images(images)))


@pytest.mark.parametrize("size", [32, 64, 160])
@pytest.mark.parametrize(("jitter", "noise"), [(0.03, 0), (0.02, 0.01), (0, 0.05)])
def test_distinct_drawings_do_not_match(size, jitter, noise):
    images = [draw_ellipses(seed, size, jitter, noise) for seed in range(60)]
    assert not len(find_near_duplicates(fingerprint_images(images)))


def test_images_without_detail_do_not_match():
    flat = [np.full((32, 32), intensity) for intensity in (0, 0, 0.5, 1)]
    ramps = [np.linspace(0, top, 64) * np.ones((64, 1)) for top in (0.5, 0.8, 1)]
    noise = list(np.random.default_rng(0).random((50, 32, 32)))
    for images in flat, ramps, noise:
        assert not len(find_near_duplicates(fingerprint_images(images)))


def test_empty_and_single_image_sets_are_supported():
    empty, single = fingerprint_images([]), fingerprint_images(CHESTS[:1])
    assert empty.shape == (0, FINGERPRINT_BYTES)
    for pairs in (
        find_near_duplicates(empty),
        find_near_duplicates(single),
        find_near_duplicates(single, empty),
        find_near_duplicates(empty, single),
    ):
        assert pairs.shape == (0, 2)
        assert pairs.dtype.kind == "i"
    assert find_near_duplicates(single, single).tolist() == [[0, 0]]


def test_fingerprint_bytes_match_version():
    """If these bytes change, increment `FINGERPRINT_VERSION`."""
    sample = fingerprint_images(CHESTS[:1])[0, 20::140]
    assert FINGERPRINT_VERSION == 1
    assert sample.tolist() == [72, 55, 136, 121, 171, 34, 180, 136, 171, 170]
