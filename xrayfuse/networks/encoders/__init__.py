"""Loaders of published networks from several libraries, with one interface."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from xrayfuse.registry import HUB_PREFIXES

if TYPE_CHECKING:
    from torch import nn

ALEXNET = "alexnet"
PRETRAINED, RANDOM = "pretrained", "random"
# The module that loads a name, by its prefix. Any other name is timm's.
LOADERS = {ALEXNET: "from_torchvision", "hf:": "from_transformers", "xrv:": "from_torchxrayvision"}


@dataclass(frozen=True)
class Request:
    """The options of `Backbone` that select the network to build."""

    name: str
    size: int | None
    layers: Sequence[int] | None
    weights: str
    architecture: dict[str, Any] | None

    @property
    def has_file(self) -> bool:
        return self.weights not in (PRETRAINED, RANDOM)


@dataclass(frozen=True)
class Encoder:
    """`module` maps normalised images to an embedding, or to a list of the maps of `layers`.

    Attributes:
        size, mean, std: The input size and normalisation of its pretraining.
        architecture: The hub's configuration, which is enough to rebuild it offline.
        revision: The hub commit that its pretrained weights came from, if that is known.
        interpolation: The filter that its publisher resizes images with, if it must be followed.
    """

    module: "nn.Module"
    size: int
    mean: Sequence[float]
    std: Sequence[float]
    architecture: dict[str, Any] | None = None
    revision: str | None = None
    interpolation: str | None = None


def load_encoder(request: Request) -> Encoder:
    loader = LOADERS.get(get_hub_prefix(request.name) or request.name, "from_timm")
    return import_module(f"{__name__}.{loader}").build_encoder(request)


def get_hub_prefix(name: str) -> str:
    """Return the hub prefix of `name`, such as "hf:", or ""."""
    return next(filter(name.startswith, HUB_PREFIXES), "")


def list_architectures() -> list[str]:
    """Return the model names that need no hub prefix."""
    import timm

    return [*timm.list_models(), ALEXNET]
