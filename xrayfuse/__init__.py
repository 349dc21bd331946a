"""From a folder of chest X-rays to a classifier and an honest score."""

from pkgutil import resolve_name
from typing import Any

from xrayfuse.errors import XrayfuseError

__version__ = "0.4.0"

# Imported on first use, since torch alone takes seconds.
_PUBLIC = {
    "read_image": "io.readers:read_image",
    "load": "model.saving:load_model",
    **{
        name: f"workflows.{name}:{name}"
        for name in (
            *("demo", "train", "predict", "extract", "evaluate", "score", "calibrate"),
            *("compare", "compare_runs", "audit", "segment", "explain", "figures", "export"),
        )
    },
    "Run": "results.run:Run",
    "XrayClassifier": "estimator:XrayClassifier",
    "XrayRegressor": "estimator:XrayRegressor",
    "list_parts": "workflows.catalogue:list_parts",
}
__all__ = ["XrayfuseError", *_PUBLIC]


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'xrayfuse' has no attribute '{name}'")
    return resolve_name(f"xrayfuse.{_PUBLIC[name]}")


def __dir__() -> list[str]:
    return __all__
