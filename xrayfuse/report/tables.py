"""Score tables, shared by the terminal and the report."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from xrayfuse.report.formatting import UNDEFINED


class FormattedScore(NamedTuple):
    """A score with its confidence interval. If `decimals` is None, it is shown in percent."""

    score: Mapping[str, Any]
    decimals: int | None = None

    def format_number(self, value: float) -> str:
        return f"{100 * value:z.1f}" if self.decimals is None else f"{value:z.{self.decimals}f}"

    @property
    def value(self) -> str:
        return UNDEFINED if self.score["value"] is None else self.format_number(self.score["value"])

    @property
    def interval(self) -> str:
        if self.score.get("low") is None:
            return ""
        low, high = self.format_number(self.score["low"]), self.format_number(self.score["high"])
        return f"({low} to {high})" if low.startswith("-") else f"({low}–{high})"

    @property
    def scaled_values(self) -> list[float]:
        """The value and the interval bounds in the displayed unit, with NaN where undefined."""
        numbers = (self.score.get(key) for key in ("value", "low", "high"))
        factor = 100 if self.decimals is None else 1
        return [math.nan if number is None else factor * number for number in numbers]

    def __str__(self) -> str:
        return f"{self.value} {self.interval}".strip()

    def format_inline(self) -> str:
        """Return the score with its unit, such as `96.7% (88.5–99.1)`."""
        unit = "%" if self.decimals is None and self.score["value"] is not None else ""
        return f"{self.value}{unit} {self.interval}".strip()


type Row = list[str | FormattedScore]


@dataclass
class Table:
    """A table whose rows each start with a name.

    Attributes:
        plotted_column: Index of the column whose intervals the report plots against `chance`.
        terminal_column_count: Number of leading columns in the terminal. None shows all.
    """

    title: str
    headers: list[str]
    rows: list[Row]
    note: str = ""
    plotted_column: int | None = None
    chance: float | None = None
    terminal_column_count: int | None = None

    @property
    def name(self) -> str:
        return self.title or self.headers[0].partition(" (")[0]
