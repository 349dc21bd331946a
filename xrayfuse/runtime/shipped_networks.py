"""The layers and the loader of the networks whose weights come with the package."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn


def build_conv_block(
    in_channels: int, out_channels: int, kernel: int, stride: int = 1
) -> nn.Sequential:
    """Convolution, batch norm and ReLU. The keys of stored weights depend on this order."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel, stride, padding=(kernel - 1) // 2, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


def load_shipped_network[Network: nn.Module](build: Callable[[], Network], file: Path) -> Network:
    """Return the network with the weights in `file`, in float32 and evaluation mode."""
    # Keeps the caller's random stream. The meta device would too, but it imports SymPy, slowly.
    with torch.random.fork_rng(devices=[]):
        network = build()
    network.load_state_dict(load_file(file), assign=True)
    return network.float().requires_grad_(False).eval()
