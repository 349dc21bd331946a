"""Deep features: the embedding of a frozen or trained network."""

from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor, nn

from xrayfuse.errors import InvalidValueError
from xrayfuse.features.base import Extractor
from xrayfuse.networks.backbone import Backbone
from xrayfuse.networks.inference import optimize_for_inference
from xrayfuse.networks.pooling import Pooling
from xrayfuse.networks.probe import get_input_size
from xrayfuse.runtime.precision import Precision


class Embedding(Extractor):
    """Wraps any module that maps (B, 1, H, W) to (B, D) as an extractor."""

    cpu_pixels = 4 * 224 * 224

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network.to(memory_format=torch.channels_last)
        self.size = get_input_size(network)

    def extract(self, images: Tensor) -> Tensor:
        return self.network(images)

    def optimize(self) -> Extractor:
        if not getattr(self.network, "supports_inference_optimization", False):
            return self
        return Embedding(optimize_for_inference(self.network)).eval()


class Frozen(Embedding):
    """The embedding of a pretrained network, whose weights stay fixed.

    In a recipe, give the model's name as the feature, such as `resnet18`. Pretrained weights are
    downloaded on first use.

    Args:
        model: A timm name, with or without a weights tag; `alexnet`; `hf-hub:OWNER/NAME` for timm's
            hub; `hf:OWNER/NAME` for transformers; or `xrv:WEIGHTS` for torchxrayvision.
            `@REVISION` after a hub's name pins a branch, tag or commit.
        size: The input's side, in pixels. By default, the one that the weights were trained at.
        layers: The stages or transformer blocks whose feature maps are used, counted from 0, or
            backwards from -1. By default, the model's own embedding is used, or its last stage
            if `pooling` or `grid` is set.
        pooling: How a feature map becomes a vector: `avg`, `max`, `avgmax` (both), `avgstd` (each
            channel's mean and standard deviation), `gaussian` (the same in overlapping Gaussian
            windows) or `flatten`.
        grid: Pool within `grid` × `grid` regions, which keeps some of the spatial layout.
        weights: `pretrained`, `random`, or the path of a weights file for this architecture.
        architecture: A hub model's configuration. xrayfuse fills this in when it saves a model,
            so that the model loads offline.
        precision: With `mixed`, the network computes in 16 bits on hardware that is faster at
            that; a convolutional one only on a GPU. With `float32`, it never does.

    Shape:
        - Input: `(B, 1, H, W)`, floats from 0 to 1. A transformer needs `size` pixels a side.
        - Output: `(B, D)`, where D depends on the model, `layers`, `pooling` and `grid`.

    Examples:
        >>> import torch
        >>> from xrayfuse.features import Frozen
        >>> Frozen("resnet18", size=64)(torch.rand(2, 1, 64, 64)).shape
        torch.Size([2, 512])
    """

    def __init__(
        self,
        model: str = "resnet18",
        size: int | None = None,
        layers: Sequence[int] | None = None,
        pooling: Pooling = "avg",
        grid: int = 1,
        weights: str = "pretrained",
        architecture: dict[str, Any] | None = None,
        precision: Precision = "mixed",
    ) -> None:
        backbone = Backbone(
            model, size, layers, pooling, grid, weights=weights, architecture=architecture
        )
        if precision not in get_args(Precision):
            raise InvalidValueError(f"precision must be mixed or float32, got {precision!r}")
        backbone.precision = precision
        super().__init__(backbone)
        self.eval().requires_grad_(False)
        self.get_offline_options = backbone.get_offline_options
