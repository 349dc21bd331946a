"""Methods sentences about intervals, paired tests, controls and the label check."""

from collections.abc import Iterator

from xrayfuse.data.plan import INNER_FOLDS
from xrayfuse.evaluation.controls import MAX_TRAINING_ROWS
from xrayfuse.report.formatting import format_list
from xrayfuse.report.methods.parts import (
    PART_TITLES,
    Results,
)
from xrayfuse.report.sections import make_section
from xrayfuse.stats.bootstrap import RESAMPLE_COUNT


def describe_comparison(metrics: Results, model_count: int) -> str:
    section = make_section(metrics)
    test = "an exact sign-flip test" if section.main_score == "accuracy" else "a paired t-test"
    return (
        f"On the same splits, {model_count} models were ranked by "
        f"{section.get_inline_title(section.main_score)} and tested against the best by {test} on "
        "whole groups, two-sided and with Holm's correction. The best, which was chosen on these "
        "test images, was built as follows."
    )


def describe_statistics(metrics: Results) -> Iterator[str]:
    yield from make_section(metrics).describe_statistics()
    if custom_metrics := metrics.get("own_metrics"):
        yield (
            f"The intervals of {format_list(custom_metrics)} come from {RESAMPLE_COUNT} bootstrap "
            "samples of whole groups, expanded for the number of groups as in Student's "
            "t-test."
        )
    if controls := metrics.get("controls"):
        descriptions = format_list(
            control["description"] for key, control in controls.items() if key != "site"
        )
        yield (
            "As controls, an untuned least-squares RBF SVM predicted the label on the same "
            f"splits from {descriptions}, learning from at most {MAX_TRAINING_ROWS:,} images."
        )
        if site := controls.get("site"):
            yield (
                f"The control of {site['description']} gave each image its site's mean label, in "
                "grouped folds."
            )


def describe_shortcuts(shortcuts: Results) -> Iterator[str]:
    svm_inputs = [
        control["description"]
        for key, control in shortcuts.items()
        if not key.startswith("column:")
    ]
    yield (
        "An untuned least-squares RBF SVM predicted the label from each of "
        f"{format_list(svm_inputs)}, in stratified {INNER_FOLDS}-fold cross-validation over whole "
        f"groups. Each fit saw at most {MAX_TRAINING_ROWS:,} images, with large classes thinned "
        "at random."
    )
    if outside := shortcuts.get("outside_lungs"):
        yield (
            f"For the last, the lungs and a margin were blackened in {outside['n']:,} images with "
            "a plausible mask; their outline stayed visible."
        )
    if len(svm_inputs) < len(shortcuts):
        yield "A table column's value predicted the mean label of the training images that had it."
    yield "Intervals are 95% and take groups as the units."


def describe_label_check(check: Results) -> str:
    return (
        "Labels were ranked by their disagreement with calibrated out-of-fold predictions from "
        f"{format_list(PART_TITLES.get(name, name) for name in check['features'])}, in "
        f"{INNER_FOLDS} folds of whole groups."
    )
