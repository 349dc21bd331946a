"""Measure whole commands' time and memory on many distinct 64-pixel images, from a cold cache.

The images are random blends and crops of the real ones in a directory for each class.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import cv2
import numpy as np
import psutil
from timing import load_images

from xrayfuse.console import PROGRESS_VARIABLE

FEATURES = ["--features", "[{name: lbp, regions: 2}]", "--size", "64"]
JOBS = {
    "audit": ["--out", "audit"],
    "extract": [*FEATURES, "--out", "features.parquet"],
    "train": [*FEATURES, "--out", "run"],
}


def write_images(source: Path, directory: Path, count: int, side: int = 64) -> None:
    rng = np.random.default_rng(0)
    classes = sorted(path for path in source.iterdir() if path.is_dir())
    originals = [load_images(path, 700, size=side * 3 // 2) for path in classes]

    def crop_randomly(images: np.ndarray) -> np.ndarray:
        top, left, bottom, right = rng.integers(1, side // 4, 4)
        return cv2.resize(images[rng.integers(len(images))][top:-bottom, left:-right], (side, side))

    for path in classes:
        (directory / path.name).mkdir(parents=True)
    for index in range(count):
        label = index % len(classes)
        blend = np.mean([crop_randomly(originals[label]) for _ in range(3)], axis=0)
        pixels = (blend + rng.normal(0, 4, blend.shape)).clip(0, 255).astype(np.uint8)
        cv2.imwrite(str(directory / classes[label].name / f"blend{index}.png"), pixels)


def measure_command(arguments: list, cache: Path, stop_text: str = "") -> tuple[float, ...]:
    """Return the seconds, the processor seconds and the peak GB without memory-mapped files.

    Args:
        stop_text: Stop the command once it has printed this.
    """
    start_time, peak, log = time.perf_counter(), 0, cache.with_suffix(".log")
    with log.open("w") as output:
        process = psutil.Popen(
            [sys.executable, "-m", "xrayfuse", *map(str, arguments)],
            env=os.environ | {"XRAYFUSE_CACHE": str(cache), PROGRESS_VARIABLE: "1"},
            stdout=subprocess.DEVNULL,
            stderr=output,
        )
    while process.poll() is None and not (stop_text and stop_text in log.read_text()):
        memory = process.memory_info()
        processor_seconds = sum(process.cpu_times()[:2])
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.1)
    seconds = time.perf_counter() - start_time
    if process.returncode:
        raise SystemExit(f"{arguments[0]} failed: {log.read_text()[-2000:]}")
    if process.returncode is None:
        process.terminate()
        process.wait()
    return seconds, processor_seconds, peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=[20_000, 200_000, 1_000_000])
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--work", type=Path, required=True, help="keeps the images for later runs")
    options = parser.parse_args()
    for count in options.counts:
        images = options.work.resolve() / f"images-{count}"
        if not images.exists():
            write_images(options.directory, images.with_suffix(".partial"), count)
            images.with_suffix(".partial").rename(images)
        for job in options.only:
            with tempfile.TemporaryDirectory(dir=images.parent) as name, chdir(name):
                command, cache = [job, images, *JOBS[job]], Path("cache")
                results = {job: measure_command(command, cache)}
                if job == "train":
                    warm = measure_command(
                        [*command, "--overwrite"], cache, stop_text="Fitting heads"
                    )
                    results["a rerun starts to fit"] = warm
            for title, (seconds, processor_seconds, memory) in results.items():
                times = f"{seconds:7.1f} s {processor_seconds:7.1f} processor s"
                print(f"{count:>9,} {title:22} {times} {memory:5.2f} GB", flush=True)


if __name__ == "__main__":
    main()
