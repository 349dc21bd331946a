"""Text normalisation, number parsing, and the rules of `where`, `test_where` and `classes`."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Decoding workers import this module, and start faster without pandas.
    import pandas as pd

REDUNDANT_SUFFIX = re.compile(r"^(-?\d+)[.,]0+$|([a-z])\.$")  # As in "1.0" and "Normal."
MINUS_SIGN = re.compile(r"\u2212|^\u2013(?=\d)")

BOOLEANS = {
    **dict.fromkeys(("1", "true", "yes"), True),
    **dict.fromkeys(("0", "false", "no"), False),
}
NUMBER = re.compile(
    r"(?P<digits>[-+]?(?:\d[\d.,' ]*\d|\d\.?|[.,]\d+)(?:e[-+]?\d+)?)"
    r"(?P<unit>| ?(?:[ymwd%]|years?|yrs?|months?|weeks?|days?|kg|[cm]m)| [a-zμ°]\S*)"
)
# Thousands separators, with the digits before the decimal separator as the first group.
GROUPED_NUMBER = re.compile(r"([-+]?[1-9]\d{0,2}([.,' ])\d{3}(?:\2\d{3})*)((?!\2)[.,]\d+)?")
AMBIGUOUS_NUMBER = re.compile(r"[-+−]?[1-9]\d{0,2},\d{3}(?: ?[^\d.,].*)?")
NUMERIC_IDENTIFIER = re.compile(r"'?(\d+|\d{1,3}(?:[, ]\d{3})+|\d{1,3}(?:[.']\d{3}){2,})")
UNITS_PER_YEAR = {
    **dict.fromkeys(("", "y", "yr", "year"), 1.0),
    **dict.fromkeys(("m", "month"), 12.0),
    **dict.fromkeys(("w", "week"), 365.25 / 7),
    **dict.fromkeys(("d", "day"), 365.25),
}
MAX_AGE = 125  # Anonymisers write 999Y, or a birth in 1800.
# Patterns for `normalize_header`, by the column's standard name.
ALIASES = {
    "sex": "(patients?)?(sex|gender)(dicom)?",
    "age": "(patients?)?age(in)?(years|yrs)?",
    "view": "view(position)?(dicom)?|appa|projection",
}
# What spreadsheets, R and pandas write for an empty cell.
EMPTY_CELLS = ("", "na", "n/a", "#n/a", "nan", "null")


def normalize_text(text: str) -> str:
    """Normalise case, whitespace, Unicode form, minus signs and redundant suffixes."""
    normalized = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return REDUNDANT_SUFFIX.sub(r"\1\2", MINUS_SIGN.sub("-", normalized))


@lru_cache(4096)
def normalize_header(header: str) -> str:
    return re.sub(r"[\W_]", "", normalize_text(header))


def get_alias(header: str) -> str | None:
    """Return `sex`, `age` or `view` if `header` is one of that column's spellings."""
    key = normalize_header(header)
    return next((name for name, pattern in ALIASES.items() if re.fullmatch(pattern, key)), None)


def normalize_identifier(text: str) -> str:
    """Return one spelling for each id. `007`, `7` and `7.0` are the same number."""
    if numeric := NUMERIC_IDENTIFIER.fullmatch(normalized := normalize_text(text)):
        return re.sub(r"\D", "", numeric[1]).lstrip("0") or "0"
    return normalized


def unify_spellings(values: "pd.Series") -> "pd.Series":
    """Replace each value with its most frequent spelling."""
    spellings: dict[str, str] = {}
    counts = Counter(values.tolist())
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        spellings.setdefault(
            normalize_text(value), " ".join(unicodedata.normalize("NFC", value).split())
        )
    return values.map({value: spellings[normalize_text(value)] for value in counts})


def parse_boolean(text: str) -> bool | None:
    """Parse text such as `1`, `TRUE` or `no`. Return None if it is not a boolean."""
    return BOOLEANS.get(normalize_text(text))


def get_spelling_key(name: str) -> str:
    """Return a key that ignores case, dashes, underscores and the spelling of booleans."""
    if (boolean := parse_boolean(name)) is not None:
        return str(boolean)
    return " ".join(normalize_text(re.sub(r"(?<=\S)[_-]", " ", name)).split())


