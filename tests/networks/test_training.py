import os
import signal
import sys

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import EarlyStopping

from xrayfuse.data.datamodule import XrayDataModule
from xrayfuse.errors import XrayfuseError
from xrayfuse.model.recipe import Recipe
from xrayfuse.networks.cnn import CNN
from xrayfuse.networks.learner import Learner
from xrayfuse.networks.options import TrainingOptions, set_default_max_epochs
from xrayfuse.networks.training import count_processes, fit_learner
from xrayfuse.networks.weights import hash_weights
from xrayfuse.runtime.devices import choose_device


class TrainingInterrupted(Exception):
    pass


class RunAtEpoch(Callback):
    def __init__(self, epoch, action):
        self.epoch, self.action = epoch, action

    def on_train_batch_start(self, trainer, learner, batch, index):
        if (trainer.current_epoch, index) == (self.epoch, 1):
            self.action()


def interrupt():
    raise TrainingInterrupted


def make_callback_spec(name, **options):
    return {"class_path": name, "init_args": options}


@pytest.fixture(scope="module")
def data(phantoms):
    return XrayDataModule.from_path(phantoms, 16, batch_size=16)  # Three batches.


@pytest.fixture
def train(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name="final", resume=False, training=None, **options):
        torch.manual_seed(0)
        learner = Learner(CNN(16, [4]), data.class_counts, TrainingOptions(**training or {}))
        options = {"accelerator": "cpu", "max_epochs": 3} | options
        checkpoint = tmp_path / "progress" / f"{name}.ckpt"
        best = fit_learner(learner, data, options, tmp_path / "logs" / name, checkpoint, resume)
        return learner, best

    return run


@pytest.mark.parametrize(
    ("options", "validated"),
    [
        ({"precision": "bf16-true"}, [True] * 3),
        ({"precision": "64-true"}, [True] * 3),
        ({"max_epochs": -1, "max_steps": 7}, [True] * 3),
        ({"overfit_batches": 2}, [True] * 3),
        ({"val_check_interval": 2}, [True] * 3),
        ({"val_check_interval": 4, "check_val_every_n_epoch": None}, [False, True, True]),
        ({"check_val_every_n_epoch": 2}, [False, True, False]),
        ({"limit_val_batches": 0}, [False] * 3),
        ({"callbacks": [make_callback_spec("ModelCheckpoint")]}, [True] * 3),
        ({"callbacks": [make_callback_spec("EarlyStopping", monitor="val_loss")]}, [True] * 3),
    ],
    ids=str,
)
def test_options_take_effect_and_resume_to_the_same_weights(train, options, validated):
    learner, best = train("whole", **options)
    assert ["val_loss" in epoch for epoch in best.history] == validated
    assert {weight.dtype for weight in learner.parameters()} == {torch.float32}
    with pytest.raises(TrainingInterrupted):
        train(**options | {"callbacks": [*options.get("callbacks", []), RunAtEpoch(1, interrupt)]})
    resumed, resumed_best = train(resume=True, **options)
    assert resumed_best.history == best.history
    assert hash_weights(resumed) == hash_weights(learner)


def test_true_precision_applies_to_layers_not_metrics(train):
    dtypes = []

    class Record(Callback):
        def on_train_end(self, trainer, learner):
            dtypes.extend(weight.dtype for weight in learner.parameters())

    best = train(precision="bf16-true", max_epochs=1, callbacks=[Record()])[1]
    assert set(dtypes) == {torch.bfloat16}
    assert best.best_score != torch.tensor(best.best_score).bfloat16().item()


def test_unlimited_epochs_end_by_patience_or_max_time(train):
    training = {"patience": 1, "learning_rate": 1.0}
    best = train(max_epochs=-1, training=training)[1]
    assert len(best.history) == best.best_epoch + 1
    assert len(train("timed", max_epochs=-1, max_time={"microseconds": 1})[1].history) <= 1
    endless = Recipe.from_settings(
        {"network": "cnn", "trainer": {"max_epochs": -1}}
    ).resolve_defaults()
    assert endless.training.schedule == "constant"
    assert set_default_max_epochs({"max_steps": 9999})["max_epochs"] == -1


