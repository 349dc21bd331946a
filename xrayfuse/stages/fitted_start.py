"""The fitted start of fine-tuning: a ridge head on the frozen network and the fixed features."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xrayfuse.data.plan import Split, make_inner_folds
from xrayfuse.fusion.fitting import Fitter
from xrayfuse.fusion.fusion import Block, Fusion
from xrayfuse.fusion.predictor import Predictor
from xrayfuse.fusion.scaling import MAX_Z_SCORE
from xrayfuse.heads.base import fit_head
from xrayfuse.heads.matrix import FeatureMatrix
from xrayfuse.heads.products import map_chunks
from xrayfuse.heads.ridge import Ridge
from xrayfuse.heads.targets import adapt_to_targets
from xrayfuse.networks.fitted_output import FittedOutput
from xrayfuse.runtime.modules import as_tensor
from xrayfuse.stages.decode import DecodedData
from xrayfuse.tasks.objectives import Objective


class FittedStart(NamedTuple):
    """A linear model, whose logits for an image are `output(embedding)` plus its `offsets`.

    Attributes:
        offsets: A row for each image. For a validation image, it is the fixed blocks' share. For
            a training image, it gives the logits of a head that was fitted without that image.
    """

    output: FittedOutput
    offsets: np.ndarray


def fit_start(
    blocks: list[Block], data: DecodedData, split: Split, objective: Objective
) -> FittedStart:
    """Fit on `split.train` only, so that validation can judge it. The network's block is last."""
    blocks = [replace(block, select=[]) for block in blocks]  # A selector need not be linear.
    targets, device = data.cohort.targets, data.pipeline.device
    fitter = Fitter(blocks, data.task, targets, seed=split.seed, device=device)
    folds = make_inner_folds(data.cohort, replace(split, val=split.val[:0]))
    predictor = fitter.fit("ridge", split.train, folds).predictor
    output = _build_output(predictor, objective)

    # A head has memorised its training rows, so its own errors there would leave no gradient.
    offsets = np.zeros((len(data.cohort), objective.width), np.float32)
    for model, rows in [
        (predictor, split.development),
        *_cross_fit(predictor, fitter, split.train, folds),
    ]:
        offsets[rows] = _compute_offsets(model, output, objective, blocks, rows)
    return FittedStart(output, offsets)


def _cross_fit(
    predictor: Predictor, fitter: Fitter, rows: np.ndarray, folds: list[np.ndarray]
) -> Iterator[tuple[Predictor, np.ndarray]]:
    """Yield each fold of `rows`, with a copy of `predictor` whose head was fitted without it."""
    y = fitter.task.to_y(fitter.targets[rows])
    _, fused = Fusion.fit_transform(fitter.blocks, [], rows, y, fitter.seed, fitter.device)
    features = FeatureMatrix(fused, fitter.device)
    for fold in folds:
        train = np.flatnonzero(~np.isin(rows, fold))
        head = adapt_to_targets(Ridge(**predictor.tuned), fitter.task.target_type)
        yield replace(predictor, head=fit_head(head, features.take_rows(train), y[train])), fold


@torch.no_grad()
def _compute_offsets(
    predictor: Predictor,
    output: FittedOutput,
    objective: Objective,
    blocks: list[Block],
    rows: np.ndarray,
) -> np.ndarray:
    """Return the logits of `predictor` minus those of `output`."""

    def compute_chunk(chunk: np.ndarray) -> np.ndarray:
        features = [as_tensor(block.values[chunk]) for block in blocks]
        logits = _to_objective_units(predictor.compute_logits(*features), objective)
        return (logits - output(features[-1])).numpy()

    return map_chunks(compute_chunk, rows)


def _to_objective_units(logits: Tensor, objective: Objective) -> Tensor:
    return (logits - objective.offset) / objective.scale + objective.logit_shifts


def _build_output(predictor: Predictor, objective: Objective) -> FittedOutput:
    """Return the last block's share of a linear `predictor`, in the units of `objective`."""
    assert predictor.fusion
    scaler, calibrate = predictor.fusion.scalers[-1], predictor.calibration.compute_logits
    width = len(scaler.mean)
    scores = predictor.head.weights[-width:] * predictor.fusion.weights[-1]
    weights = calibrate(scores) - calibrate(torch.zeros_like(scores))
    for damping in list(predictor.fusion.block_steps[-1].children())[1:]:
        weights = damping(weights.T).T  # It is a symmetric linear map.
    baselines = [scaler.baseline[None] for scaler in predictor.fusion.scalers]
    output = FittedOutput(width, objective.width, MAX_Z_SCORE)
    state = {
        "mean": scaler.mean,
        "factor": scaler.factor,
        "weights": weights / objective.scale,
        "bias": _to_objective_units(predictor.compute_logits(*baselines)[0], objective),
    }
    output.load_state_dict(output.state_dict() | state)
    return output
