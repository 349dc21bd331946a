"""Typed references, which carry a Python caller's objects through recipes and manifests."""

from typing import Any, Self

from xrayfuse.errors import XrayfuseError

# Marks a part or metric that was given as an object, as in `python:ResNet-1a2b3c4d`.
OBJECT_PREFIX = "python:"


class Reference[Value](str):
    """A stable name that carries its `value`. Files, cache keys and messages get only the name.

    `str(reference)`, string methods and pandas' string dtype all drop the value.
    """

    value: Value

    def __new__(cls, name: str, value: Value) -> Self:
        reference = super().__new__(cls, name)
        reference.value = value
        return reference

    def __getnewargs__(self) -> tuple[str, Value]:  # type: ignore[override]
        return str(self), self.value

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Share `value`, so that `asdict` and `clone` copy no network or image."""
        return self


def is_object_name(name: str) -> bool:
    return name.startswith(OBJECT_PREFIX)


def get_display_name(name: str) -> str:
    """Return the class or function in an object's name, and any other `name` unchanged."""
    return name.removeprefix(OBJECT_PREFIX).rpartition("-")[0] if is_object_name(name) else name


def get_object(name: str) -> Any:
    """Return the object that `name` carries. A name that was read from a file carries none."""
    if not isinstance(name, Reference):
        raise XrayfuseError(
            f"the recipe's {get_display_name(name)} was a Python object, which no file holds. "
            "Pass that object again, from Python"
        )
    return name.value
