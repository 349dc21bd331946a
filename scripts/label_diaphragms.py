"""Label boxes whose lower edge follows the diaphragm, with no mask and no segmenter.

    python scripts/label_diaphragms.py NIH KERMANY --framer FILE --out boxes.csv

A first framing network gives the other three edges. Its lower edge is unreliable, since the boxes
of `label_boxes.py` often include gas in the stomach. Each half of the diaphragm is traced instead,
as the path with the strongest step from dark to bright. The boxes are therefore model-labelled.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from public_chests import list_training_paths
from torch import Tensor
from torch.nn import functional as F

from xrayfuse.io.images import Images
from xrayfuse.io.rendering import to_unit_range
from xrayfuse.networks.chest_detector import PREVIEW_SIZE, ChestDetector
from xrayfuse.preprocess.framing import MIN_LOG_ODDS
from xrayfuse.runtime.shipped_networks import load_shipped_network

IMAGES_PER_DATASET = (1600, 900)
# Lengths are fractions of the box's width. Depths are measured from its top.
HALVES = ((0.27, 0.02), (0.8, 0.99))  # From medial to lateral. The second avoids the heart.
MAX_DEPTH, BOTTOM_OFFSET = 1.4, 0.075
MIN_DIFFERENCE, MAX_DIFFERENCE = -0.06, 0.18  # The patient's left half usually lies lower.
ROW_COUNT, COLUMN_COUNT = 128, 16
STEP_WEIGHTS = {2: 2, 6: 1, 24: 0.5}  # By the number of rows on each side of a step.
MAX_DESCENT, MAX_ASCENT = 3, 1  # In rows, from one column to the next.


def sample_strips(images: Tensor, boxes: Tensor, start: float, stop: float) -> Tensor:
    """Return the columns (B, COLUMN_COUNT, ROW_COUNT) from `start` to `stop` of each box."""
    left, top, right, _ = boxes.T[..., None, None]
    x = left + (right - left) * torch.linspace(start, stop, COLUMN_COUNT)[:, None]
    y = top + (right - left) * torch.linspace(0, MAX_DEPTH, ROW_COUNT)
    grid = 2 * torch.stack(torch.broadcast_tensors(x, y), dim=-1) - 1
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)[:, 0]


def measure_steps(strips: Tensor, length: int) -> Tensor:
    """Return the mean of the `length` rows from each row down, less that of those above it."""
    means = F.avg_pool1d(F.pad(strips, [length, length - 1], mode="replicate"), length, 1)
    return means[..., length:] - means[..., :-length]


def trace_diaphragm(strips: Tensor) -> Tensor:
    """Return the mean depth (B,) of the best path, by dynamic programming."""
    scores = sum(weight * measure_steps(strips, length) for length, weight in STEP_WEIGHTS.items())
    scores[..., : ROW_COUNT // 4] = -torch.inf
    rows = torch.arange(ROW_COUNT)
    totals, row_sums = scores[:, 0], rows.expand(len(strips), -1)
    for column in scores.unbind(1)[1:]:
        padded = F.pad(totals, [MAX_DESCENT, MAX_ASCENT], value=-torch.inf)
        best, offsets = padded.unfold(1, MAX_DESCENT + MAX_ASCENT + 1, 1).max(2)
        previous_rows = (rows + offsets - MAX_DESCENT).clamp(0, ROW_COUNT - 1)
        totals, row_sums = best + column, row_sums.gather(1, previous_rows) + rows
    mean_rows = row_sums.gather(1, totals.argmax(1, keepdim=True))[:, 0] / COLUMN_COUNT
    return mean_rows * MAX_DEPTH / (ROW_COUNT - 1)


def label_images(images: Tensor, detector: ChestDetector) -> Tensor:
    """Return boxes (B, 4). They are NaN where there is no chest, or the two halves disagree."""
    boxes, log_odds = detector(images)
    first, second = (trace_diaphragm(sample_strips(images, boxes, *half)) for half in HALVES)
    depths = (first + second) / 2 + BOTTOM_OFFSET
    boxes[:, 3] = boxes[:, 1] + depths * (boxes[:, 2] - boxes[:, 0])
    is_consistent = (second - first > MIN_DIFFERENCE) & (second - first < MAX_DIFFERENCE)
    return boxes.where((is_consistent & (log_odds > MIN_LOG_ODDS))[:, None], torch.nan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nih", type=Path)
    parser.add_argument("kermany", type=Path)
    parser.add_argument("--framer", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    rng, datasets = np.random.default_rng(0), list_training_paths(options.nih, options.kermany)
    paths = [
        str(path)
        for dataset_paths, count in zip(datasets, IMAGES_PER_DATASET, strict=True)
        for path in rng.permutation(dataset_paths)[:count]
    ]
    images = torch.from_numpy(
        to_unit_range(Images(paths).load_resized([PREVIEW_SIZE])[PREVIEW_SIZE][:])
    )
    detector = load_shipped_network(ChestDetector, options.framer)
    boxes = torch.cat([label_images(batch, detector) for batch in images.split(32)]).numpy()
    table = pd.DataFrame(boxes, pd.Index(paths, name="path"), ["left", "top", "right", "bottom"])
    table.dropna().to_csv(options.out)


if __name__ == "__main__":
    main()
