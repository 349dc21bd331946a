"""Copies of images as another scanner might have made them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from xrayfuse.io.cache import ShardedArray, Store, hash_source_files
from xrayfuse.runtime.batches import CPU_BATCH_SIZE, run_batch

# The range of each uniformly distributed parameter. Gains and gamma are natural logarithms.
PARAMETER_RANGES = {
    "rotation": (-0.05, 0.05),
    "scale_x": (0.91, 1.04),
    "scale_y": (0.91, 1.04),
    "shift_x": (-0.05, 0.05),
    "shift_y": (-0.05, 0.05),
    "coarse_gain": (-0.3, 0.5),
    "middle_gain": (-0.4, 0.7),
    "fine_gain": (-1, 0.8),
    "contrast": (0.9, 1.2),
    "brightness": (-0.1, 0.03),
    "gamma": (-0.5, 0.5),
    "noise": (-0.01, 0.02),  # A negative value means no noise.
}
# The standard deviations of the blurs that separate the frequency bands, as fractions of the side.
BAND_SIGMAS = (1 / 200, 1 / 50, 1 / 16)


def get_scanner_copies(
    resized: ShardedArray, rows: np.ndarray, device: torch.device
) -> ShardedArray:
    """Return a cached copy of each of `rows`. An image's content hash seeds its simulation."""
    store = Store("images", resized.store.name, hash_source_files("data/scanners.py"))
    keys = [resized.keys[row] for row in rows]

    def compute_copies(indices: np.ndarray) -> np.ndarray:
        images = resized[rows[indices]]
        random_inputs = draw_random_inputs([int(keys[i], 16) for i in indices], images.shape[-1])
        [copies] = run_batch(
            lambda inputs: [simulate_scanners(*inputs)], [images, *random_inputs], device
        )
        return (copies[:, 0] * np.iinfo(np.uint16).max).round().astype(np.uint16)

    return store.get_or_compute(keys, compute_copies, CPU_BATCH_SIZE)


def draw_random_inputs(seeds: Sequence[int], side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return parameters (B, P) and noise (B, 1, side, side), which do not depend on the device."""
    generators = list(map(np.random.default_rng, seeds))
    lows, highs = zip(*PARAMETER_RANGES.values(), strict=True)
    parameters = np.array([rng.uniform(lows, highs) for rng in generators], np.float32)
    noise = [rng.standard_normal((1, side, side), np.float32) for rng in generators]
    return parameters, np.stack(noise)


def simulate_scanners(images: Tensor, parameters: Tensor, noise: Tensor) -> Tensor:
    """Change the framing, sharpness, contrast, tone curve and noise of `images`, (B, 1, S, S)."""
    values = dict(zip(PARAMETER_RANGES, parameters.T[..., None, None, None], strict=True))
    top_row = [values["scale_x"], values["rotation"], values["shift_x"]]
    bottom_row = [-values["rotation"], values["scale_y"], values["shift_y"]]
    matrices = torch.stack(top_row + bottom_row, dim=1).view(-1, 2, 3)
    grid = affine_grid(matrices, list(images.shape), align_corners=False)
    images = grid_sample(images, grid, "bicubic", "border", align_corners=False)

    # Manufacturers differ most in the gain of each frequency band.
    sharp, soft, shading = (_blur_images(images, sigma) for sigma in BAND_SIGMAS)
    images = (
        shading
        + values["coarse_gain"].exp() * (soft - shading)
        + values["middle_gain"].exp() * (sharp - soft)
        + values["fine_gain"].exp() * (images - sharp)
    )

    images -= images.amin(dim=(2, 3), keepdim=True)
    images /= images.amax(dim=(2, 3), keepdim=True).clamp(min=1e-6)
    images = (images * values["contrast"] + values["brightness"]).clamp(0, 1)
    return (images ** values["gamma"].exp() + values["noise"].relu() * noise).clamp(0, 1)


def _blur_images(images: Tensor, sigma: float) -> Tensor:
    """Apply a Gaussian blur as two matrix products, whose cost does not grow with `sigma`."""
    side = images.shape[-1]
    positions = torch.arange(side, device=images.device) / (side * sigma)
    # The clamp avoids subnormal weights, which are slow on a CPU.
    weights = (-0.5 * (positions[:, None] - positions).square()).clamp(min=-30).softmax(dim=1)
    return weights @ images @ weights.T
