import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from xrayfuse.errors import XrayfuseError
from xrayfuse.evaluation.breakdown import aggregate_by_patient, assign_subgroups, score_subgroups
from xrayfuse.tasks.base import Predictions
from xrayfuse.tasks.multiclass import Multiclass
from xrayfuse.tasks.thresholds import OperatingPoint

MAIN_METRICS = ("accuracy", "balanced_accuracy", "macro_f1", "macro_precision", "auroc")


def draw_predictions(seed=0, classes=3, n=90, separation=1.0):
    rng = np.random.default_rng(seed)
    labels = np.append(np.arange(classes), rng.integers(classes, size=n - classes))
    # Rounded, so that there are ties.
    odds = np.exp((rng.normal(size=(n, classes)) + separation * np.eye(classes)[labels]).round())
    probabilities = odds / odds.sum(1, keepdims=True)
    return make_predictions(labels, probabilities)


def make_predictions(labels, probabilities, thresholds=np.nan):
    targets = np.eye(probabilities.shape[1])[labels]
    return Predictions(
        targets, probabilities, np.zeros_like(probabilities) + thresholds, np.arange(len(labels))
    )


def compute_metrics(predictions, classes):
    return Multiclass.from_classes(list(classes)).metrics.compute_all_metrics(predictions)


@given(st.integers(0, 999), st.integers(2, 5), st.integers(10, 80))
def test_metrics_match_sklearn(seed, classes, n):
    predictions = draw_predictions(seed, classes, n)
    y, predicted, one_hot = (
        predictions.targets.argmax(1),
        predictions.outputs.argmax(1),
        predictions.targets,
    )
    actual = compute_metrics(predictions, list("abcde")[:classes])
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        y, predicted, zero_division=0
    )
    negatives = metrics.multilabel_confusion_matrix(y, predicted)[:, 0]
    expected = {
        "accuracy": metrics.accuracy_score(y, predicted),
        "balanced_accuracy": recall.mean(),
        "macro_precision": precision.mean(),
        "macro_specificity": (negatives[:, 0] / negatives.sum(1)).mean(),
        "macro_f1": f1.mean(),
        "auroc": metrics.roc_auc_score(one_hot, predictions.outputs),
        "average_precision": metrics.average_precision_score(one_hot, predictions.outputs),
    }
    if classes == 2:
        expected["auroc"] = metrics.roc_auc_score(y, predictions.outputs[:, 1])
        expected["average_precision"] = metrics.average_precision_score(
            y, predictions.outputs[:, 1]
        )
    assert actual["brier"]["value"] == pytest.approx(
        metrics.brier_score_loss(y, predictions.outputs)
    )
    for name, value in expected.items():
        assert actual[name]["value"] == pytest.approx(value), name
        assert 0 <= actual[name]["low"] <= actual[name]["value"] <= actual[name]["high"] <= 1
    assert actual["per_class"]["b"]["f1"]["value"] == pytest.approx(f1[1])
    assert actual["confusion_matrix"] == metrics.confusion_matrix(y, predicted).tolist()


def test_perfect_score_has_nonzero_interval():
    scores = compute_metrics(draw_predictions(n=30, separation=50), "abc")
    for name in MAIN_METRICS:
        assert scores[name]["value"] == 1
        assert 0.5 < scores[name]["low"] < 0.93


@pytest.mark.parametrize("separation", [1, 50])
def test_duplicates_within_groups_do_not_narrow_intervals(separation):
    original = draw_predictions(separation=separation)
    single, repeated = (
        compute_metrics(original, "abc"),
        compute_metrics(original.select_rows(np.tile(np.arange(90), 8)), "abc"),
    )
    for name in MAIN_METRICS:
        assert repeated[name] == pytest.approx(single[name])


def test_rare_class_without_errors_widens_macro_intervals():
    labels = np.array([0] * 200 + [1] * 2)
    predicted = np.where(np.arange(202) < 4, 1, labels)
    scores = compute_metrics(make_predictions(labels, np.eye(2)[predicted]), "ab")
    assert scores["balanced_accuracy"]["low"] < 0.8
    assert scores["auroc"]["low"] < 0.8


def test_absent_class_is_undefined_and_not_averaged():
    predictions = draw_predictions(separation=50)
    scores = compute_metrics(predictions.select_rows(predictions.targets[:, 0] == 1), "abc")
    assert scores["balanced_accuracy"]["value"] == 1
    assert scores["auroc"]["value"] is scores["per_class"]["b"]["recall"]["value"] is None


