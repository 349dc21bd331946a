"""The training options in a whole fit: selection, averaging, resuming and checkpoints."""

from functools import partial

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback
from sklearn.metrics import roc_auc_score
from timm.loss import AsymmetricLossMultiLabel, SoftTargetCrossEntropy
from torch import nn
from torch.nn.functional import one_hot

from xrayfuse.data.augment_options import AugmentOptions
from xrayfuse.data.datamodule import XrayDataModule
from xrayfuse.errors import XrayfuseError
from xrayfuse.model.recipe import Recipe
from xrayfuse.networks.backbone import Backbone
from xrayfuse.networks.cnn import CNN
from xrayfuse.networks.early_stopping import copy_weights
from xrayfuse.networks.learner import Learner
from xrayfuse.networks.options import TrainingOptions
from xrayfuse.networks.training import fit_learner, make_trainer
from xrayfuse.networks.weights import hash_weights
from xrayfuse.tasks.objectives import BinaryCrossEntropy, Huber

DETERMINISTIC = {
    "learning_rate": 0.01,
    "layer_decay": 0.7,
    "frozen_blocks": 1,
    "frozen_batch_norm": True,
    "gradient_checkpointing": True,
    "ema_decay": 0.5,
    "interpolation": [0.5],
    "label_smoothing": 0.1,
}
EVERY_OPTION = DETERMINISTIC | {
    "lora_rank": 2,
    "drop_path": 0.3,
    "patch_dropout": 0.5,
    "mixup": 0.4,
    "freeze_epochs": 1,
}


def build_vit():
    return Backbone("test_vit", 32, layers=[1, 2], weights="random")


def build_resnet():
    return Backbone("test_resnet", 32, weights="random")


def build_cnn():
    return CNN(32, [4])


def build_learner(data, build_network, is_fitted=False, **options):
    torch.manual_seed(0)
    network, objective = build_network(), data.objective()
    output = Learner(network, objective).output if is_fitted else None
    return Learner(network, objective, TrainingOptions(**options), output)


def fit(learner, data, directory, *callbacks, resume=False, **options):
    options = {"accelerator": "cpu", "max_epochs": 2, "callbacks": list(callbacks)} | options
    return fit_learner(learner, data, options, directory / "logs", directory / "last.ckpt", resume)


def validate(learner, data):
    return make_trainer({"accelerator": "cpu"}).validate(learner, data, verbose=False)[0]


@pytest.fixture(scope="module")
def data(phantoms):
    return XrayDataModule.from_path(
        phantoms, 32, batch_size=16, augment=AugmentOptions(scanner=0.5)
    )


def test_every_option_resumes_exactly_and_checkpoints_rebuild_themselves(data, tmp_path):
    pytest.importorskip("peft")

    class Interrupt(Callback):
        def on_train_epoch_start(self, trainer, learner):
            if trainer.current_epoch == 2:
                raise InterruptedError

    def train(name, *callbacks, resume=False):
        learner = build_learner(data, build_vit, **EVERY_OPTION)
        best = fit(learner, data, tmp_path / name, *callbacks, resume=resume, max_epochs=3)
        return learner, best.build_record()

    expected, record = train("whole")
    with pytest.raises(InterruptedError):
        train("interrupted", Interrupt())
    resumed, resumed_record = train("interrupted", resume=True)
    assert (hash_weights(resumed), resumed_record) == (hash_weights(expected), record)
    assert list(resumed.network.state_dict()) == list(build_vit().state_dict())

    checkpoint = tmp_path / "whole" / "last.ckpt"
    rebuilt = Learner.load_from_checkpoint(checkpoint)
    assert rebuilt.options == expected.options
    assert validate(rebuilt, data)["val_loss"] == pytest.approx(record["history"][-1]["val_loss"])
    backbone = Backbone("test_vit", 32, layers=[1, 2], weights=str(checkpoint)).eval()
    images = torch.rand(2, 1, 32, 32)
    torch.testing.assert_close(backbone(images), rebuilt.network.eval()(images))


