"""Chart data, independent of Matplotlib. `plotting.py` renders it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import Any, Self

import numpy as np

from xrayfuse.evaluation.curves import ClassCurves, compute_calibration_curve, compute_net_benefit
from xrayfuse.report.formatting import format_count
from xrayfuse.report.tables import FormattedScore
from xrayfuse.tasks.base import Predictions

MAX_TICK_INTERVALS = 5
DECISION_THRESHOLDS = np.arange(100) / 100

type BinaryScores = tuple[np.ndarray, np.ndarray]  # Whether each image is a case, and its score.


@dataclass
class Axis:
    title: str
    ticks: Sequence[float] = (0, 25, 50, 75, 100)

    @classmethod
    def from_range(cls, title: str, low: float, high: float, min_step: float = 1e-6) -> Self:
        """Return an axis with round ticks, at least `min_step` apart, that spans [low, high]."""
        raw_step = max((high - low) / MAX_TICK_INTERVALS, min_step)
        power = 10 ** math.floor(math.log10(raw_step))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= raw_step)
        first_index = math.floor(low / step)
        last_index = max(math.ceil(high / step), first_index + 1)
        return cls(title, [step * index for index in range(first_index, last_index + 1)])

    @property
    def limits(self) -> tuple[float, float]:
        return self.ticks[0], self.ticks[-1]


@dataclass
class Line:
    """A polyline. Lines with the same `series` index share a colour and dash pattern.

    A line without a `series` is a reference, and is drawn in grey.
    """

    name: str
    series: int | None
    points: list[Any]


class Drawable:
    """Base class of charts, which imports Matplotlib only on rendering."""

    def to_svg(self) -> str:
        return resolve_name("xrayfuse.report.plotting:render_svg")(self)

    def to_png_uri(self) -> str:
        return resolve_name("xrayfuse.report.plotting:render_png_uri")(self)


@dataclass
class Chart(Drawable):
    """A line or scatter chart.

    Attributes:
        dots: Markers as (x, y, low, high), with an error bar from low to high.
        scatter_points: Translucent (x, y) points.
        reference_levels: The y values of horizontal dashed lines.
        is_clipped: The lines may leave the axes, and are cut off there.
    """

    title: str
    x: Axis
    y: Axis
    lines: list[Line] = field(default_factory=list)
    dots: list[tuple[float, float, float, float]] = field(default_factory=list)
    has_diagonal: bool = False
    scatter_points: list[list[float]] = field(default_factory=list)
    reference_levels: list[float] = field(default_factory=list)
    is_clipped: bool = False


@dataclass
class ConfusionMatrix(Drawable):
    """Counts of images by label (rows) and prediction (columns)."""

    title: str
    names: list[str]
    counts: list[list[int]]


@dataclass
class ForestPlot(Drawable):
    """One score with its confidence interval per row, and a vertical line at `reference`."""

    title: str
    axis_title: str
    rows: dict[str, FormattedScore]
    reference: float | None = None

    @property
    def axis_label(self) -> str:
        return _add_unit(self.axis_title, self.rows)


@dataclass
class FlowDiagram(Drawable):
    """The box texts of a flow diagram. `parts` has one text per split."""

    found: str
    excluded: list[str]
    used: str
    parts: list[str]
    title: str = "Flow"


type AnyChart = Chart | ConfusionMatrix | ForestPlot | FlowDiagram


def split_targets(
    predictions: Predictions, names: Sequence[str], for_ranking: bool = False
) -> dict[str, BinaryScores]:
    """Return the labelled images of each target that has both cases and controls."""
    outputs = predictions.get_rankings() if for_ranking else predictions.outputs
    columns = zip(names, predictions.targets.T, outputs.T, strict=True)
    return {
        name: (targets[~np.isnan(targets)] == 1, scores[~np.isnan(targets)])
        for name, targets, scores in columns
        if (targets == 1).any() and (targets == 0).any()
    }


def build_ranking_charts(curves: Mapping[str, ClassCurves], suffix: str = "") -> list[Chart]:
    """Return the ROC and precision–recall charts, with one line per entry of `curves`."""
    axes = Axis("1 − specificity, %"), Axis("Sensitivity, %")
    roc = Chart(f"ROC{suffix}", *axes, has_diagonal=True)
    precision = Chart(f"Precision–recall{suffix}", Axis("Recall, %"), Axis("Precision, %"))
    for series, (name, class_curves) in enumerate(curves.items()):
        for chart, points in zip((roc, precision), class_curves, strict=True):
            chart.lines.append(Line(name, series, (100 * points).tolist()))
    return [roc, precision] if curves else []


def build_decision_chart(title: str, models: Mapping[str, BinaryScores]) -> Chart:
    """Plot the net benefit of `models`, which share their images, beside the default strategies."""
    is_case, _ = next(iter(models.values()))
    benefits = {name: _compute_benefit(*scores) for name, scores in models.items()}
    chart = _build_benefit_chart(title, "Net benefit per 100 images", benefits)
    treat_all = _compute_benefit(is_case, np.ones(len(is_case)))
    for name, values in {"Treat all": treat_all, "Treat none": 0 * treat_all}.items():
        chart.lines.append(Line(name, None, np.c_[100 * DECISION_THRESHOLDS, values].tolist()))
    return chart


def build_decision_summary(targets: Mapping[str, BinaryScores]) -> list[Chart]:
    """Return one chart. Several targets show their gain over the better default strategy."""
    if len(targets) < 2:
        return [build_decision_chart("Decision curve", targets)] if targets else []
    gains = {
        name: _compute_benefit(is_case, scores)
        - _compute_benefit(is_case, np.ones(len(is_case))).clip(min=0)
        for name, (is_case, scores) in targets.items()
    }
    chart = _build_benefit_chart("Decision curve", "Net benefit gained per 100 images", gains)
    return [replace(chart, reference_levels=[0])]


def _compute_benefit(is_case: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return 100 * compute_net_benefit(is_case, probabilities, DECISION_THRESHOLDS)


def _build_benefit_chart(title: str, y_title: str, benefits: Mapping[str, np.ndarray]) -> Chart:
    lines = [
        Line(name, series, np.c_[100 * DECISION_THRESHOLDS, values].tolist())
        for series, (name, values) in enumerate(benefits.items())
    ]
    highest = max(0.1, *map(np.max, benefits.values()))
    y = Axis.from_range(y_title, -highest / 20, highest)
    return Chart(title, Axis("Threshold probability, %"), y, lines, is_clipped=True)


def build_calibration_chart(
    y_title: str,
    probabilities: np.ndarray,
    is_positive: np.ndarray,
    groups: np.ndarray,
    is_skewed: bool = False,
) -> Chart:
    bins = compute_calibration_curve(probabilities, is_positive, groups, is_skewed)
    dots = 100 * np.array([(x, rate["value"], rate["low"], rate["high"]) for x, rate in bins])
    x, y = Axis("Stated probability, %"), Axis(y_title)
    return Chart("Calibration", x, y, dots=dots.tolist(), has_diagonal=True)


def build_size_chart(score_title: str, scores: Mapping[int, FormattedScore]) -> list[Chart]:
    """Return the learning curve of `scores` by training-set size, unless they are undefined."""
    dots = np.array([[size, *score.scaled_values] for size, score in scores.items()])
    if not len(dots := dots[~np.isnan(dots).any(axis=1)]):
        return []
    x = Axis.from_range("Training images", 0, max(scores), min_step=1)
    y = Axis.from_range(_add_unit(score_title, scores), dots[:, 2].min(), dots[:, 3].max())
    line = Line("On the same test images", 0, dots[:, :2].tolist())
    return [Chart("Learning curve", x, y, [line], list(zip(*dots.T, strict=True)))]


def _add_unit(title: str, scores: Mapping[Any, FormattedScore]) -> str:
    return f"{title}, %" if next(iter(scores.values())).decimals is None else title


def build_learning_charts(fits: Sequence[Mapping[str, Any]]) -> list[Chart]:
    """Return loss and scores by epoch for each fold, with a marker at the best epoch."""
    networks = [fit["network"] for fit in fits if fit["network"]]
    charts = [
        _build_learning_chart(networks, "loss", "Loss", 1),
        _build_learning_chart(networks, "balanced_accuracy", "Balanced accuracy, %", 100),
        _build_learning_chart(networks, "auroc", "AUROC, %", 100),
        _build_learning_chart(networks, "mae", "Mean absolute error", 1),
    ]
    return [chart for chart in charts if chart]


def _build_learning_chart(
    networks: Sequence[Mapping[str, Any]], metric: str, title: str, factor: float
) -> Chart | None:
    lines, dots = [], []
    for network in networks:
        for series, (stage, name) in enumerate([("train", "Training"), ("val", "Validation")]):
            values = [epoch.get(f"{stage}_{metric}", math.nan) for epoch in network["history"]]
            points = [(x, factor * y) for x, y in enumerate(values, 1) if math.isfinite(y)]
            lines.append(Line(name, series, points))
        dots += [(x, y, y, y) for x, y in lines[-1].points if x == network["best_epoch"]]
    if not (points := [point for line in lines for point in line.points]):
        return None
    epochs, y_values = zip(*points, strict=True)
    x = Axis.from_range("Epoch", 0, max(epochs), min_step=1)
    y = Axis.from_range(title, min(y_values), max(y_values), min_step=factor / 1000)
    return Chart(title.removesuffix(", %"), x, y, lines, dots)


def build_flow_diagram(metrics: Mapping[str, Any]) -> list[FlowDiagram]:
    """Return one diagram, or none if the stored format has no exclusion counts."""
    data = metrics["data"]
    if "excluded" not in data:
        return []
    used_count, parts = metrics["n"], [f"{format_count(metrics['n'], 'image')}\nscored"]
    if data.get("scoring") == "folds":
        grouping = f"by {data['fold_column']}" if data["fold_column"] else "of whole groups"
        parts = [f"Cross-validation in {data['folds']} folds {grouping}:\neach image scored once"]
    elif split := data.get("split"):
        used_count, training_count = sum(split.values()), split["train"] + split["val"]
        parts = [
            f"Training and tuning\n{format_count(training_count, 'image')}",
            f"Test\n{format_count(split['test'], 'image')}",
        ]
    reasons = [f"• {reason} ({count:,})" for reason, count in data["excluded"].items()]
    excluded_count = sum(data["excluded"].values())
    file_count = data.get("found", used_count + excluded_count)  # Absent in formats 2 and 3.
    found = f"{format_count(file_count, 'file')} found"
    excluded = [f"{excluded_count:,} left out, each because", *reasons] if reasons else []
    return [FlowDiagram(found, excluded, f"{format_count(used_count, 'image')} included", parts)]
