"""kornia's patch descriptors, computed on a regular grid and averaged by region."""

from itertools import product

from torch import Tensor, nn

from xrayfuse.errors import InvalidValueError
from xrayfuse.features.base import Extractor, require_counts
from xrayfuse.networks.pooling import compute_region_means


class _PooledDescriptor(Extractor):
    def __init__(self, descriptor: nn.Module, channels: list[str], regions: int, size: int) -> None:
        super().__init__()
        # A tuple keeps kornia's constants, whose names change, out of the `state_dict`.
        self._unregistered = (descriptor.requires_grad_(False),)
        self.channels, self.regions, self.size = channels, regions, size

    def compute_maps(self, descriptor: nn.Module, images: Tensor) -> Tensor:
        """Map images (B, 1, H, W) to a descriptor for each position, (B, C, rows, columns)."""
        return descriptor(images)

    def extract(self, images: Tensor) -> Tensor:
        maps = self.compute_maps(self._unregistered[0].to(images.device), images.float())
        return compute_region_means(maps, self.regions).flatten(1)

    def names(self) -> list[str]:
        grid = product(self.channels, range(self.regions), range(self.regions))
        return [f"{channel}_row{row}_col{column}" for channel, row, column in grid]


class DenseSIFT(_PooledDescriptor):
    """Dense RootSIFT (Lowe 2004; Arandjelović and Zisserman 2012), named `sift` in a recipe.

    A descriptor holds the gradient's strength in 8 directions for each of `block` × `block` cells,
    normalised so that contrast does not matter. kornia computes the descriptors one cell apart,
    and they are averaged within each region of a grid.

    Args:
        cell: The side of a cell, in pixels.
        block: The side of a descriptor, in cells.
        regions: The number of regions along each side of the image.
        size: `train`, `extract` and `transform` resize images to this many pixels a side.

    Shape:
        - Input: `(B, 1, H, W)`, floats from 0 to 1.
        - Output: `(B, 8 × block² × regions²)`.

    Examples:
        >>> import torch
        >>> from xrayfuse.features import DenseSIFT
        >>> DenseSIFT()(torch.rand(2, 1, 192, 192)).shape
        torch.Size([2, 4608])
    """

    def __init__(self, cell: int = 4, block: int = 4, regions: int = 6, *, size: int = 192) -> None:
        from kornia.feature import DenseSIFTDescriptor

        require_counts(cell=cell, block=block, regions=regions)
        _require_min_size(size, cell * block, "cell × block")
        bins = product(range(0, 360, 45), range(block**2))
        super().__init__(
            DenseSIFTDescriptor(8, block, cell, stride=cell, padding=0),
            [f"angle{angle}_cell{index}" for angle, index in bins],
            regions,
            size,
        )


class MKD(_PooledDescriptor):
    """Multiple-kernel descriptors (Mukundan et al. 2019), named `mkd` in a recipe.

    They encode each gradient's direction and position with smooth kernels instead of bins: 175
    values in polar and 63 in Cartesian coordinates. kornia computes them for patches that overlap
    by half, and they are averaged within each region of a grid. They are not whitened, so nothing
    is downloaded.

    Args:
        patch: The side of a patch, in pixels.
        regions: The number of regions along each side of the image.
        size: `train`, `extract` and `transform` resize images to this many pixels a side.

    Shape:
        - Input: `(B, 1, H, W)`, floats from 0 to 1.
        - Output: `(B, 238 × regions²)`.

    Examples:
        >>> import torch
        >>> from xrayfuse.features import MKD
        >>> MKD()(torch.rand(2, 1, 208, 208)).shape
        torch.Size([2, 3808])
    """

    def __init__(self, patch: int = 32, regions: int = 4, *, size: int = 208) -> None:
        from kornia.feature import MKDDescriptor

        require_counts(regions=regions)
        if patch < 8:
            raise InvalidValueError(f"patch must be at least 8, got {patch}")
        _require_min_size(size, patch, "patch")
        counts = {"polar": 175, "cartesian": 63}
        channels = [f"{name}{index}" for name, count in counts.items() for index in range(count)]
        super().__init__(MKDDescriptor(patch, whitening=None), channels, regions, size)  # type: ignore[arg-type]
        self.patch = patch

    def compute_maps(self, descriptor: nn.Module, images: Tensor) -> Tensor:
        from kornia.contrib import extract_tensor_patches

        stride = self.patch // 2
        patches = extract_tensor_patches(images, self.patch, stride)
        row_count = (images.shape[2] - self.patch) // stride + 1
        descriptors = descriptor(patches.flatten(0, 1))
        return descriptors.view(len(images), row_count, -1, len(self.channels)).movedim(3, 1)


def _require_min_size(size: int, min_size: int, name: str) -> None:
    if size < min_size:
        raise InvalidValueError(f"size must be at least {name} = {min_size}, got {size}")
