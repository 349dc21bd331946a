"""A published network that maps grey images to an embedding."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from xrayfuse.errors import InvalidValueError, XrayfuseError
from xrayfuse.networks.cnn import build_dense_layers
from xrayfuse.networks.encoders import (
    RANDOM,
    Request,
    get_hub_prefix,
    list_architectures,
    load_encoder,
)
from xrayfuse.networks.origin import find_encoder_origin
from xrayfuse.networks.pooling import Pooling, pool_features
from xrayfuse.networks.probe import infer_output_width
from xrayfuse.networks.rebuilding import record_arguments
from xrayfuse.options import format_one_line
from xrayfuse.runtime.precision import Precision, get_compute_dtype, use_mixed_precision


class Backbone(nn.Module):
    """A published network without its classifier, which maps grey images to an embedding.

    It normalises the images as its weights expect. In a recipe, give the model's name as the
    network, such as `resnet18`.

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
        dense: The widths of new dense layers on top, for a network that will be trained.
        dropout: The dropout rate after each dense layer.
        weights: `pretrained`, `random`, or the path of a weights file for this architecture.
        architecture: A hub model's configuration. xrayfuse fills this in when it saves a model,
            so that the model loads offline.

    Attributes:
        precision: `float32`, unless the code that freezes the backbone sets it to `mixed`.
        weights_origin: What the initial weights were trained on, as far as that is known.

    Shape:
        - Input: `(B, 1, H, W)`, floats from 0 to 1. A transformer needs `size` pixels a side.
        - Output: `(B, D)`, where D is the last of `dense`, if there are dense layers.

    Examples:
        >>> import torch
        >>> from xrayfuse.networks.backbone import Backbone
        >>> Backbone("resnet18", size=64, dense=[32])(torch.rand(2, 1, 64, 64)).shape
        torch.Size([2, 32])
    """

    supports_inference_optimization = True
    precision: Precision = "float32"
    mean: Tensor
    std: Tensor

    @record_arguments
    def __init__(
        self,
        model: str,
        size: int | None = None,
        layers: Sequence[int] | None = None,
        pooling: Pooling = "avg",
        grid: int = 1,
        dense: Sequence[int] = (),
        dropout: float = 0.0,
        weights: str = "pretrained",
        architecture: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if not (get_hub_prefix(model) or model.partition(".")[0] in list_architectures()):
            raise InvalidValueError(f"'{model}' is not a timm architecture")
        if layers is None and (pooling != "avg" or grid != 1):
            layers = [-1]
        request = Request(model, size, layers, weights, architecture)
        if request.has_file and not Path(weights).is_file():
            raise InvalidValueError(
                f"weights must be 'pretrained', 'random' or a file, got '{weights}'"
            )
        try:
            encoder = load_encoder(request)
        except XrayfuseError:
            raise
        except (IndexError, AssertionError) as error:
            raise InvalidValueError(f"the model does not have the layers {layers}") from error
        except Exception as error:  # The hub clients share no base class for their failures.
            raise XrayfuseError(
                f"cannot load {model} with weights '{weights}' ({format_one_line(error)[:200]}). "
                "Without a connection, give a file as its `weights` option, or use --config fast"
            ) from error
        self.backbone, self.architecture = encoder.module, encoder.architecture
        self.size: int = size or encoder.size
        self.interpolation = encoder.interpolation
        published_name = (self.architecture or {}).get("config", {}).get("_name_or_path", "")
        origin = find_encoder_origin(model, weights, published_name)
        self.weights_origin = replace(origin, revision=encoder.revision or origin.revision)
        self.has_stages, self.pooling, self.grid = layers is not None, pooling, grid
        self.register_buffer("mean", torch.tensor(encoder.mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(encoder.std).view(1, -1, 1, 1))
        self.dense = nn.Sequential()
        random_state = torch.get_rng_state()
        width = infer_output_width(self, self.size)
        if not torch.equal(random_state, torch.get_rng_state()) and not self._is_deterministic():
            raise InvalidValueError(f"{model} is not deterministic, even in evaluation mode")
        self.dense.extend(build_dense_layers(width, dense, dropout))

    def forward(self, images: Tensor) -> Tensor:
        if self.has_stages:
            return self.embed(self.stages(images))
        return self.dense(self._encode(images))

    def stages(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps of `layers`, each (B, C, H, W)."""
        is_channels_last = getattr(self.backbone, "output_fmt", None) == "NHWC"
        return [maps.movedim(3, 1) if is_channels_last else maps for maps in self._encode(images)]

    def embed(self, stages: Sequence[Tensor]) -> Tensor:
        return self.dense(
            torch.cat([pool_features(maps, self.pooling, self.grid) for maps in stages], dim=1)
        )

    def get_compute_dtype(self, device: torch.device) -> torch.dtype:
        return get_compute_dtype(self.backbone, self.precision, device)

    def get_offline_options(self) -> dict[str, Any]:
        """Return the options that rebuild the architecture without a download."""
        return {"weights": RANDOM, "architecture": self.architecture}

    @torch.no_grad()
    def _is_deterministic(self) -> bool:
        images = torch.rand(1, 1, self.size, self.size)
        first, second = self.eval()(images), self(images)
        self.train()
        return torch.allclose(first, second, atol=1e-5)

    def _encode(self, images: Tensor) -> Any:
        normalised = (images - self.mean) / self.std
        normalised = normalised.contiguous(memory_format=torch.channels_last)
        dtype = self.get_compute_dtype(images.device)
        # No autocast for gradients, which would underflow, or for a dtype that the caller chose.
        keeps_dtype = images.requires_grad or images.dtype != torch.float32
        if keeps_dtype or dtype == torch.float32 or torch.compiler.is_exporting():
            return self.backbone(normalised)
        with use_mixed_precision(self.backbone, images.device, dtype):
            encoded = self.backbone(normalised)
        return [maps.float() for maps in encoded] if self.has_stages else encoded.float()
