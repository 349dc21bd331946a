"""A small network that classifies what a thumbnail shows. See `view-classifier-card.md`."""

from collections.abc import Callable
from enum import IntEnum
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from xrayfuse.io.cpu_kernels import sort_values
from xrayfuse.io.rendering import to_unit_range
from xrayfuse.runtime.shipped_networks import build_conv_block, load_shipped_network
from xrayfuse.runtime.torch_threads import apply_in_parallel_chunks

WEIGHTS = Path(__file__).with_name("view-classifier.safetensors")
CHANNEL_COUNTS = (16, 24, 48, 64)
CHUNK_PIXELS = 2**18
# Below this, an image is classified as OTHER. Over 99% of held-out chest X-rays exceed it.
MIN_PROBABILITY = 0.9
# Between the 5th and the 95th percentile of a thumbnail. Real chests have 0.29 and more.
MIN_CONTRAST = 0.05


class View(IntEnum):
    """Saved models store these values. The network has a logit for each one but `BLANK`."""

    FRONTAL = 0
    NEGATIVE = 1
    SIDEWAYS = 2
    UPSIDE_DOWN = 3
    OTHER = 4
    LATERAL = 5
    BLANK = 6


VIEW_REASONS = {
    View.NEGATIVE: "it looks like a negative",
    View.SIDEWAYS: "it looks turned on its side",
    View.UPSIDE_DOWN: "it looks upside down",
    View.OTHER: "it does not look like a frontal chest X-ray",
    View.LATERAL: "it looks like a lateral view",
    View.BLANK: "it is blank",
}


class ViewClassifier(nn.Module):
    """Maps thumbnails (B, 1, 64, 64) in [0, 1] to a `View` (B,) for each."""

    def __init__(self) -> None:
        super().__init__()
        self.network = load_shipped_network(build_network, WEIGHTS)

    def forward(self, thumbnails: Tensor) -> Tensor:
        probabilities, views = self.network(thumbnails).softmax(dim=1).max(dim=1)
        is_uncertain = (probabilities < MIN_PROBABILITY) & (views != View.LATERAL.value)
        views = views.masked_fill(is_uncertain, View.OTHER.value)
        return views.masked_fill(_measure_contrast(thumbnails) < MIN_CONTRAST, View.BLANK.value)


def build_network(class_count: int = len(View) - 1) -> nn.Sequential:
    first_channels, *_, last_channels = CHANNEL_COUNTS
    return nn.Sequential(
        nn.InstanceNorm2d(1),
        build_conv_block(1, first_channels, kernel=4, stride=2),
        *(build_conv_block(*channels, kernel=3, stride=2) for channels in pairwise(CHANNEL_COUNTS)),
        build_conv_block(last_channels, last_channels, kernel=3, stride=1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(last_channels, class_count),
    )


def map_thumbnails(function: Callable[[Tensor], Tensor], thumbnails: np.ndarray) -> np.ndarray:
    """Apply `function` on the CPU to uint16 thumbnails (B, 64, 64), scaled to [0, 1]."""
    images = torch.from_numpy(to_unit_range(thumbnails))
    return apply_in_parallel_chunks(function, images, CHUNK_PIXELS).numpy()


def _measure_contrast(thumbnails: Tensor) -> Tensor:
    pixels = sort_values(avg_pool2d(thumbnails, 2).flatten(1))
    rank = pixels.shape[1] // 20
    return pixels[:, -1 - rank] - pixels[:, rank]
