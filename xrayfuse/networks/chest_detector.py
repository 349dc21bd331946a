"""A tiny network that draws a box around the lungs. `framer-card.md` describes its weights."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, grid_sample

from xrayfuse.runtime.shipped_networks import build_conv_block, load_shipped_network

WEIGHTS = Path(__file__).with_name("framer.safetensors")
PREVIEW_SIZE = 128
DETECTOR_INPUT_SIZE = 64
CONTEXT_MARGIN = 0.2  # On each side of the first box, as a fraction of its extent.


class ChestDetector(nn.Module):
    """Images (B, 1, 128, 128) to boxes (B, 4), and the log-odds (B,) that each shows a chest.

    A box is left, top, right and bottom, as fractions of the image. The network runs twice, the
    second time on a crop around its first box, so that the background hardly affects the result.
    """

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.InstanceNorm2d(1),
            build_conv_block(1, 16, kernel=4, stride=2),
            build_conv_block(16, 32, kernel=3, stride=2),
            build_conv_block(32, 48, kernel=3, stride=2),
            build_conv_block(48, 48, kernel=3, stride=1),
            build_conv_block(48, 64, kernel=3, stride=2),
            nn.Flatten(),
            nn.Linear(64 * (DETECTOR_INPUT_SIZE // 16) ** 2, 96),
            nn.ReLU(inplace=True),
            nn.Linear(96, 5),
        )

    def forward(self, previews: Tensor) -> tuple[Tensor, Tensor]:
        coarse_boxes, _ = self.predict_box(avg_pool2d(previews, 2))
        region = expand_boxes(coarse_boxes, CONTEXT_MARGIN).clamp(0, 1)
        refined_boxes, log_odds = self.predict_box(avg_pool2d(crop_boxes(previews, region), 2))
        corner, extent = region[:, :2], region[:, 2:] - region[:, :2]
        return corner.repeat(1, 2) + refined_boxes * extent.repeat(1, 2), log_odds

    def predict_box(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Predict boxes and log-odds from images (B, 1, 64, 64) in one pass."""
        outputs = self.layers(images)
        return 0.5 + outputs[:, :4] / 4, outputs[:, 4]


def expand_boxes(boxes: Tensor, margin: float) -> Tensor:
    step = margin * (boxes[:, 2:] - boxes[:, :2])
    return boxes + torch.cat([-step, step], dim=1)


def crop_boxes(images: Tensor, boxes: Tensor) -> Tensor:
    """Crop each square image to its box, and resample the crop to the image's size."""
    side = images.shape[-1]
    steps = (torch.arange(side, device=images.device) + 0.5) / side
    coordinates = boxes[:, :2, None] + steps * (boxes[:, 2:] - boxes[:, :2])[:, :, None]
    coordinates = coordinates.clamp(0.5 / side, 1 - 0.5 / side)  # MPS has no border padding.
    grid = torch.stack(
        torch.broadcast_tensors(coordinates[:, 0, None], coordinates[:, 1, :, None]), dim=-1
    )
    return grid_sample(images, 2 * grid - 1, align_corners=False)


def load_chest_detector() -> ChestDetector:
    return load_shipped_network(ChestDetector, WEIGHTS)
