"""Write each command's `report.html` as one self-contained file."""

import os
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from xrayfuse import __version__
from xrayfuse.data.cohort import Cohort
from xrayfuse.data.exclusions import ExclusionKind
from xrayfuse.data.sources import Source, StrPath
from xrayfuse.evaluation.overlap import find_copies
from xrayfuse.model.model import Model
from xrayfuse.model.recipe import Recipe, to_list
from xrayfuse.networks.encoders import get_hub_prefix
from xrayfuse.references import get_display_name
from xrayfuse.registry import is_class_path, to_mapping
from xrayfuse.report import formatting, methods, ranking, statements
from xrayfuse.report.audit_results import format_audit_headline, list_audit_results
from xrayfuse.report.charts import build_learning_charts
from xrayfuse.report.outcome import Outcome
from xrayfuse.report.sections import make_section
from xrayfuse.report.thumbnails import ThumbnailGallery
from xrayfuse.tasks.base import Predictions

REPORT_FILE = "report.html"
PHANTOM_PREFIX = "synthetic-"
# Time budgets for decoding thumbnails from the original files.
THUMBNAIL_TIMEOUT_SECONDS, AUDIT_THUMBNAIL_TIMEOUT_SECONDS = 1.2, 20
MAX_DUPLICATE_PAIRS, MAX_AUDIT_IMAGES = 3, 12
# Exclusions caused by a file's content. The report lists these files for review.
REJECTED_KINDS = (
    ExclusionKind.UNREADABLE,
    ExclusionKind.NOT_AN_IMAGE,
    ExclusionKind.NOT_FRONTAL,
    ExclusionKind.BLANK,
)


def write_training_report(
    output_directory: Path, outcome: Outcome, recipe: Recipe, run: StrPath
) -> None:
    has_user_masks = _has_user_masks(outcome, recipe)
    text = methods.describe_training_methods(outcome.metrics, recipe, has_user_masks)
    kind = f"Training report of {_format_run_name(run)}"
    parts = [*to_list(recipe.features), *to_list(recipe.network), recipe.head]
    model = format_model_name(to_mapping(part)["name"] for part in parts)
    _write_score_report(output_directory, outcome, kind=kind, methods=text, model=model)


def write_evaluation_report(
    output_directory: Path, outcome: Outcome, model: Model, run: StrPath
) -> None:
    text = methods.describe_evaluation_methods(outcome.metrics, model)
    name = format_model_name(block.part["name"] for block in model.blocks)
    action = "Calibration" if "before" in outcome.metrics else "Evaluation"
    kind = f"{action} of {_format_run_name(run)}"
    _write_score_report(output_directory, outcome, kind=kind, methods=text, model=name)


def write_external_report(output_directory: Path, outcome: Outcome, file: str) -> None:
    kind, text = "Scores of given predictions", methods.describe_external_methods(outcome.metrics)
    _write_score_report(output_directory, outcome, kind=kind, methods=text, model=Path(file).name)


def write_comparison_report(
    output_directory: Path, best: Outcome, recipe: Recipe, leaderboard: pd.DataFrame
) -> None:
    is_scored = leaderboard["error"] == ""
    model_count = int(is_scored.sum())
    has_user_masks, section = _has_user_masks(best, recipe), make_section(best.metrics)
    text = methods.describe_training_methods(best.metrics, recipe, has_user_masks, model_count)
    _write_score_report(
        output_directory,
        best,
        "comparison.html",
        kind="Model comparison",
        model=formatting.format_count(len(leaderboard), "model"),
        methods=text,
        caveats=[*ranking.list_ranking_caveats(leaderboard), *section.describe_caveats()],
        leaderboard=ranking.build_leaderboard_table(section, leaderboard),
        ranked=leaderboard[is_scored].to_dict("records"),
        failed=leaderboard[~is_scored].to_dict("records"),
    )


