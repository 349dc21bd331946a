"""Speeded-up robust features (Bay, Ess, Tuytelaars and Van Gool, 2008)."""

from itertools import product

import torch
from torch import Tensor

from xrayfuse.errors import InvalidValueError
from xrayfuse.features.base import Extractor, require_counts
from xrayfuse.features.surf_descriptor import CELLS, SUMS, compute_descriptors, compute_orientations
from xrayfuse.features.surf_detector import (
    MAX_OCTAVES,
    Keypoints,
    compute_integral_images,
    detect_keypoints,
)

_MIN_SIZE = 29  # The first octave's largest filter, 27, at three neighbouring pixels.


class SURF(Extractor):
    """SURF descriptors of the strongest keypoints (Bay et al. 2008), named `surf` in a recipe.

    Around each keypoint, a square of 20 times its scale is rotated to the dominant gradient and
    cut into 4 × 4 cells. Each cell sums the gradient `along` and `across` that direction, and the
    absolute values of both. These 64 values are scaled to unit length, so brightness and contrast
    do not matter. The strongest keypoint comes first, and zeros fill the end if there are too few.

    SURF's patents (US 8,165,401 and EP 2027558) were listed as active, so check them before use.

    Args:
        keypoints: The number of keypoints to describe.
        octaves: The number of octaves of scale to search, from 1 to 4.
        threshold: The determinant of the Hessian that a keypoint must exceed, in squared 8-bit
            grey levels, as in mahotas.
        upright: Do not rotate the squares (U-SURF). This is faster, and keeps their orientation.
        size: `train`, `extract` and `transform` resize images to this many pixels a side.

    Shape:
        - Input: `(B, 1, H, W)`, floats from 0 to 1.
        - Output: `(B, 64 × keypoints)`.

    Examples:
        >>> import torch
        >>> from xrayfuse.features import SURF
        >>> SURF(keypoints=10)(torch.rand(2, 1, 64, 64)).shape
        torch.Size([2, 640])
    """

    needs_float64 = True
    cpu_pixels = 2 * 512 * 512

    def __init__(
        self,
        keypoints: int = 500,
        octaves: int = MAX_OCTAVES,
        threshold: float = 0.1,
        upright: bool = False,
        *,
        size: int = 512,
    ) -> None:
        super().__init__()
        require_counts(keypoints=keypoints)
        if not 1 <= octaves <= MAX_OCTAVES:
            raise InvalidValueError(f"octaves must be from 1 to {MAX_OCTAVES}, got {octaves}")
        if not threshold >= 0:
            raise InvalidValueError(f"threshold must be at least 0, got {threshold}")
        if size < _MIN_SIZE:
            raise InvalidValueError(f"size must be at least {_MIN_SIZE}, got {size}")
        self.keypoints = keypoints
        self.octaves = octaves
        self.threshold = threshold
        self.upright = upright
        self.size = size

    def extract(self, images: Tensor) -> Tensor:
        integrals = compute_integral_images(images)
        candidates = detect_keypoints(integrals, self.octaves, self.threshold)
        keypoints, ranks = _select_strongest(candidates, self.keypoints)
        if self.upright:
            directions = keypoints.y.new_tensor([1, 0]).expand(len(ranks), 2)
        else:
            directions = compute_orientations(integrals, keypoints)
        descriptors = compute_descriptors(integrals, keypoints, directions)
        features = descriptors.new_zeros(len(images), self.keypoints, descriptors.shape[1])
        features[keypoints.image_index, ranks] = descriptors
        return features.flatten(1)

    def names(self) -> list[str]:
        columns = product(range(self.keypoints), range(CELLS), range(CELLS), SUMS)
        return [f"k{rank}_r{row}_c{column}_{name}" for rank, row, column, name in columns]


def _select_strongest(keypoints: Keypoints, max_count: int) -> tuple[Keypoints, Tensor]:
    """Return up to `max_count` keypoints of each image, and their ranks within that image."""
    by_strength = keypoints.select(keypoints.strength.argsort(descending=True, stable=True))
    image_index, order = by_strength.image_index.sort(stable=True)
    first_indices = torch.searchsorted(image_index, image_index)
    ranks = torch.arange(len(order), device=order.device) - first_indices
    return by_strength.select(order[ranks < max_count]), ranks[ranks < max_count]
