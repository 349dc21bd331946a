"""The preprocessing settings, apart from the steps so that reading them imports no torch."""

import math
from dataclasses import dataclass
from typing import Literal

from xrayfuse.errors import XrayfuseError


@dataclass
class PreprocessOptions:
    """Preprocessing of every image.

    Args:
        contrast: How grey values are scaled to black and white. `percentile` clips the darkest and
            brightest 0.5% of the anatomy inside the crop, and ignores hot pixels, markers and
            padding. `robust` keeps all values up to a gap in the histogram. `minmax` uses the
            darkest and the brightest pixel. The last two work at full size, and are slower.
        frame: Crop to the chest, which a small network finds. An image in which it finds no chest
            is used whole. The main recipes turn this on. `lungs` replaces it.
        trim: Remove constant padding, then blank borders of up to an eighth of each side, then 1%
            more. It cannot be combined with `frame` or `lungs`.
        lungs: Keep only the lungs (`mask`), their bounding box (`crop`), or everything except the
            lungs (`outside`).
        masks: A directory of your own lung masks, named like their images. A table's `mask` column
            works too. Without either, the built-in segmenter finds the lungs.
        keep_aspect: Pad the image to a square with black, instead of stretching it.
        median: The side of a median filter, as an odd number of pixels.
        gaussian: The standard deviation of a Gaussian blur, in pixels.
        window: The two intensities, between 0 and 1, that become black and white.
        normalize: Rescale each image. `minmax` maps its darkest and brightest pixels to black and
            white, and `standard` maps its mean ± 3 standard deviations to them.
        clahe: Apply adaptive histogram equalisation (CLAHE) with this clip limit, as in OpenCV. A
            usual value is 2.
        clahe_tiles: The number of CLAHE tiles along each side.
        interpolation: The filter that resizes images. By default, that of an `hf:` encoder's image
            processor, and otherwise bilinear.
        center_crop: Cut the longer side to a square, instead of stretching the image.

    Examples:
        >>> from xrayfuse.preprocess.options import PreprocessOptions
        >>> options = PreprocessOptions(frame=True, clahe=2.0)  # train(..., preprocess=options)
        >>> options.clahe_tiles
        8
    """

    lungs: Literal["mask", "crop", "outside"] | None = None
    masks: str | None = None
    median: int | None = None
    gaussian: float | None = None
    window: tuple[float, float] | None = None
    normalize: Literal["minmax", "standard"] | None = None
    clahe: float | None = None
    clahe_tiles: int = 8
    trim: bool = False
    contrast: Literal["percentile", "robust", "minmax"] = "percentile"
    frame: bool = False
    keep_aspect: bool = False
    interpolation: Literal["bilinear", "bicubic"] | None = None
    center_crop: bool = False

    def __post_init__(self) -> None:
        if self.contrast not in ("percentile", "robust", "minmax"):
            raise self._make_error("contrast", "'percentile', 'robust' or 'minmax'")
        if self.median is not None and (self.median < 1 or self.median % 2 != 1):
            raise self._make_error("median", "a positive odd number")
        if self.gaussian is not None and not 0 < self.gaussian < math.inf:
            raise self._make_error("gaussian", "a positive number")
        if self.window is not None:
            if len(self.window) != 2 or not 0 <= self.window[0] < self.window[1] <= 1:
                raise self._make_error("window", "[low, high] with 0 <= low < high <= 1")
            self.window = (self.window[0], self.window[1])  # YAML and JSON give a list.
        if self.normalize not in (None, "minmax", "standard"):
            raise self._make_error("normalize", "'minmax' or 'standard'")
        if self.clahe is not None and not 0 < self.clahe < math.inf:
            raise self._make_error("clahe", "a positive number")
        if self.clahe_tiles < 1:
            raise self._make_error("clahe_tiles", "at least 1")
        if self.center_crop and self.keep_aspect:
            raise self._make_error("center_crop", "false if keep_aspect is true")

    @property
    def uses_frame(self) -> bool:
        """Whether to crop to the chest. With `lungs`, the crop would reveal the masked region."""
        return self.frame and not self.lungs

    @property
    def uses_trim(self) -> bool:
        return self.trim and not (self.frame or self.lungs)

    def _make_error(self, option: str, expected: str) -> XrayfuseError:
        value = getattr(self, option)
        return XrayfuseError(f"preprocess.{option} must be {expected}, got {value!r}")


@dataclass
class UnroundedClaheOptions(PreprocessOptions):
    """Those of a stored model whose CLAHE is not rounded to 8 bits. No recipe can choose this."""

    clahe_bits: int = 16
