"""Crop and resize batches of images. A box is (left, top, right, bottom), in pixels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, embedding_bag

from xrayfuse.io.cpu_kernels import supports_numpy
from xrayfuse.io.reduction import get_reduction_factor, reduce_image
from xrayfuse.io.resizing import resize

KERNEL_WIDTHS = {"bilinear": 2, "bicubic": 4}


class Regions(NamedTuple):
    """Images (B, H, W), each restricted to its row of `boxes` (B, 4), or whole if that is None."""

    pixels: Tensor
    boxes: Tensor | None = None

    def get_boxes(self) -> Tensor:
        if self.boxes is not None:
            return self.boxes
        image_count, height, width = self.pixels.shape
        edges = (0, 0, width, height)
        return torch.stack(
            [self.pixels.new_full((image_count,), n, dtype=torch.int64) for n in edges], 1
        )

    def unbind(self) -> list[Tensor]:
        """Return a view (H, W) of each box. It waits for the device."""
        return [
            self.pixels[index, top:bottom, left:right]
            for index, (left, top, right, bottom) in enumerate(self.get_boxes().tolist())
        ]

    def sample_grid(self, side: int) -> Tensor:
        """Return the pixels (B, side, side) on a regular grid inside each box."""
        left, top, right, bottom = self.get_boxes().unbind(1)
        rows, columns = space_evenly(top, bottom, side), space_evenly(left, right, side)
        indices = rows[:, :, None] * self.pixels.shape[2] + columns[:, None]
        return self.pixels.detach().flatten(1).gather(1, indices.flatten(1)).view(-1, side, side)

    def resize(self, size: int, interpolation: str = "bilinear") -> Tensor:
        """Resize as Pillow's `bilinear` or `bicubic` filter does. Returns (B, 1, size, size)."""
        if self.boxes is None and supports_numpy(self.pixels):
            images = [resize(image, size, size, interpolation) for image in self.pixels.numpy()]
            return torch.from_numpy(np.stack(images))[:, None]
        left, top, right, bottom = widen_dtype(self.get_boxes())[:, :, None, None].unbind(1)
        pixels = self.pixels
        if supports_numpy(pixels):
            for start, stop in ((top, bottom), (left, right)):
                pixels = _resample_rows(pixels, start, stop, size, interpolation)
            return pixels[:, None]
        # Like Pillow: horizontal pass first, summed in float64 and rounded to float32 after each.
        for start, stop in ((left, right), (top, bottom)):
            sources = torch.arange(pixels.shape[2], device=start.device)
            weights = _compute_weights(sources, start, stop, size, interpolation)
            pixels = (weights @ widen_dtype(pixels).transpose(1, 2)).float()
        return pixels[:, None]


