"""Test `--network NAME` against that backbone's frozen features, on the Shenzhen set."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from public_sets import read_set

import xrayfuse
from xrayfuse.model.configs import find_recipe

# Small images let a processor train every layer. DINOv2's size is a multiple of its patches.
SIZES = {
    "resnet18.a1_in1k": 64,
    "vit_small_patch14_dinov2.lvd142m": 70,
    "convnext_tiny.fb_in22k": 64,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has the subdirectory shenzhen")
    parser.add_argument("--work", type=Path, required=True)
    options = parser.parse_args()
    table = read_set(options.data, "shenzhen")
    is_test = table.index.isin(table.sample(frac=0.5, random_state=0).index)
    table["split"] = np.where(is_test, "test", "train")
    for name, size in SIZES.items():
        train = partial(xrayfuse.train, table, size=size, resume=True)
        tuned = train(options.work / name / "tuned", network=name)
        alone = train(options.work / name / "frozen", features=[name])
        # `--network` keeps the features of `default`, so this is the stricter baseline.
        features = [*find_recipe("default")["features"], name]
        fused = train(options.work / name / "fused", "default", features=features)
        print(name, "is_start_kept:", tuned.metrics["fits"][0]["network"]["is_start_kept"])
        for baseline in (alone, fused):
            comparison = xrayfuse.compare_runs([baseline, tuned])
            comparison["accuracy"] = [run.metrics["accuracy"]["value"] for run in (baseline, tuned)]
            print(comparison.round(3).to_string(), flush=True)


if __name__ == "__main__":
    main()
