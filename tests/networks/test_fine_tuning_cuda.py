"""Fine-tuning on a GPU. These skip without one."""

import pytest
import torch
from pytorch_lightning import Callback

from xrayfuse.data.augment_options import AugmentOptions
from xrayfuse.data.datamodule import XrayDataModule
from xrayfuse.networks.backbone import Backbone
from xrayfuse.networks.learner import Learner
from xrayfuse.networks.options import TrainingOptions
from xrayfuse.networks.training import fit_learner

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

OPTIONS = {
    "layer_decay": 0.8,
    "frozen_blocks": 1,
    "drop_path": 0.2,
    "patch_dropout": 0.5,
    "ema_decay": 0.9,
    "interpolation": [0.5],
    "label_smoothing": 0.1,
    "mixup": 0.4,
}


class ForbidSynchronization(Callback):
    """From the second step's start to the fourth's, with two batch transfers and EMA updates."""

    def on_train_batch_start(self, trainer, learner, batch, index):
        torch.cuda.set_sync_debug_mode("error" if 1 <= index <= 2 else "default")


def train(phantoms, directory, *callbacks, **options):
    data = XrayDataModule.from_path(phantoms, 64, batch_size=8, augment=AugmentOptions(scanner=0.5))
    network = Backbone("test_vit", 64, [1, 2], "avgstd", 2, weights="random")
    output = Learner(network, data.objective()).output
    learner = Learner(network, data.objective(), TrainingOptions(**OPTIONS, **options), output)
    trainer = {"accelerator": "cuda", "max_epochs": 2, "callbacks": list(callbacks)}
    best = fit_learner(learner, data, trainer, directory / "logs", directory / "last.ckpt")
    assert best.history[0]["val_loss"] != best.history[1]["val_loss"]
    assert {(weight.device.type, weight.dtype) for weight in learner.parameters()} == {
        ("cpu", torch.float32)
    }


def test_training_steps_never_wait_for_the_gpu(phantoms, tmp_path):
    try:
        train(phantoms, tmp_path, ForbidSynchronization())
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_compiled_training_with_checkpointing(phantoms, tmp_path):
    train(phantoms, tmp_path, compile=True, gradient_checkpointing=True)