def reduce_images(images: Tensor, min_side: int) -> tuple[Tensor, int]:
    """Apply `reduce_image` to `images` (..., H, W), and return its factor too."""
    height, width = images.shape[-2:]
    if torch.compiler.is_exporting():  # The factor is symbolic, which ONNX's pooling cannot take.
        factor: Any = torch.sym_max(1, torch.sym_min(height, width) // min_side)
        divisor = images.new_full((), factor, dtype=torch.int64)
        rows, columns = (
            (torch.arange(length) // divisor == torch.arange(length // factor)[:, None]).float()
            for length in (height, width)
        )
        return rows @ images @ columns.T / divisor**2, factor
    if (factor := get_reduction_factor(height, width, min_side)) == 1:
        return images, factor
    if images.ndim == 2 and supports_numpy(images) and images.dtype != torch.bfloat16:
        return torch.from_numpy(reduce_image(images.numpy(), min_side)), factor
    return avg_pool2d(images.float()[None], factor)[0], factor


def pad_to_batch(images: Sequence[Tensor], device: torch.device) -> Regions:
    """Copy `images` (H, W) into one float32 batch on `device`, and repeat their last pixels."""
    heights, widths = zip(*(image.shape for image in images), strict=True)
    batch = torch.empty(
        (len(images), max(heights), max(widths)),
        dtype=torch.float32,
        device=images[0].device,
        pin_memory=device.type == "cuda" and images[0].is_cpu,
    )
    for index, (image, height, width) in enumerate(zip(images, heights, widths, strict=True)):
        batch[index, :height, :width] = image
        if width < batch.shape[2]:
            batch[index, :height, width:] = image[:, -1:]
        if height < batch.shape[1]:
            batch[index, height:] = batch[index, height - 1].clone()
    boxes = torch.tensor([(0, 0, *corner) for corner in zip(widths, heights, strict=True)])
    return Regions(
        *(part.to(device, non_blocking=device.type == "cuda") for part in (batch, boxes))
    )


def space_evenly(starts: Tensor, stops: Tensor, count: int) -> Tensor:
    """Return the indices (B, count) of the centres of equal parts of each [start, stop)."""
    steps = torch.arange(1, 2 * count, 2, device=starts.device)
    return starts[:, None] + steps * (stops - starts)[:, None] // (2 * count)


def crop(images: Tensor, boxes: Tensor) -> list[Regions]:
    """Return a view of each box on a CPU, and elsewhere one masked copy, which needs no wait."""
    if supports_numpy(boxes):
        return [Regions(view[None]) for view in Regions(images, boxes).unbind()]
    left, top, right, bottom = boxes[:, :, None, None].unbind(1)
    rows, columns = (torch.arange(length, device=images.device) for length in images.shape[1:])
    is_inside = ((rows[:, None] >= top) & (rows[:, None] < bottom)) & (
        (columns >= left) & (columns < right)
    )
    # A value from inside the box leaves the region's minimum and maximum unchanged.
    corners = images.flatten(1).gather(1, (top * images.shape[2] + left)[:, 0])
    return [Regions(torch.where(is_inside, images, corners[:, :, None]), boxes)]


def compute_center_squares(boxes: Tensor) -> Tensor:
    sides = boxes[:, 2:] - boxes[:, :2]
    side = sides.amin(1, keepdim=True)
    corners = boxes[:, :2] + (sides - side) // 2
    return torch.cat([corners, corners + side], dim=1)


def widen_dtype(values: Tensor) -> Tensor:
    """Cast to float64 on the devices that are known to have it, and to float32 elsewhere."""
    return values.double() if values.device.type in ("cpu", "cuda") else values.float()


def _resample_rows(images: Tensor, start: Tensor, stop: Tensor, size: int, kernel: str) -> Tensor:
    """Resample rows [start, stop) of `images` (B, H, W) by a sparse product, to (B, W, size)."""
    image_count, height, width = images.shape
    scale = (stop - start) / size
    support = KERNEL_WIDTHS[kernel] * scale.clamp(min=1)
    centres = start + (torch.arange(size)[:, None] + 0.5) * scale
    sources = (centres - support / 2 + 0.5).floor() + torch.arange(int(support.max().ceil()))
    weights = _compute_weights(sources, start, stop, size, kernel).float()
    indices = (
        sources.clamp(0, height - 1).long() + height * torch.arange(image_count)[:, None, None]
    )
    rows = embedding_bag(
        indices.flatten(0, 1),
        images.reshape(-1, width),
        per_sample_weights=weights.flatten(0, 1),
        mode="sum",
    )
    transposed = torch.empty(image_count, width, size, dtype=torch.float32)
    for source, target in zip(rows.view(-1, size, width).numpy(), transposed.numpy(), strict=True):
        cv2.transpose(source, target)  # Several times as fast as torch's copy.
    return transposed


def _compute_weights(
    indices: Tensor, start: Tensor, stop: Tensor, size: int, kernel: str
) -> Tensor:
    """Return the weights (B, size, N) of source `indices`, to resample [start, stop) to `size`."""
    sources, targets = (
        indices.to(start) + 0.5,
        torch.arange(size, device=start.device).to(start) + 0.5,
    )
    scale = (stop - start) / size
    distances = (sources - start - targets[:, None] * scale).abs() / scale.clamp(min=1)
    weights = (1 - distances).clamp(min=0)
    if kernel == "bicubic":  # Keys' kernel with a = -0.5.
        outer = (1 - distances) * (2 - distances).clamp(min=0) ** 2 / 2
        weights = torch.where(distances < 1, (1.5 * distances - 2.5) * distances**2 + 1, outer)
    weights = weights * ((sources > start) & (sources < stop))
    return weights / weights.sum(2, keepdim=True)
