"""Fits a model on all images, without scoring or saving it. The estimators use this."""

from typing import Any

import pandas as pd

from xrayfuse.console import is_rank_zero
from xrayfuse.data.plan import plan_single_fit
from xrayfuse.data.sources import Sources, StrPath
from xrayfuse.model.configs import load_base_recipe
from xrayfuse.model.model import Model
from xrayfuse.model.recipe import Recipe
from xrayfuse.results.output import open_temporary_workspace
from xrayfuse.runtime.ranks import Ranks
from xrayfuse.stages.decode import decode_images
from xrayfuse.stages.extract import compute_features
from xrayfuse.stages.heads import fit_split
from xrayfuse.stages.index import index_images
from xrayfuse.stages.job import enforce_cache_limit, run_job
from xrayfuse.stages.pipeline import build_pipeline
from xrayfuse.stages.split import finalize_task
from xrayfuse.workflows.arguments import prepare_arguments


@prepare_arguments
@enforce_cache_limit
def fit_model(
    source: Sources, config: StrPath | None = None, **settings: Any
) -> tuple[Model, pd.DataFrame]:
    """Return the model, and the table of the images that were used."""
    recipe = Recipe.from_settings(
        load_base_recipe(config, "features" in settings), settings, {"source": source}
    )

    def run_stages(ranks: Ranks) -> tuple[Model, pd.DataFrame] | None:
        with open_temporary_workspace() as workspace:
            data = decode_images(build_pipeline(recipe), index_images(recipe))
            data.cohort.table["split"] = ""
            finalize_task(data.cohort)
            split = plan_single_fit(data.cohort, recipe.seed).final
            features = compute_features(data, [split], workspace, ranks)
            if not is_rank_zero():
                return None
            return fit_split(features, split)[0], data.cohort.table

    return run_job(recipe.trainer, run_stages)
