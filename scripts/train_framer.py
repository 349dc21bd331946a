"""Train the network that draws a box around the lungs.

    python scripts/train_framer.py BOXES --out FILE [--start FILE]

BOXES is the table that `label_boxes.py` or `label_diaphragms.py` writes.
"""

import argparse
import math
from pathlib import Path

import pandas as pd
import torch
from fitting import train_network
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F
from variations import (
    BATCH_SIZE,
    add_marks,
    draw_non_chests,
    sample_bernoulli,
    sample_images,
    sample_smooth_noise,
    sample_uniform,
    vary_exposure,
)

from xrayfuse.io.images import Images
from xrayfuse.io.rendering import to_unit_range
from xrayfuse.networks.chest_detector import DETECTOR_INPUT_SIZE, ChestDetector

SOURCE_SIZE = 88  # Avoids both blur in tight crops and aliasing in wide ones.
DRAWING_COUNT = 3000
AXIS = (torch.arange(DETECTOR_INPUT_SIZE) + 0.5) / DETECTOR_INPUT_SIZE


def sample_batch(chests: Tensor, boxes: Tensor, drawings: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return images, their boxes, and whether each shows a whole upright chest."""
    indices = torch.randint(len(chests), (BATCH_SIZE,))
    images, (left, top, right, bottom) = chests[indices], boxes[indices].T[..., None, None, None]
    is_drawing, is_rotated, is_patch = (
        sample_bernoulli(0.07),
        sample_bernoulli(0.03),
        sample_bernoulli(0.03),
    )
    images = torch.where(is_drawing, F.interpolate(sample_images(drawings), SOURCE_SIZE), images)

    # Half imitate the detector's second pass, which must be precise. The rest imitate whole files.
    is_refinement = sample_bernoulli(0.5)
    (x0, x1), (y0, y1) = (
        sample_crop_range(start, end, is_refinement, is_patch)
        for start, end in ((left, right), (top, bottom))
    )
    x, y = x0 + AXIS * (x1 - x0), y0 + AXIS[:, None] * (y1 - y0)
    x, y = x - (left + right) / 2, y - (top + bottom) / 2
    angle = (
        sample_uniform(-0.1, 0.1) * sample_bernoulli(0.5)
        + is_rotated * sample_uniform(1, 4).floor() * math.pi / 2
    )
    x, y = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
    x, y = 2 * x + left + right - 1, 2 * y + top + bottom - 1
    grid = torch.stack([(axis + 0.015 * sample_smooth_noise(4))[:, 0] for axis in (x, y)], dim=-1)
    images = vary_exposure(F.grid_sample(images, grid, padding_mode="border", align_corners=False))
    is_bar = (torch.maximum(x.abs(), y.abs()) > 1) & sample_bernoulli(0.85)
    images = torch.where(
        is_bar, torch.where(sample_bernoulli(0.75), 0, sample_uniform(0, 1.5).clamp(max=1)), images
    )

    left, right = (left - x0) / (x1 - x0), (right - x0) / (x1 - x0)
    top, bottom = (top - y0) / (y1 - y0), (bottom - y0) / (y1 - y0)
    is_mirrored = sample_bernoulli(0.25)
    images = add_marks(torch.where(is_mirrored, images.flip(3), images))
    left, right = (
        torch.where(is_mirrored, 1 - right, left),
        torch.where(is_mirrored, 1 - left, right),
    )
    is_chest = ~(is_drawing | is_rotated | is_patch)
    return images, torch.cat([left, top, right, bottom], 1).flatten(1), is_chest.flatten()


def sample_crop_range(
    start: Tensor, end: Tensor, is_refinement: Tensor, is_patch: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a crop's limits along one axis, given the `start` and `end` of the lungs."""
    length = end - start
    max_margin = torch.where(sample_bernoulli(0.35), 1.3, 0.45)
    before, after = (
        length
        * torch.where(
            is_refinement, sample_uniform(0, 0.3), sample_uniform(0, 1) * max_margin - 0.06
        )
        for _ in range(2)
    )
    first, last = start - before, end + after
    is_inside = sample_bernoulli(0.5)  # Most files have no bars.
    first, last = (torch.where(is_inside, edge.clamp(0, 1), edge) for edge in (first, last))
    corner = sample_uniform(0, 0.7)
    return torch.where(is_patch, corner, first), torch.where(is_patch, corner + 0.3, last)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("boxes", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--start", type=Path, help="weights to fine-tune")
    parser.add_argument("--learning_rate", type=float, default=5e-3)
    options = parser.parse_args()
    table = pd.read_csv(options.boxes, index_col="path")
    resized = Images(table.index).load_resized([SOURCE_SIZE])[SOURCE_SIZE][:]
    chests, drawings = torch.from_numpy(to_unit_range(resized)), draw_non_chests(DRAWING_COUNT)
    boxes = torch.tensor(table.to_numpy(), dtype=torch.float32)
    torch.manual_seed(0)
    network = ChestDetector()
    if options.start:
        network.load_state_dict(load_file(options.start))

    def compute_loss() -> Tensor:
        images, expected, is_chest = sample_batch(chests, boxes, drawings)
        predicted, log_odds = network.predict_box(images)
        # Absolute errors, since some of the labels are outliers.
        errors = (predicted - expected).abs() / (expected[:, 2:] - expected[:, :2]).repeat(1, 2)
        presence_loss = F.binary_cross_entropy_with_logits(log_odds, is_chest.float())
        return errors[is_chest].mean() + 0.1 * presence_loss

    train_network(network, compute_loss, options.steps, options.learning_rate, options.out)


if __name__ == "__main__":
    main()
