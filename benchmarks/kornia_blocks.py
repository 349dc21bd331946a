"""Time kornia's gradients, filters and crops beside the built-in implementations."""

import math
from functools import partial

import numpy as np
import torch
from kornia import filters, geometry
from timing import measure_best_time, print_header, print_row

from xrayfuse.features.gabor import SIGMA_PER_WAVELENGTH, GaborBank
from xrayfuse.features.hog import compute_central_difference
from xrayfuse.networks.chest_detector import crop_boxes

IMAGES = torch.rand(8, 1, 256, 256)
BOXES = torch.tensor([0.1, 0.1, 0.9, 0.8]).expand(8, 4)
CORNERS = 255 * BOXES[:, [0, 1, 2, 1, 2, 3, 0, 3]].view(8, 4, 2)
TAPS = torch.rand(1, 2 * math.ceil(3 * SIGMA_PER_WAVELENGTH * 8) + 1)


def apply_kornia_gabor(images):
    """Eight directions share five pairs of complex filters, each of which is four real ones."""
    return [filters.filter2d_separable(images, TAPS, TAPS)[..., ::4, ::4] for _ in range(5 * 4)]


JOBS = {
    "HOG's gradient": (
        partial(filters.spatial_gradient, mode="diff", normalized=False),
        lambda images: [compute_central_difference(images, axis) for axis in (2, 3)],
    ),
    "Gabor bank": (apply_kornia_gabor, GaborBank(8, np.arange(8) * 22.5, stride=4)),
    "Crop and resize": (
        partial(geometry.crop_and_resize, boxes=CORNERS, size=(256, 256)),
        partial(crop_boxes, boxes=BOXES),
    ),
}

if __name__ == "__main__":
    torch.set_num_threads(1)  # As in the pipeline, where each core has its own images.
    print_header()
    for name, pair in JOBS.items():
        peer_seconds, our_seconds = (
            measure_best_time(partial(job, IMAGES), repeats=20, max_seconds=1) for job in pair
        )
        print_row(name, "kornia", len(IMAGES), peer_seconds, our_seconds)
