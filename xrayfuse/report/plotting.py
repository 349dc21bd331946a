"""Render charts with Matplotlib at the width of one journal column."""

import math
import re
import textwrap
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from html import escape
from io import BytesIO, StringIO
from itertools import cycle
from pathlib import Path
from threading import Lock
from typing import Any
from warnings import catch_warnings, filterwarnings

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from xrayfuse.explanation.fonts import find_font
from xrayfuse.report.charts import AnyChart, Chart, ConfusionMatrix, FlowDiagram, ForestPlot

WIDTH = 3.5  # 89 mm. All lengths in this module are in inches.
LINE_HEIGHT = 0.135
PADDING = 0.055
DPI = 600
# style.css defines a variable for each name, with values for the light and dark themes.
COLOURS = {
    **{"ink": "#1c2128", "soft": "#5d6672", "rule": "#dfe3e8"},
    **{"colour-0": "#1f63a8", "colour-1": "#d9730d", "colour-2": "#14926b", "colour-3": "#b8478f"},
    **{"colour-4": "#4aa8dd", "colour-5": "#a08a00", "colour-6": "#59616b"},
}
TEXT_COLOUR, MUTED_COLOUR, GRID_COLOUR, *SERIES_COLOURS = COLOURS.values()
DASHES = ("-", "--", ":")
OUTLINE_STYLE: dict[str, Any] = {"color": MUTED_COLOUR, "linewidth": 0.7}
REFERENCE_STYLE: dict[str, Any] = OUTLINE_STYLE | {"linestyle": (0, (3, 3))}
ARROW_STYLE = OUTLINE_STYLE | {"arrowstyle": "-|>", "shrinkA": 0, "shrinkB": 0}
BOX_STYLE = {"facecolor": "none", "edgecolor": MUTED_COLOUR, "linewidth": 0.7, "pad": 72 * PADDING}
STYLE = {
    "font.size": 8,
    "legend.fontsize": 7,
    "text.parse_math": False,  # Dollar signs in labels are literal.
    "pdf.fonttype": 42,  # Journals refuse Type 3 fonts.
    "svg.fonttype": "none",
    "svg.hashsalt": "xrayfuse",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": GRID_COLOUR,
    "lines.linewidth": 1.2,
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), TEXT_COLOUR
    ),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), MUTED_COLOUR),
}
_style_lock = Lock()  # rcParams is global to the process.


def render_svg(chart: AnyChart) -> str:
    """Return an inline SVG element. The browser renders its text, so no local font is needed."""
    buffer = StringIO()
    with _open_figure(chart) as figure, catch_warnings():
        filterwarnings("ignore", "Glyph")
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(buffer, format="svg", transparent=True, metadata=metadata)
        height = 72 * figure.get_figheight()
    svg_body = buffer.getvalue().partition("<svg")[2].partition(">")[2]
    svg_body = re.sub(r"<[^>]*", lambda tag: _apply_css_variables(tag[0]), svg_body)
    view_box = f"0 0 {72 * WIDTH:g} {height:g}"
    return f'<svg viewBox="{view_box}" role="img" aria-label="{escape(chart.title)}">{svg_body}'


def render_png_uri(chart: AnyChart) -> str:
    """Return a PNG data URI for a notebook, at a high-density screen's resolution."""
    buffer = BytesIO()
    save_chart(chart, buffer, dpi=180)
    return f"data:image/png;base64,{b64encode(buffer.getvalue()).decode()}"


def save_chart(chart: AnyChart, file: Path | BytesIO, dpi: int = DPI) -> None:
    """Save in the format of the suffix of `file`, or as PNG if `file` is a buffer."""
    with _open_figure(chart, _find_fonts(repr(chart))) as figure:
        figure.savefig(file, dpi=dpi)


@contextmanager
def _open_figure(chart: AnyChart, fonts: list[str] | None = None) -> Iterator[Figure]:
    with _style_lock, style.context(["default", STYLE, {"font.family": fonts} if fonts else {}]):
        match chart:
            case Chart():
                axes = _draw_chart(chart)
            case ConfusionMatrix():
                axes = _draw_confusion_matrix(chart)
            case ForestPlot():
                axes = _draw_forest_plot(chart)
            case FlowDiagram():
                axes = _draw_flow_diagram(chart)
        assert isinstance(axes.figure, Figure)
        yield axes.figure


