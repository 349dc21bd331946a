"""Image encoders of the transformers library, as `hf:OWNER/NAME[@REVISION]` or `hf:DIRECTORY`."""

import inspect
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from PIL.Image import Resampling
from torch import Tensor, nn

from xrayfuse.errors import XrayfuseError
from xrayfuse.networks.encoders import PRETRAINED, Encoder, Request
from xrayfuse.networks.encoders.transformers_state import (
    convert_state,
    get_published_state,
    suppress_logging,
)
from xrayfuse.networks.weights_file import State, load_state, read_state

try:
    import transformers
except ImportError as error:
    raise XrayfuseError(
        "hf: encoders need transformers. In xrayfuse's directory, run: pip install '.[hf]'"
    ) from error

# With these settings, a configuration would name code to download.
REMOTE_CODE = ("auto_map", "implementation", "quantization", "kernel_config")


@suppress_logging()
def build_encoder(request: Request) -> Encoder:
    repository, revision = request.name.removeprefix("hf:"), None
    needs_files = request.weights == PRETRAINED or not request.architecture
    if needs_files and not Path(repository).is_dir():
        repository, _, requested = repository.partition("@")
        # The commit, so that every file comes from the same one.
        config_file = hf_hub_download(repository, "config.json", revision=requested or None)
        revision = Path(config_file).parent.name
    architecture = request.architecture or _read_architecture(repository, revision)
    settings, layers = _remove_remote_code(architecture["config"]), request.layers
    _require_known_type(settings, request.name)
    if "mask_ratio" in settings or settings["model_type"] == "vit_mae":
        settings["mask_ratio"] = 0.0  # Patches are masked only for pretraining.
    config = transformers.AutoConfig.for_model(**settings)
    build_model = partial(transformers.AutoModel.from_config, config, trust_remote_code=False)

    if request.weights == PRETRAINED:
        model = _load_pretrained(repository, revision, config)
    else:
        model = build_model().float()
    normalized_layer = None
    if layers is not None:
        depth = len(config.depths) if "depths" in settings else config.num_hidden_layers
        layers = [range(depth)[layer] for layer in layers]
        # 0.3.0 saved no `final_norm`, and took the last block's output before the norm.
        normalized_layer = depth - 1 if architecture.get("final_norm") else None
        if "depths" not in settings:
            _drop_blocks_after(max(layers), model, depth)
    if request.has_file:
        with torch.device("meta"):
            full_model = build_model()
        convert = partial(_convert_file_state, model)
        load_state(model, read_state(request.weights), request.weights, full_model, convert)
    return Encoder(
        _Outputs(model, layers, normalized_layer),
        architecture["size"],
        architecture["mean"],
        architecture["std"],
        architecture=architecture,
        revision=revision if request.weights == PRETRAINED else None,
        interpolation=architecture.get("interpolation"),
    )


class _Outputs(nn.Module):
    """Return the class token, or else the mean over the image. With `layers`, return their maps."""

    def __init__(
        self, model: Any, layers: Sequence[int] | None, normalized_layer: int | None
    ) -> None:
        super().__init__()
        self.model, self.layers, self.normalized_layer = model, layers, normalized_layer
        parameters = inspect.signature(model.forward).parameters
        self.options = dict.fromkeys(parameters.keys() & {"interpolate_pos_encoding"}, True)
        self.register_load_state_dict_pre_hook(_convert_saved_state)

    def forward(self, images: Tensor) -> Tensor | list[Tensor]:
        options: dict[str, Any] = self.options | {"output_hidden_states": self.layers is not None}
        if self.model.config.model_type == "vit_mae":  # It shuffles the patches by sorting `noise`.
            order = torch.arange(self._count_patches_per_side(images) ** 2, device=images.device)
            options["noise"] = order.float().expand(images.shape[0], -1)
        output = self.model(images.contiguous(), **options)
        last_state = output.last_hidden_state
        if self.layers is not None:
            states = output.get("reshaped_hidden_states") or output.hidden_states
            maps = [self._reshape_to_maps(states[layer + 1], images) for layer in self.layers]
            return [
                self._reshape_like(last_state, layer_maps)
                if layer == self.normalized_layer
                else layer_maps
                for layer, layer_maps in zip(self.layers, maps, strict=True)
            ]
        if last_state.ndim == 4:
            return last_state.mean(dim=(2, 3))
        has_class_token = last_state.shape[1] > self._count_patches_per_side(images) ** 2
        return last_state[:, 0] if has_class_token else last_state.mean(dim=1)

    def get_portable_state(self) -> State:
        """Return the weights under the names that every transformers release reads."""
        return {f"model.{name}": value for name, value in get_published_state(self.model).items()}

    def _reshape_to_maps(self, state: Tensor, images: Tensor) -> Tensor:
        if state.ndim == 4:
            return state
        side = self._count_patches_per_side(images)
        return state[:, -(side**2) :].mT.unflatten(2, (side, side))

    @staticmethod
    def _reshape_like(state: Tensor, maps: Tensor) -> Tensor:
        if state.ndim == 4:
            return state
        return state[:, -maps.shape[2] * maps.shape[3] :].mT.unflatten(2, maps.shape[2:])

    def _count_patches_per_side(self, images: Tensor) -> int:
        return images.shape[-1] // self.model.config.patch_size


