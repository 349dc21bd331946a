"""Measure the outlier detector: its flag rates, and which test sets it reports as shifted."""

import argparse
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from xrayfuse.evaluation.outliers import MAX_ROWS, OutlierDetector
from xrayfuse.io.contrast import normalize_contrast
from xrayfuse.io.images import Images
from xrayfuse.io.readers import read_image
from xrayfuse.io.rendering import THUMBNAIL_SIZE, quantize_to_uint16
from xrayfuse.io.resizing import resize

CROP_COUNT = 20
TRAINING_SIZES = (60, 200, MAX_ROWS)
TEST_SIZES = (30, 100, MAX_ROWS)
DRAW_COUNT = 5


class ImageSet(NamedTuple):
    thumbnails: np.ndarray
    patients: np.ndarray

    def select(self, rows: np.ndarray) -> "ImageSet":
        return ImageSet(self.thumbnails[rows], self.patients[rows])

    def sample(self, count: int, rng: np.random.Generator) -> "ImageSet":
        return self.select(rng.permutation(len(self.patients))[:count])


def read_image_set(paths: list[Path], patients: list[str]) -> ImageSet:
    decoded = Images([str(path) for path in paths])
    return ImageSet(
        decoded.load_resized([THUMBNAIL_SIZE])[THUMBNAIL_SIZE][:], np.array(patients, str)
    )


def read_hospitals(data: Path) -> dict[str, ImageSet]:
    """Read each site. `nih` and `kermany` keep only the view classifier's held-out patients."""
    hospitals = {}
    nih = {path: path.name.partition("_")[0] for path in sorted(data.glob("nih/images/*"))}
    table = pd.read_csv(data / "kermany/labels.csv")
    kermany = dict(zip(data / "kermany" / table["path"], table["patient"], strict=True))
    for name, patients in {"nih": nih, "kermany": kermany}.items():
        held_out = {
            path: patient
            for path, patient in patients.items()
            if zlib.crc32(patient.encode()) % 5 == 0
        }
        hospitals[name] = read_image_set(list(held_out), list(held_out.values()))
    table = pd.read_csv(data / "lungs/sources.csv")
    hospitals["lungs"] = read_image_set(
        list(data / "lungs/images" / table["file"]), table["patient"]
    )
    patterns = {"shenzhen": "*.jpg", "figure1": "images/*", "radiography": "*/*.png"}
    patterns["openi"] = "**/*.jpg"
    for name, pattern in patterns.items():
        paths = sorted((data / name).glob(pattern))
        hospitals[name] = read_image_set(paths, [path.stem.rstrip("abcdef") for path in paths])
    return hospitals


def make_thumbnail(pixels: np.ndarray) -> np.ndarray:
    return quantize_to_uint16(resize(normalize_contrast(pixels), THUMBNAIL_SIZE, THUMBNAIL_SIZE))


def read_with_crops(directory: Path, rng: np.random.Generator) -> np.ndarray:
    """Return thumbnails of each whole image, and of crops of 30% to 100% of each side."""
    thumbnails = []
    for path in sorted(directory.iterdir()):
        pixels = resize(read_image(path), 512, 512)
        thumbnails.append(make_thumbnail(pixels))
        for height, width in rng.integers(154, 512, (CROP_COUNT - 1, 2)):
            top, left = rng.integers(512 - height), rng.integers(512 - width)
            thumbnails.append(make_thumbnail(pixels[top : top + height, left : left + width]))
    return np.stack(thumbnails)


def pad_thumbnails(thumbnails: np.ndarray, rows: int, columns: int) -> np.ndarray:
    return np.stack(
        [make_thumbnail(np.pad(image, [(rows,) * 2, (columns,) * 2])) for image in thumbnails]
    )


def add_outliers(images: ImageSet, photographs: np.ndarray, rng: np.random.Generator) -> ImageSet:
    first = images.thumbnails[0]
    outliers = [np.zeros_like(first), ~first, rng.choice(photographs)]
    return ImageSet(
        np.vstack([images.thumbnails, outliers]), np.r_[images.patients, ["a", "b", "c"]]
    )


