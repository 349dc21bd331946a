"""Attention pooling over the patches of a frozen backbone."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, interpolate

from xrayfuse.errors import InvalidValueError
from xrayfuse.networks.backbone import Backbone
from xrayfuse.networks.rebuilding import record_arguments

POSITION_GRID = 4  # The side of the position embedding, which is interpolated to the patch grid.
CHANNEL_DROPOUT = 0.2


class AttentionPooling(nn.Module):
    """Attention pooling over a frozen backbone (Ilse et al. 2018), named `attention` in a recipe.

    Each attention head learns a weight for every patch, and returns the patches' weighted mean.
    The backbone never changes, so `train` runs it once for each image and caches its output.

    Args:
        model: The backbone, named as for `Backbone`.
        size: The input's side, in pixels.
        layers: The backbone's stages or blocks whose patches are used. Their maps must be of one
            size.
        width: The number of channels that a patch is reduced to, before it is mixed with its
            neighbours.
        heads: The number of attention heads in each member.
        members: The number of ensemble members. They are initialised differently and trained
            independently, and their embeddings are concatenated.
        dropout: The dropout rate of the embedding.
        weights: `pretrained`, `random`, or the path of a weights file for this architecture.
        architecture: A hub model's configuration. xrayfuse fills this in when it saves a model,
            so that the model loads offline.

    Shape:
        - Input: `(B, 1, size, size)`, floats from 0 to 1, or the backbone's flattened output.
        - Output: `(B, members × heads × width)`. In training mode, each image has one row for
          each member.

    Examples:
        >>> import torch
        >>> from xrayfuse.networks.attention import AttentionPooling
        >>> network = AttentionPooling("resnet18", size=64, layers=[3], width=16, heads=2).eval()
        >>> network(torch.rand(2, 1, 64, 64)).shape
        torch.Size([2, 96])
    """

    has_stages = True

    @record_arguments
    def __init__(
        self,
        model: str = "vit_small_patch14_dinov2.lvd142m",
        size: int | None = 224,
        layers: Sequence[int] = (5,),
        width: int = 128,
        heads: int = 8,
        members: int = 3,
        dropout: float = 0.3,
        weights: str = "pretrained",
        architecture: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if min(width, heads, members, len(layers)) < 1:
            raise InvalidValueError(
                "width, heads and members must be positive and layers must not be empty, got "
                f"{width}, {heads}, {members} and {list(layers)}"
            )
        self.prefix = Backbone(
            model, size, layers, "flatten", weights=weights, architecture=architecture
        )
        self.prefix.requires_grad_(False).eval()
        self.size = self.prefix.size
        maps = self.prefix.stages(torch.zeros(1, 1, self.size, self.size))
        if len({stage.shape[2:] for stage in maps}) > 1:
            raise InvalidValueError(
                f"the maps of layers {list(layers)} differ in size; choose one of them"
            )
        self.shape = torch.cat(maps, dim=1).shape[1:]

        self.members, channels = members, members * width
        self.reduce = nn.Sequential(
            nn.BatchNorm2d(self.shape[0], affine=False),
            nn.Dropout2d(CHANNEL_DROPOUT),
            nn.Conv2d(self.shape[0], channels, 1),
        )
        # The position embedding. Its name is a key in stored weights.
        self.places = nn.Parameter(torch.zeros(1, channels, POSITION_GRID, POSITION_GRID))
        self.mix = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1, groups=channels),
            nn.Conv2d(channels, channels, 1, groups=members),
            nn.GELU(),
        )
        self.attend = nn.Conv2d(channels, members * heads, 1, groups=members)
        self.dropout = nn.Dropout(dropout)

    def forward(self, inputs: Tensor) -> Tensor:
        is_cached = inputs.ndim == 2
        return self.embed([inputs.unflatten(1, self.shape)] if is_cached else self.stages(inputs))

    def stages(self, images: Tensor) -> list[Tensor]:
        return self.prefix.stages(images)

    def embed(self, stages: Sequence[Tensor]) -> Tensor:
        maps = torch.cat(list(stages), dim=1).contiguous(memory_format=torch.channels_last)
        # The factor raises the position embedding's effective learning rate.
        positions = 5 * interpolate(self.places, self.shape[1:], mode="bilinear")
        patches = gelu(self.reduce(maps) + positions)
        patches = patches + self.mix(patches)
        attention = self._split_by_member(self.attend(patches)).softmax(dim=3)
        embeddings = self.dropout((attention @ self._split_by_member(patches).mT).flatten(2))
        if not self.training:
            return embeddings.flatten(1) / self.members
        # Each member gets a row in which the others are zero, and so is scored on its own.
        member_mask = torch.eye(self.members, device=maps.device)[..., None]
        return (embeddings[:, None] * member_mask).flatten(0, 1).flatten(1)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.prefix.eval()
        return self

    def get_offline_options(self) -> dict[str, Any]:
        return self.prefix.get_offline_options()

    def _split_by_member(self, maps: Tensor) -> Tensor:
        """Reshape (B, members × C, H, W) to (B, members, C, H × W)."""
        return maps.flatten(2).unflatten(1, (self.members, -1))
