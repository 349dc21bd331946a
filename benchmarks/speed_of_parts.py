"""Time features, preprocessing, frozen backbones and decoding per image, beside their peers."""

import os
import tempfile
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from joblib import cpu_count
from peers import backbones, decoding, descriptors, filters, texture
from timing import load_images, measure_best_time, print_row, time_peer

from xrayfuse import features
from xrayfuse.io.images import Images
from xrayfuse.io.preprocessing import Preprocessing
from xrayfuse.preprocess.options import PreprocessOptions
from xrayfuse.preprocess.steps import apply_filters
from xrayfuse.runtime.batches import choose_batch_size, run_batches

BACKBONES = ["resnet18.a1_in1k", "resnet50.a1_in1k", "vit_small_patch14_dinov2.lvd142m"]
OPENCV_HOG = {"OpenCV 4": texture.compute_hog_opencv} if texture.HAS_OPENCV_HOG else {}
FEATURES = {
    features.LBP: {"scikit-image": texture.compute_lbp_skimage},
    features.HOG: {"scikit-image": texture.compute_hog_skimage, **OPENCV_HOG},
    features.Gabor: {
        "OpenCV filter2D": texture.compute_gabor_opencv,
        "scipy.fft, batched": texture.compute_gabor_scipy,
        "scipy.fft, folded": texture.compute_gabor_scipy_folded,
    },
    features.Scattering: {"OpenCV sepFilter2D": texture.compute_scattering_opencv},
    features.GaborMap: {"OpenCV sepFilter2D": texture.compute_gabor_map_opencv},
    features.Statistics: {"scikit-image, SciPy, PyWT": descriptors.compute_statistics},
    features.Haralick: {"scikit-image": descriptors.compute_haralick},
    features.SURF: {"mahotas": descriptors.compute_surf},
}
SLOW_PEERS = ("OpenCV filter2D", "scipy.fft, batched")  # Skipped with --device cuda.
STEPS = [
    ("median", 3, {"OpenCV": partial(filters.apply_median, side=3)}),
    ("median", 5, {"OpenCV": partial(filters.apply_median, side=5)}),
    ("gaussian", 1.0, {"OpenCV": filters.apply_gaussian}),
    ("clahe", 2.0, {"OpenCV": filters.apply_clahe}),
    ("normalize", "minmax", {"OpenCV": filters.normalize_minmax}),
    ("normalize", "standard", {"NumPy": filters.normalize_standard}),
    ("window", (0.1, 0.9), {"NumPy": filters.apply_window}),
]


def time_features(options: Namespace) -> None:
    for family in (family for family in FEATURES if family.__name__ in options.features):
        extractor = family()
        for count in options.batches:
            # A quarter as many where the images have four times the pixels.
            count = count // (4 if extractor.size == 512 else 1) or 1
            images = load_images(options.directory, count, extractor.size)
            our_seconds = measure_best_time(
                _build_extraction_job(extractor, images, options.device)
            ) / len(images)
            for name, peer in FEATURES[family].items():
                subset = images[: 64 * torch.get_num_threads()]
                if name not in SLOW_PEERS or options.device == "cpu":
                    peer_seconds = time_peer(peer, subset) / len(subset)
                    print_row(family.__name__, name, len(images), peer_seconds, our_seconds)


def time_preprocessing(options: Namespace) -> None:
    images = load_images(options.directory, max(options.batches), 256)
    floats = images / np.float32(255)
    for step, value, peers in STEPS:
        our_seconds = time_peer(
            partial(apply_filters, options=PreprocessOptions(**{step: value})), floats
        )
        for name, peer in peers.items():
            peer_seconds = time_peer(peer, floats)
            print_row(
                f"{step} {value}",
                name,
                len(images),
                peer_seconds / len(images),
                our_seconds / len(images),
            )


def time_backbones(options: Namespace) -> None:
    """Time each backbone. Every repeat includes building the copy optimised for inference."""
    images = load_images(options.directory, max(options.batches), 224)
    count = len(images)
    for name in BACKBONES:
        frozen = features.Frozen(name, size=224)
        our_seconds = measure_best_time(_build_extraction_job(frozen, images, options.device))
        for peer, run in backbones.build_jobs(name, images, options.device, options.work_directory):
            print_row(
                name.partition(".")[0][:22],
                peer,
                count,
                measure_best_time(run) / count,
                our_seconds / count,
            )


def time_decoding(options: Namespace) -> None:
    for job, peer, files_per_core, write, read in decoding.FORMATS:
        images = load_images(options.directory, files_per_core * cpu_count(), 1024)
        with tempfile.TemporaryDirectory(dir=options.work_directory) as name:
            directory, count = Path(name), len(images)
            with ThreadPoolExecutor(cpu_count()) as pool:
                paths = list(pool.map(write, images, [directory / str(n) for n in range(count)]))
            jobs = [
                partial(decoding.decode_to_file, read, paths, directory / "peer.npy"),
                partial(_decode_with_empty_cache, paths, directory, options.device),
            ]
            print_row(job, peer, count, *(measure_best_time(run, 3, 10) / count for run in jobs))


def _decode_with_empty_cache(paths: list[str], work_directory: Path, device: str) -> None:
    os.environ["XRAYFUSE_CACHE"] = tempfile.mkdtemp(dir=work_directory)
    Images(paths).decode([224], Preprocessing().to(device))


def _build_extraction_job(
    extractor: features.Extractor, images: np.ndarray, device_name: str
) -> Callable[[], None]:
    """Return a job that maps uint16 images on the host to host features with `run_batches`."""
    device, stored = torch.device(device_name), images.astype(np.uint16) * 257

    def run() -> None:
        extract, batch_size = (
            extractor.build_inference_function(device, len(stored)),
            choose_batch_size(extractor.size, device),
        )
        batches = (
            (start, [stored[start : start + batch_size]])
            for start in range(0, len(stored), batch_size)
        )
        for _ in run_batches(lambda inputs: [extract(*inputs)], batches, device):
            pass

    return run
