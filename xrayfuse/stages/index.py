"""The index stage: from a recipe's sources to a table of images and labels."""

from dataclasses import replace
from typing import Any

import pandas as pd

from xrayfuse.data.cohort import Cohort
from xrayfuse.data.columns import find_named_columns, is_alias
from xrayfuse.data.listing import COLUMNS
from xrayfuse.data.manifest import Manifest, read_manifest
from xrayfuse.data.tables import find_column
from xrayfuse.errors import XrayfuseError
from xrayfuse.evaluation.breakdown import Breakdown
from xrayfuse.evaluation.custom_metrics import find_metrics
from xrayfuse.io.cache import hash_values
from xrayfuse.matching import normalize_header
from xrayfuse.model.model import Model
from xrayfuse.model.recipe import Recipe, merge_settings, to_list


def index_images(recipe: Recipe) -> Cohort:
    """Return the training images, not yet decoded, after validating their labels and columns."""
    manifest = read_manifest(
        recipe.build_sources(), task=recipe.task, keep_missing=recipe.skip_unreadable
    )
    manifest.require_learnable(is_named=bool(recipe.task))
    require_columns(manifest, recipe)
    return Cohort(manifest)


def require_columns(manifest: Manifest, recipe: Recipe) -> None:
    """Require the columns that `recipe` names, except those that DICOM headers may provide."""
    find_metrics(to_list(recipe.metrics))
    for name in recipe.covariates:
        if normalize_header(name) in COLUMNS or find_named_columns(manifest.label_columns, name):
            raise XrayfuseError(f"--covariates {name} would reveal the label or the patient")
    names_by_option = {
        "--by": [Breakdown.parse(text).column for text in recipe.by],
        "--covariates": recipe.covariates,
        "--folds": [recipe.folds] if isinstance(recipe.folds, str) else [],
    }
    for option, names in names_by_option.items():
        for name in names:
            if not is_alias(name) and not find_named_columns(manifest.label_columns, name):
                find_column(manifest.table, name, option)


def apply_label_rules(recipe: Recipe, model: Model, settings: dict[str, Any]) -> Recipe:
    """Return `recipe` with the model's label rules, except those that `settings` override."""
    options = merge_settings(settings).get("data") or {}
    overridden = {key for key, value in options.items() if value is not None}
    if overridden & {"classes", "positive"}:
        overridden |= {"classes", "positive"}
    inherited = {key: rule for key, rule in model.label_rules.items() if key not in overridden}
    return replace(recipe, data=replace(recipe.data, **inherited))


def hash_cohort(cohort: Cohort, uses_sha256: bool = False) -> str:
    """Hash every image's content and table cells, but not its path. 0.3.0 used SHA-256."""
    keys = cohort.images.file_digests.tolist() if uses_sha256 else cohort.images.keys
    cells = pd.util.hash_pandas_object(cohort.table.drop(columns="path"), index=False)
    return hash_values(keys, cells.tolist())
