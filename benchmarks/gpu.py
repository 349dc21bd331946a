"""Run the CUDA tests and measure the GPU table.

The images are random blends of those in the class directories, so a small data set is enough.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from scale import write_images

BENCHMARK_DIRECTORY = Path(__file__).parent
TEST_DIRECTORY = BENCHMARK_DIRECTORY.parent / "tests"
FEATURES = ["LBP", "HOG", "Gabor", "Scattering", "Haralick"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--images", type=int, default=4096)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as blend_directory:
        write_images(options.directory, Path(blend_directory), options.images, side=256)
        speed_command = [
            BENCHMARK_DIRECTORY / "speed.py",
            blend_directory,
            "--device",
            "cuda",
            "--features",
            *FEATURES,
        ]
        speed_command += ["--batches", options.images, "--default_images", options.images]
        commands = [
            ["-m", "pytest", "--quiet", "--tb=short", "-k", "cuda or gpu", TEST_DIRECTORY],
            [*speed_command, "--only", "features", "backbones", "epoch", "default", "predict"],
            [BENCHMARK_DIRECTORY / "precision.py", options.directory],
        ]
        exit_codes = [subprocess.call([sys.executable, *map(str, command)]) for command in commands]
    raise SystemExit(any(exit_codes))


if __name__ == "__main__":
    main()
