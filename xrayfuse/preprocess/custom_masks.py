"""Find the user's own lung masks."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from xrayfuse.console import print_note
from xrayfuse.errors import XrayfuseError
from xrayfuse.io.files import is_image


def find_custom_masks(table: pd.DataFrame, directory: str | None) -> dict[str, str]:
    """Return mask files by image path: from `directory`, else from the table's `mask` column."""
    if directory:
        masks = _find_in_directory(table["path"].tolist(), Path(directory))
    elif "mask" in table:
        masks = {
            path: mask for path, mask in zip(table["path"], table["mask"], strict=True) if mask
        }
        if missing := [mask for mask in masks.values() if not Path(mask).is_file()]:
            raise XrayfuseError(
                f"the column 'mask' names {len(missing):,} missing files: {missing[0]}"
            )
    else:
        return {}
    print_note(
        f"{len(masks):,} of {len(table):,} images have your own mask; any others are segmented."
    )
    return masks


def _find_in_directory(paths: Sequence[str], directory: Path) -> dict[str, str]:
    images = {Path(path).resolve() for path in paths}
    by_stem = defaultdict(list)
    for file in sorted(directory.resolve().rglob("*")):
        if file.is_file() and file not in images and is_image(str(file)):
            by_stem[re.sub(r"[ _-]mask$", "", file.stem, flags=re.IGNORECASE)].append(file)
    masks = {
        path: _select_nearest(path, candidates)
        for path in paths
        if (candidates := by_stem[Path(path).stem])
    }
    if not masks:
        raise XrayfuseError(f"--preprocess.masks: no file in {directory} is named like an image")
    return masks


def _select_nearest(path: str, candidates: list[Path]) -> str:
    """Return the candidate that shares the most directory names with the image at `path`."""
    parent_names = set(Path(path).resolve().parent.parts)
    shared_counts = [len(parent_names.intersection(mask.parent.parts)) for mask in candidates]
    max_count = max(shared_counts)
    best = [
        mask for mask, count in zip(candidates, shared_counts, strict=True) if count == max_count
    ]
    if len(best) > 1:
        raise XrayfuseError(f"--preprocess.masks: {best[0]} and {best[1]} both match {path}")
    return os.fspath(best[0])
