"""Measure near-duplicate detection: recall on planted copies, false merges, and time."""

import argparse
import io
import time
from collections.abc import Callable
from functools import reduce
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance

from xrayfuse.io.images import Images
from xrayfuse.io.rendering import THUMBNAIL_SIZE, WHITE
from xrayfuse.io.resizing import resize
from xrayfuse.splits.fingerprints import compute_fingerprints
from xrayfuse.splits.near_duplicates import find_connected_components, find_near_duplicates
from xrayfuse.splits.patient_names import parse_patient_ids

SUFFIXES = {".png", ".jpg", ".jpeg"}
FILLS = [
    *((cv2.BORDER_CONSTANT, grey) for grey in (0, 128, 255)),
    (cv2.BORDER_REPLICATE, 0),
    (cv2.BORDER_REFLECT_101, 0),
]
Transform = Callable[[Image.Image, np.random.Generator], Image.Image]


def rescale(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    factor = rng.uniform(0.5, 1.5)
    size = round(image.width * factor), round(image.height * factor)
    return image.resize(size, Image.Resampling(int(rng.integers(1, 4))))


def recompress(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=int(rng.integers(50, 76)))
    return Image.open(file)


def adjust_contrast(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return ImageEnhance.Contrast(image).enhance(rng.uniform(0.6, 1.4))


def adjust_gamma(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    power = 1.6 ** rng.uniform(-1, 1)
    return image.point(lambda grey: round(255 * (grey / 255) ** power))


def crop(image: Image.Image, margins: np.ndarray) -> Image.Image:
    left, top, right, bottom = margins * (image.size * 2)
    return image.crop((left, top, image.width - right, image.height - bottom))


def crop_randomly(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return crop(image, rng.uniform(0, 0.05, 4))


def crop_max(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Crop 5% from a random, non-empty subset of the sides."""
    return crop(image, 0.05 * (rng.integers(1, 16) >> np.arange(4) & 1))


def reorient(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return image.transpose(Image.Transpose(int(rng.integers(7))))


def apply_affine(image: Image.Image, rng: np.random.Generator, amounts: np.ndarray) -> Image.Image:
    """Rotate, zoom and shift by `amounts` times 15° or 15%, with a random border mode."""
    rotation, zoom, *shift = amounts
    centre = image.width / 2, image.height / 2
    matrix = cv2.getRotationMatrix2D(centre, 15 * rotation, 1 + 0.15 * zoom)
    matrix[:, 2] += 0.15 * np.multiply(shift, image.size)
    mode, grey = FILLS[rng.integers(len(FILLS))]
    return Image.fromarray(
        cv2.warpAffine(np.asarray(image), matrix, image.size, borderMode=mode, borderValue=grey)
    )


def apply_random_affine(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return apply_affine(image, rng, rng.uniform(-1, 1, 4))


def apply_max_affine(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return apply_affine(image, rng, rng.choice([-1, 1], 4))


def reorient_randomly(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return reorient(image, rng) if rng.integers(8) else image


REENCODING: list[Transform] = [adjust_gamma, adjust_contrast, rescale, recompress]
ALL_TRANSFORMS: list[Transform] = [
    crop_randomly,
    apply_random_affine,
    reorient_randomly,
    *REENCODING,
]
TRANSFORMS: dict[str, list[Transform]] = {
    "gamma, contrast, resized, JPEG": REENCODING,
    "cropped 5% on 1-4 sides": [crop_max],
    "mirrored or quarter-turned": [reorient],
    "turned, zoomed and shifted": [apply_random_affine],
    "by the full 15° and 15%": [apply_max_affine],
    "all together": ALL_TRANSFORMS,
}


def make_thumbnail(path: Path, transforms: list[Transform], rng: np.random.Generator) -> np.ndarray:
    image = reduce(
        lambda image, transform: transform(image, rng), transforms, Image.open(path).convert("L")
    )
    pixels = np.asarray(image, np.float32) / 255
    return np.rint(resize(pixels, THUMBNAIL_SIZE, THUMBNAIL_SIZE) * WHITE).astype(np.uint16)


def report_recall(paths: list[Path], fingerprints: np.ndarray, count: int) -> None:
    """Plant copies among the images. A copy is detected if it joins its original's group."""
    rng = np.random.default_rng(0)

    def fingerprint_copies(originals: np.ndarray, transforms: list[Transform]) -> np.ndarray:
        return compute_fingerprints(
            np.stack([make_thumbnail(paths[index], transforms, rng) for index in originals])
        )

    def print_recall(
        name: str, gallery: np.ndarray, originals: np.ndarray, planted: np.ndarray
    ) -> None:
        groups = compute_groups(np.vstack([gallery, planted]))
        is_detected = groups[originals] == groups[len(gallery) :]
        print(f"{name:<38}{is_detected.mean():7.1%} of {len(is_detected):,} found", flush=True)

    for name, transforms in TRANSFORMS.items():
        originals = rng.permutation(len(paths))[:count]
        print_recall(name, fingerprints, originals, fingerprint_copies(originals, transforms))
    for name in ("all together", "by the full 15° and 15%"):
        gallery = fingerprints.copy()
        gallery[originals] = fingerprint_copies(originals, TRANSFORMS[name])
        print_recall(
            f"two copies, {name}",
            gallery,
            originals,
            fingerprint_copies(originals, TRANSFORMS[name]),
        )


def report_merges(paths: list[Path], fingerprints: np.ndarray) -> None:
    """Print an upper bound on false merges: real copies under two names count too."""
    patient_ids = parse_patient_ids([str(path) for path in paths])
    patients = pd.Series(
        np.where(patient_ids == "", np.arange(len(paths)).astype(str), patient_ids)
    )
    by_group = patients.groupby(compute_groups(fingerprints))
    sizes, merged = by_group.transform("size"), by_group.transform("nunique") > 1
    print(
        f"{(sizes > 1).sum():,} of {len(paths):,} images have a copy; largest group {sizes.max()}"
    )
    print(f"{merged.mean():.2%} are merged with an image not named as the same patient's")


def report_time(thumbnails: np.ndarray, count: int) -> None:
    """Time grouping on `count` distinct blends, and on `count` augmented copies."""
    rng = np.random.default_rng(0)
    uint8_thumbnails = (thumbnails >> 8).astype(np.uint8)
    sets = {
        "distinct": (rng.choice(thumbnails, 6).mean(axis=0) for _ in range(count)),
        "augmented": (
            np.asarray(
                apply_random_affine(
                    Image.fromarray(uint8_thumbnails[index % len(uint8_thumbnails)]), rng
                )
            )
            for index in range(count)
        ),
    }
    for name, images in sets.items():
        stacked = np.stack([image.astype(np.uint16) for image in images])
        start, cpu_start = time.perf_counter(), time.process_time()
        groups = compute_groups(compute_fingerprints(stacked))
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_start
        print(
            f"{count:,} {name} images, in {groups.max() + 1:,} groups, "
            f"take {seconds:.1f} s ({cpu:.1f} s of CPU)"
        )


def compute_groups(fingerprints: np.ndarray) -> np.ndarray:
    return find_connected_components(find_near_duplicates(fingerprints), len(fingerprints))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="searched for 8-bit PNG and JPEG files")
    parser.add_argument("--planted", type=int, default=500, help="copies of each kind")
    parser.add_argument("--timed", type=int, default=20_000, help="how many images to time")
    options = parser.parse_args()
    paths = sorted(path for path in options.directory.rglob("*") if path.suffix.lower() in SUFFIXES)
    if not paths:
        raise SystemExit(f"{options.directory}: no PNG or JPEG files")
    thumbnails = Images([str(path) for path in paths]).load_resized([THUMBNAIL_SIZE])[
        THUMBNAIL_SIZE
    ][:]
    fingerprints = compute_fingerprints(thumbnails)
    report_recall(paths, fingerprints, options.planted)
    report_merges(paths, fingerprints)
    report_time(thumbnails, options.timed)


if __name__ == "__main__":
    main()