@pytest.mark.parametrize("measure", ["sensitivity", "specificity"])
def test_threshold_meets_goal_on_new_images(measure):
    goal, rng = OperatingPoint.parse(f"{measure}=0.9"), np.random.default_rng(0)

    def draw_sample(n):
        labels = np.arange(n) % 2
        probabilities = rng.beta(2 + 2 * labels, 3)
        return labels, probabilities

    labels, probabilities = draw_sample(10_000)
    mask = labels == (measure == "sensitivity")
    achieved = [
        ((probabilities >= goal.find_threshold(*draw_sample(98))) == labels)[mask].mean()
        for _ in range(200)
    ]
    assert np.mean(achieved) == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize(
    ("text", "classes"), [("recall=0.9", "01"), ("sensitivity=95", "01"), ("sensitivity=0.9", "ab")]
)
def test_invalid_or_ambiguous_goal_is_rejected(text, classes):
    with pytest.raises(XrayfuseError, match="--threshold"):
        Multiclass.from_classes(list(classes)).with_goal(text)


def test_subgroups_bin_numbers_and_keep_missing_values():
    ages = pd.Series([str(age) for age in range(1, 81)] + ["", "NA"] * 5)
    rows = score_subgroups(Multiclass(list("abc")), draw_predictions(), assign_subgroups(ages))
    assert [(row["value"], row["n"]) for row in rows] == [
        ("1 to 20", 20), ("21 to 40", 20), ("41 to 60", 20), ("61 to 80", 20), ("(missing)", 10),
    ]  # fmt: skip
    rows = score_subgroups(
        Multiclass(list("abc")),
        draw_predictions(),
        assign_subgroups(pd.Series(["F", "f ", "M"] * 30)),
    )
    assert [(row["value"], row["n"]) for row in rows] == [("F", 60), ("M", 30)]


def test_custom_bins_include_lower_edge():
    bands = assign_subgroups(pd.Series(["17", "18", "064Y", "65", "old", ""]), [18, 65])
    middle = "18 to under 65"
    assert bands.tolist() == ["under 18", middle, middle, "65 and over", "(missing)", "(missing)"]


def test_patient_aggregation_averages_outputs_and_keeps_fold_threshold():
    task = Multiclass.from_classes(["normal", "tb"]).with_goal("sensitivity=0.9")
    probabilities = np.array([[0.9, 0.1], [0.5, 0.5], [0.6, 0.4]])
    thresholds = np.array([[np.nan, 0.35], [np.nan, 0.35], [np.nan, 0.2]])
    images = make_predictions(np.array([0, 1, 0]), probabilities, thresholds)
    patients = aggregate_by_patient(task, images, np.array([5, 5, 6]))
    np.testing.assert_allclose(patients.outputs, [[0.7, 0.3], [0.6, 0.4]])
    assert task.to_y(patients.targets).tolist() == [1, 0]
    is_predicted = task.decisions.apply_thresholds(patients.outputs, patients.thresholds)
    assert is_predicted.argmax(axis=1).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("classes", "positive", "expected"),
    [
        (["Normal", "not Normal"], "Normal", "Normal"),
        (["COVID", "Normal"], None, "COVID"),
        (["non-TB", "TB"], None, "TB"),
        (["0", "1"], None, "1"),
        (["FALSE", "TRUE"], None, "TRUE"),
        (["Normal", "other"], None, "other"),
        (["covid", "other"], None, "covid"),
    ],
)
def test_positive_class_is_inferred_from_names(classes, positive, expected):
    task = Multiclass.from_classes(classes, positive).with_goal("sensitivity=0.9")
    assert task.positive == expected


def test_equivalent_metrics_have_equal_intervals():
    predictions = draw_predictions(classes=2)
    predictions = Predictions(
        predictions.targets, predictions.outputs, predictions.thresholds + 0, np.arange(90) // 3
    )
    predictions.thresholds[:, 1] = 0.4
    task = Multiclass.from_classes(["no", "yes"]).with_goal("sensitivity=0.9")
    scores, summary = (
        task.metrics.compute_all_metrics(predictions),
        task.metrics.compute_summary_metrics(predictions),
    )
    no, yes = scores["per_class"].values()
    point = scores["operating_point"]
    assert point["sensitivity"] == yes["recall"] == no["specificity"] == summary["sensitivity"]
    assert point["ppv"] == yes["precision"]
    assert scores["auroc"] == yes["auroc"] == no["auroc"] == summary["auroc"]
    assert scores["average_precision"] == yes["average_precision"]
    assert scores["macro_specificity"] == pytest.approx(scores["balanced_accuracy"])