def _create_axes(height: float, left: float, bottom: float, right: float = 0.15) -> Axes:
    """Create axes with fixed margins. Automatic layout would draw each chart three times."""
    figure_height = bottom + height + 0.08
    box = (left / WIDTH, bottom / figure_height, 1 - (left + right) / WIDTH, height / figure_height)
    return Figure((WIDTH, figure_height)).add_axes(box)


def _draw_chart(chart: Chart) -> Axes:
    names = list(dict.fromkeys(line.name for line in chart.lines))
    legend_columns = 2 if max(map(len, names), default=0) <= 25 else 1
    labels = [textwrap.fill(name, 55) for name in names]
    legend_rows = math.ceil(sum(label.count("\n") + 1 for label in labels) / legend_columns)
    bottom = 0.45 + legend_rows * LINE_HEIGHT + (0.1 if names else 0)
    is_square = chart.has_diagonal or chart.x.ticks == chart.y.ticks
    axes = _create_axes(2.8 if is_square else 2.2, 0.55, bottom)
    for axis, scale in ((axes.xaxis, chart.x), (axes.yaxis, chart.y)):
        axis.set_ticks(scale.ticks, [f"{tick:g}" for tick in scale.ticks])
        axis.set_label_text(scale.title)
    axes.set(xlim=chart.x.limits, ylim=chart.y.limits, axisbelow=True)
    axes.grid(linewidth=0.5)
    if chart.has_diagonal:
        axes.plot(chart.x.limits, chart.x.limits, **REFERENCE_STYLE)
    for level in chart.reference_levels:
        axes.axhline(level, **REFERENCE_STYLE)
    if chart.scatter_points:
        x, y = np.transpose(chart.scatter_points)
        axes.plot(x, y, "o", color=SERIES_COLOURS[0], ms=2.5, mew=0, alpha=0.35)
    handles, reference_dashes = {}, cycle(DASHES[1:])
    for index, line in enumerate(chart.lines):
        if line.series is None:
            colour, dash = MUTED_COLOUR, next(reference_dashes)
        else:
            dash_index, colour_index = divmod(line.series, len(SERIES_COLOURS))
            colour, dash = SERIES_COLOURS[colour_index], DASHES[dash_index % len(DASHES)]
        points = np.reshape(line.points, (-1, 2)).T
        (handles[line.name],) = axes.plot(
            *points, color=colour, linestyle=dash, gid=f"line-{index}", clip_on=chart.is_clipped
        )
        if len(line.points) == 1:  # Such as a first epoch. A line needs two points to be visible.
            handles[line.name].set_marker("o")
    if chart.dots:
        x, y, low, high = np.transpose(chart.dots)
        axes.vlines(x, low, high, color=TEXT_COLOUR, linewidth=0.7)
        axes.plot(x, y, "o", color=TEXT_COLOUR, markersize=3, clip_on=False)
    if names:
        options = {"frameon": False, "labelspacing": 0.3, "columnspacing": 1, "handlelength": 1.6}
        axes.figure.legend(
            handles.values(), labels, loc="lower center", ncols=legend_columns, **options
        )
    return axes


def _draw_confusion_matrix(chart: ConfusionMatrix) -> Axes:
    counts = np.array(chart.counts)
    row_fractions = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    max_characters = 39 // len(counts)  # Per line of a column label.
    wrapped = [
        textwrap.wrap(name, max_characters or 1, break_long_words=False) for name in chart.names
    ]
    is_numbered = any(len(lines) > 3 or max(map(len, lines)) > max_characters for lines in wrapped)
    numbers = [str(index + 1) for index in range(len(counts))]
    max_lines = 2 if len(counts) <= 7 else 1
    names = [_wrap_and_truncate(name, 18, max_lines) for name in chart.names]
    axes = _create_axes(2.0, 1.4, 0.45 if is_numbered else 0.7, right=0.1)
    cell_colours = np.broadcast_to(to_rgb(SERIES_COLOURS[0]), (*row_fractions.shape, 3))
    axes.pcolormesh(np.dstack([cell_colours, 0.04 + 0.56 * row_fractions]))
    size = min(8, 52 / len(counts))
    for (row, column), count in np.ndenumerate(counts):
        if count or len(counts) <= 7:
            axes.text(column + 0.5, row + 0.5, f"{count:,}", ha="center", va="center", size=size)
    centres = np.arange(len(counts)) + 0.5
    if is_numbered:
        axes.set_xticks(centres, numbers, size=size)
        axes.set_yticks(centres, list(map("{} ({})".format, names, numbers)), size=min(size, 7))
    else:
        axes.set_xticks(centres, list(map("\n".join, wrapped)), size=7)
        axes.set_yticks(centres, names, size=7)
    axes.set(xlabel="Prediction", ylabel="Label", ylim=(len(counts), 0), frame_on=False)
    axes.tick_params(length=0)
    return axes


