"""Recovers the `groups` that a scikit-learn search or cross-validation withholds from `fit`.

Without metadata routing, which is off by default, `groups` reaches only the outer splitter. No
public hook exposes it, so it is read from the arguments of the call that is cloning the estimator.
Enabling routing would be a global change, under which `cross_val_score(groups=...)` raises.
"""

import hashlib
import inspect
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from xrayfuse.data.tables import find_role_column

# Fewer groups are sites rather than patients, and could not fill the inner folds.
MIN_GROUPS = 5


def find_search_groups() -> dict[str, Any]:
    """Map image keys to groups, for the innermost enclosing call that was given `groups`."""
    for arguments in _iterate_call_frames("sklearn.model_selection"):
        groups = arguments.get("groups", (arguments.get("params") or {}).get("groups"))
        if groups is not None:
            return dict(zip(_get_image_keys(arguments["X"]), np.ravel(groups), strict=False))
    return {}


def look_up_groups(search_groups: dict[str, Any], X: Any) -> list[Any] | None:
    """Return the group of each row of `X`, or of the pipeline input that `X` derives from."""
    for images in [X, *(arguments["X"] for arguments in _iterate_call_frames("sklearn.pipeline"))]:
        keys = _get_image_keys(images)
        if len(keys) == len(X) and search_groups.keys() >= set(keys):
            groups = [search_groups[key] for key in keys]
            return groups if len(set(groups)) >= MIN_GROUPS else None
    return None


def _iterate_call_frames(package: str) -> Iterator[Mapping[str, Any]]:
    """Yield the variables of each enclosing call in `package` that has an `X`, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith(package) and "X" in frame.f_locals:
            yield frame.f_locals


def _get_image_keys(X: Any) -> list[str]:
    """Identify each image of `X` by its path or its pixels, which subsetting leaves unchanged."""
    if isinstance(X, pd.DataFrame):
        X = X.rename(columns=str)
        X = X[find_role_column("path", X, None) or X.columns[0]]
    elif isinstance(X, np.ndarray) and X.dtype.kind in "OU":
        X = X.ravel()
    return [
        os.fspath(image)
        if isinstance(image, str | os.PathLike)
        else hashlib.sha256(np.asarray(image).tobytes()).hexdigest()
        for image in X
    ]
