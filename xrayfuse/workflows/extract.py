"""The `extract` command: computes the features of images, for use elsewhere."""

import os
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from xrayfuse.console import is_rank_zero, print_note
from xrayfuse.data.cohort import Cohort
from xrayfuse.data.manifest import Manifest, read_manifest
from xrayfuse.data.sources import Sources, StrPath
from xrayfuse.data.training_index import NEW, TRAINING_ROLES, TrainingIndex
from xrayfuse.errors import XrayfuseError
from xrayfuse.features.blocks import build_blocks, resolve_interpolation
from xrayfuse.features.extraction import get_cached_features
from xrayfuse.model.command_settings import require_applicable_to_data
from xrayfuse.model.configs import load_base_recipe
from xrayfuse.model.model import Model
from xrayfuse.model.recipe import Recipe, to_list
from xrayfuse.model.saving import find_model_directory, load_model
from xrayfuse.model.source_runs import build_preprocessor, require_source_preprocessing
from xrayfuse.preprocess.options import PreprocessOptions
from xrayfuse.results.feature_files import get_writer
from xrayfuse.results.output import open_output_file
from xrayfuse.runtime.devices import choose_device
from xrayfuse.runtime.ranks import Ranks
from xrayfuse.stages.block_features import extract_blocks
from xrayfuse.stages.checks import mark_seen_rows
from xrayfuse.stages.index import apply_label_rules
from xrayfuse.stages.job import enforce_cache_limit, run_job
from xrayfuse.workflows.arguments import prepare_arguments


@prepare_arguments
@enforce_cache_limit
def extract(
    source: Sources | None = None,
    out: StrPath | None = None,
    config: StrPath | None = None,
    *,
    run: StrPath | None = None,
    allow: Collection[str] = (),
    overwrite: bool = False,
    **settings: Any,
) -> Path | pd.DataFrame:
    """Compute the unscaled features of images.

    Args:
        source: One or several data sets, with or without labels; or a DataFrame or images.
        out: A Parquet, NPZ or CSV file to write them to. It may be larger than the memory.
        config: A recipe whose features and preprocessing to take. By default `default`,
            unless `features` or `run` is given.
        run: Take this run's label rules, preprocessing, features and trained network. `features`
            then replaces its fixed features, and `split` tells what the run did with each image.
        allow: Classes, modules or packages that the model may use, besides the trusted ones.
        overwrite: Replace earlier features in `out`.
        **settings: Override the recipe, as in `features=["lbp", "resnet18"]`.

    Returns:
        `out`, or without it a DataFrame: `path`, `label`, `group`, `split`, the source's other
        columns, and then the features.

    Examples:
        >>> import xrayfuse
        >>> xrayfuse.extract("xrays", features=["lbp"]).filter(regex="^lbp_").shape[1]
        3776
    """
    write = get_writer(Path(out)) if out else None
    base = load_base_recipe(config, bool(run) or "features" in settings)
    recipe = Recipe.from_settings(
        base, settings, {"network": None}, {"source": source} if source else {}
    )
    inputs = [config, recipe.as_dict()]

    def run_stages(ranks: Ranks) -> Path | pd.DataFrame | None:
        output = open_output_file(out, "extract", inputs, overwrite) if out else nullcontext()
        with output as temporary_file:
            model = load_model(run, allow) if run else None
            manifest = _read_manifest(recipe, model, settings)
            require_applicable_to_data(manifest.inapplicable_options, settings)
            parts = to_list(recipe.resolve_defaults().features)
            blocks = build_blocks(parts, recipe.seed, recipe.precision)
            if run and model:
                require_source_preprocessing(model.preprocessor, blocks)
                _require_same_preprocessing(model, settings)
                run_directory = find_model_directory(run).resolve().parent
                index = _load_training_index(run_directory, run)
                keeps_all = "features" not in base | settings
                blocks += [block for block in model.blocks if keeps_all or block.kind == "network"]
                preprocessor = model.preprocessor
            else:
                preprocessor = build_preprocessor(recipe.preprocess, blocks)
            if not blocks:
                raise XrayfuseError("there is nothing to extract: give --features")

            device, sizes = choose_device(recipe.trainer), {block.size for block in blocks}
            preprocessor.to(device).use_masks(manifest.table, recipe.preprocess.masks)
            width = sum(block.width for block in blocks)
            cohort = Cohort(manifest).decode(sizes, preprocessor, recipe.skip_unreadable, width)
            resized = cohort.images.load_resized(sizes, preprocessor)
            extract_blocks(blocks, resized, device, ranks)
            if not is_rank_zero():
                return None

            splits = (
                _get_split_names(cohort, index, run_directory) if run else cohort.table["split"]
            )
            splits = mark_seen_rows(splits, cohort, blocks, recipe.match_patients is not False)
            names = [name for block in blocks for name in block.get_column_names()]
            metadata = _build_metadata(cohort, splits, names)
            features = [get_cached_features(block, resized[block.size], device) for block in blocks]
            if not (out and write and temporary_file):
                values = np.hstack([block[:] for block in features])
                return metadata.join(pd.DataFrame(values, columns=names, copy=False))
            write(temporary_file, metadata, names, features)
        print_note(f"Wrote {len(cohort):,} images × {len(names):,} features to {out}.")
        return Path(out)

    return run_job(recipe.trainer, run_stages)


