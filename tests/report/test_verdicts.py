"""The alerts, verdict and caveats at the top of a report."""

import numpy as np
import pytest
from scipy.special import expit

from xrayfuse.report.sections import make_section
from xrayfuse.tasks.base import Predictions
from xrayfuse.tasks.multiclass import Multiclass
from xrayfuse.tasks.multilabel import Multilabel

LABELS = np.arange(400) % 2


def make_metrics(separation, offset=0.0, threshold=np.nan):
    logits = separation * (LABELS - 0.5) + offset + np.random.default_rng(0).normal(size=400)
    task = Multiclass.from_classes(["normal", "tb"])
    task = task.with_goal(None if np.isnan(threshold) else "sensitivity=0.9")
    thresholds = np.tile([np.nan, threshold], (400, 1))
    predictions = Predictions(
        np.eye(2)[LABELS], expit(np.c_[-logits, logits]), thresholds, np.arange(400)
    )
    return task.metrics.compute_all_metrics(predictions) | {"n": 400, "data": {}}


def format_verdict(metrics, **controls):
    control_metrics = {
        name: make_metrics(separation, 5) | {"description": f"the {name}"}
        for name, separation in controls.items()
    }
    return make_section(metrics | {"controls": control_metrics}).format_full_verdict()


def test_verdict_distinguishes_low_auroc_from_shifted_threshold():
    assert "not clearly better than guessing" in format_verdict(make_metrics(0))
    shifted = format_verdict(make_metrics(3, offset=6))
    assert "threshold is shifted: it finds only 0.0% of normal" in shifted
    assert "guessing" not in shifted
    assert format_verdict(make_metrics(3)) == ""


@pytest.mark.parametrize(
    ("separation", "phrase"), [(2, "Most of the score"), (0.1, "do not explain")]
)
def test_verdict_selects_strongest_control_by_auroc(separation, phrase):
    text = format_verdict(make_metrics(3), border=0, file=separation, thumbnail=0.05)
    assert text.startswith("The strongest control is the file")
    assert phrase in text


def test_missed_goal_precedes_verdict_and_shows_threshold():
    metrics = make_metrics(3, threshold=0.8)
    assert format_verdict(metrics, border=2).startswith(
        "The threshold misses its goal of 90% sensitivity"
    )
    assert "tb from a probability of 80.0%" in make_section(metrics).build_tables()[-1].headers
    assert "misses" not in format_verdict(make_metrics(3, threshold=0.3))


def test_caveat_names_site_with_shifted_threshold():
    sites = [make_metrics(3) | {"value": "a"}, make_metrics(3, offset=6) | {"value": "b"}]
    data = {"images_without_patient": 0}
    (text,) = make_section(make_metrics(3) | {"sites": sites, "data": data}).describe_caveats()
    assert text.startswith("At b the threshold is shifted")
    assert text.endswith("sensitivity is 100.0% and specificity 0.0%.")


def test_caveats_distinguish_unlabelled_from_rare_findings():
    task = Multilabel(["mass", "edema", "hernia"])
    targets = np.c_[LABELS, np.full(400, np.nan), np.zeros(400)]
    outputs = np.tile(0.2 + 0.6 * LABELS[:, None], 3)
    predictions = Predictions(targets, outputs, np.full((400, 3), 0.5), np.arange(400))
    data = {"unlabelled_targets": ["edema"]}
    metrics = task.metrics.compute_all_metrics(predictions) | {"task": task.kind, "data": data}
    assert list(make_section(metrics).describe_caveats()) == [
        "Not labelled in this data set, and so in no mean: edema.",
        "Too rare to learn or score, and so in no mean: hernia.",
    ]