@pytest.mark.parametrize("objective", [BinaryCrossEntropy(np.eye(3)), Huber(np.arange(9.0))])
def test_checkpoint_rebuilds_each_objective_and_asks_for_a_callers_module(objective, tmp_path):
    def save_checkpoint(learner):
        trainer = make_trainer({"accelerator": "cpu"})
        trainer.strategy.connect(learner)
        trainer.save_checkpoint(tmp_path / "a.ckpt")
        return tmp_path / "a.ckpt"

    learner, batch = Learner(build_cnn(), objective).eval(), [torch.rand(2, 1, 32, 32)]
    rebuilt = Learner.load_from_checkpoint(save_checkpoint(learner)).eval()
    torch.testing.assert_close(rebuilt.predict_step(batch), learner.predict_step(batch))
    checkpoint = save_checkpoint(Learner(nn.Flatten(), objective))
    with pytest.raises(XrayfuseError, match=r"load_from_checkpoint\(path, network="):
        Learner.load_from_checkpoint(checkpoint)
    assert Learner.load_from_checkpoint(checkpoint, network=nn.Flatten()).output.in_features > 0


def test_ema_is_the_warmed_up_average_and_frozen_layers_never_change(data, tmp_path):
    learner = build_learner(data, build_resnet, **DETERMINISTIC | {"interpolation": []})
    initial, average = copy_weights(learner), learner.output.weight.detach().clone()

    class Average(Callback):
        def on_train_batch_end(self, trainer, learner, *_):
            step = trainer.global_step
            average.lerp_(learner.output.weight.detach(), 1 - min(0.5, step / (step + 9)))

    best = fit(learner, data, tmp_path, Average(), max_epochs=1)
    torch.testing.assert_close(learner.output.weight.detach(), average)
    assert validate(learner, data)["val_loss"] == pytest.approx(best.history[0]["val_loss"])
    trained = learner.state_dict()
    changed = " ".join(name for name in trained if not torch.equal(trained[name], initial[name]))
    assert "layer2" in changed
    assert not any(word in changed for word in ("layer1", "backbone.conv1", "running"))


class SetLogits(Callback):
    """Makes each epoch's network predict the biases that `epochs` lists."""

    def __init__(self, *epochs):
        self.epochs = epochs

    def on_validation_start(self, trainer, learner):
        learner.output.weight.data.zero_()
        learner.output.bias.data = torch.tensor(self.epochs[trainer.current_epoch])


@pytest.fixture
def offset_data(phantoms):
    """Offsets that classify every image correctly, by a margin of 1."""
    data = XrayDataModule.from_path(phantoms, 32, batch_size=64)
    data.offsets = data.targets.astype(np.float32)
    return data


@pytest.mark.parametrize(("monitor", "best_epoch"), [("score", 3), ("loss", 1)])
def test_main_score_chooses_the_epoch_and_loss_breaks_ties(
    offset_data, tmp_path, monitor, best_epoch
):
    offset_data.offsets *= [0.1, 5, 5]
    learner = build_learner(offset_data, build_cnn, monitor=monitor)
    logits = SetLogits([0, 0.2, -3.0], [4.9, 0, 0], [4.8, 0, 0])
    best = fit(learner, offset_data, tmp_path, logits, max_epochs=3)
    assert best.best_epoch == best_epoch


@pytest.mark.parametrize(("logit", "is_start_kept"), [(9.0, False), (3e38, True)])
def test_fitted_start_replaces_only_diverged_weights(offset_data, tmp_path, logit, is_start_kept):
    learner = build_learner(offset_data, build_cnn, is_fitted=True)
    initial_hash, logits = hash_weights(learner), SetLogits([logit, -logit, 0])
    record = fit(learner, offset_data, tmp_path, logits, max_epochs=1).build_record()
    assert record["start"]["val_accuracy"] > record["history"][0]["val_accuracy"]
    assert record["is_start_kept"] == (hash_weights(learner) == initial_hash) == is_start_kept


