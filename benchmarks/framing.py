"""Measure how exact and how stable the frame is, and what it does for transfer to another site."""

import argparse
from pathlib import Path

import numpy as np
import torch
from disturbances import DISTURBANCES, add_labels_and_padding, crop_edges
from PIL import Image
from public_sets import SETS, read_set
from scipy.ndimage import find_objects
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from xrayfuse import read_image
from xrayfuse.features.scattering import Scattering
from xrayfuse.networks.weights import load_weights
from xrayfuse.preprocess.options import PreprocessOptions
from xrayfuse.preprocess.preprocessor import Preprocessor

SAMPLE_SIZE = 500
SMALL_SITE_SIZE, SPLIT_COUNT = 110, 30
BATCH_SIZE = 16
VARIANTS = {
    "frame, percentile": {"frame": True},
    "frame, robust": {"frame": True, "contrast": "robust"},
    "lung crop, percentile": {"lungs": "crop"},
    "lung crop, minmax": {"lungs": "crop", "contrast": "minmax"},
}


def build_preprocessor(framer_file: Path | None, **options) -> Preprocessor:
    preprocessor = Preprocessor(PreprocessOptions(**options))
    if framer_file and preprocessor.framer:
        load_weights(preprocessor.framer, framer_file)
    return preprocessor


def to_tensors(images: list[Image.Image]) -> list[torch.Tensor]:
    return [torch.from_numpy(np.array(image)) for image in images]


def report_edge_errors(title: str, frames: np.ndarray, references: np.ndarray) -> None:
    """Print each edge's offset from the reference, in percent of the reference's extent."""
    offsets = 100 * (frames - references) / np.tile(references[:, 2:] - references[:, :2], 2)
    medians = np.median(offsets, axis=0)
    deviations = abs(offsets - medians).mean(axis=0)
    print(f"{title}: median {medians.round(1)}, mean deviation from it {deviations.round(1)}")


def measure_boxes(data: Path, framing: Preprocessor) -> None:
    paths, rng = sorted(data.glob("lungs/images/*")), np.random.default_rng(0)
    images = [Image.open(path).convert("L") for path in paths]
    masks = [read_image(data / "lungs/masks" / path.name, "minmax") > 0.5 for path in paths]
    slices = [find_objects(mask.astype(int))[0] for mask in masks]
    lung_boxes = np.array([[x.start, y.start, x.stop, y.stop] for y, x in slices])
    frames = framing(to_tensors(images)).boxes.numpy()
    report_edge_errors("left, top, right and bottom against the masks", frames, lung_boxes)
    coverage = [
        mask[top:bottom, left:right].sum() / mask.sum()
        for mask, (left, top, right, bottom) in zip(masks, frames, strict=True)
    ]
    print(
        f"lungs kept: mean {np.mean(coverage):.3f}, 5th centile {np.quantile(coverage, 0.05):.3f}"
    )
    for name in ("CLAHE", "burnt-in labels"):
        changed = framing(to_tensors([DISTURBANCES[name](image, rng) for image in images]))
        report_edge_errors(f"after {name}", changed.boxes.numpy(), frames)
    bars = rng.integers(images[0].width // 2, size=(len(images), 2, 2))
    padded = framing([torch.from_numpy(np.pad(*pair)) for pair in zip(images, bars, strict=True)])
    report_edge_errors(
        "after black bars", padded.boxes.numpy() - np.tile(bars[:, ::-1, 0], 2), frames
    )


def simulate_site(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Darken the lungs, vary the field, and add labels and padding, as in Montgomery's files."""
    exponent = rng.uniform(1.3, 2.3)
    image = image.point(lambda level: round(255 * (level / 255) ** exponent))
    return add_labels_and_padding(crop_edges(image, rng), rng)


@torch.no_grad()
def extract_features(images: list[Image.Image], preprocessor: Preprocessor) -> np.ndarray:
    extractor = Scattering(regions=6)
    resized = preprocessor(to_tensors(images), [extractor.size]).resized[extractor.size]
    return torch.cat([extractor(batch) for batch in resized.split(BATCH_SIZE)]).numpy()


def score_transfer(clean: np.ndarray, shifted: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return mean AUROCs: few shifted to many clean images, the reverse, and clean to clean."""

    def score(source: np.ndarray, target: np.ndarray, train: np.ndarray, test: np.ndarray) -> float:
        head = make_pipeline(StandardScaler(), Ridge(source.shape[1] / 2))
        head.fit(source[train], labels[train])
        return roc_auc_score(labels[test], head.predict(target[test]))

    splitter = StratifiedShuffleSplit(SPLIT_COUNT, train_size=SMALL_SITE_SIZE, random_state=0)
    scores = [
        [
            score(shifted, clean, small, large),
            score(clean, shifted, large, small),
            score(clean, clean, small, large),
        ]
        for small, large in splitter.split(clean, labels)
    ]
    return np.mean(scores, axis=0)


def read_sites(data: Path) -> tuple[list[Image.Image], list[Image.Image], np.ndarray]:
    """Return Shenzhen's images, their shifted copies, and whether each shows tuberculosis."""
    paths, rng = sorted(data.glob("shenzhen/**/*_[01].*")), np.random.default_rng(0)
    clean = [Image.open(path).convert("L") for path in paths]
    labels = np.array([path.stem.endswith("_1") for path in paths])
    return clean, [simulate_site(image, rng) for image in clean], labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="as for accuracy.py, with lungs/{images,masks}")
    parser.add_argument("--framer", type=Path, help="other weights, such as a stored model's")
    arguments = parser.parse_args()
    framing = build_preprocessor(arguments.framer, frame=True)
    measure_boxes(arguments.data, framing)
    for name in SETS:
        paths = read_set(arguments.data, name)["path"].sample(SAMPLE_SIZE, random_state=0)
        images = to_tensors([Image.open(path).convert("L") for path in paths])
        print(f"{name}: {framing(images).warnings.bool().sum()} of {SAMPLE_SIZE} stay whole")
    *sites, labels = read_sites(arguments.data)
    for name, options in VARIANTS.items():
        preprocessor = build_preprocessor(arguments.framer, **options)
        features = [extract_features(images, preprocessor) for images in sites]
        print(f"{name}: {score_transfer(*features, labels).round(3)}")


if __name__ == "__main__":
    main()
