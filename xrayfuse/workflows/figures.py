"""Figures and tables for a paper, from finished results."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from xrayfuse.data.sources import StrPath
from xrayfuse.errors import XrayfuseError
from xrayfuse.report.charts import AnyChart, build_flow_diagram, build_learning_charts
from xrayfuse.report.ranking import build_leaderboard_table, build_model_charts, build_paired_table
from xrayfuse.report.sections import make_section
from xrayfuse.report.table_files import to_dataframe, to_latex
from xrayfuse.report.tables import Table
from xrayfuse.results.detection import FIGURES_INDEX, get_candidate_directory
from xrayfuse.results.leaderboard import correct_p_values
from xrayfuse.results.output import require_replaceable_figures
from xrayfuse.results.run import Run
from xrayfuse.results.writing import read_csv, write_csv, write_json
from xrayfuse.workflows.arguments import prepare_arguments
from xrayfuse.workflows.compare_runs import align_predictions, compute_paired_scores, open_runs

FORMATS = ("pdf", "svg", "png")
MAX_MODELS = 7  # The number of series colours.

type Contents = tuple[list[AnyChart], list[Table]]


@prepare_arguments
def figures(
    runs: StrPath | Sequence[StrPath], out: StrPath | None = None, *, overwrite: bool = False
) -> list[Path]:
    """Write each figure as PDF, SVG and PNG, 89 mm wide, and each table as CSV and LaTeX.

    Args:
        runs: A run, evaluation or comparison, or its path. Several runs on the same images get
            shared curves and a table of paired tests.
        out: The directory that gets `figures/` and `tables/`. By default, the one run's own.
        overwrite: Replace the figures and tables that were written there before.

    Returns:
        The files.

    Examples:
        >>> import xrayfuse
        >>> "roc.pdf" in [file.name for file in xrayfuse.figures("runs/first", "paper")]
        True
    """
    directories = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    if len(directories) != 1 and not (directories and out):
        raise XrayfuseError(
            f"figures needs one run, or several runs and --out; got {len(directories)} runs"
        )
    runs_by_name = open_runs(directories)
    if len(runs_by_name) == 1:
        contents = _build_run_contents(*runs_by_name.values())
    else:
        contents = _build_paired_contents(runs_by_name)
    return _write_contents(*contents, Path(out or directories[0]), overwrite)


def _build_run_contents(run: Run) -> Contents:
    metrics = run.current_metrics
    section = make_section(metrics)
    charts, tables = _build_leaderboard_contents(run) if "best" in metrics else ([], [])
    charts += [
        *section.build_charts(run.to_predictions()),
        *section.build_target_charts(run.to_predictions()),
        *section.build_size_charts(),
        *section.build_forest_plots(),
        *build_learning_charts(metrics.get("fits", [])),
        *build_flow_diagram(metrics),
    ]
    return charts, [*tables, *section.build_all_tables()]


def _build_leaderboard_contents(comparison: Run) -> Contents:
    """Return the shared charts of the leading models, and the leaderboard."""
    file = Path(comparison, "leaderboard.csv")
    leaderboard = read_csv(file, dtype={"model": str}, na_values="")
    leaderboard = leaderboard.astype({"error": object}).fillna({"error": ""})
    names = leaderboard["model"][leaderboard["error"] == ""].head(MAX_MODELS)
    models = {name: Run(Path(comparison, get_candidate_directory(name))) for name in names}
    if "p_holm" not in leaderboard:  # Formats 1 and 2 recorded only uncorrected p-values.
        leaderboard["p_holm"] = correct_p_values(leaderboard)
    table = build_leaderboard_table(make_section(comparison.metrics), leaderboard)
    return _build_paired_contents(models)[0], [table]


def _build_paired_contents(runs: dict[str, Run]) -> Contents:
    task, predictions = align_predictions(runs)
    section = make_section(next(iter(runs.values())).current_metrics)
    table = build_paired_table(section, compute_paired_scores(runs, task, predictions))
    return build_model_charts(task, predictions, table), [table]


def _write_contents(
    charts: list[AnyChart], tables: list[Table], out: Path, overwrite: bool
) -> list[Path]:
    """Render all files to a staging directory, then replace only those listed in the index."""
    from xrayfuse.report.plotting import save_chart

    writers: dict[str, Callable[[Path], object]] = {}
    for name, chart in zip(_build_file_names(chart.title for chart in charts), charts, strict=True):
        writers |= {f"figures/{name}.{suffix}": partial(save_chart, chart) for suffix in FORMATS}
    for name, table in zip(_build_file_names(table.name for table in tables), tables, strict=True):
        writers[f"tables/{name}.csv"] = partial(write_csv, to_dataframe(table))
        writers[f"tables/{name}.tex"] = partial(_write_latex, table)

    files = [out / name for name in writers]
    previous_files = require_replaceable_figures(out, files, overwrite)
    out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".unfinished-", dir=out) as staging_directory:
        for name, write in writers.items():
            write(Path(staging_directory, Path(name).name))
        for file in previous_files:
            file.unlink()
        write_json(list(writers), out / FIGURES_INDEX)
        for file in files:
            file.parent.mkdir(exist_ok=True)
            Path(staging_directory, file.name).replace(file)
    return files


def _write_latex(table: Table, file: Path) -> None:
    file.write_text(to_latex(table), encoding="utf-8")


def _build_file_names(titles: Iterable[str]) -> list[str]:
    names: list[str] = []
    for title in titles:
        name = re.sub(r"[\W_]+", "-", title.lower()).strip("-")[:60]
        names.append(f"{name}-{len(names) + 1}" if name in names else name)
    return names
