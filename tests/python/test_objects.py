"""The caller's own modules, estimators, callbacks and loggers."""

import numpy as np
import pytest
import torch
import yaml
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import CSVLogger
from sklearn.feature_selection import SelectKBest, f_classif
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import xrayfuse
from xrayfuse import XrayfuseError
from xrayfuse.data.datamodule import XrayDataModule
from xrayfuse.features import LBP
from xrayfuse.networks.learner import Learner

QUIET = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}


def build_colour_network(activation=nn.ReLU):
    return nn.Sequential(nn.Conv2d(3, 6, 5, stride=4), activation())


class Bands(nn.Module):
    size, power = 32, 1

    def forward(self, images):
        return (images**self.power).mean(dim=3).flatten(1)


def test_custom_network_is_copied_for_training_and_required_for_loading(frame, tmp_path, cli):
    class EpochCounter(Callback):
        epochs = 0

        def on_train_epoch_end(self, *_):
            self.epochs += 1

    network, counter = build_colour_network(), EpochCounter()
    before = network[0].weight.clone()
    trainer = {"max_epochs": 2, "callbacks": [counter], "logger": CSVLogger(tmp_path, "own")}
    out = tmp_path / "run"
    run = xrayfuse.train(frame, out, features="none", network=network, size=32, trainer=trainer)
    assert counter.epochs == 2 and list(tmp_path.glob("own/*/metrics.csv"))
    assert torch.equal(network[0].weight, before)
    assert "have an unknown origin" in (out / "report.html").read_text("utf-8")

    expected = run.predict(frame).filter(regex="^p_")
    model = xrayfuse.load(out, modules=[build_colour_network()])
    np.testing.assert_allclose(
        xrayfuse.predict(model, frame)[expected.columns], expected, atol=1e-5
    )
    error = cli("predict", out, frame["path"].iloc[0], check=False).error
    assert "weights of Sequential, but not the code" in error
    repeat_command = ["train", "--config", out / "config.yaml", "--out", tmp_path / "again"]
    assert "were a DataFrame" in cli(*repeat_command, check=False).error
    assert (
        "a Python object"
        in cli(*repeat_command, frame["path"].iloc[0].parents[1], check=False).error
    )
    for other in (build_colour_network(nn.Tanh), nn.Conv2d(3, 7, 5)):
        with pytest.raises(XrayfuseError, match="differs from the one"):
            xrayfuse.load(out, modules=other)


def test_mutated_module_invalidates_cached_features(frame):
    module = Bands()
    first = xrayfuse.extract(frame[:4], features=[module]).filter(regex="^Bands_")
    module.power = 2
    second = xrayfuse.extract(frame[:4], features=[module]).filter(regex="^Bands_")
    assert first.shape == (4, 32) and (second < first).all(axis=None)


def test_plain_instances_become_parts_that_the_command_line_can_repeat(frame, tmp_path):
    features = [{"name": LBP(regions=2, size=48), "fusion_weight": 2}]
    xrayfuse.train(frame, tmp_path, features=features, head=LogisticRegression(max_iter=77))
    recipe = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert {"name": "lbp", "regions": 2, "fusion_weight": 2}.items() <= recipe["features"][
        0
    ].items()
    head = {"name": "sklearn.linear_model.LogisticRegression", "max_iter": 77}
    assert head.items() <= recipe["head"].items()


def test_fitted_pipeline_is_refitted_and_loads_without_allow(frame, lbp, tmp_path):
    head = make_pipeline(StandardScaler(), LogisticRegression()).fit([[0], [1]], [0, 1])
    select = SelectKBest(f_classif, k=9)
    run = xrayfuse.train(frame, tmp_path, features=lbp, head=head, select=select)
    assert run.metrics["fits"][0]["features_used"] == 9 and head.n_features_in_ == 1
    assert xrayfuse.load(run.folder).predict(frame).equals(run.predict(frame))
    resumed = xrayfuse.train(frame, tmp_path, features=lbp, head=head, select=select, resume=True)
    assert resumed.metrics == run.metrics


def test_trained_learner_is_never_scored_on_its_training_images(frame, tmp_path):
    data = XrayDataModule.from_path(frame, size=32)
    network = nn.Sequential(Bands(), nn.Linear(32, 5))
    network.size = 32
    learner = Learner(network, data.objective())
    trainer = Trainer(max_epochs=1, accelerator="cpu", enable_progress_bar=False, **QUIET)
    trainer.fit(learner, data)
    predicted = torch.cat(trainer.predict(learner, data))
    images = torch.from_numpy(data.resized[data.split.test][:, None] / 65535).float()
    torch.testing.assert_close(predicted, learner.eval()(images).softmax(dim=1))

    with pytest.raises(XrayfuseError, match="has learnt from 48 of the test images"):
        xrayfuse.train(frame, tmp_path, features=[learner], folds=3)
    run = xrayfuse.train(frame, tmp_path, features=[learner])
    assert run.predictions["path"].tolist() == data.test_paths
    assert run.metrics["fits"][0]["features"] == {"Learner": 5}
