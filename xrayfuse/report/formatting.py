"""Text formatting for the terminal and the report. This module has no heavy imports."""

from collections.abc import Iterable, Mapping
from pathlib import PurePath

UNDEFINED = "–"
CARD_FILE, CARD_SIGNATURE = "README.md", "<!-- A model card, written by xrayfuse. -->"


def format_p_value(value: float) -> str:
    return "< 0.001" if value < 0.001 else f"{value:.3f}"


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Return a count with its noun, such as `1 image` or `1,200 images`."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_list(items: Iterable[object]) -> str:
    """Join `items` as `a, b and c`."""
    *leading, last = map(str, items)
    return f"{', '.join(leading)} and {last}" if leading else last


def describe_duplicates(data: Mapping[str, int]) -> str:
    exact = format_count(data["exact_copies"], "exact copy", "exact copies")
    return f"{exact} and {format_count(data['near_copies'], 'near-duplicate')}"


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def shorten_path(path: str) -> str:
    """Return the file name and its parent directory, so that absolute paths are not disclosed."""
    return "/".join(PurePath(path).parts[-2:]).lstrip("/")
