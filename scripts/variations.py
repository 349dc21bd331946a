"""Random augmentations of batches of 64×64 images, for training the shipped networks."""

from functools import partial

import numpy as np
import torch
from non_chests import draw_non_chest
from torch import Tensor
from torch.nn import functional as F

from xrayfuse.io.rendering import THUMBNAIL_SIZE

BATCH_SIZE = 128
AXIS = torch.linspace(-1, 1, THUMBNAIL_SIZE)
GRID_X, GRID_Y = AXIS[None, :], AXIS[:, None]


def vary_exposure(images: Tensor) -> Tensor:
    """Blur or sharpen, flatten or deepen the shading, light unevenly, clip, and add noise.

    `images` may have any batch size, and any side that 8 divides.
    """
    count, side = len(images), images.shape[-1]
    uniform, bernoulli = (
        partial(sample, count=count) for sample in (sample_uniform, sample_bernoulli)
    )
    fine = images - upsample(F.avg_pool2d(images, 2), side)
    local = images - upsample(F.avg_pool2d(images, side // 8), side)
    images = images + uniform(-1, 0.6) * fine + uniform(-0.3, 1.2) * local * bernoulli(0.4)
    images = images + uniform(0, 0.12) * upsample(torch.randn(count, 1, 3, 3), side) * bernoulli(
        0.5
    )
    images = (images * uniform(0.8, 1.3) + uniform(-0.2, 0.1)).clamp(0, 1)
    noise = torch.randn_like(images) * uniform(0, 0.03) * bernoulli(0.2)
    return images ** uniform(-0.7, 0.7).exp() + noise


def add_marks(images: Tensor) -> Tensor:
    """Add constant rectangles that imitate labels, shields and devices."""
    for _ in range(2):
        is_in_columns = (GRID_X - sample_uniform(-1, 1)).abs() < sample_uniform(0.02, 0.25)
        is_in_rows = (
            (GRID_Y - sample_uniform(-1, 1)).abs() < sample_uniform(0.02, 0.12)
        ) & sample_bernoulli(0.2)
        images = torch.where(
            is_in_columns & is_in_rows, sample_uniform(-0.5, 2).clamp(0, 1), images
        )
    return images


def sample_images(images: Tensor) -> Tensor:
    return images[torch.randint(len(images), (BATCH_SIZE,))]


def sample_uniform(low: float, high: float, count: int = BATCH_SIZE) -> Tensor:
    """Sample one value for each image of a batch."""
    return torch.empty(count, 1, 1, 1).uniform_(low, high)


def sample_bernoulli(probability: float, count: int = BATCH_SIZE) -> Tensor:
    return sample_uniform(0, 1, count) < probability


def sample_smooth_noise(grid_size: int) -> Tensor:
    return upsample(torch.randn(BATCH_SIZE, 1, grid_size, grid_size))


def upsample(maps: Tensor, side: int = THUMBNAIL_SIZE) -> Tensor:
    """Upsample bilinearly. On one channel, two products are much faster than `interpolate`."""
    weights = F.interpolate(torch.eye(maps.shape[-1])[None], side, mode="linear")[0]
    return weights.T @ maps @ weights


def draw_non_chests(count: int) -> Tensor:
    rng = np.random.default_rng(0)
    drawings = [draw_non_chest(rng).astype(np.float32) for _ in range(count)]
    return torch.from_numpy(np.stack(drawings)[:, None])