def _require_same_preprocessing(model: Model, settings: dict[str, Any]) -> None:
    requested = replace(Recipe.from_settings(settings, {"features": []}).preprocess, masks=None)
    resolved = resolve_interpolation(requested, model.blocks)
    if requested != PreprocessOptions() and model.preprocessor.options not in (requested, resolved):
        raise XrayfuseError("--run uses its own preprocessing; leave --preprocess out")


def _load_training_index(run_directory: Path, run: StrPath) -> TrainingIndex:
    if not (index := TrainingIndex.load(run_directory)):
        raise XrayfuseError(
            f"{os.fspath(run)} has no seen.npz, so its training images cannot be marked"
        )
    if not index.can_match_patients:
        print_note(
            "This run's patients cannot be recognised here, so `split` marks only images and their "
            "near-duplicates."
        )
    return index


def _build_metadata(
    cohort: Cohort, splits: np.ndarray | pd.Series, feature_names: list[str]
) -> pd.DataFrame:
    """Return the columns that precede the features. A source's clashing names get a prefix."""
    table = cohort.table[["path", "label"]].astype(str).assign(group=cohort.groups, split=splits)
    reserved = {*table, *feature_names, "X", "names"}
    renamed = {name: f"original_{name}" for name in reserved}
    return table.join(cohort.manifest.other_columns.rename(columns=renamed))


def _read_manifest(recipe: Recipe, model: Model | None, settings: dict[str, Any]) -> Manifest:
    """Read the labels as the run did, unless its rules do not fit them."""
    read = partial(
        read_manifest, task=recipe.task, labelled=False, keep_missing=recipe.skip_unreadable
    )
    with_rules = apply_label_rules(recipe, model, settings) if model else recipe
    if with_rules.data == recipe.data:
        return read(recipe.build_sources())
    try:
        return read(with_rules.build_sources())
    except XrayfuseError as error:
        manifest = read(recipe.build_sources())
        print_note(
            f"The labels stay as they are, because the run's label rules do not apply: {error}"
        )
        return manifest


def _get_split_names(cohort: Cohort, index: TrainingIndex, run_directory: Path) -> np.ndarray:
    """Return each image's `split` in the run's splits.csv, and else its role in `index`."""
    roles = index.assign_roles(cohort)
    if index.split_names is not None:
        names = index.look_up(cohort, index.split_names)
    elif (file := run_directory / "splits.csv").is_file():  # Formats 1 to 3 can match only paths.
        splits = pd.read_csv(file, dtype=str).drop_duplicates("path").set_index("path")["split"]
        if "val" not in splits.to_numpy():
            roles[roles == "val"] = "train"
        names = cohort.table["path"].map(splits).fillna(NEW).to_numpy()
    else:
        return roles.astype(str)
    is_listed = np.isin(roles, TRAINING_ROLES) & ~np.isin(names, (NEW, "test"))
    return np.where(is_listed, names, roles).astype(str)
