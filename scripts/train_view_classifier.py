"""Train the network that tells frontal chests from lateral views and other images.

python scripts/train_view_classifier.py NIH KERMANY --out FILE
"""

import argparse
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from fitting import train_network
from laterals import draw_lateral
from public_chests import list_training_paths
from torch import Tensor
from torch.nn import functional as F
from variations import (
    BATCH_SIZE,
    GRID_X,
    GRID_Y,
    add_marks,
    draw_non_chests,
    sample_bernoulli,
    sample_images,
    sample_smooth_noise,
    sample_uniform,
    vary_exposure,
)

from xrayfuse.data.phantoms import CLASSES, draw_phantom
from xrayfuse.data.view_classifier import View, build_network
from xrayfuse.evaluation.outliers import ThumbnailEmbedder
from xrayfuse.io.contrast import normalize_contrast
from xrayfuse.io.images import Images
from xrayfuse.io.rendering import THUMBNAIL_SIZE, to_unit_range
from xrayfuse.io.resizing import resize

SEED = 0
DRAWING_COUNT, LATERAL_COUNT, PHANTOM_COUNT = 6000, 5000, 300
# ChestX-ray14 lists these lateral views as frontal.
MISLABELLED = ("00010065_000", "00011379_029")
VIEW_PROBABILITIES = {
    View.FRONTAL: 0.38,
    View.NEGATIVE: 0.06,
    View.SIDEWAYS: 0.05,
    View.UPSIDE_DOWN: 0.06,
    View.OTHER: 0.25,
    View.LATERAL: 0.2,
}


def sample_batch(chests: Tensor, laterals: Tensor, drawings: Tensor) -> tuple[Tensor, Tensor]:
    """Return images and their views. All views are augmented alike, so no augmentation is a cue."""
    views = torch.multinomial(
        torch.tensor(list(VIEW_PROBABILITIES.values())), BATCH_SIZE, replacement=True
    )
    view = views.view(-1, 1, 1, 1)
    is_other = view == View.OTHER
    # Small patches of chests teach it that an X-ray's texture is not enough.
    is_patch = is_other & sample_bernoulli(0.15)
    images = torch.where(
        is_other & ~is_patch, sample_images(drawings), mask_lungs(sample_images(chests))
    )
    images = torch.where(view == View.LATERAL, sample_images(laterals), images)

    quarter_turns = (
        torch.randint(4, view.shape) * (is_other | (view == View.NEGATIVE)) * sample_bernoulli(0.3)
    )
    quarter_turns += torch.where(sample_bernoulli(0.5), 1, 3) * (view == View.SIDEWAYS)
    quarter_turns += 2 * (view == View.UPSIDE_DOWN)
    images = vary_exposure(warp_images(images, quarter_turns, is_patch))
    is_inverted = (view == View.NEGATIVE) | (is_other & sample_bernoulli(0.25))
    images = torch.where(is_inverted, 1 - images, images)
    return add_marks(images), views


def mask_lungs(chests: Tensor) -> Tensor:
    """Black out all but two lung-shaped regions in some images, as segmented data sets do."""
    x = GRID_X + 0.05 * sample_smooth_noise(4)
    y = GRID_Y + sample_uniform(0, 0.2) + 0.08 * sample_smooth_noise(4)
    x = (x.abs() - sample_uniform(0.36, 0.48) - sample_uniform(0, 0.25) * y) / sample_uniform(
        0.22, 0.33
    )
    return chests * ((torch.hypot(x, y / sample_uniform(0.5, 0.8)) < 1) | sample_bernoulli(0.95))


def warp_images(images: Tensor, quarter_turns: Tensor, is_patch: Tensor) -> Tensor:
    """Rotate, mirror, zoom, shift and warp, often with constant padding outside the image."""
    tilt = torch.where(
        sample_bernoulli(0.15), sample_uniform(-0.7, 0.7), sample_uniform(-0.15, 0.15)
    )
    angle = quarter_turns * math.pi / 2 + tilt * sample_bernoulli(0.7)
    zoom = torch.where(sample_bernoulli(0.5), sample_uniform(0.85, 1.1), sample_uniform(0.65, 1.4))
    zoom = torch.where(is_patch, sample_uniform(0.2, 0.4), zoom)
    scale_x = zoom * torch.where(
        sample_bernoulli(0.15), sample_uniform(1, 1.8), sample_uniform(0.9, 1.1)
    )
    scale_y = zoom * torch.where(
        sample_bernoulli(0.15), sample_uniform(1, 1.6), sample_uniform(0.85, 1.1)
    )
    x, y = (
        scale_axis(GRID_X, scale_x) * torch.where(sample_bernoulli(0.5), -1, 1),
        scale_axis(GRID_Y, scale_y),
    )
    max_shift = torch.where(is_patch, 0.7, 0.16)
    x, y = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
    x, y = (
        axis + max_shift * sample_uniform(-1, 1) + 0.03 * sample_smooth_noise(3) for axis in (x, y)
    )
    grid = torch.stack([x[:, 0], y[:, 0]], dim=-1)
    images = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    edge = torch.where(sample_bernoulli(0.2), sample_uniform(0.75, 1), 1)
    is_bar = (torch.maximum(x.abs(), y.abs()) > edge) & sample_bernoulli(0.75)
    return torch.where(
        is_bar, torch.where(sample_bernoulli(0.75), 0, sample_uniform(0, 1.5).clamp(max=1)), images
    )


def scale_axis(axis: Tensor, extent: Tensor) -> Tensor:
    """Scale the coordinates `axis` by `extent`, often with asymmetric padding."""
    return axis * extent + (extent - 1).relu() * sample_uniform(-1.2, 1.2).clamp(
        -1, 1
    ) * sample_bernoulli(0.5)


def read_chests(nih: Path, kermany: Path) -> np.ndarray:
    adults, children = list_training_paths(nih, kermany)
    paths = [path for path in adults + children if Path(path).stem not in MISLABELLED]
    return to_unit_range(Images(paths).thumbnails[:])[:, 0]


def stack_thumbnails(images: Iterable[np.ndarray]) -> Tensor:
    thumbnails = [resize(np.float32(image), THUMBNAIL_SIZE, THUMBNAIL_SIZE) for image in images]
    return torch.from_numpy(np.stack(thumbnails)[:, None])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nih", type=Path)
    parser.add_argument("kermany", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=1500)
    options = parser.parse_args()
    frontals, rng = read_chests(options.nih, options.kermany), np.random.default_rng(SEED)
    laterals = stack_thumbnails(
        draw_lateral(frontals[row], rng) for row in rng.choice(len(frontals), LATERAL_COUNT)
    )
    phantoms = [
        normalize_contrast(draw_phantom(finding, THUMBNAIL_SIZE, rng))
        for finding in rng.choice(CLASSES, PHANTOM_COUNT)
    ]
    chests = stack_thumbnails([*frontals, *phantoms])
    drawings = stack_thumbnails(draw_non_chests(DRAWING_COUNT)[:, 0].numpy())
    torch.manual_seed(SEED)
    network = build_network()
    network[:-1].load_state_dict(ThumbnailEmbedder().network.state_dict())

    def compute_loss() -> Tensor:
        images, views = sample_batch(chests, laterals, drawings)
        return F.cross_entropy(network(images), views)

    train_network(network, compute_loss, options.steps, 5e-3, options.out)


if __name__ == "__main__":
    main()
