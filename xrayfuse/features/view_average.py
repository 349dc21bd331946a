"""Test-time augmentation: a network's embedding, averaged over fixed crops of the image.

The head, its calibration and its thresholds are fitted on the average, so they stay valid.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from xrayfuse.errors import XrayfuseError
from xrayfuse.features.deep import Embedding

CROP_MARGIN = 1 / 16  # The fraction of each side that a crop omits.
# The fraction of that margin above and left of each crop. Mirroring would move the heart.
CROP_POSITIONS = ((0.5, 0.5), (0, 0), (1, 1), (0, 1), (1, 0))
MAX_VIEWS = 1 + len(CROP_POSITIONS)


class ViewAverage(Embedding):
    """Averages the embeddings of the image and of its first `view_count - 1` crops."""

    def __init__(self, network: nn.Module, view_count: int) -> None:
        if type(view_count) is not int or not 1 <= view_count <= MAX_VIEWS:
            raise XrayfuseError(
                f"network.test_time_views must be an integer from 1 to {MAX_VIEWS}, "
                f"got {view_count!r}"
            )
        super().__init__(network)
        self.view_count = view_count

    def extract(self, images: Tensor) -> Tensor:
        crops = (_crop_and_resize(images, *xy) for xy in CROP_POSITIONS[: self.view_count - 1])
        return torch.stack([self.network(view) for view in (images, *crops)]).mean(dim=0)

    def optimize(self) -> "ViewAverage":
        optimized = super().optimize()
        return ViewAverage(optimized.get_submodule("network"), self.view_count).eval()


def _crop_and_resize(images: Tensor, top_fraction: float, left_fraction: float) -> Tensor:
    height, width = images.shape[-2:]
    row_margin, column_margin = (max(1, round(side * CROP_MARGIN)) for side in (height, width))
    top, left = round(top_fraction * row_margin), round(left_fraction * column_margin)
    crop = images[..., top : top + height - row_margin, left : left + width - column_margin]
    return interpolate(crop, (height, width), mode="bilinear")