def _convert_saved_state(outputs: _Outputs, state: State, prefix: str, *_: Any) -> None:
    """Rename, in place, weights that were saved under other names than the installed ones."""
    prefix += "model."
    saved = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
    if saved and saved.keys() != outputs.model.state_dict().keys():
        for key in saved:
            del state[prefix + key]
        state |= {prefix + key: value for key, value in convert_state(outputs.model, saved).items()}


def _convert_file_state(model: nn.Module, state: State) -> State:
    """Classifiers are published without the pooler, whose output is never used here."""
    pooler = {key: value for key, value in model.state_dict().items() if key.startswith("pooler")}
    return pooler | convert_state(model, state)


def _read_architecture(repository: str, revision: str | None) -> dict[str, Any]:
    """Read the model's and the image processor's JSON files, and nothing that could be run."""
    config, _ = transformers.PretrainedConfig.get_config_dict(repository, revision=revision)
    config = json.loads(json.dumps(config.get("vision_config", config)))
    _require_known_type(config, f"hf:{repository}")
    # The processor's class supplies the flags that its file omits.
    processor = transformers.AutoImageProcessor.from_pretrained(
        repository, revision=revision, trust_remote_code=False
    ).to_dict()
    size = processor.get("do_center_crop") and processor.get("crop_size")
    size = size or (processor.get("do_resize") and processor.get("size")) or config["image_size"]
    mean, std = (
        (processor["image_mean"], processor["image_std"])
        if processor.get("do_normalize")
        else (0, 1)
    )
    # The processor takes values from 0 to 255, and `Backbone` from 0 to 1.
    scale = 255 * (processor["rescale_factor"] if processor.get("do_rescale") else 1)
    ones = torch.ones(config.get("num_channels", 3), dtype=torch.float64)
    is_bicubic = processor.get("resample") in (Resampling.BICUBIC, Resampling.LANCZOS)
    return {
        "config": config,
        "size": min(filter(None, size.values())) if isinstance(size, dict) else size,
        "mean": (ones * ones.new_tensor(mean) / scale).tolist(),
        "std": (ones * ones.new_tensor(std) / scale).tolist(),
        "interpolation": "bicubic" if is_bicubic else "bilinear",
        "final_norm": True,
    }


def _require_known_type(settings: dict[str, Any], name: str) -> None:
    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        raise XrayfuseError(
            f"{name} needs code of its own, which xrayfuse never runs, or a later transformers "
            f"than {transformers.__version__}"
        )


def _remove_remote_code(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _remove_remote_code(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not any(word in key for word in REMOTE_CODE)
    }


def _load_pretrained(repository: str, revision: str | None, config: Any) -> nn.Module:
    model, loading_info = transformers.AutoModel.from_pretrained(
        repository,
        revision=revision,
        config=config,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(
        key for key in loading_info["missing_keys"] if not key.startswith("pooler")
    ):
        raise XrayfuseError(f"hf:{repository} has no weights for '{missing[0]}'")
    return model.float()


def _drop_blocks_after(last_layer: int, model: nn.Module, depth: int) -> None:
    """Keep one more block, since some models return their last block's map only after a norm."""
    for module in model.modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            del module[last_layer + 2 :]
            return