def _draw_forest_plot(chart: ForestPlot) -> Axes:
    names = [_wrap_and_truncate(name, 20, max_lines=3) for name in chart.rows]
    row_height = 0.07 + 0.11 * max(name.count("\n") + 1 for name in names)
    left = 0.15 + 0.058 * max(len(line) for name in names for line in name.splitlines())
    right = 0.15 + 0.056 * max(len(str(score)) for score in chart.rows.values())
    axes, rows = _create_axes(row_height * len(names), left, 0.42, right), np.arange(len(names))
    value, low, high = np.transpose([score.scaled_values for score in chart.rows.values()])
    if chart.reference is not None:
        axes.axvline(chart.reference, **REFERENCE_STYLE)
    axes.hlines(rows, low, high, color=SERIES_COLOURS[0])
    axes.plot(value, rows, "s", color=SERIES_COLOURS[0], markersize=3.5, clip_on=False)
    for row, score in enumerate(chart.rows.values()):
        axes.text(1.05, row, str(score), transform=axes.get_yaxis_transform(), va="center", size=7)
    axes.set_yticks(rows, names, size=7)
    axes.set(xlabel=chart.axis_label, ylim=(len(rows) - 0.5, -0.5), axisbelow=True)
    axes.locator_params("x", nbins=4)
    axes.grid(axis="x", linewidth=0.5)
    axes.tick_params("y", length=0)
    axes.spines["left"].set_visible(False)
    return axes


def _draw_flow_diagram(chart: FlowDiagram) -> Axes:
    """Draw from top to bottom. The exclusions branch off between the first two boxes."""
    reasons = "\n".join(textwrap.fill(line, 36, subsequent_indent="  ") for line in chart.excluded)
    branch_height = LINE_HEIGHT * (reasons.count("\n") + 1) + 0.35 if reasons else 0.25
    height = branch_height + 1.4
    axes = _create_axes(height, 0, 0.02, right=0)
    axes.set(xlim=(0, WIDTH), ylim=(height, 0))
    axes.set_axis_off()

    def draw_box(x: float, y: float, text: str, ha: str = "center", va: str = "top") -> None:
        axes.text(x, y, text, ha=ha, va=va, size=7, linespacing=1.3, bbox=BOX_STYLE)

    def draw_arrow(*vertices: tuple[float, float]) -> None:
        axes.plot(*np.transpose(vertices[:-1]), **OUTLINE_STYLE)
        axes.annotate("", vertices[-1], vertices[-2], arrowprops=ARROW_STYLE)

    centre_x = 0.9 if reasons else WIDTH / 2
    found_y, used_y, parts_y = 0.1, branch_height + 0.4, branch_height + 1.05
    box_height = 0.115 + PADDING
    draw_box(centre_x, found_y, chart.found)
    draw_arrow((centre_x, found_y + box_height), (centre_x, used_y - PADDING))
    if reasons:
        branch_y = (found_y + box_height + used_y - PADDING) / 2
        draw_box(centre_x + 0.35, branch_y, reasons, "left", "center")
        draw_arrow((centre_x, branch_y), (centre_x + 0.35 - PADDING, branch_y))
    draw_box(centre_x, used_y, chart.used)
    for index, text in enumerate(chart.parts):
        x, fork_y = WIDTH * (index + 0.5) / len(chart.parts), parts_y - 0.28
        draw_box(x, parts_y, text)
        draw_arrow(
            (centre_x, used_y + box_height), (centre_x, fork_y), (x, fork_y), (x, parts_y - PADDING)
        )
    return axes


def _wrap_and_truncate(text: str, width: int, max_lines: int) -> str:
    wrapped = textwrap.wrap(text, width)
    if len(wrapped) > max_lines:
        wrapped[max_lines - 1 :] = [" ".join(wrapped[max_lines - 1 :])[: width - 1] + "…"]
    return "\n".join(wrapped)


def _apply_css_variables(tag: str) -> str:
    tag = re.sub(r"font-family:[^;\"]*;?", "", tag)
    for name, colour in COLOURS.items():
        tag = tag.replace(colour, f"var(--{name}, {colour})")
    return tag


def _find_fonts(text: str) -> list[str]:
    fonts = filter(None, map(find_font, sorted(set(text))))
    return list(dict.fromkeys(font.name for font in fonts))
