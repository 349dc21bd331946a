"""Name and write one PNG file per input image."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from xrayfuse.console import print_note
from xrayfuse.model.diagnostics import report_failures
from xrayfuse.results.detection import PNG_SIGNATURE_KEY
from xrayfuse.results.writing import write_atomically


def make_png_names(paths: Sequence[str]) -> list[str]:
    """Return a unique `<stem>.png` per path, keeping subdirectories or numbering on a collision.

    Names are compared case-insensitively, as on the file systems of macOS and Windows.
    """
    images = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (keep symlinks)
    parents_by_stem = defaultdict(list)
    for image in images:
        parents_by_stem[image.stem.casefold()].append(image.parent)
    common_parents = {
        stem: os.path.commonpath(parents) for stem, parents in parents_by_stem.items()
    }
    preferred_names = [
        image.parent.relative_to(common_parents[image.stem.casefold()]) / image.stem
        for image in images
    ]
    names, used_names = [], set()
    reserved_names = {str(preferred_name).casefold() for preferred_name in preferred_names}
    for preferred_name in map(str, preferred_names):
        name, number = preferred_name, 1
        while name.casefold() in used_names or (number > 1 and name.casefold() in reserved_names):
            number += 1
            name = f"{preferred_name}-{number}"
        used_names.add(name.casefold())
        names.append(f"{name}.png")
    return names


def write_png(image: Image.Image, file: Path, command: str) -> None:
    """Record `command` in the file, so that `--overwrite` can distinguish it from a user's file."""
    signature = PngInfo()
    signature.add_text(PNG_SIGNATURE_KEY, f"xrayfuse {command}")
    with write_atomically(file) as temporary_file:
        image.save(temporary_file, "PNG", pnginfo=signature)


def report_warnings_and_failures(table: pd.DataFrame) -> pd.DataFrame:
    """Print implausible masks and unreadable files, and drop empty diagnostic columns."""
    for row in table[table["mask_warning"] != ""].itertuples():
        print_note(f"{row.path}: the lung mask is implausible: {row.mask_warning}.")
    return report_failures(table)