def write_audit_report(
    output_directory: Path, cohort: Cohort, audit: Mapping[str, Any], doubtful_labels: pd.DataFrame
) -> None:
    gallery = ThumbnailGallery(cohort, AUDIT_THUMBNAIL_TIMEOUT_SECONDS)
    row_by_path = {path: row for row, path in enumerate(cohort.images.paths)}
    copies = find_copies(cohort, np.arange(len(cohort)))
    pairs = gallery.list_duplicate_pairs(copies, MAX_AUDIT_IMAGES)
    audit_results, flagged_images = list_audit_results(audit), {}
    for check_name in ("not_frontal", "blank", "inverted"):
        rows = [row_by_path[path] for path in audit[check_name] if path in row_by_path]
        flagged_images[check_name] = list(map(gallery.make_thumbnail, rows[:MAX_AUDIT_IMAGES]))
    _write_report(
        output_directory,
        "audit.html",
        cohort,
        kind="Data audit",
        section=make_section(audit),
        audit=audit,
        headline=format_audit_headline(audit_results),
        audit_results=audit_results,
        pairs=pairs,
        flagged_images=flagged_images,
        doubtful_labels=[
            (gallery.make_thumbnail(row_by_path[row.path]), str(row.prediction).replace("|", ", "))
            for row in doubtful_labels.head(MAX_AUDIT_IMAGES).itertuples()
            if row.doubtful
        ],
        methods=methods.describe_audit_methods(audit),
    )


def render_notebook_summary(name: str, metrics: Mapping[str, Any], predictions: Predictions) -> str:
    section = make_section(metrics)
    charts = [
        *section.build_charts(predictions),
        *section.build_size_charts(),
        *build_learning_charts(metrics.get("fits", [])),
    ]
    page = get_environment().get_template("notebook.html")
    return page.render(title=name, section=section, charts=charts)


def _format_run_name(run: StrPath) -> str:
    """Shorten a run's path. The name of a published classifier is no path."""
    name = os.fspath(run)
    return name if get_hub_prefix(name) else formatting.shorten_path(str(Path(run).resolve()))


def _has_user_masks(outcome: Outcome, recipe: Recipe) -> bool:
    return bool(recipe.preprocess.masks) or "mask" in outcome.cohort.table


def _write_score_report(
    output_directory: Path, outcome: Outcome, template: str = "scores.html", **extra_context: Any
) -> None:
    cohort, metrics = outcome.cohort, outcome.metrics
    duplicates = find_copies(cohort, outcome.used_rows)
    gallery, section = ThumbnailGallery(cohort, THUMBNAIL_TIMEOUT_SECONDS), make_section(metrics)
    context: dict[str, Any] = {
        "metrics": metrics,
        "section": section,
        "headline": section.format_headline(),
        "caveats": list(section.describe_caveats()),
        "mistakes": gallery.list_mistakes(outcome),
        "unusual": gallery.list_unusual(outcome),
        "pairs": gallery.list_duplicate_pairs(duplicates, MAX_DUPLICATE_PAIRS),
        "conflict_count": int(duplicates["conflicts"].sum()),
        "score_charts": [*section.build_charts(outcome.predictions), *section.build_size_charts()],
        "learning_charts": build_learning_charts(metrics.get("fits", [])),
    }
    _write_report(output_directory, template, cohort, **context | extra_context)


def format_model_name(parts: Iterable[str]) -> str:
    """Join the part names, without hub organisations, module paths and weight tags."""
    names = (get_display_name(name).replace(":", "/").rpartition("/")[2] for name in parts)
    return " + ".join(name.split(".")[-1 if is_class_path(name) else 0] for name in names)


def _write_report(
    output_directory: Path, template: str, cohort: Cohort, model: str = "", **context: Any
) -> None:
    data = _format_source_title(cohort.manifest.sources)
    names = map(os.path.basename, cohort.images.paths)
    page = get_environment().get_template(template)
    html = page.render(
        title=f"{model} on {data}" if model else data,
        rejected=cohort.exclusions.select(*REJECTED_KINDS),
        is_synthetic=any(name.startswith(PHANTOM_PREFIX) for name in names),
        **context,
    )
    # File names may contain surrogates, which UTF-8 cannot encode.
    (output_directory / REPORT_FILE).write_text(html, encoding="utf-8", errors="replace")


def _format_source_title(sources: list[Source]) -> str:
    """Name the sources. A single table includes its directory, since `labels.csv` is ambiguous."""
    if len(sources) > 1:
        return formatting.format_list(source.name for source in sources)
    path = Path(sources[0].path).resolve()
    return formatting.shorten_path(str(path)) if path.is_file() else path.name


@cache
def get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("xrayfuse.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "counted": formatting.format_count,
        "duration": formatting.format_duration,
        "short_path": formatting.shorten_path,
        "number": "{:,}".format,
        "share": "{:.1%}".format,
    }
    environment.globals |= {
        "version": __version__,
        "describe_file_counts": statements.describe_file_counts,
        "statements": statements,
    }
    return environment
