"""Time the Python functions on small and large sets of images with findings.

The recipe is `fast`. Its features are in the cache for every job that trains.
"""

import argparse
import tempfile
import time
from pathlib import Path

import pandas as pd

import xrayfuse
from xrayfuse.data.manifest import read_manifest

HEADS = ["svm", "softmax", "mlp", "lightgbm"]


def time_jobs(
    table: pd.DataFrame, new_table: pd.DataFrame, heads: list[str], work_directory: Path
) -> None:
    def time_call(title: str, function, *arguments, **options):
        start_time = time.perf_counter()
        result = function(*arguments, **options)
        print(f"{len(table):>6,} {title:34} {time.perf_counter() - start_time:7.2f} s", flush=True)
        return result

    run = xrayfuse.train(table, work_directory / "first", "fast")
    for head in heads:
        time_call(f"train, {head}", xrayfuse.train, table, work_directory / head, "fast", head=head)
    time_call("extract to a DataFrame", xrayfuse.extract, table, config="fast")
    time_call("figures", xrayfuse.figures, run)
    time_call(
        f"calibrate on {len(new_table)}",
        xrayfuse.calibrate,
        run,
        new_table,
        work_directory / "local",
    )
    arrays = [xrayfuse.read_image(path) for path in new_table["path"]]
    time_call(f"predict {len(new_table)} files", run.predict, new_table)
    time_call(f"predict {len(new_table)} arrays", run.predict, arrays)
    time_call("predict one array", run.predict, arrays[0])
    time_call("explain five", xrayfuse.explain, run, new_table[:5], work_directory / "explained")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="with findings and patients")
    parser.add_argument("--counts", type=int, nargs="+", default=[400, 2400])
    parser.add_argument("--heads", nargs="*", default=HEADS)
    options = parser.parse_args()
    table = read_manifest(options.table).table[["path", "label", "patient"]]
    table = table.sample(frac=1, random_state=0).drop_duplicates("patient")
    for count in options.counts:
        with tempfile.TemporaryDirectory() as work_directory:
            time_jobs(table[:count], table[-(count // 8) :], options.heads, Path(work_directory))


if __name__ == "__main__":
    main()
