"""timm's own models, and those that others have published in its format as `hf-hub:OWNER/NAME`."""

from functools import partial
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import try_to_load_from_cache
from torch import nn

from xrayfuse.networks.encoders import PRETRAINED, Encoder, Request, get_hub_prefix
from xrayfuse.networks.weights_file import convert_with_timm, load_state, read_state

INPUT_CONFIG_KEYS = ("input_size", "fixed_input_size", "mean", "std")


def build_encoder(request: Request) -> Encoder:
    name, architecture, options = request.name, None, {}
    if hub := get_hub_prefix(name):
        architecture = request.architecture or _read_architecture(name.removeprefix(hub))
        _validate_architecture(architecture)
        config = {key: architecture["input"][key] for key in INPUT_CONFIG_KEYS}
        if request.weights != PRETRAINED:  # Build by architecture name, to avoid a hub request.
            name = architecture["name"]
            options = architecture["arguments"] | {"pretrained_cfg": config}
    else:
        config = vars(timm.get_pretrained_cfg(name, allow_unregistered=False))
    if request.size and config["fixed_input_size"]:
        options["img_size"] = request.size
    module = _create_model(name, options, request)
    repository = request.name.removeprefix(hub) if hub else config["hf_hub_id"]
    revision = _find_revision(repository) if repository and request.weights == PRETRAINED else None
    size, mean, std = config["input_size"][-1], config["mean"], config["std"]
    return Encoder(module, size, mean, std, architecture, revision)


def _find_revision(repository: str) -> str | None:
    """Return the commit of the weights that timm has just put into the hub's cache."""
    repository, _, revision = repository.partition("@")
    for file_name in ("model.safetensors", "pytorch_model.bin"):
        file = try_to_load_from_cache(repository, file_name, revision=revision or None)
        if isinstance(file, str):
            return Path(file).parent.name
    return None


def _read_architecture(repository: str) -> dict[str, Any]:
    config, name, arguments = timm.models.load_model_config_from_hf(repository)
    full_config = vars(timm.models.PretrainedCfg()) | config
    return {
        "name": name,
        "arguments": arguments,
        "input": {key: full_config[key] for key in INPUT_CONFIG_KEYS},
    }


def _validate_architecture(architecture: dict[str, Any]) -> None:
    """Reject untrusted settings, from a hub or a saved model, that make timm open a file."""
    if architecture["name"] not in timm.list_models():
        raise ValueError(f"'{architecture['name']}' is not a timm architecture")
    for key in architecture["arguments"]:
        if key.startswith(("pretrained", "checkpoint", "cache")):
            raise ValueError(f"an architecture cannot set '{key}'")


def _create_model(name: str, base_options: dict[str, Any], request: Request) -> nn.Module:
    layers, weights = request.layers, request.weights
    headless: dict[str, Any] = base_options | {"num_classes": 0}
    options = headless
    if layers is not None:
        options = base_options | {"features_only": True, "out_indices": tuple(layers)}
    if not request.has_file:
        return timm.create_model(name, pretrained=weights == PRETRAINED, **options)
    if weights.endswith(".npz"):  # timm's loaders of JAX files are already strict.
        overlay = {"file": weights, "custom_load": True}
        return timm.create_model(name, True, pretrained_cfg_overlay=overlay, **options)
    state = read_state(weights)
    model = timm.create_model(name, pretrained=False, **options)
    full_model = model if layers is None else timm.create_model(name, pretrained=False, **headless)
    load_state(
        model, state, weights, full_model, partial(convert_with_timm, name=name, options=headless)
    )
    return model
