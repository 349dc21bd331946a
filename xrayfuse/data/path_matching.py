"""Matches one table's file names with another's paths. None of the files need exist."""

import os
from collections.abc import Sequence
from itertools import takewhile
from operator import eq

import pandas as pd

from xrayfuse.errors import XrayfuseError
from xrayfuse.io.files import PathIndex
from xrayfuse.matching import normalize_text


def match_paths(names: pd.Series, paths: Sequence[str]) -> pd.Series:
    """Return the item of `paths` that each of `names` refers to, or "" if there is none.

    Where different names fit one path, only those that share the most directories with it match.
    """
    path_by_key = {_get_absolute_path(path): path for path in paths}
    root = os.path.commonpath(list(map(os.path.dirname, path_by_key)))
    index = PathIndex(path_by_key, root)

    def find_key(name: str) -> str:
        if (key := _get_absolute_path(name)) in path_by_key:
            return key
        key, *others = (name and index.find_candidates(str(name))) or [""]
        if others:
            raise XrayfuseError(f"'{name}' could be {key} or {others[0]}. Give its directory too")
        return key

    keys = names.map({name: find_key(name) for name in names.unique()})
    is_contested = keys.duplicated(keep=False) & (keys != "")
    if len(contested := names[is_contested]):
        depths = contested.combine(keys[is_contested], _count_shared_directories).astype(int)
        keys[depths.index[depths < depths.groupby(keys).transform("max")]] = ""
    return keys.map(path_by_key | {"": ""})


def _get_absolute_path(name: str) -> str:
    return os.path.abspath(name.replace("\\", "/"))  # noqa: PTH100 (keeps links)


def _count_shared_directories(name: str, path: str) -> int:
    """Count the equal directory names, from the file upwards."""
    directories = [
        normalize_text(text).replace("\\", "/").split("/")[-2::-1] for text in (name, path)
    ]
    return len(list(takewhile(bool, map(eq, *directories))))
