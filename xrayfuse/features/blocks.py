"""Named blocks of feature columns, computed once for each image and cached."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from xrayfuse import registry
from xrayfuse.console import print_note
from xrayfuse.errors import XrayfuseError
from xrayfuse.features.base import Extractor
from xrayfuse.features.cache_key import compute_cache_key
from xrayfuse.features.deep import Embedding
from xrayfuse.features.view_average import ViewAverage
from xrayfuse.io.cache import ShardedArray, Store
from xrayfuse.networks.backbone import Backbone
from xrayfuse.networks.origin import Origin, collect_origins
from xrayfuse.networks.probe import infer_output_width
from xrayfuse.options import format_one_line
from xrayfuse.preprocess.options import PreprocessOptions
from xrayfuse.references import get_display_name, is_object_name
from xrayfuse.runtime.batches import run_batch
from xrayfuse.runtime.precision import Precision

NETWORK = "network"
HALF_MAX = float(np.finfo(np.float16).max)


class FeatureBlock:
    """An extractor, with the name of its columns and the recipe part that builds it again.

    Attributes:
        precision: That of its frozen backbone. Any other block's is float32.
        prefix: If there is one, its cached output serves in place of the images.
    """

    prefix: "FeatureBlock | None" = None

    def __init__(
        self,
        name: str,
        part: dict[str, Any],
        module: nn.Module,
        kind: registry.Kind = "feature",
        precision: Precision = "float32",
    ) -> None:
        self.name, self.part, self.module, self.kind = name, part, module, kind
        self.extractor = _build_extractor(module, part.get("test_time_views", 1)).eval()
        self.size = self.extractor.size
        frozen = module if kind == "feature" else getattr(module, "prefix", None)
        if isinstance(frozen, Backbone):
            frozen.precision = precision
        self.backbones = [child for child in module.modules() if isinstance(child, Backbone)]
        self.precision: Precision = self.backbones[0].precision if self.backbones else "float32"

    @cached_property
    def width(self) -> int:
        try:
            return infer_output_width(self.extractor.cpu(), self.size)
        except ValueError as error:
            raise XrayfuseError(f"{self.part['name']}: {format_one_line(error)}") from error

    @cached_property
    def origin(self) -> Origin:
        """What its weights were trained on before this run."""
        origin, name = collect_origins(self.module), self.part["name"]
        is_built_in = type(self.module).__module__.startswith("xrayfuse.")
        is_traced = is_object_name(name) or registry.has_source_run(self.part)
        if is_built_in or is_traced or not _loads_weights(self.kind, self.part):
            return origin
        return replace(origin, name=name, is_unknown=True)

    def get_column_names(self) -> list[str]:
        return [f"{self.name}_{column}" for column in self.extractor.cpu().names()]

    def build_extract_function(
        self, device: torch.device, count: int = 1
    ) -> Callable[[Tensor], Tensor]:
        """Return a callable from images or `prefix` maps on `device` to features (B, D)."""
        return self.extractor.build_inference_function(device, count)

    def compute_features(self, resized: np.ndarray, device: torch.device) -> np.ndarray:
        """Return the features of one batch of cached images, (B, size, size) uint16."""
        extract = self.build_extract_function(device)
        return self.require_finite(*run_batch(lambda inputs: [extract(*inputs)], [resized], device))

    def open_store(self, resized: ShardedArray, device: torch.device) -> Store:
        dtypes = [str(backbone.get_compute_dtype(device)) for backbone in self.backbones]
        return Store("features", resized.store.name, self._cache_key, dtypes)

    def require_finite(self, features: np.ndarray) -> np.ndarray:
        if not np.isfinite(features).all():
            advice = ". Try --precision float32" if self.precision == "mixed" else ""
            raise XrayfuseError(
                f"{self.part['name']} gave a feature that is not a finite number{advice}"
            )
        return features

    @cached_property
    def _cache_key(self) -> str:
        ignored = ["select", "fusion_weight", "weights", *registry.SOURCE_KEYS]
        if isinstance(self.module, Backbone):  # So an untrained network shares a feature's cache.
            ignored += ["dense", "dropout"]
        options = {key: value for key, value in self.part.items() if key not in ignored}
        return compute_cache_key(self.extractor, options)


class Prefix(FeatureBlock):
    """The frozen `prefix` of a network. Its maps are large, so they are cached as float16."""

    def __init__(self, network: FeatureBlock) -> None:
        part = {key: network.part.get(key) for key in ("name", "model", "size", "layers")}
        backbone = network.module.get_submodule("prefix")
        super().__init__("frozen backbone", part, backbone, precision=network.precision)

    def build_extract_function(
        self, device: torch.device, count: int = 1
    ) -> Callable[[Tensor], Tensor]:
        extract = super().build_extract_function(device, count)
        return lambda images: extract(images).clamp(-HALF_MAX, HALF_MAX).half()


class BlockAfterPrefix(FeatureBlock):
    """A network whose features are taken from its cached prefix, and not from the images."""

    @cached_property
    def prefix(self) -> FeatureBlock:  # type: ignore[override]
        return Prefix(self)

    def build_extract_function(
        self, device: torch.device, count: int = 1
    ) -> Callable[[Tensor], Tensor]:
        extract = super().build_extract_function(device, count)
        return lambda inputs: self.module(inputs) if inputs.ndim == 2 else extract(inputs)


def build_blocks(
    parts: Sequence[Mapping[str, Any]], seed: int = 0, precision: Precision = "float32"
) -> list[FeatureBlock]:
    """Build a block for each part. A repeated name gets a numeric suffix."""
    blocks, name_counts = [], Counter([NETWORK])
    for part in parts:
        name = get_display_name(part["name"])
        if registry.is_class_path(name):
            name = name.replace(":", ".").rpartition(".")[2]
        elif name.startswith(registry.HUB_PREFIXES):
            name = PurePath(name.partition(":")[2]).name.partition("@")[0]
        name_counts[name] += 1
        name += f"-{name_counts[name]}" if name_counts[name] > 1 else ""
        module = build_seeded("feature", part, seed)
        blocks.append(FeatureBlock(name, dict(part), module, precision=precision))
    return blocks


def resolve_interpolation(
    options: PreprocessOptions, blocks: Sequence[FeatureBlock]
) -> PreprocessOptions:
    """Unless `options` name a filter, take the one that the encoders' image processors name."""
    filters = {backbone.interpolation for block in blocks for backbone in block.backbones}
    if options.interpolation or "bicubic" not in filters:
        return options
    if "bilinear" in filters:
        print_note(
            "The encoders' processors name different filters. All images are resized bicubically."
        )
    return replace(options, interpolation="bicubic")


def _build_extractor(module: nn.Module, view_count: int) -> Extractor:
    if view_count != 1:
        return ViewAverage(module, view_count)
    return module if isinstance(module, Extractor) else Embedding(module)


def _loads_weights(kind: registry.Kind, part: Mapping[str, Any]) -> bool:
    """Whether a plug-in has a weight matrix that is neither constant nor randomly initialised."""
    first, second = (build_seeded(kind, part, seed).parameters() for seed in (0, 1))
    return any(
        weight.ndim > 1 and torch.equal(weight, other_weight) and weight.min() < weight.max()
        for weight, other_weight in zip(first, second, strict=True)
    )


def build_seeded(kind: registry.Kind, part: Mapping[str, Any], seed: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return registry.build_part(kind, dict(part))
