"""A test set that is given as a list of file names, such as NIH's `test_list.txt`."""

import os
from pathlib import Path

import pandas as pd

from xrayfuse.console import print_note
from xrayfuse.data.sources import Source
from xrayfuse.data.tables import has_path_column, is_text_table, read_single_column
from xrayfuse.errors import XrayfuseError
from xrayfuse.io.files import PathIndex, is_image
from xrayfuse.matching import format_truncated_list


def read_name_list(source: Source) -> list[str]:
    """Return the distinct names in `source`, or [] if it is a data set with labels of its own."""
    if not is_text_table(file := Path(source.path)) or is_image(source.path):
        return []
    names = read_single_column(file, source.data.encoding)
    if has_path_column(names[:1], source.data.path_column):
        names = [] if "(?P<label>" in (source.data.pattern or "") else names[1:]
    return list(dict.fromkeys(names))


def match_test_names(
    file: str, names: list[str], paths: pd.Series, all_paths: list[str]
) -> tuple[pd.Series, str]:
    """Return whether each of `paths` is in `names`, and a sentence that accounts for the names.

    Args:
        all_paths: The absolute paths that the sources list, including those of excluded rows.
    """
    index = PathIndex(set(all_paths))
    matches = {name: index.find_candidates(name) for name in names}
    if ambiguous := [name for name in names if matches[name][1:]]:
        raise XrayfuseError(
            f"{file}: {len(ambiguous):,} names match several images. '{ambiguous[0]}' could be "
            f"{' or '.join(matches[ambiguous[0]][:2])}. Add the directory to each name"
        )
    unknown = [name for name in names if not matches[name]]
    listed = {path for candidates in matches.values() for path in candidates}
    is_test = paths.map(os.path.abspath).isin(listed)
    if not (used_count := sum(map(os.path.isfile, paths[is_test]))):
        raise XrayfuseError(
            f"{file}: none of its {len(names):,} names is a usable image of the data: "
            f"{format_truncated_list(names)}. For images from elsewhere, give --test a table "
            "with labels"
        )
    if is_test.all():
        raise XrayfuseError(f"{file} names every image, so none is left to train on")
    note = f"The test set was taken from the {len(names):,} names in {Path(file).name}"
    if unknown or used_count < len(listed):
        note += (
            f", of which {len(unknown):,} are not in the data and {len(listed) - used_count:,} are "
            "missing or left out, so the scores are not those of the whole list"
        )
    print_note(
        f"{note}." + (f" Not in the data: {format_truncated_list(unknown)}." if unknown else "")
    )
    return is_test, f"{note}."
