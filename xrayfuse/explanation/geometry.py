"""Maps between the pixels of a model's input and those of the original image."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from xrayfuse.io.readers import read_image
from xrayfuse.io.resizing import resize
from xrayfuse.preprocess.framing import pad_to_square
from xrayfuse.preprocess.lungs import apply_lung_mask, implausibility
from xrayfuse.preprocess.preprocessor import Preprocessor

MAX_SIDE = 1024


@dataclass
class ImageGeometry:
    """An image, downscaled to `MAX_SIDE` if it is larger.

    Attributes:
        lungs: A bool mask like `pixels`, or None if it is implausible; `mask_warning` says why.
        source_indices: For each pixel of the model's input, its flat index in `pixels` plus 1.
            A masked or padded pixel has 0.
    """

    pixels: np.ndarray
    lungs: np.ndarray | None
    mask_warning: str
    source_indices: np.ndarray

    @classmethod
    def from_file(cls, path: str, preprocessor: Preprocessor, box: list[int]) -> Self:
        """`box` is the preprocessor's crop: left, top, right and bottom."""
        pixels, options = read_image(path, preprocessor.contrast), preprocessor.options
        left, top, right, bottom = box
        crop_mask = np.zeros(pixels.shape, np.float32)
        crop_mask[top:bottom, left:right] = 1
        lungs = preprocessor.get_lung_mask(path, pixels)
        warning = implausibility(lungs) or ""
        if (scale := MAX_SIDE / max(pixels.shape)) < 1:
            height, width = (max(1, round(side * scale)) for side in pixels.shape)
            pixels, crop_mask = resize(pixels, height, width), resize(crop_mask, height, width)
            lungs = resize(lungs.astype(np.float32), height, width) > 0.5
        indices = np.arange(1, pixels.size + 1).reshape(pixels.shape)
        indices = indices[crop_mask.max(axis=1) >= 0.5][:, crop_mask.max(axis=0) >= 0.5]
        if options.lungs and not warning:
            indices = apply_lung_mask(indices, lungs, options.lungs)
        if options.keep_aspect:
            indices = pad_to_square(indices)
        if options.center_crop:
            side = min(indices.shape)
            top, left = ((length - side) // 2 for length in indices.shape)
            indices = indices[top : top + side, left : left + side]
        return cls(pixels, None if warning else lungs, warning, indices)

    def compute_visibility(self, size: int) -> np.ndarray:
        """Return 1 where an input of this size shows the image, and 0 where it is masked."""
        return resize((self.source_indices > 0).astype(np.float32), size, size)

    def project_map(self, values: np.ndarray) -> np.ndarray:
        """Project a map over the model's input onto `pixels`. Pixels outside the input get 0."""
        grid = Image.fromarray(values.astype(np.float32))
        grid = grid.resize(self.source_indices.shape[::-1], Image.Resampling.BICUBIC)
        projected = np.zeros(self.pixels.size + 1, np.float32)
        projected[self.source_indices] = np.asarray(grid)
        return projected[1:].reshape(self.pixels.shape)
