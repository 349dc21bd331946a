"""A recipe's preprocessing, as one module for training, prediction, explanation and export."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from xrayfuse.console import print_note
from xrayfuse.errors import UnreadableImageError, XrayfuseError
from xrayfuse.io.cache import hash_file, hash_values
from xrayfuse.io.preprocessing import CropScaler, Masks, Preprocessing
from xrayfuse.io.readers import read_image
from xrayfuse.io.regions import Regions, compute_center_squares, crop
from xrayfuse.io.resizing import resize
from xrayfuse.io.windowing import scale_to_window
from xrayfuse.networks.chest_detector import load_chest_detector
from xrayfuse.networks.segmenter import load_segmenter
from xrayfuse.networks.weights import hash_weights
from xrayfuse.preprocess.borders import find_content_box
from xrayfuse.preprocess.custom_masks import find_custom_masks
from xrayfuse.preprocess.framing import NO_CHEST, find_chest_boxes, pad_to_square
from xrayfuse.preprocess.lungs import (
    MASK_WARNINGS,
    apply_lung_mask,
    find_lungs,
    implausibility,
    segment_lungs,
)
from xrayfuse.preprocess.options import PreprocessOptions
from xrayfuse.preprocess.steps import apply_filters

FILTERS = ("median", "gaussian", "window", "normalize", "clahe")
MASK_THRESHOLD = 0.25  # Below the values of masks that number the lungs, above JPEG's ringing.


class Preprocessor(Preprocessing):
    """Crops are taken before resizing, and filters are applied after it.

    The steps that `list_unexportable_steps` names run on the host. Filters have no gradient.
    """

    warning_texts = ("", NO_CHEST, *MASK_WARNINGS)

    def __init__(self, options: PreprocessOptions, trained_with_custom_masks: bool = False) -> None:
        super().__init__(options.contrast)
        self.trained_with_custom_masks = trained_with_custom_masks
        self.options = replace(options, masks=None)
        self.masks: Mapping[str, str] = {}
        self.segmenter = load_segmenter(self.device) if options.lungs else None
        self.framer = load_chest_detector() if options.uses_frame else None

    @property
    def networks(self) -> dict[str, nn.Module]:
        """A model stores these with its own weights, so that later releases cannot change it."""
        networks = {"lungs": self.segmenter, "framer": self.framer}
        return {name: network for name, network in networks.items() if network}

    def list_unexportable_steps(self) -> list[str]:
        names = [name for name in ("lungs", "keep_aspect", *FILTERS) if getattr(self.options, name)]
        return [f"preprocess.{name}" for name in names + ["trim"] * self.options.uses_trim]

    def use_masks(self, table: pd.DataFrame, directory: str | None) -> None:
        """Use the user's masks for the table's images, from `directory` or its `mask` column."""
        if directory and not self.options.lungs:
            raise XrayfuseError("lung masks are given, but the preprocessing has no `lungs` step")
        self.masks = find_custom_masks(table, directory) if self.options.lungs else {}
        if self.trained_with_custom_masks and not self.masks:
            print_note(
                "The model was trained with your own masks. Without them, it uses the segmenter."
            )

    def get_cache_settings(self) -> Any:
        settings = super().get_cache_settings()
        if self.options == PreprocessOptions(contrast=self.contrast):
            return settings
        return settings, asdict(self.options), list(map(hash_weights, self.networks.values()))

    def get_cache_key(self, path: str, file_key: str) -> str:
        return (
            hash_values(file_key, hash_file(self.masks[path])) if path in self.masks else file_key
        )

    def read_mask(self, path: str) -> Tensor | None:
        if path not in self.masks:
            return None
        try:
            return torch.from_numpy(read_image(self.masks[path], "minmax") > MASK_THRESHOLD)
        except UnreadableImageError as error:
            raise UnreadableImageError(path, f"its mask: {error.cause}") from error

    def get_lung_mask(self, path: str, pixels: np.ndarray) -> np.ndarray:
        """Return the user's mask for the image at `path`, or else segment its `pixels`."""
        return self._find_mask(pixels, self.read_mask(path))

    def _find_mask(self, pixels: np.ndarray, user_mask: Tensor | None) -> np.ndarray:
        if user_mask is not None:
            return resize(user_mask.float().numpy(force=True), *pixels.shape) > 0.5
        if self.segmenter:
            return segment_lungs(pixels, self.segmenter)
        return find_lungs(pixels, self.device)

    def _select_regions(
        self, uncropped: list[Regions], scale_crops: CropScaler, masks: Masks | None
    ) -> tuple[list[Regions], Tensor, Tensor]:
        options = self.options
        regions, warnings, boxes = super()._select_regions(uncropped, scale_crops, masks)
        if options.lungs:
            regions = []
            for index, image in enumerate(_list_images(uncropped)):
                mask = self._find_mask(image.numpy(force=True), masks[index] if masks else None)
                warning = implausibility(mask) or ""
                warnings[index] = self.warning_texts.index(warning)
                masked = image if warning else apply_lung_mask(image, mask, options.lungs)
                regions.append(Regions(masked[None]))
            if self.contrast == "percentile":  # The hidden pixels must not set the window.
                regions = list(map(scale_to_window, regions))
        elif self.framer:
            boxes, has_chest = find_chest_boxes(uncropped, self.framer)
            warnings = (~has_chest).long() * self.warning_texts.index(NO_CHEST)
            regions = scale_crops(boxes)
        elif options.uses_trim:
            arrays = (image.numpy(force=True) for image in _list_images(uncropped))
            boxes = boxes.new_tensor([find_content_box(array, self.contrast) for array in arrays])
            regions = scale_crops(boxes)
        if options.keep_aspect:
            regions = [Regions(pad_to_square(image[None])) for image in _list_images(regions)]
        if options.center_crop:
            regions = [
                square
                for region in regions
                for square in crop(region.pixels, compute_center_squares(region.get_boxes()))
            ]
        return regions, warnings, boxes

    def _resize(self, regions: Regions, size: int) -> Tensor:
        interpolation = self.options.interpolation or "bilinear"
        resized = regions.resize(size, interpolation)
        if not any(getattr(self.options, name) for name in FILTERS):
            return resized
        images = resized[:, 0].numpy(force=True)
        if interpolation == "bicubic":  # It overshoots, and the filters expect [0, 1].
            images = images.clip(0, 1)
        filtered = [apply_filters(image, self.options) for image in images]
        return torch.from_numpy(np.stack(filtered))[:, None].to(resized.device)


def _list_images(groups: list[Regions]) -> list[Tensor]:
    return [image for group in groups for image in group.unbind()]
