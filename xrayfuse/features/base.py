"""The base class of every feature extractor."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from xrayfuse.errors import InvalidValueError
from xrayfuse.features.transformer import Transformer
from xrayfuse.networks.probe import infer_output_width
from xrayfuse.runtime.torch_threads import apply_in_parallel_chunks

MIN_IMAGES_TO_OPTIMISE = 16  # For fewer images, optimising a copy takes longer than it saves.


class Extractor(nn.Module, Transformer):
    """A torch module that maps a batch of grey images to a batch of feature vectors.

    Every extractor is also a scikit-learn transformer of paths or arrays. To write your own,
    implement `extract`, and also `names` if the columns have a meaning.

    Attributes:
        size: `train`, `extract` and `transform` resize images to this many pixels a side. If you
            call the module yourself, it takes images of any height and width.
        is_histogram: Whether the values are frequencies. If so, fusion takes their square root.
        needs_float64: Whether it computes in float64. If so, it runs on the CPU instead of an
            Apple GPU, which has no float64.
        cpu_pixels: On a CPU, a batch is split into chunks of about this many pixels, which fit in
            the processor's cache. Several threads then call `extract` at once.

    Shape:
        - Input: `(B, 1, H, W)`, floats from 0 to 1.
        - Output: `(B, D)`.

    Examples:
        >>> from xrayfuse.features import Extractor
        >>> class Brightness(Extractor):
        ...     def extract(self, images):
        ...         return images.mean(dim=(2, 3))
        >>> Brightness().transform(["scan.dcm"]).shape
        (1, 1)
    """

    size: int = 256
    is_histogram: bool = False
    needs_float64: bool = False
    cpu_pixels: int = 8 * 256 * 256

    def extract(self, images: Tensor) -> Tensor:
        """Compute the features of one batch. Subclasses implement this; users call the module.

        Args:
            images: Floats from 0 to 1, of shape `(B, 1, H, W)`.

        Returns:
            The features, of shape `(B, D)`.
        """
        raise NotImplementedError

    def names(self) -> list[str]:
        """Name the columns. Exported tables put the extractor's own name in front of each.

        Returns:
            A unique name for each feature of an image with `size` pixels a side.

        Examples:
            >>> from xrayfuse.features import Haralick
            >>> Haralick().names()[:2]
            ['d1_0deg_contrast', 'd1_0deg_dissimilarity']
        """
        return [str(column) for column in range(infer_output_width(self, self.size))]

    def build_inference_function(
        self, device: torch.device, image_count: int = 1
    ) -> Callable[[Tensor], Tensor]:
        """Move to `device`, and return the fastest inference function for `image_count` images."""
        is_unsupported = self.needs_float64 and device.type == "mps"
        compute_device = torch.device("cpu") if is_unsupported else device
        self.to(compute_device).eval()
        extractor = self.optimize() if image_count >= MIN_IMAGES_TO_OPTIMISE else self
        return lambda images: extractor(images.to(compute_device)).float()

    def optimize(self) -> "Extractor":
        """Return a faster, equivalent extractor. It is valid until a weight changes."""
        return self

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or images.shape[1] != 1 or not images.is_floating_point():
            raise InvalidValueError(
                f"expected floats of shape (B, 1, H, W), got {images.dtype} {tuple(images.shape)}"
            )
        gradient_flags = (tensor.requires_grad for tensor in (images, *self.parameters()))
        if torch.is_grad_enabled() and any(gradient_flags):
            return self.extract(images)
        return apply_in_parallel_chunks(self.extract, images, self.cpu_pixels)


def require_counts(**options: int) -> None:
    for name, value in options.items():
        if value < 1:
            raise InvalidValueError(f"{name} must be at least 1, got {value}")
