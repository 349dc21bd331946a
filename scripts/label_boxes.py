"""Label the box around the lungs in public images, with no mask and no segmenter.

    python scripts/label_boxes.py NIH KERMANY --out boxes.csv

The patches of a frozen DINOv2 fall into four clusters: lungs, soft tissue, spine and abdomen. The
lungs are the cluster that most often lies where lungs do. The boxes are therefore model-labelled.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from public_chests import list_training_paths
from scipy import ndimage
from sklearn.cluster import KMeans
from torch import Tensor
from torch.nn import functional as F

from xrayfuse.io.images import Images
from xrayfuse.io.rendering import to_unit_range
from xrayfuse.networks.backbone import Backbone

MODEL, SIZE, BLOCK = "vit_small_patch14_dinov2.lvd142m", 224, 9
IMAGES_PER_DATASET = 700
MASK_SIZE = 128
MIN_LINE_SHARE = 0.25  # Rows and columns below this fraction of the maximum count are noise.


def extract_patch_tokens(paths: list[str]) -> Tensor:
    """Return centred unit vectors of shape (N, 16, 16, C)."""
    network = Backbone(MODEL, SIZE, [BLOCK], pooling="flatten").eval()
    images = torch.from_numpy(to_unit_range(Images(paths).load_resized([SIZE])[SIZE][:]))
    with torch.inference_mode():
        maps = torch.cat([network(batch) for batch in images.split(8)])
    tokens = maps.view(len(paths), -1, SIZE // 14, SIZE // 14).movedim(1, 3)
    return F.normalize(tokens - tokens.mean(dim=(0, 1, 2)), dim=3)


def compute_lung_masks(tokens: Tensor) -> np.ndarray:
    rows = tokens.flatten(0, 2).numpy()
    clusters = KMeans(4, n_init=4, random_state=0).fit(rows[::11])
    distances = torch.from_numpy(clusters.transform(rows)).view(*tokens.shape[:3], -1).movedim(3, 1)
    lung_cluster = distances[:, :, 6:8, [4, 11]].mean(dim=(0, 2, 3)).argmin()
    return (
        F.interpolate(distances, MASK_SIZE, mode="bilinear").argmin(dim=1) == lung_cluster
    ).numpy()


def compute_box(mask: np.ndarray) -> list[float]:
    """Return left, top, right and bottom of the two largest regions, as fractions of the image."""
    regions, _ = ndimage.label(ndimage.binary_opening(mask, iterations=3))
    areas = np.bincount(regions.ravel(), minlength=2)[1:]
    lungs = np.isin(regions, np.argsort(areas)[-2:] + 1)
    columns, rows = (
        np.flatnonzero(counts >= MIN_LINE_SHARE * counts.max())
        for counts in (lungs.sum(axis=0), lungs.sum(axis=1))
    )
    return [edge / MASK_SIZE for edge in (columns[0], rows[0], columns[-1] + 1, rows[-1] + 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nih", type=Path)
    parser.add_argument("kermany", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    paths = [
        str(path)
        for dataset_paths in list_training_paths(options.nih, options.kermany)
        for path in rng.permutation(dataset_paths)[:IMAGES_PER_DATASET]
    ]
    boxes = list(map(compute_box, compute_lung_masks(extract_patch_tokens(paths))))
    table = pd.DataFrame(boxes, pd.Index(paths, name="path"), ["left", "top", "right", "bottom"])
    table.to_csv(options.out)


if __name__ == "__main__":
    main()
