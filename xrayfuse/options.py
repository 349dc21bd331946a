"""Validates a recipe's options against a class signature, and serialises them."""

import inspect
import math
import re
from argparse import ArgumentError
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import lru_cache
from threading import get_ident
from typing import Any, get_args

from jsonargparse import ArgumentParser

from xrayfuse.errors import XrayfuseError, format_one_line, make_unknown_name_error, prefix_errors
from xrayfuse.references import Reference

# YAML reads only `.inf` as a number.
INFINITY = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE)


def validate_options(cls: type, options: Mapping[str, Any], context: str) -> dict[str, Any]:
    """Return `options` as typed arguments for `cls`. Error messages start with `context`."""
    reject_unknown_options(cls, options, context)
    parser = _build_parser(cls, get_ident())
    with prefix_errors(context, ArgumentError, TypeError, ValueError, ImportError):
        parsed = parser.instantiate(parser.parse_object(dict(options), defaults=False))
    return {
        name: value if _is_accepted_integer(cls, name, value) else parsed.get(name, value)
        for name, value in options.items()
    }


def _is_accepted_integer(cls: type, name: str, value: Any) -> bool:
    """The parser may convert it to a float, and Lightning reads 1 as a count but 1.0 as 100%."""
    parameter = inspect.signature(cls).parameters.get(name)
    return type(value) is int and parameter is not None and int in get_args(parameter.annotation)


@lru_cache(maxsize=256)
def _build_parser(cls: type, thread_id: int) -> ArgumentParser:
    """Cached because building is slow, and per thread because parsers are not thread-safe."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(cls, instantiate=False, fail_untyped=False)
    return parser


def get_defaults(cls: type) -> dict[str, Any]:
    """Return the serialisable default arguments of `cls`."""
    parameters = inspect.signature(cls).parameters
    return serialize_options({name: parameter.default for name, parameter in parameters.items()})


def serialize_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `options` to YAML types, dropping values that cannot be serialised."""
    serialized = {}
    for name, value in options.items():
        with suppress(TypeError):
            serialized[name] = _to_yaml_value(value)
    return serialized


def require_serializable(options: Mapping[str, Any], context: str) -> dict[str, Any]:
    """Convert `options` to YAML types, and raise if a value cannot be serialised."""
    serialized = serialize_options(options)
    for name, value in options.items():
        if name not in serialized:
            raise XrayfuseError(
                f"{context}: a recipe cannot hold {name}={format_one_line(value)[:80]}. Give "
                "numbers, text, lists or mappings; write an estimator as "
                "{name: CLASS_PATH, option: value}"
            )
    return serialized


def parse_infinities(value: Any) -> Any:
    """Recursively convert the text `inf` in `value` to a float."""
    if isinstance(value, dict):
        return {key: parse_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return [parse_infinities(item) for item in value]
    return float(value) if isinstance(value, str) and INFINITY.fullmatch(value) else value


def to_strict_json(value: Any) -> Any:
    """Recursively convert infinities, which JSON lacks, to the text `inf`."""
    if isinstance(value, dict):
        return {key: to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_strict_json(item) for item in value]
    return str(value) if value in (math.inf, -math.inf) else value


def _to_yaml_value(value: Any) -> Any:
    if isinstance(value, Reference):
        return value
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {_to_yaml_value(key): _to_yaml_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_to_yaml_value(item) for item in value]
    if isinstance(value, Enum) and isinstance(value, str | int):
        return value.value
    is_nan = isinstance(value, float) and math.isnan(value)
    if value is None or (type(value) in (str, bool, int, float) and not is_nan):
        return value
    raise TypeError(f"{value!r} cannot be serialised as YAML")


def reject_unknown_options(cls: type, options: Mapping[str, Any], context: str) -> None:
    parameters = inspect.signature(cls).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for name, value in options.items():
        if name not in parameters:
            raise make_unknown_name_error(f"{context} option", str(name), parameters)
        section = parameters[name].annotation
        if isinstance(section, type) and is_dataclass(section) and isinstance(value, Mapping):
            reject_unknown_options(section, value, name)
