"""Converts weights between transformers releases, which rename the layers of their models.

Published files keep their original names, and `from_pretrained` translates those into the
installed ones. So weights are saved under the published names, and pass through them on loading.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file

from xrayfuse.networks.weights_file import State

INDEX_BUFFERS = ("position_index", "position_ids")
_QUERY_KEY_VALUE = {"q_proj": "query", "k_proj": "key", "v_proj": "value"}
_ATTENTION = {
    **{rf"attention\.{new}": f"attention.attention.{old}" for new, old in _QUERY_KEY_VALUE.items()},
    r"attention\.o_proj": "attention.output.dense",
}
_MLP = {r"mlp\.fc1": "intermediate.dense", r"mlp\.fc2": "output.dense"}
_VIT = _ATTENTION | _MLP | {r"^layers\.": "encoder.layer."}
_SELF_ATTENTION = _ATTENTION | {r"attention\.attention\.": "attention.self."}
# By model type: from the names in memory, which 0.3.0 and Lightning save, to the published ones.
# The rules apply in order, and leave published names unchanged.
RENAMES: dict[str, dict[str, str]] = {
    "vit|vit_mae|vit_msn|deit|ijepa": _VIT,
    "pixio": _ATTENTION
    | {
        r"^layers\.": "encoder.layer.",
        r"intermediate\.dense": "mlp.fc1",
        r"(?<=\d\.)output\.dense": "mlp.fc2",
        "layernorm_before": "norm1",
        "layernorm_after": "norm2",
    },
    "beit": _VIT
    | {
        "^shared_position_bias": "encoder.relative_position_bias",
        r"(?<=\d\.)relative_position_bias\.": "attention.attention.relative_position_bias.",
    },
    "dinov2|dinov2_with_registers": _ATTENTION | {r"mlp\.down_proj": "mlp.weights_out"},
    "dinov3_vit|dinov3_convnext": {r"^model\.": ""},
    "swin": _SELF_ATTENTION | _MLP | {r"attention\.relative_position_bias\.": "attention.self."},
    "segformer": _SELF_ATTENTION
    | {
        r"^stages\.(\d+)\.blocks": r"encoder.block.\1",
        r"^stages\.(\d+)\.(patch_embeddings|layer_norm)": r"encoder.\2.\1",
        r"sequence_reduction\.sequence_reduction": "self.sr",
        r"sequence_reduction\.layer_norm": "self.layer_norm",
        r"mlp\.fc": "mlp.dense",
        "layernorm_before": "layer_norm_1",
        "layernorm_after": "layer_norm_2",
    },
    "(chinese_clip|clip|mlcd|siglip|siglip2)_vision_model|mlcd": {
        r"^(?!vision_model\.)": "vision_model."
    },
}


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Hide transformers' progress bars and its lists of unused layers, until exit."""
    from transformers import logging

    with ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


@suppress_logging()
def get_published_state(model: Any) -> State:
    """Return the model's weights as `save_pretrained` names them."""
    with TemporaryDirectory() as directory:
        state = {name: value.cpu().contiguous() for name, value in model.state_dict().items()}
        model.save_pretrained(directory, state_dict=state)
        files = sorted(Path(directory).glob("*.safetensors"))
        return {name: value.clone() for file in files for name, value in load_file(file).items()}


@suppress_logging()
def convert_state(model: Any, state: State) -> State:
    """Return `state` under the names of `model`. Tensors that match no layer keep their name."""
    published = _rename_to_published(state, model.config.model_type)
    loaded, loading_info = type(model).from_pretrained(
        None,
        config=model.config,
        state_dict=published,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    absent = {
        *loading_info["missing_keys"],
        *(name for name, *_ in loading_info["mismatched_keys"]),
    }
    converted = {name: value for name, value in loaded.state_dict().items() if name not in absent}
    converted |= dict.fromkeys(loading_info["unexpected_keys"], torch.empty(0))
    # Only some releases save these, which follow from the configuration.
    converted = {
        name: value for name, value in converted.items() if not name.endswith(INDEX_BUFFERS)
    }
    return converted | {
        name: buffer for name, buffer in model.state_dict().items() if name.endswith(INDEX_BUFFERS)
    }


def _rename_to_published(state: State, model_type: str) -> State:
    rules = next((RENAMES[types] for types in RENAMES if re.fullmatch(types, model_type)), {})
    for pattern, replacement in rules.items():
        state = {re.sub(pattern, replacement, name): value for name, value in state.items()}
    if model_type.startswith("dinov2"):  # Its published SwiGLU has one matrix for both projections.
        for name in [name for name in state if "gate_proj" in name]:
            halves = [state.pop(name), state.pop(name.replace("gate_proj", "up_proj"))]
            state[name.replace("gate_proj", "weights_in")] = torch.cat(halves)
    return state
