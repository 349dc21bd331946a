"""Time `finetune` until it reaches the best validation AUROC of a timm script.

python benchmarks/finetuning.py NIH/Data_Entry_2017.csv WORK_DIRECTORY [--device cuda]

Both use the same blocks of one backbone, image size, training images and validation images. Each
clock starts with its process, and xrayfuse's cache is empty. On a busy machine, `--processor_time`
counts the main process's time instead, which omits the script's decoding but not xrayfuse's.
"""

import re
import time
from argparse import ArgumentParser
from pathlib import Path

from timing import run_python

from xrayfuse.model.configs import find_recipe


def record_validations(uses_processor_time: bool, *arguments: object) -> list[tuple[float, float]]:
    """Run Python, and return the seconds and AUROC of each validation."""
    start_time = time.time()
    _, log = run_python(*arguments)
    matches = re.findall(r"^validation: (\S+) (\S+) (\S+)$", log, re.MULTILINE)
    return [
        (float(processor_time) if uses_processor_time else float(stamp) - start_time, float(auroc))
        for stamp, processor_time, auroc in matches
    ]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--peer_epochs", type=int, default=10)
    parser.add_argument("--processor_time", action="store_true")
    options, extra_flags = parser.parse_known_args()
    run, network = options.work_directory / "run", find_recipe("finetune")["network"]

    ours = record_validations(
        options.processor_time,
        *("-m", "xrayfuse", "train", options.table, "--config", "finetune", "--out", run),
        *("--trainer.callbacks", "[{class_path: peers.finetune.AurocLogger}]", "--overwrite"),
        *("--trainer.accelerator", options.device, *extra_flags),
    )
    peer = record_validations(
        options.processor_time,
        *("-m", "peers.finetune", run / "splits.csv", options.peer_epochs, options.device),
        *(network["name"], network["size"], max(network["layers"]) + 1),
    )
    for name, curve in (("timm", peer), ("xrayfuse", ours)):
        points = ", ".join(f"{auroc:.3f} at {seconds:.0f} s" for seconds, auroc in curve)
        print(f"{name}: {points}")

    target_seconds, target = max(peer, key=lambda point: point[1])
    seconds = next((seconds for seconds, auroc in ours if auroc >= target), None)
    result = f"after {seconds:.0f} s ({seconds / target_seconds:.0%})" if seconds else "never"
    print(f"timm reaches {target:.3f} after {target_seconds:.0f} s, and xrayfuse {result}.")


if __name__ == "__main__":
    main()
