"""Score the shipped recipes on new patients, at other sites, and on disturbed images.

All parts share the feature cache, so each image is extracted once. Finished runs stay in --work, so
a second call only prints them.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
from disturbances import DISTURBANCES
from PIL import Image
from public_sets import NO_FINDING, SETS, SITES, join_findings, read_set, read_sites, save_table

import xrayfuse
from xrayfuse.model.inference import predict_rows
from xrayfuse.model.model import Model
from xrayfuse.results.run import Run
from xrayfuse.stats.intervals import (
    Estimate,
    compute_cluster_variance,
    estimate_macro_average,
    estimate_proportion,
)
from xrayfuse.stats.ranking import estimate_auroc

DRAW_COUNT, CALIBRATION_IMAGES, TARGET_SENSITIVITY = 200, 100, 0.9


@dataclass(frozen=True)
class Options:
    data: Path
    work: Path
    recipes: list[str]
    sets: list[str]


def train_recipe(
    table: pd.DataFrame, name: str, recipe: str, options: Options, **settings: object
) -> Run:
    """The splits depend only on `table`, so the predictions of two recipes are paired."""
    source = save_table(table, options.work / f"{name}.csv")
    output_directory = options.work / f"{name}-{Path(recipe).stem}"
    return xrayfuse.train(source, output_directory, recipe, resume=True, **settings)


def read_predictions(run: Run) -> pd.DataFrame:
    return run.predictions.merge(pd.read_csv(run.folder / "splits.csv")[["path", "group"]])


def estimate_mean_auroc(scored: pd.DataFrame) -> Estimate:
    """Estimate the AUROC, averaged over the classes or findings."""
    labels, groups = scored["label"].str.get_dummies("|"), scored["group"].to_numpy()
    names = [name for name in labels if f"p_{name}" in scored]
    aurocs = [
        estimate_auroc(labels[name].to_numpy(), scored[f"p_{name}"].to_numpy(), groups)
        for name in names
    ]
    return aurocs[0] if len(aurocs) == 2 else estimate_macro_average(aurocs, groups)


def mark_correct(scored: pd.DataFrame) -> pd.Series:
    """Compare the most probable class with the label; an unusual image has no `prediction`."""
    return scored.filter(regex="^p_").idxmax(axis=1) == "p_" + scored["label"]


def estimate_accuracy(scored: pd.DataFrame) -> Estimate:
    return estimate_proportion(mark_correct(scored).to_numpy(), scored["group"].to_numpy())


def format_estimate(estimate: Estimate) -> str:
    return f"{100 * estimate.value:.1f} ({100 * estimate.low:.1f}–{100 * estimate.high:.1f})"


def format_difference(first: Estimate, second: Estimate, scored: pd.DataFrame) -> str:
    """Format `first - second` in percentage points, with a paired 95% interval over groups."""
    variance = compute_cluster_variance(
        first.influence - second.influence, scored["group"].to_numpy()
    )
    value, half_width = 100 * (first.value - second.value), 196 * math.sqrt(variance)
    return f"{value:+.1f} ({value - half_width:+.1f} to {value + half_width:+.1f})"


def print_scores(
    title: str, predictions: dict[str, pd.DataFrame], estimate: Callable[[pd.DataFrame], Estimate]
) -> None:
    """Print each recipe's score, and its paired difference from the first recipe's."""
    scores = {recipe: estimate(scored) for recipe, scored in predictions.items()}
    first, *others = scores
    cells = [f"{recipe} {format_estimate(score)}" for recipe, score in scores.items()]
    cells += [
        f"{other} - {first} {format_difference(scores[other], scores[first], predictions[first])}"
        for other in others
    ]
    print(f"{title}: {'; '.join(cells)}", flush=True)


def report_within_site(options: Options) -> None:
    for name in options.sets:
        table = read_set(options.data, name)
        predictions = {
            recipe: read_predictions(train_recipe(table, name, recipe, options, folds=5))
            for recipe in options.recipes
        }
        uses_accuracy = name in ("kermany", "radiography")
        print_scores(name, predictions, estimate_accuracy if uses_accuracy else estimate_mean_auroc)


def report_transfer(options: Options) -> None:
    """Train on all of one site's findings, and score the shared ones at the other site."""
    sites = read_sites(options.data)
    shared_labels = join_findings(sites["label"].str.get_dummies("|"))
    for source_site, target_site in permutations(SITES):
        is_source = sites["site"] == source_site
        table = sites.assign(
            label=sites["label"].where(is_source, shared_labels),
            split=np.where(is_source, "train", "test"),
        )
        predictions = {
            recipe: read_predictions(train_recipe(table, f"from-{source_site}", recipe, options))
            for recipe in options.recipes
        }
        title = f"{source_site} to {target_site}"
        print_scores(title, predictions, estimate_mean_auroc)
        if target_site == "openi":  # The recipes were chosen on its even rows.
            paths = table["path"][~is_source][1::2]
            odd_rows = {name: rows[rows["path"].isin(paths)] for name, rows in predictions.items()}
            print_scores(f"{title}, odd rows", odd_rows, estimate_mean_auroc)


