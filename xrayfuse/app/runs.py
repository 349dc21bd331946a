"""A snapshot of a finished run on disk, and its row in the results table."""

import json
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from xrayfuse.app.background import TaskResult, capture_errors
from xrayfuse.app.directories import hash_file_versions
from xrayfuse.errors import XrayfuseError
from xrayfuse.model.migrations import read_preprocess_options
from xrayfuse.model.saving import INDEX
from xrayfuse.model.source_runs import SourceRun
from xrayfuse.options import format_one_line
from xrayfuse.preprocess.options import PreprocessOptions
from xrayfuse.report.formatting import shorten_path
from xrayfuse.report.pages import format_model_name
from xrayfuse.report.sections import make_section
from xrayfuse.results.run import Run

COLUMNS = ("Run", "Model", "Data", "Tested", "Measure", "Score", "95% interval", "Finished")
SCORE_COLUMNS = ("Score", "95% interval")
READ_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError)


@dataclass(frozen=True)
class SavedRun:
    """Equality includes the file versions, so an instance can be used as a cache key."""

    directory: Path
    version: str

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        files = [directory / name for name in ("metrics.json", "report.html", "config.yaml")]
        return cls(directory, hash_file_versions([*files, *sorted(directory.glob("model/*"))]))

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def absolute_path(self) -> str:
        """The CLI cannot mistake this for a flag."""
        return str(self.directory.absolute())


class Cell(NamedTuple):
    """Cells are sorted by `sort_key`, then by `text`."""

    sort_key: float
    text: str


def build_sorted_rows(runs: list[SavedRun], column: str, descending: bool) -> list[dict[str, Cell]]:
    """Return a row for each of `runs`, including damaged ones, sorted by `column`."""
    rows = list(map(_build_row, runs))
    rows.sort(key=lambda row: (row[column].sort_key, row[column].text.lower()), reverse=descending)
    if column in SCORE_COLUMNS:  # Only scores of one measure can be ranked together.
        rows.sort(key=lambda row: row["Measure"].text)
    return sorted(rows, key=lambda row: not row[column].text)


@lru_cache(maxsize=1024)
def _build_row(run: SavedRun) -> dict[str, Cell]:
    try:
        cells = _read_cells(run)
    except XrayfuseError:
        cells = dict.fromkeys(COLUMNS, "") | {"Run": run.name, "Model": "Damaged"}
    return {key: cell if isinstance(cell, Cell) else Cell(0, cell) for key, cell in cells.items()}


def _read_cells(run: SavedRun) -> dict[str, Any]:
    try:
        metrics = Run(run.directory).metrics
        section = make_section(metrics)
        main_score = section.format_score(metrics, section.main_score)
        model, data = _describe_model_and_data(run.directory, metrics)
        finish_time = (run.directory / "metrics.json").stat().st_mtime
        value = main_score.score["value"]
        unit = "%" if main_score.decimals is None else ""
        measure, sign, bound = section.get_title(section.main_score), 1, main_score.score.get("low")
        if target := metrics.get("target"):  # An error, in the target's unit: lower is better.
            measure, sign, bound = f"{measure} ({target})", -1, main_score.score.get("high")
        return {
            "Run": run.name,
            "Model": model,
            "Data": data,
            "Tested": Cell(metrics["n"], f"{metrics['n']:,}"),
            "Measure": measure,
            "Score": "" if value is None else Cell(sign * value, main_score.value + unit),
            "95% interval": Cell(sign * (bound or 0), main_score.interval.strip("()")),
            "Finished": Cell(finish_time, f"{datetime.fromtimestamp(finish_time):%Y-%m-%d %H:%M}"),
        }
    except READ_ERRORS as error:
        raise XrayfuseError(
            f"the results in {run.directory} are damaged: {format_one_line(error)}"
        ) from None


@lru_cache(maxsize=1024)
def read_network_preprocessing(run: SavedRun) -> TaskResult[PreprocessOptions]:
    """Return the preprocessing of the run's trained network, or an error if it has none."""
    return capture_errors(lambda: read_preprocess_options(SourceRun.open(str(run.directory)).index))


def read_report(run: SavedRun) -> str:
    """Return the report's HTML. Raise if the run's metrics are damaged."""
    _read_cells(run)
    return (run.directory / "report.html").read_text("utf-8")


def _describe_block(block: dict[str, Any]) -> str:
    prefix = "reused " if "source_model" in block["part"] else ""
    prefix = "trained " if block["kind"] == "network" else prefix
    return prefix + format_model_name([block["part"]["name"]])


def _describe_model_and_data(directory: Path, metrics: dict[str, Any]) -> tuple[str, str]:
    source_names = ", ".join(item["name"] for item in metrics.get("data", {}).get("sources", []))
    blocks = json.loads((directory / "model" / INDEX).read_bytes())["blocks"]
    counts = Counter(map(_describe_block, blocks)).items()  # An ensemble repeats its network.
    block_names = " + ".join(f"{count} × {name}".removeprefix("1 × ") for name, count in counts)
    if "before" in metrics:
        return f"{block_names}, calibrated", source_names
    recipe = yaml.safe_load((directory / "config.yaml").read_bytes())
    inputs = " + ".join([block_names, *recipe.get("covariates", [])])
    model = f"{inputs} → {recipe['head']['name']}"
    return model, shorten_path(recipe["source"]) if recipe["source"] else source_names
