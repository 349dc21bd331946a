"""Grey-level co-occurrence matrices (GLCM) and their Haralick properties."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xrayfuse.errors import InvalidValueError
from xrayfuse.features.base import Extractor
from xrayfuse.features.gldm import count_differences
from xrayfuse.features.levels import ANGLES, compute_histograms, get_pixel_pairs, quantize_levels

PROPERTIES = (
    "contrast",
    "dissimilarity",
    "homogeneity",
    "asm",
    "energy",
    "correlation",
    "mean",
    "variance",
    "std",
    "entropy",
)


def count_cooccurrences(quantized: Tensor, distance: int, angle: int, levels: int = 256) -> Tensor:
    """Count how often level j lies at `distance` and `angle` from level i.

    Maps grey levels, (B, 1, H, W), to (B, 1, levels, levels), as scikit-image's `graycomatrix`.
    """
    pixels, neighbours = get_pixel_pairs(quantized, distance, angle)
    counts = compute_histograms(neighbours.add(pixels, alpha=levels), levels**2)
    return counts.unflatten(2, (levels, levels))


class Haralick(Extractor):
    """Haralick's properties of grey-level co-occurrence matrices, named `glcm` in a recipe.

    There is one symmetric matrix for each distance and each of four angles. With p(i, j) the
    fraction of pixel pairs that have the grey levels i and j, its ten properties are:

    - `contrast`, Σ p (i − j)², and `dissimilarity`, Σ p |i − j|, which measure local variation;
    - `homogeneity`, Σ p / (1 + (i − j)²), which measures local smoothness;
    - `asm`, Σ p², and `energy`, its root, which are high if a few pairs of levels dominate;
    - the `correlation` of i and j, which is 1 on a flat image;
    - the `mean`, `variance` and `std` of i, which measure brightness and its spread;
    - `entropy`, −Σ p ln p, which measures disorder.

    The values are those of scikit-image's `graycoprops`.

    Args:
        distances: The distances between the two pixels of a pair.
        levels: The number of grey levels that the image is rounded to, from 2 to 256.
        size: `train`, `extract` and `transform` resize images to this many pixels a side.

    Shape:
        - Input: `(B, 1, H, W)`, floats from 0 to 1.
        - Output: `(B, 40 × len(distances))`.

    Examples:
        >>> import torch
        >>> from xrayfuse.features import Haralick
        >>> Haralick(distances=[1, 3])(torch.rand(2, 1, 64, 64)).shape
        torch.Size([2, 80])
    """

    needs_float64 = True

    def __init__(
        self, distances: Sequence[int] = (1,), levels: int = 256, *, size: int = 256
    ) -> None:
        super().__init__()
        if not distances or min(distances) < 1 or len(set(distances)) < len(distances):
            raise InvalidValueError(f"distances must be positive and distinct, got {distances}")
        if not 2 <= levels <= 256:
            raise InvalidValueError(f"levels must be from 2 to 256, got {levels}")
        if size <= max(distances):
            raise InvalidValueError(f"size must exceed the distance {max(distances)}, got {size}")
        self.offsets = [(distance, angle) for distance in distances for angle in ANGLES]
        self.levels = levels
        self.size = size

    def extract(self, images: Tensor) -> Tensor:
        quantized = quantize_levels(images, self.levels)
        properties = [self._compute_properties(quantized, *offset) for offset in self.offsets]
        return torch.cat(properties, 1).flatten(1).float()

    def names(self) -> list[str]:
        return [
            f"d{distance}_{angle}deg_{name}"
            for distance, angle in self.offsets
            for name in PROPERTIES
        ]

    def _compute_properties(self, quantized: Tensor, distance: int, angle: int) -> Tensor:
        asymmetric = count_cooccurrences(quantized, distance, angle, self.levels).double()
        counts = asymmetric + asymmetric.mT
        pair_count = counts.sum((2, 3)).clamp_(min=1)
        level = torch.arange(self.levels, dtype=counts.dtype, device=counts.device)

        # Most properties need only the distribution of i, or that of |i − j|.
        level_frequencies = counts.sum(3) / pair_count[..., None]
        mean = (level_frequencies * level).sum(2)
        variance = (level_frequencies * (level - mean[..., None]) ** 2).sum(2)
        difference_counts = count_differences(quantized, distance, angle, self.levels)
        difference_frequencies = 2 * difference_counts / pair_count[..., None]
        contrast = (difference_frequencies * level**2).sum(2)

        asm = counts.square().sum((2, 3)) / pair_count**2
        information = pair_count.log()[..., None, None] - counts.clamp(min=1).log_()
        properties = {
            "contrast": contrast,
            "dissimilarity": (difference_frequencies * level).sum(2),
            "homogeneity": (difference_frequencies / (1 + level**2)).sum(2),
            "asm": asm,
            "energy": asm.sqrt(),
            "correlation": torch.where(variance > 0, 1 - contrast / (2 * variance), 1),
            "mean": mean,
            "variance": variance,
            "std": variance.sqrt(),
            "entropy": information.mul_(counts).sum((2, 3)) / pair_count,
        }
        return torch.stack([properties[name] for name in PROPERTIES], 2)
