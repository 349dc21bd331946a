"""The decode stage: preprocesses the images into the cache, at each size that a block needs."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from xrayfuse.console import print_note
from xrayfuse.data.cohort import Cohort
from xrayfuse.errors import XrayfuseError
from xrayfuse.evaluation.breakdown import parse_cohort_column, report_invalid_cells
from xrayfuse.io.cache import ShardedArray
from xrayfuse.io.column_types import ColumnType
from xrayfuse.stages.pipeline import Pipeline, validate_head
from xrayfuse.tasks.base import Task

MAX_CATEGORIES = 100


@dataclass(frozen=True)
class DecodedData:
    """The usable images of a cohort, as the inputs of `pipeline`. `resized` is keyed by size."""

    pipeline: Pipeline
    cohort: Cohort
    resized: dict[int, ShardedArray]
    covariates: pd.DataFrame | None
    seconds: float

    @property
    def task(self) -> Task:
        return self.cohort.task.with_goal(self.pipeline.recipe.threshold)


def decode_images(pipeline: Pipeline, cohort: Cohort) -> DecodedData:
    recipe, preprocessor = pipeline.recipe, pipeline.preprocessor
    cohort.task.with_goal(recipe.threshold)  # Validates the goal.
    validate_head(pipeline, cohort.task, len(cohort))
    start_time = time.perf_counter()
    sizes = {block.size for block in pipeline.blocks}
    preprocessor.use_masks(cohort.table, recipe.preprocess.masks)
    preprocessor.trained_with_custom_masks = bool(preprocessor.masks)
    width = sum(block.width for block in pipeline.blocks)
    cohort = cohort.decode(sizes, preprocessor, recipe.skip_unreadable, width)
    resized = cohort.images.load_resized(sizes, preprocessor)
    covariates = _read_covariates(cohort, recipe.covariates)
    return DecodedData(pipeline, cohort, resized, covariates, time.perf_counter() - start_time)


def _read_covariates(cohort: Cohort, names: Sequence[str]) -> pd.DataFrame | None:
    """Return each covariate as floats or as categories, and report what will be imputed."""
    covariates = {}
    for name in names:
        column = parse_cohort_column(cohort, name, "--covariates")
        report_invalid_cells(column)
        is_category = column.type is ColumnType.CATEGORY
        if is_category and (value_count := column.cells.nunique()) > MAX_CATEGORIES:
            raise XrayfuseError(
                f"--covariates {name} has {value_count:,} different values, like free text"
            )
        values = column.numbers
        if is_category:
            values = column.cells.mask(column.cells.isin(column.invalid), "")
        if missing_count := (values.isna() | (values == "")).sum():
            print_note(f"{missing_count:,} images have no {name}. Each fold imputes it.")
        covariates[name] = values.reset_index(drop=True)
    return pd.DataFrame(covariates) if covariates else None