def test_validation_chooses_the_interpolation(offset_data, tmp_path):
    learner = build_learner(offset_data, build_cnn, is_fitted=True, interpolation=[0.2, 0.6, 0.9])
    learner.output.weight.data.zero_()
    learner.output.bias.data = torch.tensor([-3.0, 0, 0])
    best = fit(learner, offset_data, tmp_path, SetLogits([2.0, 0, 0]), max_epochs=1)
    assert best.interpolation == 0.6
    torch.testing.assert_close(learner.output.bias.data, torch.zeros(3))


def test_mixup_and_smoothing_match_timms_soft_target_loss(monkeypatch):
    options = TrainingOptions(mixup=1.0, label_smoothing=0.1)
    learner = Learner(build_cnn(), [1, 1, 1], options)
    monkeypatch.setattr(learner, "log", lambda *_, **__: None)
    monkeypatch.setattr(torch.distributions.Beta, "sample", lambda _: torch.tensor(0.3))
    images, labels = torch.rand(4, 1, 32, 32), torch.tensor([0, 1, 2, 2])
    targets = 0.9 * one_hot(labels) + 0.1 / 3
    mixed_images, mixed_targets = (0.7 * x + 0.3 * x.roll(1, 0) for x in (images, targets))
    expected = SoftTargetCrossEntropy()(learner(mixed_images), mixed_targets)
    torch.testing.assert_close(learner.training_step((images, labels)), expected)


def test_findings_use_timms_asymmetric_loss_and_the_macro_auroc_of_known_labels():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(40, 3, generator=generator)
    truth = (torch.rand(40, 3, generator=generator) < torch.tensor([0.2, 0.6, 0])).float()
    labels = torch.cat([truth[:30], torch.full((10, 3), torch.nan)])
    objective = BinaryCrossEntropy(truth.numpy(), balance=False).with_options(asymmetric_loss=True)
    expected = AsymmetricLossMultiLabel(reduction="mean")(logits[:30], truth[:30])
    torch.testing.assert_close(objective.compute_mean_loss(logits, labels), expected)
    auroc = objective.get_metrics()["auroc"](logits, labels)
    assert auroc == pytest.approx(roc_auc_score(truth[:30, :2], logits[:30, :2]))


@pytest.mark.parametrize("option", [{"asymmetric_loss": True}, {"label_smoothing": 0.1}], ids=str)
def test_regression_refuses_the_losses_of_other_tasks(option):
    with pytest.raises(XrayfuseError, match=r"applies only to .*findings"):
        Learner(build_cnn(), Huber(np.arange(3.0)), TrainingOptions(**option))


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        ("resnet18", (1e-4, 0.8, True)),
        ("vit_small_patch14_dinov2.lvd142m", (1e-5, 0.8, True)),
        ({"name": "resnet18", "weights": "random"}, (1e-3, 1, False)),
        ("cnn", (1e-3, 1, False)),
    ],
)
def test_defaults_depend_on_whether_the_network_is_pretrained(network, expected):
    options = Recipe.from_settings({"network": network}).resolve_defaults().training
    assert (options.learning_rate, options.layer_decay, options.frozen_batch_norm) == expected


def test_all_folds_share_one_compilation_that_gives_the_same_weights(data, tmp_path, monkeypatch):
    """Dynamo traces the real network, but no compiler generates code, which takes minutes."""
    graphs, compile_function = [], torch.compile

    def record_graph(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(compile_function, backend=record_graph))
    learners = [
        build_learner(data, build_cnn, compile=value, gradient_checkpointing=True)
        for value in (False, True, True)
    ]
    for learner in learners:
        fit(learner, data, tmp_path, max_epochs=1)
    assert len(graphs) == 1
    torch.testing.assert_close(*(learner.state_dict() for learner in learners[:2]))


def test_from_path_preprocesses_as_a_recipe_does(phantoms):
    plain, windowed = (
        XrayDataModule.from_path(phantoms, 32, preprocess=preprocess).resized[np.arange(3)] / 65535
        for preprocess in (None, {"window": [0.0, 0.5]})
    )
    np.testing.assert_allclose(windowed, (2 * plain).clip(0, 1), atol=0.01)
