"""Explains a model's decision for one image."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from xrayfuse.errors import UnreadableImageError, XrayfuseError
from xrayfuse.explanation.decision import Decision
from xrayfuse.explanation.geometry import ImageGeometry
from xrayfuse.explanation.gradcam import compute_grad_cam, compute_stage_grad_cam
from xrayfuse.explanation.occlusion import compute_occlusion_maps
from xrayfuse.features.deep import Embedding
from xrayfuse.features.view_average import ViewAverage
from xrayfuse.io.rendering import decode_batches
from xrayfuse.model.covariates import encode_covariates
from xrayfuse.model.diagnostics import clear_flagged_predictions
from xrayfuse.model.inference import call_module, describe_outliers
from xrayfuse.model.model import Model
from xrayfuse.runtime.devices import parse_device
from xrayfuse.runtime.precision import use_full_precision

GRID = 8
GRID_RANGE = range(3, 33)
MIN_EVIDENCE = 1e-3  # In log-odds. Less is rounding error, which must not be drawn as evidence.


@dataclass
class Explanation:
    """All maps have the shape of `pixels`: the image, reduced to 1,024 pixels if it is larger.

    Attributes:
        prediction: Empty, or NaN for a number, if the image is unusual.
        target: The class, finding or quantity that is explained; `caption` gives its result.
        outputs: The probabilities, or the prediction and its interval.
        evidence: The drop in the target's evidence, in `unit`, when a window around a pixel is
            occluded. It is negative where the window contradicts the target.
        grad_cams: The Grad-CAM of each network, by block name.
        shares: Each block's Shapley value. The absolute values sum to 1.
        seen: A bool mask of the pixels that remain after `frame`, `trim` and `lungs`.
        lungs: A bool mask, or None if it is implausible; `mask_warning` then says why.
        unusual_reason: Why the image is flagged as an outlier, or "".
    """

    prediction: str | float
    target: str
    caption: str
    unit: str
    outputs: np.ndarray
    probabilities: dict[str, float]
    pixels: np.ndarray
    evidence: np.ndarray
    grad_cams: dict[str, np.ndarray]
    shares: dict[str, float]
    seen: np.ndarray
    lungs: np.ndarray | None
    mask_warning: str
    unusual_reason: str

    @property
    def unusual(self) -> bool:
        return bool(self.unusual_reason)

    @property
    def evidence_in_lungs(self) -> float:
        """The fraction of positive evidence inside the lungs. NaN without lungs or evidence."""
        return self._compute_lung_fraction(self.evidence.clip(min=0))

    @property
    def area_in_lungs(self) -> float:
        """The fraction of `seen` inside the lungs: the chance level of `evidence_in_lungs`."""
        return self._compute_lung_fraction(self.seen)

    def _compute_lung_fraction(self, values: np.ndarray) -> float:
        if self.lungs is None or not values.any():
            return np.nan
        return float(values[self.lungs].sum(dtype=float) / values.sum(dtype=float))


def explain_image(
    model: Model, path: str | os.PathLike[str], grid: int = GRID, device: str | None = None
) -> Explanation:
    """Explain the class that the model predicts for a file, or raise `UnreadableImageError`.

    Of several findings, it explains the first. It writes nothing.
    One model must not explain or predict in two threads at once.

    Args:
        grid: The number of occlusion windows along each side.
        device: Such as `cpu` or `cuda:1`. By default a GPU, if there is one.
    """
    row = pd.DataFrame({"path": [os.fspath(path)]})
    model.require_covariates(row)
    return explain_targets(model, row, (), grid, device)[0]


def explain_targets(
    model: Model,
    row: pd.DataFrame,
    targets: Sequence[int],
    grid: int = GRID,
    device: str | None = None,
) -> list[Explanation]:
    """Explain `targets`, or else the predicted ones, for the image in a table of one row."""
    if grid not in GRID_RANGE:
        raise XrayfuseError(f"--grid must be from {GRID_RANGE[0]} to {GRID_RANGE[-1]}, not {grid}")
    row, task, path = row.reset_index(drop=True), model.task, row["path"].iloc[0]
    failures: dict[int, UnreadableImageError] = {}
    batches = list(decode_batches([path], model.preprocessor, failures))
    if failures:
        raise failures[0]
    _, metadata, images, masks = batches[0]
    covariates, _ = encode_covariates(model.predictor.covariates, row, metadata)
    module = model.module.to(parse_device(device))
    stages: dict[int, list[Tensor]] = {}
    module = module.replace_extractors(
        _StageRecorder(block.module, stages.setdefault(index, []))
        if getattr(block.module, "has_stages", False)
        and not isinstance(block.extractor, ViewAverage)
        else block.extractor
        for index, block in enumerate(model.blocks)
    )
    with torch.no_grad(), use_full_precision(module.preprocessor.device):
        details = call_module(module, images, masks, *covariates)
        for block, features in zip(model.blocks, details.features, strict=False):
            block.require_finite(features.numpy(force=True))
        outputs, resized = details.outputs[0].numpy(force=True), details.preprocessed.resized
        box = details.preprocessed.boxes[0].tolist()
        geometry = ImageGeometry.from_file(path, model.preprocessor, box)
        (reason,) = describe_outliers(model, details.outlier_codes.numpy(force=True), row, metadata)
        table = task.formatter.build_table(outputs[None], model.thresholds[None]).assign(
            unusual=bool(reason)
        )
        targets = targets or task.decisions.select_explanation_targets(outputs, model.thresholds)
        decisions = [Decision(model.predictor, task, details.features, index) for index in targets]
        drops = compute_occlusion_maps(model.blocks, resized, stages, geometry, decisions, grid)
        names = [*(block.name for block in model.blocks), "covariates"]
        return [
            Explanation(
                prediction=clear_flagged_predictions(table)["prediction"][0],
                target=task.names[decision.target],
                caption=task.formatter.format_caption(outputs, model.thresholds, decision.target),
                unit=task.evidence_unit,
                outputs=outputs,
                probabilities=task.formatter.get_probabilities(outputs),
                pixels=geometry.pixels,
                evidence=geometry.project_map(np.where(np.abs(drop) < MIN_EVIDENCE, 0, drop)),
                grad_cams={
                    name: geometry.project_map(values).clip(min=0)
                    for name, values in _compute_grad_cams(model, resized, stages, decision)
                    if values is not None
                },
                shares=dict(zip(names, decision.compute_block_shares().tolist(), strict=False)),
                seen=geometry.project_map(np.ones((1, 1))) > 0,
                lungs=geometry.lungs,
                mask_warning=geometry.mask_warning,
                unusual_reason=reason,
            )
            for decision, drop in zip(decisions, drops, strict=True)
        ]


class _StageRecorder(Embedding):
    """Keeps the feature maps that the embedding is pooled from in the list `stages`."""

    network: Any

    def __init__(self, network: nn.Module, stages: list[Tensor]) -> None:
        super().__init__(network)
        self.stages = stages

    def extract(self, images: Tensor) -> Tensor:
        self.stages[:] = self.network.stages(images)
        return self.network.embed(self.stages)


def _compute_grad_cams(
    model: Model, resized: dict[int, Tensor], stages: dict[int, list[Tensor]], decision: Decision
) -> Iterator[tuple[str, np.ndarray | None]]:
    for index, block in enumerate(model.blocks):
        if not isinstance(block.extractor, Embedding):
            continue
        gradient = decision.compute_gradient(index)
        if index in stages:
            baseline = decision.baselines[index] if decision.baselines else None
            values = compute_stage_grad_cam(block.module, stages[index], gradient, baseline)
        else:
            values = compute_grad_cam(block.module, resized[block.size], gradient)
        yield block.name, values
