"""Makes columns from the named groups of `--data.pattern`."""

import re
from pathlib import Path

import pandas as pd

from xrayfuse.console import print_note
from xrayfuse.errors import XrayfuseError, prefix_errors
from xrayfuse.matching import format_truncated_list


def compile_pattern(pattern: str | None) -> re.Pattern[str]:
    with prefix_errors("--data.pattern is not a regular expression", re.error):
        compiled = re.compile(pattern or "")
    if pattern and not compiled.groupindex:
        raise XrayfuseError("--data.pattern needs a named group, such as (?P<label>[01])")
    return compiled


def add_pattern_columns(
    table: pd.DataFrame, paths: pd.Series, pattern: re.Pattern[str]
) -> pd.DataFrame:
    """Add the pattern's groups as columns. A pattern with a slash also matches directories."""
    if not pattern.groupindex:
        return table
    includes_directories = "/" in pattern.pattern.replace("[^/]", "")
    names = [Path(path).as_posix() if includes_directories else Path(path).name for path in paths]
    matches = [pattern.search(name) for name in names]
    unmatched = [name for name, match in zip(names, matches, strict=True) if not match]
    if len(unmatched) == len(names):
        raise XrayfuseError(
            f"--data.pattern matches none of the file names: {format_truncated_list(unmatched)}"
        )
    if unmatched:
        print_note(
            f"--data.pattern does not match {len(unmatched):,} file names: "
            f"{format_truncated_list(unmatched)}."
        )
    for group in pattern.groupindex:
        values = pd.Series([(match and match[group]) or "" for match in matches], index=table.index)
        # Unmatched rows keep their values, except labels, which would be inconsistent.
        fallback = table[group] if group in table and group != "label" else ""
        table = table.assign(**{group: values.where(values != "", fallback)})
    return table
