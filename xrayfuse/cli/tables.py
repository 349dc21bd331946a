"""Print results in the terminal."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table

from xrayfuse.console import is_rank_zero
from xrayfuse.report.formatting import UNDEFINED, format_count

if TYPE_CHECKING:
    import pandas as pd

    from xrayfuse.report import tables
    from xrayfuse.report.sections.base import Section
    from xrayfuse.results.run import Run

MAX_ROWS_SHOWN = 20


def print_output(*renderables: Any) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # Avoid wrapping in log files.
    is_text = isinstance(renderables[0], str)
    console.print(*renderables, soft_wrap=is_text and not console.is_terminal)


def show_table(
    headers: Sequence[str], rows: Iterable[Sequence[Any]], is_numeric: bool = True
) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column, header in enumerate(headers):
        justify: JustifyMethod = "right" if column and is_numeric else "left"
        table.add_column(header, justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    print_output(table)


def show_scores(run: "Run", leaderboard: "pd.DataFrame | None" = None) -> None:
    """Print the alerts, the score tables or else `leaderboard`, the controls and the verdict."""
    from xrayfuse.report.sections import make_section
    from xrayfuse.report.statements import describe_file_counts, describe_prediction_rows

    if not is_rank_zero():
        return
    section = make_section(metrics := run.metrics)
    for alert in section.list_alerts():
        print_output(alert)
    if leaderboard is None:
        show_score_tables(section.build_tables())
    else:
        _show_leaderboard(section, leaderboard)
    if controls := metrics.get("controls"):
        show_score_tables(section.build_control_tables(controls))
    summary = [describe_file_counts(metrics), section.format_headline()]
    if "external" in metrics:
        summary.insert(0, describe_prediction_rows(metrics))
    for sentence in filter(None, [*summary, section.format_verdict(), *section.describe_caveats()]):
        print_output(sentence)
    show_output_location(Path(run))


def show_score_tables(score_tables: "Iterable[tables.Table]") -> None:
    for table in score_tables:
        columns = slice(table.terminal_column_count)
        if headers := table.headers[columns]:
            show_table(headers, (row[columns] for row in table.rows))


def _show_leaderboard(section: "Section", leaderboard: "pd.DataFrame") -> None:
    from xrayfuse.report.ranking import build_leaderboard_table

    table, is_failed = build_leaderboard_table(section, leaderboard), leaderboard["error"] != ""
    columns, rows = slice(table.terminal_column_count), []
    for cells, row in zip(table.rows, leaderboard[~is_failed].itertuples(), strict=True):
        costs = (f"{cost:,.1f}" for cost in (row.fit_seconds, row.prediction_ms, row.model_mb))
        rows.append([*cells[columns], f"{row.features:,}", *costs])
    show_table([*table.headers[columns], "Features", "Fit, s", "Predict, ms", "MB"], rows)
    for row in leaderboard[is_failed].itertuples():
        print_output(f"{row.model} failed: {row.error}")


def show_predictions(predictions: "pd.DataFrame", run: str, out: str | None) -> None:
    first_rows = predictions.head(MAX_ROWS_SHOWN) if out else predictions
    rows = zip(first_rows["path"], _format_captions(first_rows, run), strict=True)
    show_table(["Image", "Prediction"], rows, is_numeric=False)
    if out:
        print_output(f"Wrote {format_count(len(predictions), 'row')} to {out}.")


def show_parts(parts: Mapping[str, Mapping[str, str]], kind: str | None) -> None:
    for title in [kind] if kind else parts:
        rows = dict(parts[title])
        if title in ("features", "networks"):
            rows["resnet18, …"] = "Any timm name, alexnet, or a name after hf-hub:, hf: or xrv:"
        if title == "recipes" and not kind:
            papers = Counter(name.partition("/")[0] for name in rows if "/" in name)
            rows = {name: rows[name] for name in rows if "/" not in name}
            rows |= {
                f"{name}/…": f"{count} recipes; see `list recipes`"
                for name, count in papers.items()
            }
        show_table([title.capitalize(), ""], rows.items(), is_numeric=False)


def show_explanations(table: "pd.DataFrame", run: str, out: str) -> None:
    explained = table[table["error"] == ""] if "error" in table else table
    if len(first_rows := explained.head(MAX_ROWS_SHOWN)):
        percentages = first_rows[["evidence_in_lungs", "area_in_lungs"]].map("{:.1%}".format)
        shares = percentages.replace("nan%", UNDEFINED).to_numpy().T
        captions = _format_captions(first_rows, run)
        rows = zip(first_rows["path"], captions, first_rows["explained"], *shares, strict=True)
        headers = ["Image", "Prediction", "Explained", "Evidence in lungs", "Area in lungs"]
        show_table(headers, rows, is_numeric=False)
    print_output(f"Wrote {len(explained):,} of {len(table):,} explanations to {out}.")


def _format_captions(predictions: "pd.DataFrame", run: str) -> list[str]:
    from xrayfuse.model.diagnostics import format_captions
    from xrayfuse.model.saving import load_task_and_thresholds

    return format_captions(predictions, *load_task_and_thresholds(run))


def show_output_location(output_directory: Path) -> None:
    print_output(f"Results are in {output_directory}; open {output_directory / 'report.html'}.")
