"""Encoders from other libraries, with tiny weights that are made here."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import xrayfuse
from xrayfuse.errors import XrayfuseError
from xrayfuse.networks.backbone import Backbone
from xrayfuse.networks.weights import save_weights

SIZES = {"image_size": 28, "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
IMAGES = torch.rand(2, 1, 28, 28, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def published(tmp_path):
    """Return a model directory with RAD-DINO's layout, and the model that it holds."""
    model = transformers.Dinov2Model(transformers.Dinov2Config(**SIZES)).eval()
    model.save_pretrained(directory := tmp_path / "rad-dino")
    processor_config = {"crop_size": {"height": 28, "width": 28}, "size": {"shortest_edge": 32}}
    processor_config |= {"image_mean": [0.53] * 3, "image_std": [0.26] * 3}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor_config))
    return directory, model


@torch.no_grad()
def test_transformers_encoder_matches_reference(published):
    directory, model = published
    expected = model((IMAGES.repeat(1, 3, 1, 1) - 0.53) / 0.26, output_hidden_states=True)
    full_backbone, early_backbone = (
        Backbone(f"hf:{directory}", layers=layers).eval() for layers in (None, [0, -3])
    )
    assert full_backbone.size == 28
    torch.testing.assert_close(full_backbone(IMAGES), expected.pooler_output)
    patches = [expected.hidden_states[layer][:, 1:].mean(dim=1) for layer in (1, 2)]
    torch.testing.assert_close(early_backbone(IMAGES), torch.cat(patches, dim=1))


@torch.no_grad()
def test_last_layer_is_taken_after_the_final_norm(published):
    directory, model = published
    expected = model((IMAGES.repeat(1, 3, 1, 1) - 0.53) / 0.26).last_hidden_state[:, 1:].mean(dim=1)
    torch.testing.assert_close(Backbone(f"hf:{directory}", layers=[-1]).eval()(IMAGES), expected)


@pytest.mark.parametrize(
    "flags",
    [
        {"do_center_crop": False, "size": {"shortest_edge": 42}},
        {"do_center_crop": False, "do_resize": False},
        {"do_resize": False, "do_normalize": False},
        {"do_resize": False, "do_rescale": False},
        {"do_resize": False, "rescale_factor": 1 / 127.5},
    ],
    ids=str,
)
@torch.no_grad()
def test_processor_flags_are_followed(published, flags):
    directory, model = published
    file = directory / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | flags))
    backbone = Backbone(f"hf:{directory}").eval()
    assert backbone.size == (42 if "size" in flags else 28)
    pixels = np.random.default_rng(0).integers(0, 256, (backbone.size,) * 2, np.uint8)
    processor = transformers.AutoImageProcessor.from_pretrained(directory)
    expected = model(processor(Image.fromarray(pixels), return_tensors="pt").pixel_values.float())
    features = backbone(torch.from_numpy(pixels)[None, None] / 255)
    torch.testing.assert_close(features, expected.pooler_output, atol=1e-4, rtol=0)


@torch.no_grad()
def test_mae_neither_masks_nor_shuffles_patches(published):
    directory = published[0]
    config = transformers.ViTMAEConfig(**SIZES, intermediate_size=8, patch_size=7)
    transformers.ViTMAEModel(config).save_pretrained(directory)
    backbone = Backbone(f"hf:{directory}", layers=[0], pooling="flatten").eval()
    marked = IMAGES.clone()
    marked[..., 7:14, 14:21] += 5
    assert torch.equal(backbone(IMAGES), backbone(IMAGES))
    change = (backbone.stages(marked)[0] - backbone.stages(IMAGES)[0]).abs().sum(dim=(0, 1))
    assert divmod(int(change.argmax()), 4) == (1, 2)


@pytest.mark.parametrize("layers", [None, [0]])
@torch.no_grad()
def test_saved_weights_use_published_names_and_reload(published, tmp_path, layers):
    name, published_file = f"hf:{published[0]}", published[0] / "model.safetensors"
    backbone = Backbone(name, layers=layers).eval()
    save_weights(backbone, saved_file := tmp_path / "saved.safetensors")
    saved_names = {key.removeprefix("backbone.model.") for key in load_file(saved_file)}
    assert saved_names - load_file(published_file).keys() == {"mean", "std"}
    for file in (published_file, saved_file):
        reloaded = Backbone(name, layers=layers, weights=str(file)).eval()
        torch.testing.assert_close(reloaded(IMAGES), backbone(IMAGES))


