import numpy as np
import pytest
import torch

import xrayfuse
from xrayfuse.errors import XrayfuseError
from xrayfuse.features.blocks import build_seeded
from xrayfuse.networks.backbone import Backbone

NETWORK = {"name": "attention", "model": "test_vit", "size": 64, "layers": [1], "weights": "random"}


@pytest.mark.parametrize(("augment", "is_cached"), [({}, True), ({"flip": True}, False)])
def test_backbone_runs_once_per_image_unless_augmented(
    phantoms, tmp_path, empty_cache, monkeypatch, augment, is_cached
):
    batch_sizes, stages = [], Backbone.stages

    def record_batch_size(self, images):
        batch_sizes.append(len(images))
        return stages(self, images)

    monkeypatch.setattr(Backbone, "stages", record_batch_size)
    settings = {"network": NETWORK, "trainer": {"max_epochs": 3}, "augment": augment}
    run = xrayfuse.train(phantoms, tmp_path / "run", features="none", **settings)
    assert (sum(count for count in batch_sizes if count > 1) == 60) == is_cached

    history = run.metrics["fits"][0]["network"]["history"]
    assert history[-1]["val_loss"] < history[0]["val_loss"]
    model = xrayfuse.load(run.folder)
    untrained = build_seeded("network", NETWORK, 0).prefix.state_dict()
    torch.testing.assert_close(model.blocks[0].module.prefix.state_dict(), untrained)
    predictions = model.predict(list(run.predictions["path"]))
    np.testing.assert_allclose(predictions["p_clear"], run.predictions["p_clear"], atol=2e-3)


def test_maps_of_different_sizes_are_rejected():
    with pytest.raises(XrayfuseError, match="differ in size"):
        build_seeded("network", NETWORK | {"model": "test_resnet", "layers": [1, 2]}, 0)
