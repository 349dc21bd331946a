"""Methods sentences about the data, the splits and the overlap checks."""

from collections.abc import Iterator

from xrayfuse.evaluation.checks import RAN, SKIPPED
from xrayfuse.matching import format_truncated_list
from xrayfuse.report import statements
from xrayfuse.report.formatting import describe_duplicates, format_count, format_list
from xrayfuse.report.methods.parts import Results

MAX_NAMED_LABELS = 10


def describe_data(results: Results) -> Iterator[str]:
    data = results["data"]
    yield statements.describe_file_counts(results)
    if excluded := data["excluded"]:
        reasons = "; ".join(f"{reason} ({count:,})" for reason, count in excluded.items())
        yield f"The reasons for leaving out a file were: {reasons}."
    if data["unlisted"]:
        yield f"No table listed {format_count(data['unlisted'], 'further image')} on disk."
    classes = "; ".join(f"{name}: {count:,}" for name, count in data["counts"].items())
    classes = classes and f" ({classes})"
    is_known = results["checks"]["patient_ids"]["status"] == RAN
    patients = f" of {format_count(data['patients'], 'patient')}" if is_known else ""
    yield f"The analysis covered {format_count(data['images'], 'image')}{patients}{classes}."
    if len(data["sources"]) > 1:
        origins = (
            f"{'the test source ' if source['is_test'] else ''}{source['name']} "
            f"({source['images']:,})"
            for source in data["sources"]
        )
        yield f"They came from {format_list(origins)}."
    for name, labels in data["merged_labels"].items():
        label_list = format_truncated_list(map(repr, labels), MAX_NAMED_LABELS)
        yield f"'{name}' took the labels {label_list}."
    yield from data["label_policies"]


def describe_grouping(results: Results) -> Iterator[str]:
    data, patient_ids = results["data"], results["checks"]["patient_ids"]
    duplicates = describe_duplicates(data)
    yield f"A search of the images by pixel hash and fine detail found {duplicates}."
    is_skipped = patient_ids["status"] == SKIPPED
    grouped_items = "copies" if is_skipped else "copies and each patient's images"
    reason_clause = patient_ids["reason"] and f"; {patient_ids['reason']}"
    groups = format_count(data["groups"], "group")
    yield f"Keeping {grouped_items} together gave {groups}{reason_clause}."
    if count := data["unmatched_patient_ids"]:
        yield f"Ids that recur across sources ({count:,}) were taken for different patients."


def describe_overlap(checks: statements.Checks) -> str:
    images, patients = checks["training_images"], checks["training_patients"]
    if images["status"] == SKIPPED:
        return f"Overlap with the training images was {statements.describe_incomplete(images)}."
    text = "Overlap with the training images was checked by pixels and near-duplicates"
    if patients["status"] == RAN:
        return f"{text}, and by patient id."
    if patients["status"] == SKIPPED:
        return f"{text}. It was not checked by patient, because {patients['reason']}."
    return f"{text}. By patient, it was {statements.describe_incomplete(patients)}."


def describe_splitting(metrics: Results, is_saved: bool) -> Iterator[str]:
    data = metrics["data"]
    test_count = data["split"]["test"]
    training_count = data["split"]["train"] + data["split"]["val"]
    if data["scoring"] == "folds":
        folds = f"stratified {data['folds']}-fold cross-validation over whole groups"
        if column := data["fold_column"]:
            folds = f"holding out each {column} in turn ({data['folds']} in all)"
        refit_clause = (
            "; the saved model was then built in the same way from all of them" if is_saved else ""
        )
        yield f"Scores pool the predictions for {metrics['n']:,} images from {folds}{refit_clause}."
    else:
        is_given = data["scoring"] == "given"
        origin = "the given test set" if is_given else "a stratified sample, held out in groups"
        images = format_count(test_count, "image")
        yield f"Scores are from {origin} ({images}), leaving {training_count:,} to fit on."
    if "learning_curve" in metrics:
        yield (
            "For the learning curve, the head was tuned and fitted again on nested, stratified "
            "samples of the training groups, and scored on the same test images."
        )
    if repeats := metrics.get("repeats"):
        seeds = format_list(repeats["seeds"])
        yield f"To show the spread, all of this was done with each of the seeds {seeds}."


def describe_holdout(checks: statements.Checks) -> Iterator[str]:
    if statements.has_verified_holdout(checks):
        yield "No fitted step saw the images that it was scored on."
    else:
        yield "The scored images were held out from all fitting in this analysis."
    for origin in checks["pretrained_weights"]["origins"]:
        if origin.get("has_record"):
            yield f"The training record of {origin['name']} lists none of the scored images."
    yield from statements.describe_unverified_weights(checks)


def describe_scored_images(metrics: Results) -> Iterator[str]:
    checks = metrics["checks"]
    if "per_study" in metrics:
        yield "For the scores by study, the outputs of a study's images were averaged."
    if count := checks["unusual_images"]["found"]:
        yield f"Scores include {format_count(count, 'image')} that xrayfuse flagged as unusual."
    for leak in checks.get("covariate_leaks", {}).get("leaks", []):
        yield f"The covariate {leak['covariate']} alone nearly determined {leak['target']}."
