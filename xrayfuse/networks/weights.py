"""Saves, loads and hashes a module's weights."""

from pathlib import Path

import torch
import xxhash
from safetensors.torch import load_file, save_file
from torch import nn


def save_weights(module: nn.Module, file: Path) -> None:
    state = module.state_dict()
    for name, child in module.named_modules():
        if get_portable_state := getattr(child, "get_portable_state", None):
            state = {key: state[key] for key in state if not key.startswith(f"{name}.")}
            state |= {f"{name}.{key}": value for key, value in get_portable_state().items()}
    # Copies, since safetensors takes neither shared nor channels-last tensors.
    contiguous = torch.contiguous_format
    save_file({key: state[key].cpu().clone(memory_format=contiguous) for key in state}, file)


def load_weights(module: nn.Module, file: Path) -> None:
    module.load_state_dict(load_file(file))


def count_weight_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.state_dict().values())


def hash_weights(module: nn.Module) -> str:
    digest = xxhash.xxh3_128()
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
