"""Convert a Python caller's modules, estimators and functions to the parts of a recipe."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

import joblib
from torch import nn

from xrayfuse import registry
from xrayfuse.errors import XrayfuseError
from xrayfuse.io.cache import hash_values
from xrayfuse.model.model import Model
from xrayfuse.networks.weights import hash_weights
from xrayfuse.options import serialize_options
from xrayfuse.references import OBJECT_PREFIX, Reference

BUILT_IN_NAMES = {
    entry.target: name
    for entries in registry.BUILT_IN.values()
    for name, entry in entries.items()
    if not entry.preset
}


def convert_parts(value: Any, instances: dict[str, Any]) -> Any:
    """Replace each instance in `value` with a part. An instance may also be a part's `name`.

    `instances` collects them by name, so that two in one call never get the same name.
    """
    if isinstance(value, type):
        raise XrayfuseError(f"give an instance, as in {value.__name__}(), and not the class")
    if isinstance(value, Model) or hasattr(value, "opened_model"):  # Or a `Run`.
        # A reference is not split at the commas in a path.
        return Reference(f"{registry.RUN_PREFIX}{os.fspath(value)}", None)
    if isinstance(value, nn.Module) or hasattr(value, "get_params"):
        return _describe_instance(value) or {"name": _make_reference(value, instances)}
    if isinstance(value, Mapping):
        part = {key: convert_parts(item, instances) for key, item in value.items()}
        return part.pop("name") | part if isinstance(part.get("name"), dict) else part
    if isinstance(value, list | tuple):
        return [convert_parts(item, instances) for item in value]
    return value


def convert_metrics(value: Any) -> Any:
    """Replace one function, or those in a list or a mapping by name, with references."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        metrics = value if isinstance(value, list | tuple) else [value]
        pairs = [(getattr(getattr(f, "func", f), "__name__", "metric"), f) for f in metrics]
    return [
        metric if isinstance(metric, str) else Reference(f"{OBJECT_PREFIX}{name}-{index}", metric)
        for index, (name, metric) in enumerate(pairs)
    ]


def _describe_instance(instance: Any) -> dict[str, Any] | None:
    """Return the part that rebuilds a built-in or scikit-learn `instance` with plain options."""
    cls = type(instance)
    has_weights = isinstance(instance, nn.Module) and instance.state_dict()
    is_known = cls.__module__.startswith(("xrayfuse.", "sklearn."))
    if has_weights or not (is_known and hasattr(instance, "get_params")):
        return None
    parameters = inspect.signature(cls).parameters
    options = {
        key: value
        for key, value in instance.get_params(deep=False).items()
        if key not in parameters or repr(value) != repr(parameters[key].default)
    }
    if serialize_options(options).keys() != options.keys():
        return None
    public_path = f"{cls.__module__.partition('._')[0]}.{cls.__name__}"
    return {"name": BUILT_IN_NAMES.get(f"{cls.__module__}:{cls.__name__}", public_path)} | options


def _make_reference(instance: Any, instances: dict[str, Any]) -> Reference[Any]:
    """Name `instance` after its content, so that `resume` recognises it."""
    if isinstance(instance, nn.Module):
        digest = hash_values(repr(instance), hash_weights(instance))
    else:
        digest = joblib.hash({key: repr(value) for key, value in instance.get_params().items()})
    name = f"{OBJECT_PREFIX}{type(instance).__name__}-{digest[:8]}"
    while instances.setdefault(name, instance) is not instance:
        name += "+"
    return Reference(name, instance)
