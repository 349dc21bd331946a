"""Augmentation of whole batches, on their device."""

import math

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from xrayfuse.data.augment_options import AugmentOptions
from xrayfuse.data.scanners import PARAMETER_RANGES, simulate_scanners

# Degrees and zoom of each of the ten fixed versions. Two of them get noise instead.
TENFOLD = [(0, 1), (1, 1), (-1, 1), (2, 1), (-2, 1), (3, 1), (-3, 1), (0, 1), (0, 1), (0, 0.95)]
GAUSSIAN_VERSION, GAUSSIAN_SIGMA = 7, 0.02
SALT_AND_PEPPER_VERSION, SALT_AND_PEPPER_FRACTION = 8, 0.01


def augment_randomly(images: Tensor, options: AugmentOptions) -> Tensor:
    """Flip, rotate, zoom, shift and adjust the intensity of each image in a batch (B, 1, S, S).

    kornia's equivalent modules launch ten times as many GPU kernels.
    """
    samples = 2 * torch.rand(7, len(images), device=images.device) - 1
    rotation, zoom, shift_x, shift_y, flip, contrast, brightness = samples
    if options.flip or options.rotation or options.shift or options.zoom:
        angle, scale = math.radians(options.rotation) * rotation, 1 + options.zoom * zoom
        cos, sin = angle.cos() / scale, angle.sin() / scale
        mirror = torch.where(flip < 0, -1, 1) if options.flip else 1
        max_shift = 2 * options.shift  # Grid coordinates range from −1 to 1.
        matrices = [mirror * cos, -sin, max_shift * shift_x, mirror * sin, cos, max_shift * shift_y]
        grid = affine_grid(torch.stack(matrices, 1).view(-1, 2, 3), list(images.shape), False)
        # Black corners would move a fitted start's features more than the transform does.
        images = grid_sample(images, grid, padding_mode="border", align_corners=False)
    gain, offset = 1 + options.contrast * contrast, options.brightness * brightness
    return torch.addcmul(offset.view(-1, 1, 1, 1), images, gain.view(-1, 1, 1, 1)).clamp_(0, 1)


def augment_like_scanners(images: Tensor, fraction: float) -> Tensor:
    """Simulate another scanner on about `fraction` of a shuffled batch (B, 1, S, S)."""
    count = min(len(images), int(fraction * len(images) + torch.rand(())))  # On the host.
    if not count:
        return images
    selected = images[:count]
    columns = [selected.new_empty(count).uniform_(*limits) for limits in PARAMETER_RANGES.values()]
    simulated = simulate_scanners(selected, torch.stack(columns, 1), torch.randn_like(selected))
    return torch.cat([simulated, images[count:]])


def augment_tenfold(images: Tensor, versions: Tensor) -> Tensor:
    """Apply to each image the fixed augmentation that `versions` (B,) selects, from 0 to 9."""
    from kornia.geometry.transform import get_rotation_matrix2d, warp_affine

    height, width = images.shape[-2:]
    degrees, zoom = images.new_tensor(TENFOLD)[versions].unbind(1)
    centre = images.new_tensor([(width - 1) / 2, (height - 1) / 2]).expand(len(images), 2)
    matrices = get_rotation_matrix2d(centre, degrees, zoom[:, None].expand(-1, 2))
    augmented = warp_affine(images, matrices, (height, width))

    versions = versions.view(-1, 1, 1, 1)
    noise = GAUSSIAN_SIGMA * torch.randn_like(images)
    augmented = augmented + (versions == GAUSSIAN_VERSION) * noise
    is_replaced = torch.rand_like(images) < SALT_AND_PEPPER_FRACTION
    is_replaced &= versions == SALT_AND_PEPPER_VERSION
    return torch.where(is_replaced, torch.rand_like(images).round(), augmented).clamp(0, 1)
