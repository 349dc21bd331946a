"""The `predict` command: applies a saved model to new images."""

import os
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pandas as pd

from xrayfuse.console import is_rank_zero
from xrayfuse.data.inputs import list_input_paths
from xrayfuse.data.sources import StrPath
from xrayfuse.errors import XrayfuseError
from xrayfuse.io.readers import read_file_uids
from xrayfuse.model.diagnostics import report_diagnostics
from xrayfuse.model.inference import build_table, list_inputs
from xrayfuse.model.recipe import Recipe
from xrayfuse.model.saving import load_model
from xrayfuse.results.detection import UID_COLUMNS
from xrayfuse.results.output import open_output_file
from xrayfuse.results.writing import write_table
from xrayfuse.runtime.devices import choose_device
from xrayfuse.runtime.ranks import Ranks
from xrayfuse.stages.job import run_job
from xrayfuse.stages.predict import predict_on_ranks
from xrayfuse.workflows.arguments import prepare_arguments

OUTPUT_SUFFIXES = (".csv", ".csv.gz", ".parquet")


@prepare_arguments
def predict(
    run: StrPath,
    inputs: Any,
    out: StrPath | None = None,
    *,
    masks: str | None = None,
    uids: bool = False,
    data: Mapping[str, Any] | None = None,
    trainer: Mapping[str, Any] | None = None,
    allow: Collection[str] = (),
    overwrite: bool = False,
) -> pd.DataFrame:
    """Apply a saved model to images.

    Args:
        run: A run, its directory, a loaded model, or a classifier such as
            `xrv:densenet121-res224-all`.
        inputs: Image files, directories, and tables that list images and their covariates; or a
            DataFrame, arrays, tensors and PIL images.
        out: A CSV or Parquet file to write the predictions to.
        masks: A directory of your own lung masks, for a model that uses masks.
        uids: Add each DICOM file's study, series and instance UIDs.
        data: The `--data.*` options that find a table's images.
        trainer: The devices, as in `{"devices": 2}`.
        allow: Classes, modules or packages that the model may use, besides the trusted ones.
        overwrite: Replace earlier predictions in `out`.

    Returns:
        A row for each image, in input order. `prediction` is empty for an image that cannot be
        read (see `error`) or is unusual (see `unusual_reason`).

    Examples:
        >>> import xrayfuse
        >>> xrayfuse.predict("runs/first", "scan.dcm").filter(regex="^p_").shape
        (1, 3)
    """
    if out and Path(out).suffix and not os.fspath(out).lower().endswith(OUTPUT_SUFFIXES):
        raise XrayfuseError(
            f"--out must end in {', '.join(OUTPUT_SUFFIXES)}, got {os.fspath(out)}. "
            "Choose another --out"
        )

    def run_stages(ranks: Ranks) -> pd.DataFrame | None:
        input_paths = list_input_paths(inputs) if out else []
        output = open_output_file(out, "predict", input_paths, overwrite) if out else nullcontext()
        with output as temporary_file:
            model = load_model(run, allow)
            options = Recipe.from_settings({"data": data or {}}).data
            rows = list_inputs(model, inputs, masks, options)
            result = predict_on_ranks(model, rows, choose_device(trainer or {}), ranks)
            if not is_rank_zero():
                return None
            table = report_diagnostics(build_table(model, rows, result))
            if uids:
                table[list(UID_COLUMNS)] = list(map(read_file_uids, table["path"]))
            if temporary_file:
                write_table(table, temporary_file)
        return table

    return run_job(trainer or {}, run_stages)
