"""Combine flags that occur more than once, for which argparse would keep only the last value."""

import json
from collections.abc import Sequence

from xrayfuse.errors import XrayfuseError

_LIST_FLAGS = ["features", "select", "heads", "recipes", "covariates", "by", "metrics", "targets"]
SEPARATORS = {
    **{f"--{name}": "," for name in (*_LIST_FLAGS, "allow", "data.label_column")},
    **{f"--data.{name}": ";" for name in ("where", "test_where", "classes")},
}
# No separator is safe for paths, so these values become a JSON list.
PATH_LIST_FLAGS = ("--data.join",)
MAPPING_FLAGS = ("--head", "--network", "--select", "--trainer")


def combine_repeated_flags(arguments: Sequence[str]) -> list[str]:
    """Join the values of a repeated list or filter flag, and refuse conflicting text values.

    A later number, boolean or null overrides the earlier value, as in other programs.
    """
    combined = list(arguments)
    values: dict[str, str] = {}
    paths: dict[str, list[str]] = {flag: [] for flag in PATH_LIST_FLAGS}
    for index, argument in enumerate(arguments):
        flag, equals, value = argument.partition("=")
        if not equals:
            value = arguments[index + 1] if index + 1 < len(arguments) else "--"
        if not flag.startswith("--") or flag.endswith("+") or value.startswith("--"):
            continue
        options = [name for name in values if name.startswith(f"{flag}.")]
        if options and flag in MAPPING_FLAGS and value.startswith("{"):
            raise XrayfuseError(f"{flag} would replace the earlier {options[0]}. Give {flag} first")
        previous = values.setdefault(flag, value)
        is_new = previous != value or paths.get(flag)
        if not is_new or (flag not in SEPARATORS and _is_scalar(value)):
            values[flag] = value
            continue
        if flag not in (*SEPARATORS, *paths) or any(map(_is_complete_value, (previous, value))):
            raise XrayfuseError(f"{flag} must be given once, got '{previous}' and '{value}'")
        if flag in paths:
            paths[flag].append(value)
            joined = json.dumps([previous, *paths[flag]], ensure_ascii=False)
        else:
            values[flag] = joined = f"{previous}{SEPARATORS[flag]}{value}"
        combined[index if equals else index + 1] = f"{flag}={joined}" if equals else joined
    return combined


def _is_scalar(value: str) -> bool:
    try:
        float(value)
    except ValueError:
        return value.lower() in ("true", "false", "null")
    return True


def _is_complete_value(value: str) -> bool:
    """Return whether `value` is YAML that joining would corrupt."""
    return value == "null" or value.startswith(("[", "{"))
