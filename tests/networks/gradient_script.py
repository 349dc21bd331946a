"""Takes training steps as one of `device_count` ranks, and saves the gradients and weights."""

import sys
from pathlib import Path

import numpy as np
import torch
from pytorch_lightning import Callback
from test_fine_tuning import (
    DETERMINISTIC,
    EVERY_OPTION,
    build_learner,
    build_resnet,
    build_vit,
    fit,
)

from xrayfuse.data.augment_options import AugmentOptions
from xrayfuse.data.datamodule import XrayDataModule
from xrayfuse.networks.early_stopping import copy_weights
from xrayfuse.tasks.objectives import BinaryCrossEntropy


class RecordGradients(Callback):
    def on_before_optimizer_step(self, trainer, learner, optimizer):
        weights = learner.named_parameters()
        self.gradients = {name: x.grad.clone() for name, x in weights if x.grad is not None}


def take_steps(phantoms, directory, devices):
    """Return the gradients of one step of 16 images and the final weights, for each case."""
    data = XrayDataModule.from_path(phantoms, 32, batch_size=16 // devices)
    data.augment = AugmentOptions(0, 0, 0, 0, 0)
    results = {}

    def run(name, learner, **options):
        recorder = RecordGradients()
        options = {"max_epochs": 1, "limit_train_batches": 1, "devices": devices} | options
        fit(learner, data, directory / name, recorder, **options)
        results[name] = recorder.gradients, copy_weights(learner)

    run("resnet", build_learner(data, build_resnet, is_fitted=True, **DETERMINISTIC))
    classes, objective = data.labels, data.objective
    data.labels = np.where(np.arange(60)[:, None] % 5 < [1, 2, 3], np.nan, data.targets)
    data.objective = lambda: BinaryCrossEntropy(data.labels)
    options = DETERMINISTIC | {"lora_rank": 2, "asymmetric_loss": True}
    run("findings", build_learner(data, build_vit, **options))
    if devices > 1:  # Each rank draws its own random numbers, so one rank is no reference.
        data.labels, data.objective, data.augment = classes, objective, AugmentOptions(scanner=0.5)
        run("random", build_learner(data, build_vit, **EVERY_OPTION), max_epochs=2)
    return results


if __name__ == "__main__":
    phantoms, directory, device_count, output_file = sys.argv[1:]
    torch.save(take_steps(Path(phantoms), Path(directory), int(device_count)), output_file)
