"""From decoded grey values to the square images that extractors and networks take."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import batched, groupby
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from xrayfuse.errors import XrayfuseError
from xrayfuse.io.contrast import Contrast, normalize_crops, normalize_images
from xrayfuse.io.cpu_kernels import supports_numpy
from xrayfuse.io.regions import Regions, pad_to_batch, reduce_images
from xrayfuse.io.windowing import clean_and_scale, scale_to_window
from xrayfuse.runtime.torch_threads import get_thread_pool

WHITE = np.iinfo(np.uint16).max
THUMBNAIL_SIZE = 64
# `percentile` first reduces an image to a shorter side of at least MIN_SIDE, or for outputs larger
# than MAX_SMALL_SIZE, at least OVERSAMPLING times theirs. A crop then still has enough pixels.
MIN_SIDE, MAX_SMALL_SIZE, OVERSAMPLING = 336, 256, 1.5
CHUNK_PIXELS = 2**23  # A thread or a device processes about this many at once, to bound memory.
CPU_GROUP_PIXELS = 2**21  # A CPU batches images up to this size, to stay in its cache.

type Masks = Sequence[Tensor | None]
# Crops the images to boxes (B, 4) and scales their contrast again.
type CropScaler = Callable[[Tensor], list[Regions]]


class Preprocessed(NamedTuple):
    """Images are float32 in [0, 1], rounded to 16 bits with a straight-through gradient.

    Attributes:
        resized: For each size S, the images (B, 1, S, S).
        thumbnails: The whole images (B, 1, 64, 64), with contrast scaling and no other step.
        warnings: Codes (B,) for `Preprocessing.describe_warnings`. 0 means no warning.
        boxes: The crop of `frame` or `trim` (B, 4): left, top, right and bottom, in pixels.
    """

    resized: dict[int, Tensor]
    thumbnails: Tensor
    warnings: Tensor
    boxes: Tensor


class Preprocessing(nn.Module):
    """Contrast scaling and resizing. `Preprocessor` adds the steps that a recipe selects."""

    warning_texts: Sequence[str] = ("",)
    device_marker: Tensor

    def __init__(self, contrast: Contrast = "percentile") -> None:
        super().__init__()
        self.contrast = contrast
        self.register_buffer("device_marker", torch.empty(0), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.device_marker.device

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode: preprocessing is fixed, including its batch norms."""
        return super().train(False)

    def forward(
        self,
        images: Tensor | Sequence[Tensor],
        sizes: Collection[int] = (),
        masks: Masks | None = None,
        inplace: bool = False,
    ) -> Preprocessed:
        """Preprocess `images` on this module's device.

        Args:
            images: Grey values of any dtype and scale, with bone bright: a batch (B, 1, H, W), or
                a list of images (H, W) or (1, H, W) of any sizes.
            sizes: The side lengths to resize to.
            masks: For each image, a lung mask (h, w) in [0, 1] to use instead of the segmenter's.
            inplace: Whether `images` may be overwritten, which saves copying large ones.
        """
        if isinstance(images, Tensor):
            if images.ndim != 4 or images.shape[1] != 1 or 0 in images.shape:
                raise XrayfuseError(f"images must have shape (B, 1, H, W), got {(*images.shape,)}")
            if not supports_numpy(self.device_marker) or torch.compiler.is_compiling():
                if self.contrast == "percentile":
                    return self._process_reduced(images[:, 0], sizes, masks)
                return self._process_full_size([self._transfer(images[:, 0].clone())], sizes, masks)
        planes = [image.squeeze(0) if image.ndim == 3 else image for image in images]
        if not planes or any(plane.ndim != 2 or 0 in plane.shape for plane in planes):
            shapes = [(*image.shape,) for image in images]
            raise XrayfuseError(f"each image must have shape (H, W) or (1, H, W), got {shapes}")

        is_plain_cpu = all(map(supports_numpy, [self.device_marker, *planes]))
        group_pixels = CPU_GROUP_PIXELS if is_plain_cpu else CHUNK_PIXELS

        def process_chunk(chunk: slice) -> Preprocessed:
            if self.contrast == "percentile":
                return self._process_reduced(planes[chunk], sizes, masks and masks[chunk])
            groups = [
                self._transfer(
                    group[0][None] if inplace and len(group) == 1 else torch.stack(group)
                )
                for (shape, _), same_shape in groupby(planes[chunk], attrgetter("shape", "dtype"))
                for group in batched(same_shape, math.ceil(group_pixels / shape.numel()))
            ]
            return self._process_full_size(groups, sizes, masks and masks[chunk])

        thread_count = torch.get_num_threads() if is_plain_cpu else 1
        heights, widths = zip(*(plane.shape for plane in planes), strict=True)
        pixels_per_thread = len(planes) * max(heights) * max(widths) / thread_count
        chunk_pixels = group_pixels if self.contrast == "percentile" else CHUNK_PIXELS
        chunk_length = math.ceil(
            len(planes) / thread_count / math.ceil(pixels_per_thread / chunk_pixels)
        )
        chunks = [
            slice(start, start + chunk_length) for start in range(0, len(planes), chunk_length)
        ]
        if len(chunks) == 1:
            return process_chunk(chunks[0])
        outputs = (get_thread_pool().map if thread_count > 1 else map)(process_chunk, chunks)
        resized, *others = zip(*outputs, strict=True)
        by_size = {size: torch.cat([output[size] for output in resized]) for size in sizes}
        return Preprocessed(by_size, *map(torch.cat, others))

    def get_min_side(self, sizes: Collection[int]) -> int | None:
        """Return the `min_side` with which `reduce_image` leaves the output unchanged, if any."""
        is_reducible = self.contrast == "percentile" and max(sizes, default=0) <= MAX_SMALL_SIZE
        return MIN_SIDE if is_reducible else None

    def describe_warnings(self, codes: np.ndarray) -> np.ndarray:
        """Return the text of each warning code, which is empty for 0."""
        return np.array(self.warning_texts)[codes]

    def get_cache_settings(self) -> Any:
        """Return everything that determines the output, apart from the image and its mask."""
        return self.contrast, self.device.type

    def get_cache_key(self, path: str, file_key: str) -> str:
        return file_key

    def read_mask(self, path: str) -> Tensor | None:
        """Return the user's lung mask for the image at `path`, if there is one."""
        return None

    def _transfer(self, images: Tensor) -> Tensor:
        """Integers cross to the device as they are. Not every device has float64."""
        images = images.float() if images.is_floating_point() else images
        return images.to(self.device).float().contiguous()

    def _process_full_size(
        self, groups: list[Tensor], sizes: Collection[int], masks: Masks | None
    ) -> Preprocessed:
        uncropped = normalize_images(groups, self.contrast)
        scale_crops = partial(normalize_crops, groups, contrast=self.contrast)
        return self._crop_and_resize(uncropped, scale_crops, sizes, masks)

    def _process_reduced(
        self, images: Tensor | list[Tensor], sizes: Collection[int], masks: Masks | None
    ) -> Preprocessed:
        """Each large size has its own reduction, so no output depends on the other `sizes`."""

        def process(min_side: int, sizes: list[int]) -> Preprocessed:
            if isinstance(images, Tensor):
                pixels, factor = reduce_images(self._transfer(images), min_side)
                raw, factors = Regions(pixels.clone()), torch.full((1, 1), factor)
            else:
                planes, counts = zip(*(reduce_images(n, min_side) for n in images), strict=True)
                raw, factors = pad_to_batch(planes, self.device), torch.tensor(counts)[:, None]

            def scale_crops(boxes: Tensor) -> list[Regions]:
                return [scale_to_window(Regions(raw.pixels, boxes))]

            output = self._crop_and_resize([clean_and_scale(raw)], scale_crops, sizes, masks)
            factors = factors.to(self.device, non_blocking=self.device.type == "cuda")
            return output._replace(boxes=output.boxes * factors)

        output = process(MIN_SIDE, [size for size in sizes if size <= MAX_SMALL_SIZE])
        for size in sizes:
            if size > MAX_SMALL_SIZE:
                output.resized.update(process(round(OVERSAMPLING * size), [size]).resized)
        return output

    def _crop_and_resize(
        self,
        uncropped: list[Regions],
        scale_crops: CropScaler,
        sizes: Collection[int],
        masks: Masks | None,
    ) -> Preprocessed:
        thumbnails = torch.cat([region.resize(THUMBNAIL_SIZE) for region in uncropped])
        regions, warnings, boxes = self._select_regions(uncropped, scale_crops, masks)
        resized = {
            size: torch.cat([round_to_16_bits(self._resize(region, size)) for region in regions])
            for size in sizes
        }
        return Preprocessed(resized, round_to_16_bits(thumbnails), warnings, boxes)

    def _select_regions(
        self, uncropped: list[Regions], scale_crops: CropScaler, masks: Masks | None
    ) -> tuple[list[Regions], Tensor, Tensor]:
        """Return what to resize of the normalised images, the warning codes and the boxes."""
        boxes = torch.cat([region.get_boxes() for region in uncropped])
        return uncropped, torch.zeros_like(boxes[:, 0]), boxes

    def _resize(self, regions: Regions, size: int) -> Tensor:
        return regions.resize(size)


def compute_levels(images: Tensor) -> Tensor:
    """Return the nearest 16-bit level of each value in [0, 1], as a float."""
    return images.detach().clamp(0, 1).mul_(WHITE).add_(0.5).floor_()


def round_to_16_bits(images: Tensor) -> Tensor:
    # A GPU divides by a Python scalar through its reciprocal, which rounds differently.
    rounded = compute_levels(images).div_(images.new_full((), WHITE))
    return rounded + (images - images.detach()) if images.requires_grad else rounded
