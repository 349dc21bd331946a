"""Combines the folds' models into the saved model, instead of training one more network."""

import time
from dataclasses import replace

import numpy as np
import torch

from xrayfuse.data.plan import Plan
from xrayfuse.features.blocks import NETWORK
from xrayfuse.fusion.fusion import Block
from xrayfuse.fusion.predictor import Predictor
from xrayfuse.fusion.scaling import Scaler
from xrayfuse.heads.layers import Linear
from xrayfuse.heads.products import map_chunks
from xrayfuse.model.fold_ensemble import FoldEnsemble
from xrayfuse.model.model import Model
from xrayfuse.runtime.modules import apply_in_chunks, as_tensor
from xrayfuse.stages.extract import Features
from xrayfuse.stages.heads import fit_outlier_detector, fit_split

MAX_BASELINE_ROWS = 512


def fit_fold_ensemble(features: Features, plan: Plan) -> tuple[Model, float]:
    """Return a model that averages the folds' logits, and the seconds that fitting it took.

    Its calibration and thresholds are fitted on each fold's logits for its own test rows.
    """
    data, task, start_time = features.data, features.data.task, time.perf_counter()
    models = [fit_split(features, split, detects_shift=False)[0] for split in plan.scored]
    members = [model.predictor for model in models]
    fold_blocks = [features.load_blocks(split) for split in plan.scored]

    test_rows = [split.test for split in plan.scored]
    logits = np.concatenate(list(map(_compute_logits, members, fold_blocks, test_rows)))
    targets = data.cohort.targets[np.concatenate(test_rows)]
    calibration = task.calibrator.fit(logits, task.to_y(targets))
    thresholds = task.decisions.fit_thresholds(calibration.transform(logits), targets)

    baseline_rows = np.random.default_rng(0).permutation(plan.final.development)[:MAX_BASELINE_ROWS]
    scalers = [
        Scaler.fit(as_tensor(block.values[baseline_rows]), block.is_histogram)
        for block in fold_blocks[0][:-1] + [blocks[-1] for blocks in fold_blocks]
    ]
    width = logits.shape[1]
    identity = Linear(torch.eye(width), torch.zeros(width))
    networks = [model.blocks[-1] for model in models]
    for fold, network in enumerate(networks):
        network.name = f"{NETWORK}-fold-{fold}"
    model = replace(
        models[0],
        blocks=data.pipeline.fixed_blocks + networks,
        predictor=Predictor(FoldEnsemble(members, scalers), identity, calibration, width, {}),
        outlier_detector=fit_outlier_detector(data, plan.final),
        thresholds=thresholds,
    )
    return model, time.perf_counter() - start_time


def _compute_logits(predictor: Predictor, blocks: list[Block], rows: np.ndarray) -> np.ndarray:
    def compute_chunk(chunk: np.ndarray) -> np.ndarray:
        return apply_in_chunks(predictor.compute_logits, [block.values[chunk] for block in blocks])

    return map_chunks(compute_chunk, rows)
