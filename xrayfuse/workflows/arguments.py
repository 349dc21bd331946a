"""Validate a workflow's Python arguments, and convert their objects to references."""

import inspect
import os
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

import pandas as pd

from xrayfuse.data.frames import InMemoryTable, make_image_frame
from xrayfuse.data.inputs import normalize_inputs
from xrayfuse.errors import XrayfuseError, format_os_error, make_unknown_name_error
from xrayfuse.io.files import IMAGE_SUFFIX
from xrayfuse.io.scan import InMemoryImage
from xrayfuse.model.command_settings import accepts_several_devices, validate_settings
from xrayfuse.model.objects import convert_metrics, convert_parts
from xrayfuse.runtime.global_state import preserve_global_state
from xrayfuse.stages.job import run_job

PATH_ARGUMENTS = ("run", "out", "config", "masks")
PART_ARGUMENTS = ("features", "network", "select", "head", "heads")


def prepare_arguments[**Arguments, Result](
    workflow: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Pass the caller's objects to `workflow` as references, and restore global state afterwards.

    An argument that is invalid or would have no effect raises `XrayfuseError`.
    """
    signature = inspect.signature(workflow)
    has_settings = bool({"settings", "trainer"} & signature.parameters.keys())
    is_distributed = has_settings and accepts_several_devices(workflow.__name__)

    @wraps(workflow)
    def call_workflow(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with preserve_global_state():
            bound = _bind_arguments(signature, workflow.__name__, args, kwargs)
            bound.arguments = _convert_arguments(bound.arguments, {})
            try:
                _validate_recipe_arguments(workflow.__name__, bound.arguments)
                run_workflow = partial(workflow, *bound.args, **bound.kwargs)
                if is_distributed:  # It calls `run_job` itself, with its `trainer` options.
                    return run_workflow()
                return run_job({}, lambda _: run_workflow())
            except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
                raise XrayfuseError(format_os_error(error)) from error

    return call_workflow


def _convert_arguments(arguments: Mapping[str, Any], instances: dict[str, Any]) -> dict[str, Any]:
    """Replace each object in `arguments` with a reference."""
    converters: dict[str, Callable[[Any], Any]] = {
        **dict.fromkeys(("source", "sources", "test"), _convert_sources),
        **dict.fromkeys(PART_ARGUMENTS, partial(convert_parts, instances=instances)),
        "inputs": normalize_inputs,
        "metrics": convert_metrics,
        "settings": partial(_convert_arguments, instances=instances),
    }
    for key in PATH_ARGUMENTS:
        if not isinstance(value := arguments.get(key), str | os.PathLike | None):
            raise XrayfuseError(f"`{key}` must be a path, but is {type(value).__name__}")
    if not isinstance(runs := arguments.get("runs", ()), str | os.PathLike) and not (
        isinstance(runs, list | tuple) and all(isinstance(run, str | os.PathLike) for run in runs)
    ):
        raise XrayfuseError("`runs` must be runs or their folders")
    return {
        key: converters[key](value) if key in converters and value is not None else value
        for key, value in arguments.items()
    }


def _validate_recipe_arguments(command: str, arguments: Mapping[str, Any]) -> None:
    named_settings = {
        key: arguments[key] for key in ("source", "data", "trainer") if arguments.get(key)
    }
    settings = arguments.get("settings", {}) | named_settings
    validate_settings(command, settings, arguments.get("config"), bool(arguments.get("run")))


def _bind_arguments(
    signature: inspect.Signature, name: str, args: tuple, kwargs: Mapping[str, Any]
) -> inspect.BoundArguments:
    parameters = signature.parameters
    if "settings" not in parameters and (unknown_names := kwargs.keys() - parameters):
        raise make_unknown_name_error(f"argument of {name}", min(unknown_names), parameters)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise XrayfuseError(f"{name}: {error}") from None
    for key, value in bound.arguments.items():
        if value is None and "None" not in str(parameters[key].annotation) and key != "inputs":
            raise XrayfuseError(f"{name}: `{key}` cannot be None")
    return bound


def _convert_sources(value: Any) -> Any:
    """Convert a list of images to one table. In any other list, each item is a source."""
    if isinstance(value, pd.DataFrame):
        return InMemoryTable.from_frame(value)
    if isinstance(value, Mapping):
        return {
            key: _convert_sources(item) if key == "path" else item for key, item in value.items()
        }
    if isinstance(value, str | os.PathLike):
        return value
    if isinstance(value, list | tuple) and (not value or any(map(_is_source, value))):
        return [_convert_sources(item) for item in value]
    return InMemoryTable.from_frame(make_image_frame(value))


def _is_source(item: Any) -> bool:
    if isinstance(item, str | os.PathLike):
        return not (isinstance(item, InMemoryImage) or IMAGE_SUFFIX.search(str(item)))
    return isinstance(item, pd.DataFrame | Mapping)
