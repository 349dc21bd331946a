import pytest
import timm
import torch
from pytorch_lightning import Callback, Trainer
from safetensors.torch import save_file

from xrayfuse import registry
from xrayfuse.data.augment_options import AugmentOptions
from xrayfuse.data.datamodule import XrayDataModule
from xrayfuse.errors import XrayfuseError
from xrayfuse.networks.backbone import Backbone
from xrayfuse.networks.cnn import CNN
from xrayfuse.networks.early_stopping import BestWeightsCallback
from xrayfuse.networks.learner import FineTuner, Learner
from xrayfuse.networks.options import TrainingOptions
from xrayfuse.networks.probe import find_unused_weights, infer_output_width


def make_trainer(*callbacks, epochs=2):
    disabled = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    return Trainer(accelerator="cpu", max_epochs=epochs, callbacks=list(callbacks), **disabled)


def build_on_meta_device(name, **options):
    with torch.device("meta"):
        return registry.build_part("network", {"name": name, **options})


@pytest.mark.parametrize(
    ("name", "options", "width"),
    [
        ("vgg16", {"pooling": "flatten"}, 25_088),
        ("resnet50", {"pooling": "flatten"}, 100_352),
        ("resnet18", {}, 512),
        ("resnet18", {"layers": [1, 2, 3, 4]}, 960),
        ("resnet18", {"layers": [-2], "pooling": "avgmax", "grid": 2}, 2048),
        ("resnet18", {"dense": [1000]}, 1000),
        ("mobilenetv3_small_100", {}, 1024),
        ("alexnet", {}, 4096),
        ("alexnet", {"pooling": "flatten"}, 9216),
        ("test_vit", {"size": 64, "layers": [-1]}, 64),
    ],
)
def test_backbone_has_expected_output_width(name, options, width):
    backbone = build_on_meta_device(name, weights="random", **options)
    assert infer_output_width(backbone, backbone.size) == width


def test_published_cnns_have_reported_sizes():
    assert infer_output_width(build_on_meta_device("light-cnn"), 512) == 57
    assert round(sum(p.numel() for p in build_on_meta_device("deep-cnn").parameters()) / 1e6) == 39


def test_backbone_matches_timm_on_repeated_grey_channel(tmp_path):
    reference = timm.create_model("test_resnet").eval()
    save_file(reference.state_dict(), tmp_path / "weights.safetensors")
    backbone = Backbone("test_resnet", weights=str(tmp_path / "weights.safetensors")).eval()
    images = torch.rand(2, 1, 64, 64)
    mean, std = (
        torch.tensor(reference.pretrained_cfg[key])[:, None, None] for key in ("mean", "std")
    )
    maps = reference.forward_features((images.repeat(1, 3, 1, 1) - mean) / std)
    torch.testing.assert_close(backbone(images), maps.mean((2, 3)), atol=1e-4, rtol=1e-4)


def test_failed_download_raises(monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", raise_connection_error)
    with pytest.raises(XrayfuseError, match=r"cannot load resnet18.*--config fast"):
        Backbone("resnet18")


@pytest.mark.parametrize("pooling", ["max", "avg", "l2"])
def test_cnn_trains_with_custom_trainer(phantoms, pooling):
    torch.manual_seed(0)
    data = XrayDataModule.from_path(
        phantoms, 32, batch_size=8, augment=AugmentOptions(0, 0, 0, 0, 0)
    )
    network = CNN(32, [8, 8], pooling=pooling, global_pooling="flatten").eval()
    learner, best = Learner(network, data.class_counts), BestWeightsCallback(patience=9)
    make_trainer(best, epochs=8).fit(learner, data)
    assert best.history[-1]["train_loss"] < 0.9 * best.history[0]["train_loss"]
    assert network.stages[0][1].running_mean.any()
    assert "test_balanced_accuracy" in make_trainer().test(learner, data, verbose=False)[0]


def test_early_stopping_restores_best_weights(phantoms):
    class CorruptWeights(Callback):
        def on_train_epoch_start(self, trainer, learner):
            if trainer.current_epoch == 2:
                learner.output.bias.data[0] = 50

    data = XrayDataModule.from_path(phantoms, 32)
    learner, best = Learner(CNN(32, [4]), data.class_counts), BestWeightsCallback(patience=2)
    make_trainer(CorruptWeights(), best, epochs=20).fit(learner, data)
    assert len(best.history) == best.best_epoch + 2 <= 4
    loss = make_trainer().validate(learner, data, verbose=False)[0]["val_loss"]
    assert loss == pytest.approx(min(epoch["val_loss"] for epoch in best.history))


@pytest.mark.parametrize(("epochs", "changes"), [(1, False), (2, True)])
def test_backbone_is_updated_only_after_freeze_epochs(phantoms, epochs, changes):
    data = XrayDataModule.from_path(phantoms, 32)
    network = Backbone("test_resnet", 32, weights="random")
    before = {name: value.clone() for name, value in network.state_dict().items()}
    learner = FineTuner(network, data.class_counts, TrainingOptions(freeze_epochs=1))
    make_trainer(epochs=epochs).fit(learner, data)
    assert any(not torch.equal(before[k], v) for k, v in network.state_dict().items()) == changes


def test_unused_weights_are_detected():
    network = CNN(16, [2])
    assert not find_unused_weights(network)
    network.unused = torch.nn.Linear(1, 1)
    assert find_unused_weights(network) == set(network.unused.parameters())


def test_balance_weights_classes_equally():
    weights = Learner(CNN(16, [2]), [90, 10]).objective.weights
    assert (weights * torch.tensor([90, 10])).tolist() == pytest.approx([50, 50])