def report_flags(hospitals: dict[str, ImageSet], non_frontals: dict[str, np.ndarray]) -> None:
    rng = np.random.default_rng(0)
    tests = {name: images.thumbnails for name, images in hospitals.items()}
    images = np.vstack([tests[name] for name in ("shenzhen", "figure1", "lungs")])
    tests |= non_frontals | {
        "black bars at the sides": pad_thumbnails(images, 0, 20),
        "black bars all round": pad_thumbnails(images, 10, 10),
        "a tenth cut off each edge": np.stack(
            [make_thumbnail(image[6:-6, 6:-6]) for image in images]
        ),
        "negative": ~images,
        "sideways": np.rot90(images, axes=(1, 2)),
        "upside down": np.rot90(images, 2, axes=(1, 2)),
    }
    detectors = [
        OutlierDetector.fit(
            *add_outliers(training.sample(size, rng), non_frontals["photographs"], rng)
        )
        for training in hospitals.values()
        for size in TRAINING_SIZES
    ]
    print(
        f"Flagged, minimum and maximum over {len(detectors)} training sets with three outliers each"
    )
    for name, thumbnails in tests.items():
        rates = [np.mean(detector.detect_outliers(thumbnails) != "") for detector in detectors]
        print(f"{name:<28}{min(rates):7.1%}{max(rates):7.1%} of {len(thumbnails):,}", flush=True)


def report_shifts(hospitals: dict[str, ImageSet]) -> None:
    rng, results = np.random.default_rng(0), []
    for name, images in hospitals.items():
        for size in TRAINING_SIZES * DRAW_COUNT:
            patients = np.unique(images.patients)
            is_test = np.isin(images.patients, rng.permutation(patients)[: len(patients) // 3])
            detector = OutlierDetector.fit(*images.select(~is_test).sample(size, rng))
            for other, test in (hospitals | {name: images.select(is_test)}).items():
                for count in TEST_SIZES:
                    if shift := detector.detect_shift(*test.sample(count, rng)):
                        results.append({"training": name, "test": other, "at most": count} | shift)
    table = pd.DataFrame(results)
    for column in ("is_shifted", "auroc"):
        print(f"\nMean of {column}\n{table.pivot_table(column, 'training', 'test').round(2)}")
    table["same hospital"] = table["training"] == table["test"]
    by_size = table.pivot_table("is_shifted", "same hospital", "at most")
    print(f"\nShifted, by the number of test images\n{by_size.round(3)}")


def report_time(images: ImageSet) -> None:
    images, start = images.sample(MAX_ROWS, np.random.default_rng(0)), time.process_time()
    detector = OutlierDetector.fit(*images)
    fitted = time.process_time()
    detector.detect_outliers(images.thumbnails)
    seconds_per_image = (time.process_time() - fitted) / len(images.patients)
    print(
        f"\nCPU time: {fitted - start:.2f} s to fit, and {seconds_per_image * 1000:.2f} ms an image"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    directories = "nih, kermany, lungs, shenzhen, figure1, radiography, openi and openi_lateral"
    parser.add_argument("data", type=Path, help=f"holds the directories {directories}")
    parser.add_argument("photographs", type=Path)
    parser.add_argument("screenshots", type=Path)
    options = parser.parse_args()
    hospitals, rng = read_hospitals(options.data), np.random.default_rng(0)
    laterals = sorted(options.data.glob("openi_lateral/*.jpg"))
    # The synthetic training laterals were designed after inspecting half 0, and never half 1.
    halves = np.array([zlib.crc32(path.name.encode()) % 2 for path in laterals])
    lateral_thumbnails = Images(list(map(str, laterals))).thumbnails[:]
    non_frontals = {
        "laterals, inspected half": lateral_thumbnails[halves == 0],
        "laterals, unseen half": lateral_thumbnails[halves == 1],
        "photographs": read_with_crops(options.photographs, rng),
        "screenshots": read_with_crops(options.screenshots, rng),
    }
    report_flags(hospitals, non_frontals)
    report_shifts(hospitals)
    report_time(hospitals["radiography"])


if __name__ == "__main__":
    main()
