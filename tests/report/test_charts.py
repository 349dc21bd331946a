import re
from html import escape

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from xrayfuse.evaluation.curves import (
    MAX_POINTS,
    average_curves,
    compute_calibration_curve,
    compute_class_curves,
)
from xrayfuse.report.charts import (
    Axis,
    build_decision_chart,
    build_decision_summary,
    build_learning_charts,
    build_ranking_charts,
    split_targets,
)
from xrayfuse.tasks.base import Predictions


def compute_area(points):
    return np.trapezoid(points[:, 1], points[:, 0])


def compute_target_curves(predictions, names):
    targets = split_targets(predictions, names)
    return {name: compute_class_curves(*scores) for name, scores in targets.items()}


def make_calibrated_predictions(row_count, class_count=3):
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(np.full(class_count, 0.5), row_count)
    labels = (rng.random((row_count, 1)) > probabilities.cumsum(axis=1)).sum(axis=1)
    return Predictions(
        np.eye(class_count)[labels], probabilities, probabilities * np.nan, np.arange(row_count)
    )


@pytest.mark.parametrize(("row_count", "decimals", "tolerance"), [(80, 1, 1e-9), (50_000, 9, 3e-3)])
def test_curve_areas_match_sklearn(row_count, decimals, tolerance):
    predictions = make_calibrated_predictions(row_count)
    is_case, scores = predictions.targets[:, 0] == 1, predictions.outputs[:, 0].round(decimals)
    roc, precision = compute_class_curves(is_case, scores)
    assert compute_area(roc) == pytest.approx(roc_auc_score(is_case, scores), abs=tolerance)
    assert compute_area(precision) == pytest.approx(
        average_precision_score(is_case, scores), abs=tolerance
    )
    assert max(len(roc), len(precision)) <= MAX_POINTS
    assert roc[[0, -1]].tolist() == [[0, 0], [1, 1]]


def test_decision_curve_follows_definition_of_net_benefit():
    predictions = make_calibrated_predictions(300)
    is_case, scores = predictions.targets[:, 0] == 1, predictions.outputs[:, 0].round(1)
    chart = build_decision_chart("", {"model": (is_case, scores)})
    strategies = {"model": scores, "Treat all": np.ones(300), "Treat none": -np.ones(300)}
    assert [line.name for line in chart.lines] == list(strategies)
    for line in chart.lines:
        for index, (_, benefit) in enumerate(line.points):
            is_treated = strategies[line.name] >= index / 100  # Ties are treated, as in dcurves.
            true_positives, false_positives = is_treated[is_case].sum(), is_treated[~is_case].sum()
            expected = (true_positives - false_positives * index / (100 - index)) / 300
            assert benefit == pytest.approx(100 * expected)


def test_decision_summary_shows_gain_over_better_default_strategy():
    targets = split_targets(make_calibrated_predictions(300), list("abc"))
    (summary,) = build_decision_summary(targets)
    lines = build_decision_chart("", {"b": targets["b"]}).lines
    model, *defaults = (np.array(line.points)[:, 1] for line in lines)
    assert np.array(summary.lines[1].points)[:, 1] == pytest.approx(model - np.max(defaults, 0))


def test_calibration_curve_of_true_probabilities_is_diagonal():
    predictions = make_calibrated_predictions(20_000)
    curve = compute_calibration_curve(
        predictions.outputs[:, 0], predictions.targets[:, 0] == 1, predictions.groups
    )
    assert len(curve) == 10
    assert all(
        probability == pytest.approx(observed["value"], abs=0.03) for probability, observed in curve
    )


def test_equal_probabilities_share_a_bin():
    [(probability, observed)] = compute_calibration_curve(
        np.full(100, 0.6), np.arange(100) < 60, np.arange(100)
    )
    assert (probability, observed["value"]) == pytest.approx((0.6, 0.6))


def test_scored_classes_have_distinct_line_styles():
    predictions = make_calibrated_predictions(2000, class_count=14)
    scored = predictions.select_rows(predictions.targets[:, 3] == 0)
    roc, _ = build_ranking_charts(compute_target_curves(scored, list("abcdefghijklmn")))
    assert "".join(line.name for line in roc.lines) == "abcefghijklmn"
    assert len(set(re.findall(r'(?s)id="line-\d+">.*?style="(.*?)"', roc.to_svg()))) == 13


def test_averaged_curve_has_mean_area():
    curves = list(compute_target_curves(make_calibrated_predictions(500), list("abc")).values())
    expected = np.mean([compute_area(curve.roc) for curve in curves])
    assert compute_area(average_curves(curves).roc) == pytest.approx(expected, abs=2e-3)


def test_svg_escapes_labels():
    names = ["$x^$", '<b>#1f63a8 style="', "_肺炎"]
    svg = build_ranking_charts(compute_target_curves(make_calibrated_predictions(50), names))[
        0
    ].to_svg()
    assert all(f">{escape(name, quote=False)}<" in svg for name in names)


@pytest.mark.parametrize(("low", "high"), [(0, 15), (0.683, 0.717), (50, 50), (0.001, 4000)])
def test_axis_limits_span_value_range(low, high):
    axis = Axis.from_range("", low, high, min_step=0.001)
    assert axis.limits[0] <= low <= high <= axis.limits[1]
    assert 2 <= len(axis.ticks) <= 7


def test_learning_curves_mark_best_epoch_and_skip_missing_values():
    history = [{"train_loss": 1.0, "val_loss": loss} for loss in (0.9, 0.5, float("nan"))]
    [loss] = build_learning_charts([{"network": {"history": history, "best_epoch": 2}}])
    assert [len(line.points) for line in loss.lines] == [3, 2]
    assert [dot[:2] for dot in loss.dots] == [(2, 0.5)]
    assert build_learning_charts([{"network": None}]) == []


def test_single_epoch_is_drawn_as_a_marker():
    history = [{"train_loss": 1.0, "val_loss": 0.9}]
    [loss] = build_learning_charts([{"network": {"history": history, "best_epoch": 1}}])
    assert "<use" in re.search(r'(?s)id="line-0">.*?</g>', loss.to_svg())[0]
