"""A CNN described by its options."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from torch import Tensor, nn

from xrayfuse.errors import InvalidValueError
from xrayfuse.networks.probe import infer_output_width
from xrayfuse.networks.rebuilding import record_arguments


class CNN(nn.Module):
    """A plain CNN that maps grey images to an embedding. Its name in a recipe is `cnn`.

    Each stage is a convolution, optional batch normalisation, ReLU and 2×2 pooling. Dense layers
    may follow.

    Args:
        size: The input's side, in pixels.
        filters: The number of channels in each stage. An empty list gives a fully connected
            network.
        kernels: The kernel size, as one number for all stages or a list with one for each.
        pooling: The kind of pooling that ends each stage.
        batch_norm: Whether to apply batch normalisation after each convolution.
        global_pooling: How the last feature map becomes a vector.
        dense: The widths of the dense layers. The last one gives the embedding.
        dropout: The dropout rate after each dense layer.

    Shape:
        - Input: `(B, 1, size, size)`, floats from 0 to 1.
        - Output: `(B, D)`, where D is the last of `dense`, or else the pooled map's width.

    Examples:
        >>> import torch
        >>> from xrayfuse.networks.cnn import CNN
        >>> CNN(size=64, filters=[16, 32])(torch.rand(2, 1, 64, 64)).shape
        torch.Size([2, 32])
    """

    @record_arguments
    def __init__(
        self,
        size: int = 128,
        filters: Sequence[int] = (16, 32, 64, 128),
        kernels: int | Sequence[int] = 3,
        pooling: Literal["max", "avg", "l2"] = "max",
        batch_norm: bool = True,
        global_pooling: Literal["avg", "max", "flatten"] = "avg",
        dense: Sequence[int] = (),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        kernels = [kernels] * len(filters) if isinstance(kernels, int) else kernels
        if len(kernels) != len(filters):
            raise InvalidValueError(
                f"kernels must have one value for each of {len(filters)} stages, got {len(kernels)}"
            )
        if min([*filters, *kernels, *dense], default=0) < 1:
            raise InvalidValueError(
                "filters, kernels and dense must be positive and not all empty, got "
                f"{list(filters)}, {list(kernels)} and {list(dense)}"
            )
        if size < 2 ** len(filters):
            raise InvalidValueError(f"size {size} is too small for {len(filters)} stages")
        self.size = size

        self.stages = nn.Sequential()
        for (inputs, outputs), kernel in zip(pairwise([1, *filters]), kernels, strict=True):
            convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2)
            norm = nn.BatchNorm2d(outputs) if batch_norm else nn.Identity()
            self.stages.append(nn.Sequential(convolution, norm, nn.ReLU(), _POOLINGS[pooling]()))
        self.pool = nn.Sequential(nn.Flatten())
        if filters and global_pooling != "flatten":
            pool_class = nn.AdaptiveAvgPool2d if global_pooling == "avg" else nn.AdaptiveMaxPool2d
            self.pool.insert(0, pool_class(1))
        self.dense = build_dense_layers(
            infer_output_width(self.stages + self.pool, size), dense, dropout
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.dense(self.pool(self.stages(images * 2 - 1)))


_POOLINGS = {
    "max": lambda: nn.MaxPool2d(2),
    "avg": lambda: nn.AvgPool2d(2),
    "l2": lambda: nn.LPPool2d(2, 2),
}


def build_dense_layers(input_width: int, widths: Sequence[int], dropout: float) -> nn.Sequential:
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(in_features, out_features), nn.ReLU(), nn.Dropout(dropout))
            for in_features, out_features in pairwise([input_width, *widths])
        )
    )
