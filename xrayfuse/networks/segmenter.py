"""A small U-Net that outlines the lungs. `lungs-card.md` describes its shipped weights."""

from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import instance_norm, interpolate

from xrayfuse.runtime.shipped_networks import build_conv_block, load_shipped_network

WEIGHTS = Path(__file__).with_name("lungs.safetensors")
INPUT_SIZE = 128
WIDTHS = (16, 32, 48, 64, 96)


class Segmenter(nn.Module):
    """Images (B, 1, 128, 128) of any brightness and contrast to lung logits of that shape.

    Outlines are smooth, so it decodes to half the input's size and interpolates the rest.
    """

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(
            nn.Sequential(
                build_conv_block(narrow, wide, 4, stride=2), build_conv_block(wide, wide, 3)
            )
            for narrow, wide in pairwise((1, *WIDTHS))
        )
        self.decoder = nn.ModuleList(
            _DecoderBlock(wide, narrow) for wide, narrow in pairwise(WIDTHS[::-1])
        )
        self.head = nn.Conv2d(WIDTHS[0], 1, 1)

    def forward(self, resized: Tensor) -> Tensor:
        features = instance_norm(resized)
        skips = []
        for encoder_block in self.encoder:
            features = encoder_block(features)
            skips.append(features)
        for decoder_block, skip in zip(self.decoder, reversed(skips[:-1]), strict=True):
            features = decoder_block(features, skip)
        return _upsample(self.head(features))


def load_segmenter(device: torch.device, weights: Path = WEIGHTS) -> Segmenter:
    return load_shipped_network(Segmenter, weights).to(device)


class _DecoderBlock(nn.Module):
    def __init__(self, wide: int, narrow: int) -> None:
        super().__init__()
        self.reduce = build_conv_block(wide, narrow, 1)
        self.blend = build_conv_block(narrow, narrow, 3)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        return self.blend(_upsample(self.reduce(coarse)) + skip)


def _upsample(maps: Tensor) -> Tensor:
    return interpolate(maps, scale_factor=2, mode="bilinear")
