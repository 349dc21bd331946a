"""Describes xrayfuse's own modules by plain values, from which a checkpoint builds them again."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

from torch import nn

from xrayfuse.errors import XrayfuseError
from xrayfuse.options import serialize_options

PACKAGE = "xrayfuse."


def record_arguments[**P](initialize: Callable[P, None]) -> Callable[P, None]:
    """Decorate `__init__`, so that the instance keeps its arguments as `init_arguments`."""

    @wraps(initialize)
    def initialize_and_record(*args: P.args, **options: P.kwargs) -> None:
        initialize(*args, **options)
        arguments = inspect.signature(initialize).bind(*args, **options).arguments
        instance = arguments.pop("self")
        instance.init_arguments = arguments

    return initialize_and_record


def describe_module(module: nn.Module) -> dict[str, Any]:
    """Return the class and arguments of `module`. A caller's class has no `arguments`."""
    path = f"{type(module).__module__}:{type(module).__qualname__}"
    if not (path.startswith(PACKAGE) and hasattr(module, "init_arguments")):
        return {"class": path}
    offline_options: dict[str, Any] = getattr(module, "get_offline_options", dict)()
    arguments = vars(module)["init_arguments"] | offline_options
    return {"class": path, "arguments": serialize_options(arguments)}


def build_module(description: Mapping[str, Any], name: str) -> Any:
    """Build the module that was the argument `name`. Only xrayfuse's classes are imported."""
    path = description["class"]
    if "arguments" in description and path.startswith(PACKAGE):
        cls = pkgutil.resolve_name(path)
        if isinstance(cls, type) and issubclass(cls, nn.Module) and path.startswith(cls.__module__):
            return cls(**description["arguments"])
    raise XrayfuseError(
        f"a checkpoint cannot rebuild the {name} {path}. Pass an instance, as in "
        f"load_from_checkpoint(path, {name}=...)"
    )