def test_revision_is_pinned_and_recorded(published, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub/models--someone--chest", "a" * 40
    shutil.copytree(published[0], repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/v1").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    origin = Backbone("hf:someone/chest@v1").weights_origin
    assert (origin.revision, origin.is_unknown) == (commit, True)
    with pytest.raises(XrayfuseError, match="cannot load hf:someone/chest@v2"):
        Backbone("hf:someone/chest@v2")


def test_run_loads_without_model_directory(published, phantoms, tmp_path, cli):
    name = f"hf:{published[0]}"
    options = ["--features", name, "--network", name, "--trainer.max_epochs", 1]
    output = cli("train", phantoms, "--out", tmp_path, *options).out
    assert "unknown origin, and they may have been pretrained on MIMIC-CXR" in output
    shutil.rmtree(published[0])
    run = xrayfuse.Run(tmp_path)
    predictions = run.predict(list(run.predictions["path"]))
    np.testing.assert_allclose(predictions["p_clear"], run.predictions["p_clear"], atol=1e-4)
    assert run.model.preprocessor.options.interpolation == "bicubic"  # The processor's default.
    assert [block.name for block in run.model.blocks] == ["rad-dino", "network"]


def test_remote_code_is_never_executed(published):
    directory = published[0]
    (directory / "custom.py").write_text("raise SystemExit('it ran')")
    config = json.loads((directory / "config.json").read_text())
    config |= {"auto_map": {"AutoModel": "own.Model", "AutoConfig": "own.Config"}}
    (directory / "config.json").write_text(json.dumps(config))
    assert Backbone(f"hf:{directory}")(IMAGES).shape == (2, 16)
    (directory / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(XrayfuseError, match="needs code of its own"):
        Backbone(f"hf:{directory}")


def test_missing_weights_are_rejected(published):
    config = json.loads((published[0] / "config.json").read_text())
    (published[0] / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 5}))
    with pytest.raises(XrayfuseError, match="has no weights for"):
        Backbone(f"hf:{published[0]}")


def test_timm_hub_model_is_rebuilt_offline(monkeypatch):
    config = {"input_size": [1, 48, 48], "fixed_input_size": True, "mean": [0.4], "std": [0.2]}
    hub = {"someone/chest": (config, "test_vit", {"depth": 2, "img_size": 48})}
    monkeypatch.setattr(timm.models, "load_model_config_from_hf", hub.pop)
    first = Backbone("hf-hub:someone/chest", layers=[1], weights="random")
    options = json.loads(json.dumps(first.get_offline_options()))
    Backbone("hf-hub:someone/chest", layers=[1], **options).load_state_dict(first.state_dict())
    assert (first.size, first.mean.item()) == (48, pytest.approx(0.4))

    options["architecture"]["arguments"]["checkpoint_path"] = "elsewhere.pt"
    with pytest.raises(XrayfuseError, match="cannot set 'checkpoint_path'"):
        Backbone("hf-hub:someone/chest", **options)


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_torchxrayvision_encoder_matches_reference(tmp_path, monkeypatch):
    models = pytest.importorskip("torchxrayvision").models
    reference, images = models.DenseNet().eval(), IMAGES.repeat(1, 1, 2, 2)
    torch.save(reference.state_dict(), tmp_path / "weights.pt")
    monkeypatch.setattr(models, "get_model", lambda name: reference)
    for weights in ("pretrained", str(tmp_path / "weights.pt")):
        backbone = Backbone("xrv:densenet121-res224-nih", 56, weights=weights).eval()
        expected = reference.features2(images * 2048 - 1024)
        torch.testing.assert_close(backbone(images), expected, rtol=1e-3, atol=1e-2)
    resnet = Backbone("xrv:resnet50-res512-all", 56, [1, 2], weights="random")
    assert resnet(images).shape == (2, 256 + 512)
    with pytest.raises(XrayfuseError, match="densenet121-res224-all"):
        Backbone("xrv:densenet121-res224-al")


def test_loading_restores_transformers_logging(published):
    logging = transformers.logging
    expected = logging.WARNING, logging.is_progress_bar_enabled()
    logging.set_verbosity_warning()
    Backbone(f"hf:{published[0]}")
    assert (logging.get_verbosity(), logging.is_progress_bar_enabled()) == expected
