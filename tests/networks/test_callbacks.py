"""The user's Trainer callbacks and `sync_batchnorm` decide which weights are saved."""

import pytest
import timm
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import EarlyStopping
from sklearn.metrics import roc_auc_score

from xrayfuse.data.datamodule import XrayDataModule
from xrayfuse.errors import XrayfuseError
from xrayfuse.networks.cnn import CNN
from xrayfuse.networks.learner import Learner
from xrayfuse.networks.options import TrainingOptions
from xrayfuse.networks.training import count_processes, fit_learner, make_trainer
from xrayfuse.networks.weights import hash_weights
from xrayfuse.tasks.objectives import PADDING, CrossEntropy


def make_callback_spec(name, **arguments):
    return {"class_path": f"pytorch_lightning.callbacks.{name}", "init_args": arguments}


EMA = make_callback_spec("EMAWeightAveraging", decay=0.8)
SWA = make_callback_spec("StochasticWeightAveraging", swa_lrs=0.05, swa_epoch_start=2)


class InterruptAtEpoch2(Callback):
    def on_train_epoch_start(self, trainer, learner):
        if trainer.current_epoch == 2:
            raise InterruptedError


@pytest.fixture(scope="module")
def data(phantoms):
    return XrayDataModule.from_path(phantoms, 16, batch_size=16)  # Three batches.


@pytest.fixture
def train(data, tmp_path):
    def run(*callbacks, name="final", resume=False, patience=5, learning_rate=0.05, **options):
        torch.manual_seed(0)
        training = TrainingOptions(learning_rate=learning_rate, patience=patience, monitor="loss")
        learner = Learner(CNN(16, [4]), data.class_counts, training)
        options = {"accelerator": "cpu", "max_epochs": 4, "callbacks": list(callbacks)} | options
        checkpoint = tmp_path / f"{name}.ckpt"
        return learner, fit_learner(
            learner, data, options, tmp_path / "logs" / name, checkpoint, resume
        )

    return run


def compute_validation_metrics(learner, data):
    trainer = make_trainer({"accelerator": "cpu"})
    return trainer.validate(learner, data, verbose=False)[0]


@pytest.mark.parametrize("averaging", [EMA, make_callback_spec("WeightAveraging")])
def test_validated_average_is_saved(train, data, averaging):
    learner, best = train(averaging)
    losses = [epoch["val_loss"] for epoch in best.history]
    assert best.best_epoch == 1 + losses.index(min(losses))
    assert compute_validation_metrics(learner, data)["val_loss"] == pytest.approx(min(losses))
    assert averaging["class_path"].endswith(f".{best.build_record()['averaging']}")


@pytest.mark.parametrize("averaging", [EMA, SWA], ids=["EMA", "SWA"])
def test_averaging_resumes_to_the_same_weights(train, averaging):
    expected, _ = train(averaging, name="uninterrupted")
    with pytest.raises(InterruptedError):
        train(averaging, InterruptAtEpoch2())
    assert hash_weights(train(averaging, resume=True)[0]) == hash_weights(expected)


def test_swa_saves_epoch_mean_and_ignores_patience(train):
    snapshots = []

    class RecordWeights(Callback):
        def on_train_epoch_start(self, trainer, learner):
            snapshots.append(learner.output.weight.detach().clone())

    learner, best = train(RecordWeights(), SWA, patience=1)
    torch.testing.assert_close(learner.output.weight, torch.stack(snapshots[1:4]).mean(0))
    assert best.best_epoch == 0


def test_weights_before_ema_start_are_never_selected(train):
    late_ema = make_callback_spec("EMAWeightAveraging", decay=0.5, update_starting_at_step=7)
    assert train(late_ema, patience=1)[1].best_epoch >= 3


@pytest.mark.parametrize(
    ("name", "metric", "arguments"),
    [("ModelCheckpoint", "val_accuracy", {"mode": "max"}), ("EarlyStopping", "val_auroc", {})],
)
def test_monitored_metric_selects_weights(train, data, name, metric, arguments):
    callback = make_callback_spec(name, monitor=metric, **arguments)
    learner, best = train(callback, learning_rate=0.002)
    scores, losses = ([epoch[key] for epoch in best.history] for key in (metric, "val_loss"))
    tied_losses = [loss for score, loss in zip(scores, losses, strict=True) if score == max(scores)]
    assert best.best_epoch == 1 + losses.index(min(tied_losses))
    assert compute_validation_metrics(learner, data)[metric] == pytest.approx(max(scores))
    assert best.build_record()["monitor"] == metric


def test_validation_auroc_matches_scikit_learn():
    logits = torch.randn(30, 3, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(30) % 3
    expected = roc_auc_score(labels[:25], logits[:25].softmax(1), multi_class="ovr")
    labels[25:] = PADDING
    assert CrossEntropy([1, 1, 1]).get_metrics()["auroc"](logits, labels) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("callbacks", "options", "message"),
    [
        ([EarlyStopping("val_auroc")], {}, "mode must be 'max'"),
        ([SWA], {"max_steps": 5}, "cannot be combined"),
        ([SWA, EarlyStopping("val_loss")], {}, "cannot be combined"),
        ([make_callback_spec("EMAWeightAveraging", update_starting_at_step=12)], {}, "last of 12"),
        ([], {"sync_batchnorm": True, "devices": 2}, "needs GPUs"),
    ],
)
def test_ineffective_combinations_are_rejected(train, callbacks, options, message):
    with pytest.raises(XrayfuseError, match=message):
        train(*callbacks, **options)


def test_sync_batchnorm_keeps_timms_activations_and_reverts():
    network = timm.create_model("test_efficientnet").eval()
    images, classes = torch.rand(2, 3, 32, 32), list(map(type, network.modules()))
    expected = network(images)
    options = {"sync_batchnorm": True, "accelerator": "cpu", "strategy": "ddp"}
    layer_sync = make_trainer(options).strategy._layer_sync

    converted = layer_sync.apply(network)
    assert isinstance(converted.bn1, torch.nn.SyncBatchNorm)
    assert torch.equal(converted(images), expected)

    converted.bn1.running_mean = converted.bn1.running_mean + 1  # As `to(device)` replaces it.
    expected = converted(images)
    reverted = layer_sync.revert(converted)
    assert list(map(type, reverted.modules())) == classes
    assert torch.equal(reverted(images), expected)
    assert count_processes({"sync_batchnorm": True, "accelerator": "cpu"}) == 1


def test_data_module_restores_callers_generator(data):
    class SetSeed(Callback):
        def on_train_start(self, trainer, learner):
            torch.manual_seed(123)

    learner = Learner(CNN(16, [4]), data.class_counts)
    make_trainer({"accelerator": "cpu", "max_epochs": 1}, SetSeed()).fit(learner, data)
    assert torch.initial_seed() == 123
