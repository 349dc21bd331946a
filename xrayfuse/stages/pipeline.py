"""Builds and validates a recipe's parts, so that a mistake is reported before any long work."""

from dataclasses import dataclass

import torch

from xrayfuse.errors import XrayfuseError, make_unknown_name_error
from xrayfuse.features.blocks import NETWORK, FeatureBlock, build_blocks, build_seeded
from xrayfuse.fusion.fitting import get_tuning_grid
from xrayfuse.heads.base import build_estimator
from xrayfuse.io.cache_space import GB, require_space
from xrayfuse.model.recipe import Recipe, to_list
from xrayfuse.model.source_runs import build_preprocessor
from xrayfuse.networks.adaptation import validate_network
from xrayfuse.preprocess.preprocessor import Preprocessor
from xrayfuse.registry import to_mapping
from xrayfuse.runtime.devices import choose_device
from xrayfuse.runtime.memory import get_memory_limit
from xrayfuse.tasks.base import Task

# The fused matrix, the subset that tuning uses, and the head's own copy.
FEATURE_MATRIX_COPIES = 2.5


@dataclass(frozen=True)
class Pipeline:
    """A resolved recipe and its unfitted parts. `network` keeps its initial weights."""

    recipe: Recipe
    device: torch.device
    preprocessor: Preprocessor
    fixed_blocks: list[FeatureBlock]
    network: FeatureBlock | None

    @property
    def blocks(self) -> list[FeatureBlock]:
        return self.fixed_blocks + to_list(self.network)


def build_pipeline(recipe: Recipe) -> Pipeline:
    recipe = recipe.resolve_defaults()
    if recipe.training.ensemble and recipe.covariates:
        raise XrayfuseError(
            "training.ensemble cannot be combined with covariates, which each fold encodes "
            "differently"
        )
    if not recipe.features and not recipe.network:
        raise XrayfuseError("the recipe has nothing to learn from: give --features or --network")
    for part in [{"select": recipe.select}, *to_list(recipe.features), *to_list(recipe.network)]:
        for selector in part.get("select", []):
            build_estimator("selector", selector, recipe.seed)
    device = choose_device(recipe.trainer)
    fixed_blocks = build_blocks(to_list(recipe.features), recipe.seed, recipe.precision)
    network = _build_network(recipe) if recipe.network else None
    preprocessor = build_preprocessor(recipe.preprocess, fixed_blocks + to_list(network))
    return Pipeline(recipe, device, preprocessor.to(device), fixed_blocks, network)


def _build_network(recipe: Recipe) -> FeatureBlock:
    [part] = to_list(recipe.network)
    module = build_seeded("network", part, recipe.seed)
    validate_network(module, recipe.training)
    if recipe.starts_fitted and recipe.has_attention_network:
        raise XrayfuseError(
            "training.start cannot be fitted for `attention`, whose trainable layers are all new"
        )
    network = FeatureBlock(NETWORK, part, module, "network", recipe.precision)
    if recipe.augment.albumentations:
        from xrayfuse.data.albumentations_adapter import AlbumentationsPipeline

        AlbumentationsPipeline(recipe.augment.albumentations, network.size)
    return network


def validate_head(pipeline: Pipeline, task: Task, image_count: int) -> None:
    """Refuse a tuning grid that the head does not accept, and a fit that exceeds the memory."""
    recipe = pipeline.recipe
    head = build_estimator("head", recipe.head, recipe.seed)
    if not isinstance(to_mapping(recipe.head).get("tune", {}), dict):
        raise XrayfuseError("the head's `tune` maps options to lists, as in {C: [1, 10]}")
    for option, values in get_tuning_grid(head, recipe.head, task).items():
        if option not in head.get_params():
            raise make_unknown_name_error("option to tune", option, head.get_params())
        if not isinstance(values, list) or not values:
            raise XrayfuseError(f"tune.{option} must be a list of values, got {values}")
    has_selector = recipe.select or any(block.part.get("select") for block in pipeline.blocks)
    can_stream = recipe.is_network_alone or (
        getattr(head, "supports_out_of_core", False) and not has_selector
    )
    _require_memory(image_count, sum(block.width for block in pipeline.blocks), can_stream)


def _require_memory(image_count: int, width: int, can_stream: bool) -> None:
    """A head that can stream its rows uses the cache's disk if the memory is too small."""
    byte_count, limit = int(FEATURE_MATRIX_COPIES * 4 * image_count * width), get_memory_limit()
    shape = f"{image_count:,} images × {width:,} features"
    if byte_count > limit and can_stream:
        require_space(byte_count, f"the head's copies of {shape}")
    elif byte_count > limit:
        raise XrayfuseError(
            f"fitting this head on {shape} needs about {byte_count / GB:,.0f} GB of memory, and "
            f"this job has {limit / GB:,.0f} GB. Use fewer --features, or fewer rows with "
            "--data.where. Without a selector, SVMs and boosted trees read from disk, and have no "
            "such limit"
        )
