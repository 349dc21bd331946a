"""Runs many jobs in a row on two CPU ranks. Each rank pickles what its calls returned."""

import json
import os
import pickle
import sys
from pathlib import Path

import torch

import xrayfuse
from xrayfuse.features import LBP

TWO_DEVICES = {"devices": 2, "accelerator": "cpu"}
ONE_EPOCH = TWO_DEVICES | {"max_epochs": 1}


class FailsOnSecondRank(LBP):
    def extract(self, images):
        if len(images) > 3 and os.environ.get("LOCAL_RANK") == "1":
            raise RuntimeError("injected failure")
        return super().extract(images)


def run_jobs(phantoms, test_set, out, frozen):
    run = xrayfuse.train(phantoms, out / "run", trainer=TWO_DEVICES, **frozen)
    results = {"train": run.metrics}
    try:
        xrayfuse.train(phantoms, out / "run", trainer=TWO_DEVICES, **frozen)
    except xrayfuse.XrayfuseError as error:
        results["error"] = str(error)
    results["extract"] = xrayfuse.extract(phantoms, run=run, trainer=TWO_DEVICES)
    results["predict"] = xrayfuse.predict(run, test_set, trainer=TWO_DEVICES)
    image = min(test_set.rglob("*.png"))  # Fewer images than ranks.
    results["predict_one"] = xrayfuse.predict(run, image, out / "one.csv", trainer=TWO_DEVICES)
    results["evaluate"] = xrayfuse.evaluate(run, test_set, out / "scores", trainer=TWO_DEVICES)
    results["calibrate"] = xrayfuse.calibrate(
        run, test_set, out / "local", trainer=TWO_DEVICES
    ).metrics
    features = ["multi_rank_script.FailsOnSecondRank", "lbp"]
    results["compare"] = xrayfuse.compare(
        phantoms, out / "ranking", features=features, heads="knn", size=48, trainer=TWO_DEVICES
    )

    def train_network(name, source, config="demo", **settings):
        results[name] = xrayfuse.train(source, out / name, config, size=32, **settings).metrics

    table, numbers = out / "labels.csv", {"label_column": "age"}
    train_network("one_device", phantoms, trainer={"max_epochs": 1, "accelerator": "cpu"})
    train_network("findings", table, trainer=ONE_EPOCH)
    train_network("numbers", table, trainer=ONE_EPOCH, task="regression", data=numbers)
    attention = {"name": "attention", "model": "test_vit", "layers": [0], "weights": "random"}
    train_network("attention", phantoms, None, trainer=ONE_EPOCH, features=[], network=attention)
    backbone, fitted = {"name": "test_vit", "weights": "random"}, {"start": "fitted"}
    train_network("fitted", phantoms, trainer=ONE_EPOCH, network=backbone, training=fitted)
    return results


if __name__ == "__main__":
    *paths, frozen = sys.argv[1:]
    phantoms, test_set, out = map(Path, paths)
    results = run_jobs(phantoms, test_set, out, json.loads(frozen))
    (out / f"rank-{os.environ['LOCAL_RANK']}.pickle").write_bytes(pickle.dumps(results))
    torch.distributed.barrier()  # The process group is still there for the caller.
