"""Expands the arguments of `compare` into named recipes."""

from collections.abc import Mapping, Sequence
from typing import Any

from xrayfuse.data.sources import Sources, StrPath
from xrayfuse.errors import XrayfuseError
from xrayfuse.model.command_settings import require_applicable
from xrayfuse.model.configs import Settings, find_recipes, load_base_recipe
from xrayfuse.model.recipe import NONE, Recipe, merge_settings, to_list
from xrayfuse.references import get_display_name
from xrayfuse.registry import Part, to_mapping
from xrayfuse.results.leaderboard import Candidate
from xrayfuse.stages.job import build_ranks

# These determine the images and the folds, and so must be the same for all models.
COMMON_SETTINGS = (
    *("source", "sources", "task", "data", "test", "match_patients"),
    *("folds", "repeats", "seed", "skip_unreadable"),
)


def build_candidates(
    source: Sources | None,
    config: StrPath | None,
    features: str | Sequence[str | Sequence[Part]],
    heads: str | Sequence[Part],
    recipes: str | Sequence[str],
    settings: dict[str, Any],
) -> list[Candidate]:
    """Return a candidate for each of `recipes`, and for each pair of `features` and `heads`."""
    overrides = settings | ({"source": source} if source else {})
    feature_sets, heads = _parse_feature_sets(features), to_list(heads)
    by_name: dict[str, Recipe] = {}
    for pattern in to_list(recipes):
        for name, base in find_recipes(pattern).items():
            recipe = _apply_overrides(base, overrides)
            require_applicable([recipe], {}, [base])
            network = _join_names(to_list(recipe.network))
            if network != _join_names(to_list(merge_settings(base).get("network"))):
                name += f"+{network or 'no-network'}"
            by_name[name] = recipe
    if not (feature_sets or heads or recipes):
        feature_sets = _parse_feature_sets("lbp,hog,resnet18,lbp+resnet18")
        heads = to_list("svm,knn")
    if feature_sets or heads:
        base = load_base_recipe(config, bool(feature_sets))
        grid = _expand_grid(merge_settings(base), feature_sets, heads, overrides)
        require_applicable([recipe for _, recipe in grid], {}, [base])
        for stem, recipe in grid:
            by_name[f"{stem}-{len(by_name) + 1}" if stem in by_name else stem] = recipe
    elif config:
        raise XrayfuseError("--config has no effect with --recipes alone: add it to --recipes")
    candidates = [Candidate(name, recipe) for name, recipe in by_name.items()]
    require_applicable(list(by_name.values()), settings)
    _require_common_settings(candidates)
    return candidates


def _parse_feature_sets(features: Any) -> list[list[Part]]:
    """Parse `a,b+c` or a list. `none` gives an empty set."""
    if isinstance(features, str):
        features = [name for name in features.split(",") if name.strip()]
    return [to_list(item.split("+") if isinstance(item, str) else item) for item in features]


def _expand_grid(
    base: Settings, feature_sets: list[list[Part]], heads: list[Part], overrides: Mapping[str, Any]
) -> list[tuple[str, Recipe]]:
    network, grid = to_list(_apply_overrides(base, overrides).network), []
    for parts in feature_sets or [base.get("features", [])]:
        if not (inputs := _join_names(parts + network)):
            raise XrayfuseError(f"--features {NONE} has nothing to learn from without a --network")
        for head in heads or [base.get("head", Recipe.head)]:
            variant = merge_settings(base, {"features": parts, "head": head})
            grid.append((f"{inputs}-{_join_names([head])}", _apply_overrides(variant, overrides)))
    return grid


def _join_names(parts: list[Part]) -> str:
    return "+".join(get_display_name(to_mapping(part)["name"]) for part in parts)


def _apply_overrides(base: Settings, overrides: Mapping[str, Any]) -> Recipe:
    """Skip the options of a network or selector if `base` has no such part."""

    def is_applicable(key: str, value: Any) -> bool:
        has_only_options = isinstance(value, dict) and "name" not in value
        return not (key in ("network", "select") and has_only_options and not base.get(key))

    return Recipe.from_settings(
        base, {key: value for key, value in overrides.items() if is_applicable(key, value)}
    )


def _require_common_settings(candidates: Sequence[Candidate]) -> None:
    first = candidates[0]
    rank_count = build_ranks(first.recipe.trainer).count
    for candidate in candidates:
        candidate.recipe.resolve_defaults()  # So that a typo fails before the first model runs.
        if candidate.recipe.training.ensemble:
            raise XrayfuseError(
                "training.ensemble has no effect in `compare`, which saves no model"
            )
        if build_ranks(candidate.recipe.trainer).count != rank_count:
            raise XrayfuseError(
                f"{first.name} and {candidate.name} use different numbers of devices. "
                "Give --trainer.devices"
            )
        for name in COMMON_SETTINGS:
            if getattr(candidate.recipe, name) != getattr(first.recipe, name):
                raise XrayfuseError(
                    f"{first.name} and {candidate.name} differ in `{name}`, but all models must "
                    f"get the same folds. Give --{name}"
                )