def report_disturbances(options: Options) -> None:
    table = read_set(options.data, "shenzhen")
    table["split"] = np.where(table.index % 2, "train", "test")
    estimators = {"accuracy": estimate_accuracy, "AUROC": estimate_mean_auroc}
    for recipe in options.recipes:
        run = train_recipe(table, "half", recipe, options)
        clean = read_predictions(run)
        baselines = {metric: estimate(clean) for metric, estimate in estimators.items()}
        cells = [f"{metric} {format_estimate(score)}" for metric, score in baselines.items()]
        print(f"{recipe}: {'; '.join(cells)}")
        files = [options.work / f"disturbed-{index}.png" for index in range(len(clean))]
        for name, disturb in DISTURBANCES.items():
            rng = np.random.default_rng(0)
            for path, file in zip(clean["path"], files, strict=True):
                disturb(Image.open(path).convert("L"), rng).save(file, compress_level=1)
            scored = run.predict(files).join(clean[["label", "group"]])
            cells = [
                f"{metric} {format_difference(estimate(scored), baselines[metric], clean)}"
                for metric, estimate in estimators.items()
            ]
            drift = (scored["p_normal"] - clean["p_normal"]).abs().mean()
            print(f"  {name}: {'; '.join(cells)}; the probability moves by {drift:.3f}", flush=True)


def compute_sensitivity(model: Model, scores: np.ndarray, targets: np.ndarray) -> float:
    """Return the sensitivity for `abnormal` at the model's threshold, from its head's `scores`."""
    index = model.classes.index("abnormal")
    outputs = model.predictor.calibration.transform(scores[targets[:, index] == 1])
    return np.mean(outputs[:, index] >= model.thresholds[index])


def report_calibration(options: Options) -> None:
    """Print the sensitivity on a site's other patients, after calibrating on some of its images."""
    sites, rng = read_sites(options.data), np.random.default_rng(0)
    is_normal = join_findings(sites["label"].str.get_dummies("|")) == NO_FINDING
    sites["label"] = np.where(is_normal, "normal", "abnormal")
    for source_site, target_site in permutations(SITES):
        table, goal = sites[sites["site"] == source_site], f"sensitivity={TARGET_SENSITIVITY}"
        run = train_recipe(table, f"{source_site}-goal", "fast", options, threshold=goal)
        model, local = run.model, sites[sites["site"] == target_site].sample(frac=1, random_state=0)
        local = local.drop_duplicates("patient")[:1000]
        scores = predict_rows(model, local, model.preprocessor.device).scores
        targets, after = model.task.labels.encode_targets(local["label"]), np.empty(DRAW_COUNT)
        for draw in range(DRAW_COUNT):
            fit_rows, test_rows = np.split(rng.permutation(len(local)), [CALIBRATION_IMAGES])
            calibrated = model.recalibrate(scores[fit_rows], targets[fit_rows])
            after[draw] = compute_sensitivity(calibrated, scores[test_rows], targets[test_rows])
        before = compute_sensitivity(model, scores, targets)
        error = 100 * np.abs(after - TARGET_SENSITIVITY).mean()
        print(
            f"{source_site} to {target_site}: before {before:.1%}; after {after.mean():.1%}, "
            f"and off by {error:.1f} on average",
            flush=True,
        )


def main() -> None:
    parts = {
        "within": report_within_site,
        "transfer": report_transfer,
        "disturbed": report_disturbances,
        "calibration": report_calibration,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help=f"a directory that holds {', '.join(SETS)} and openi"
    )
    parser.add_argument("--work", type=Path, required=True, help="a directory for the runs")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--recipes", nargs="+", default=["default", "fast"], help="names or files")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS, help="for `within`")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    options = Options(arguments.data, arguments.work, arguments.recipes, arguments.sets)
    for name in arguments.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
