"""Time each job beside its peer, in the same run and on the same cores."""

import argparse
import os
import tempfile
from pathlib import Path

from speed_of_commands import (
    time_boosters,
    time_compare,
    time_default,
    time_epoch,
    time_fast,
    time_findings,
    time_predict,
    time_start,
    time_train,
)
from speed_of_parts import (
    FEATURES,
    time_backbones,
    time_decoding,
    time_features,
    time_preprocessing,
)
from timing import print_header

JOBS = {
    "features": time_features,
    "preprocessing": time_preprocessing,
    "backbones": time_backbones,
    "decoding": time_decoding,
    "start": time_start,
    "train": time_train,
    "compare": time_compare,
    "default": time_default,
    "fast": time_fast,
    "predict": time_predict,
    "findings": time_findings,
    "boosters": time_boosters,
    "epoch": time_epoch,
}
MAIN_JOBS = ["decoding", "fast", "default", "predict"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add_argument, count_list = parser.add_argument, {"type": int, "nargs": "+", "metavar": "N"}
    add_argument("directory", type=Path, help="a subdirectory of PNG or JPEG files for each class")
    add_argument(
        "extra_sources", type=Path, nargs="*", help="data sets for jobs that need more images"
    )
    add_argument("--only", nargs="+", choices=JOBS, default=MAIN_JOBS, help="jobs")
    add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="for xrayfuse and timm")
    add_argument(
        "--batches", default=[16, 256], help="images for features and backbones", **count_list
    )
    add_argument(
        "--features", nargs="+", default=[family.__name__ for family in FEATURES], help="families"
    )
    add_argument(
        "--default_images", default=[600], help="images for `default` and boosters", **count_list
    )
    add_argument("--train_images", default=[2100, 7000], help="images for `train`", **count_list)
    add_argument("--compare_images", default=[300, 2100], help="images for `compare`", **count_list)
    add_argument("--predict_images", type=int, default=2000, help="images for `predict`")
    add_argument("--findings", type=Path, help="a multi-label table beside its images")
    add_argument("--findings_images", type=int, default=1000, help="rows of that table")
    add_argument("--cached_features", action="store_true", help="for `findings`")
    add_argument("--epochs", type=int, default=2, help="timed epochs")
    options = parser.parse_args()
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print_header()
    with tempfile.TemporaryDirectory() as work_directory:
        options.work_directory = Path(work_directory)
        for job in options.only:
            JOBS[job](options)


if __name__ == "__main__":
    main()
