"""Run a model's module over files: listing, decoding, batching and the table of results."""

from collections.abc import Iterator
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xrayfuse.console import show_progress
from xrayfuse.data.inputs import normalize_inputs, read_inputs
from xrayfuse.data.options import DataOptions
from xrayfuse.errors import NotAnImageError, UnreadableImageError, XrayfuseError
from xrayfuse.evaluation.summaries import summarize_thumbnails
from xrayfuse.features.base import MIN_IMAGES_TO_OPTIMISE
from xrayfuse.io.files import Inputs
from xrayfuse.io.rendering import decode_batches
from xrayfuse.model.covariates import add_covariate_reasons, encode_covariates
from xrayfuse.model.diagnostics import (
    add_metadata_reasons,
    build_prediction_table,
    report_diagnostics,
    report_shift,
)
from xrayfuse.model.module import Details, XrayModule
from xrayfuse.runtime.batches import PendingOutputs, run_with_oom_retry
from xrayfuse.runtime.devices import parse_device

if TYPE_CHECKING:
    from xrayfuse.model.model import Model

SUMMARY_LENGTH = 116  # Of `summarize_thumbnails`.


class PredictionResult(NamedTuple):
    """The head's scores, the task's outputs, diagnostics and thumbnail summaries.

    The arrays hold NaN for unreadable images.
    """

    scores: np.ndarray
    outputs: np.ndarray
    diagnostics: pd.DataFrame
    summaries: np.ndarray

    @property
    def is_read(self) -> pd.Series:
        return (self.diagnostics["error"] == "") & (self.diagnostics["skipped"] == "")

    def require_all_read(self, paths: pd.Series) -> None:
        for row in self.diagnostics[~self.is_read].itertuples():
            raise XrayfuseError(f"{paths[row.Index]}: {row.error or row.skipped}")


def predict_inputs(
    model: "Model", inputs: Any, device: str | None, masks: str | None
) -> pd.DataFrame:
    rows = list_inputs(model, normalize_inputs(inputs), masks)
    result = predict_rows(model, rows, parse_device(device))
    return report_diagnostics(build_table(model, rows, result))


def list_inputs(
    model: "Model", inputs: Inputs, masks: str | None = None, options: DataOptions | None = None
) -> pd.DataFrame:
    """Return a row for each image, and register the user's `masks` with the preprocessor."""
    rows = read_inputs(inputs, options)
    model.require_covariates(rows)
    model.preprocessor.use_masks(rows, masks)
    return rows


def predict_rows(model: "Model", rows: pd.DataFrame, device: torch.device) -> PredictionResult:
    """Predict the images in `rows["path"]`. Nothing is written to the cache."""
    row_count, module = len(rows), model.module.to(device).eval()
    if row_count >= MIN_IMAGES_TO_OPTIMISE:
        module = module.replace_extractors(extractor.optimize() for extractor in module.extractors)
    scores = np.full((row_count, len(model.classes)), np.nan, np.float32)
    outputs = np.full((row_count, len(model.task.formatter.output_columns)), np.nan)
    reasons, warnings, imputed, errors, skipped = np.full((5, row_count), "", object)
    summaries = np.full((row_count, SUMMARY_LENGTH), np.nan, np.float32)
    failures: dict[int, UnreadableImageError] = {}
    min_side = model.preprocessor.get_min_side({block.size for block in model.blocks})

    def launch_batches() -> Iterator[tuple[list[int], np.ndarray, PendingOutputs]]:
        paths = rows["path"].tolist()
        for indices, metadata, images, masks in decode_batches(
            paths, model.preprocessor, failures, min_side
        ):
            covariates, imputed[indices] = encode_covariates(
                model.predictor.covariates, rows.iloc[indices].reset_index(drop=True), metadata
            )
            yield indices, metadata, compute_batch(module, images, masks, covariates)

    # Launch the next batch before waiting for this one, so that a GPU is never idle.
    batches: Iterator[Any] = chain(launch_batches(), [None])
    with show_progress("Predicting", row_count) as advance:
        for (indices, metadata, pending), _ in pairwise(batches):
            *arrays, codes, peaks = pending.wait_for_arrays()
            scores[indices], outputs[indices], summaries[indices] = arrays
            for block, peak in zip(model.blocks, peaks.T, strict=False):
                block.require_finite(peak)
            batch_rows = rows.iloc[indices].reset_index(drop=True)
            outlier_codes, warning_codes = codes.astype(int).T
            reasons[indices] = describe_outliers(model, outlier_codes, batch_rows, metadata)
            warnings[indices] = model.preprocessor.describe_warnings(warning_codes)
            advance(len(indices))
    for index, failure in failures.items():
        (skipped if isinstance(failure, NotAnImageError) else errors)[index] = failure.cause
    diagnostics = {"unusual": reasons != "", "unusual_reason": reasons, "imputed": imputed}
    diagnostics |= {"mask_warning": warnings, "error": errors, "skipped": skipped}
    return PredictionResult(scores, outputs, pd.DataFrame(diagnostics), summaries)


def build_table(model: "Model", rows: pd.DataFrame, result: PredictionResult) -> pd.DataFrame:
    report_shift(model.outlier_detector, rows, result.summaries, result.diagnostics)
    table = build_prediction_table(
        model.task, rows, result.outputs, model.thresholds, result.diagnostics
    )
    return table.astype({"path": str}).assign(model=model.id)  # Releases in-memory images.


def describe_outliers(
    model: "Model", codes: np.ndarray, rows: pd.DataFrame, metadata: np.ndarray
) -> np.ndarray:
    """Return why each image is unusual, from its pixels, stated view and covariates, or ""."""
    reasons = model.outlier_detector.describe_codes(codes)
    reasons = add_metadata_reasons(reasons, rows, metadata, model.label_rules)
    return add_covariate_reasons(reasons, model.predictor.covariates, rows, metadata)


def call_module(
    module: XrayModule, images: list[Tensor], masks: list, *covariates: np.ndarray
) -> Details:
    """Call `module` with the fields of a `DecodedBatch`, and the covariate block if any."""
    has_masks = any(mask is not None for mask in masks)
    blocks = map(torch.from_numpy, covariates)
    return module(images, *blocks, masks=masks if has_masks else None, details=True)


@torch.no_grad()
def compute_batch(
    module: XrayModule, images: list[Tensor], masks: list, covariates: list[np.ndarray]
) -> PendingOutputs:
    """Compute the scores, outputs, summaries, the two codes and each block's largest magnitude."""

    def compute_columns(inputs: list) -> list[Tensor]:
        details = call_module(module, *inputs)
        summaries = summarize_thumbnails(details.preprocessed.thumbnails)
        codes = torch.stack([details.outlier_codes, details.warning_codes], dim=1)
        peaks = torch.stack([block.abs().amax(dim=1) for block in details.features], dim=1)
        return [details.scores, details.outputs, summaries, codes, peaks]

    parts = run_with_oom_retry(compute_columns, [images, masks, *covariates])
    (packed,), event = PendingOutputs.copy_to_host([torch.cat(parts, dim=1)])
    return PendingOutputs(list(packed.split([part.shape[1] for part in parts], dim=1)), event)