def test_overfitting_repeats_one_mixed_batch(train):
    batches = []

    class Record(Callback):
        def on_train_batch_start(self, trainer, learner, batch, index):
            batches.append(batch)

    train(overfit_batches=1, callbacks=[Record()], training={"patience": 1})
    assert len(batches) == 3
    assert torch.equal(batches[0][0], batches[2][0])
    assert len(batches[0][1].unique()) == 3


def test_custom_early_stopping_overrides_patience_and_resets_per_fit(train):
    stopping = EarlyStopping("val_loss", min_delta=9, patience=2)
    for name in ("first", "second"):
        best = train(name, max_epochs=9, callbacks=[stopping], training={"patience": 1})[1]
        assert len(best.history) == 3
    assert len(train("second", resume=True, max_epochs=9, callbacks=[stopping])[1].history) == 3


@pytest.mark.parametrize("logger", [True, False])
def test_custom_checkpoints_are_saved_with_logs(train, tmp_path, logger):
    train(max_epochs=1, logger=logger, callbacks=make_callback_spec("ModelCheckpoint"))
    assert len(list(tmp_path.glob("logs/final/**/*.ckpt"))) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "16-true"}, "Use 16-mixed"),
        ({"max_epochs": -1, "limit_val_batches": 0}, "never end"),
        ({"limit_train_batches": 0}, "nothing would be trained"),
        ({"val_check_interval": 99}, "val_check_interval"),
        (
            {"callbacks": [make_callback_spec("EarlyStopping", monitor="val_los")]},
            "mean 'val_loss'",
        ),
        ({"callbacks": [EarlyStopping("val_loss")], "limit_val_batches": 0}, "validation off"),
        (
            {"callbacks": [make_callback_spec("OnExceptionCheckpoint", dirpath=".")]},
            "another's weights",
        ),
        ({"devices": "2,3"}, "names GPUs"),
    ],
)
def test_invalid_options_are_rejected_before_training(train, tmp_path, options, message):
    with pytest.raises(XrayfuseError, match=message):
        train(**options)
    assert not list(tmp_path.rglob("*.ckpt"))


@pytest.mark.parametrize(
    ("devices", "first_index", "process_count"),
    [("2,3", 2, 2), ("2,", 2, 1), ([3, 1], 3, 2), (2, 0, 2), (-1, 0, 4), ("auto", 0, 4)],
)
def test_devices_option_selects_gpus(monkeypatch, devices, first_index, process_count):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    assert choose_device({"devices": devices}) == torch.device("cuda", first_index)
    assert count_processes({"devices": devices}) == process_count
    with pytest.raises(XrayfuseError, match="numbered 0 to 3"):
        choose_device({"devices": "3,4"})


@pytest.mark.skipif(sys.platform == "win32", reason="SLURM's signal does not exist there")
@pytest.mark.parametrize("options", [{}, {"default_root_dir": "."}])
def test_slurm_requeue_resumes_only_interrupted_fit(train, tmp_path, monkeypatch, options):
    expected = hash_weights(train("plain")[0])
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\necho "$@" > requeued\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    job = {"NTASKS": 1, "JOB_NAME": "a", "JOB_ID": 7, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))

    def requeue():
        signal.raise_signal(signal.SIGUSR1)
        interrupt()

    with pytest.raises(TrainingInterrupted):
        train(callbacks=[RunAtEpoch(1, requeue)], **options)
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    (tmp_path / "hpc_ckpt_9.ckpt").write_text("another job's")
    assert hash_weights(train("other", **options)[0]) == expected
    assert hash_weights(train(resume=True, **options)[0]) == expected
