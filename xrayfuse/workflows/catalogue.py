"""List the parts that a recipe can use."""

from typing import get_args

from xrayfuse import registry
from xrayfuse.model.configs import Settings, load_builtin_recipes
from xrayfuse.model.recipe import merge_settings, to_list


def list_parts() -> dict[str, dict[str, str]]:
    """List the built-in parts and recipes, and the installed plug-ins.

    Returns:
        For each of `features`, `networks`, `selectors`, `heads` and `recipes`, a dictionary from
            names to short descriptions.

    Examples:
        >>> import xrayfuse
        >>> xrayfuse.list_parts()["heads"]["knn"]
        'k nearest neighbours'
    """
    parts = {
        f"{kind}s": {name: entry.summary for name, entry in registry.list_entries(kind).items()}
        for kind in get_args(registry.Kind)
    }
    recipes = {name: _summarize_recipe(recipe) for name, recipe in load_builtin_recipes().items()}
    return parts | {"recipes": recipes}


def _summarize_recipe(settings: Settings) -> str:
    settings = merge_settings(settings)

    def list_names(key: str) -> list[str]:
        return [registry.to_mapping(part)["name"] for part in to_list(settings.get(key))]

    networks = [f"trained {name}" for name in list_names("network")]
    inputs = " + ".join([*list_names("features"), *networks])
    return " → ".join([inputs, *list_names("select"), *list_names("head")])