def match_spellings(names: Iterable[str], known_names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to its equivalent in `known_names`, or else to itself."""
    known_names = list(known_names)
    name_by_key = {get_spelling_key(name): name for name in reversed(known_names)}
    return {
        name: name if name in known_names else name_by_key.get(get_spelling_key(name), name)
        for name in names
    }


def parse_numbers(cells: "pd.Series") -> "pd.Series":
    """Parse `cells`. Return NaN for non-numbers, and for units other than the most frequent."""
    parsed = {cell: _parse_quantity(cell) for cell in cells.unique()}
    numbers = cells.map({cell: number for cell, (number, _) in parsed.items()}).astype(float)
    units = cells.map({cell: unit for cell, (_, unit) in parsed.items()})
    return numbers.where(units.isin(["", *units[numbers.notna()].mode()[:1]]))


def parse_number(cell: str) -> float:
    """Parse `cell`, or return NaN. Accepts decimal commas, and converts `058Y` or `6M` to years."""
    return _parse_quantity(cell)[0]


def _parse_quantity(cell: str) -> tuple[float, str]:
    text = MINUS_SIGN.sub("-", unicodedata.normalize("NFKC", cell).strip().lower())
    if not (match := NUMBER.fullmatch(text)) or AMBIGUOUS_NUMBER.fullmatch(text):
        return math.nan, ""
    digits, unit = match["digits"], match["unit"].strip()
    if (grouped := GROUPED_NUMBER.fullmatch(digits)) and not re.fullmatch(r"[-+]?\d+\.\d+", digits):
        digits = digits.replace(grouped[2], "")
    try:
        number = float(digits.replace(",", "."))
    except ValueError:
        return math.nan, ""
    if not math.isfinite(number):
        return math.nan, ""
    divisor = UNITS_PER_YEAR.get(unit.removesuffix("s") or unit)
    return (number / divisor, "") if divisor else (number, unit)


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Sort the distinct `names`: numerically if all are numbers, and otherwise as text."""
    import pandas as pd

    ordered = pd.Series(sorted(set(names)), dtype=str)
    numbers = parse_numbers(ordered)
    return (ordered if numbers.isna().any() else ordered[numbers.argsort(kind="stable")]).tolist()


def matches_any(value: str, patterns: Iterable[str]) -> bool:
    """Whether all of `value` matches one of `patterns`, in which `*` and `?` are wildcards."""
    return any(
        fnmatchcase(normalize_text(value), normalize_text(pattern).replace("[", "[[]"))
        for pattern in patterns
    )


def parse_rules(rules: dict | list | str) -> dict[str, list[str]]:
    """Parse "a=x,y;b,c" to {"a": ["x", "y"], "b": [], "c": []}, and a mapping likewise."""
    if isinstance(rules, dict):
        return {str(name): _flatten_patterns(value) for name, value in rules.items()}
    parsed: dict[str, list[str]] = {}
    for rule in rules.split(";") if isinstance(rules, str) else rules:
        # A comma also ends a rule where the next word is followed by "=".
        for clause in re.split(r",(?=[^,=]+=)", str(rule)):
            name, equals, patterns = clause.partition("=")
            if equals:
                parsed.setdefault(name.strip(), []).extend(map(str.strip, patterns.split(",")))
            else:
                parsed |= {key: [] for key in map(str.strip, name.split(",")) if key}
    return parsed


def _flatten_patterns(value: object) -> list[str]:
    if isinstance(value, list | tuple):
        return [pattern for item in value for pattern in _flatten_patterns(item)]
    if isinstance(value, bool):  # YAML reads a bare yes or no as a boolean.
        return ["true", "yes"] if value else ["false", "no"]
    return [] if value is None else [str(value)]


def format_truncated_list(names: Iterable[str], limit: int = 3) -> str:
    """Join the first `limit` of `names`, and append the count of the others."""
    names = list(names)
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def format_value_counts(values: "pd.Series") -> str:
    """Format the most frequent `values` with their counts."""
    return format_truncated_list(
        (f"'{value}' ({count:,})" for value, count in Counter(values.tolist()).most_common()), 12
    )
