"""Decides between a network's frozen and trained weights, by the head's validation loss."""

from dataclasses import replace
from typing import TypedDict

import numpy as np

from xrayfuse.data.plan import Split, make_inner_folds
from xrayfuse.fusion.fusion import Block
from xrayfuse.stages.decode import DecodedData
from xrayfuse.stages.heads import build_recipe_fitter
from xrayfuse.stats.bootstrap import compute_bootstrap_error


class HeadLosses(TypedDict):
    """The task's tuning losses on the validation images, and the error of their difference."""

    frozen: float
    tuned: float
    standard_error: float


def compare_heads(
    frozen: list[Block], tuned: list[Block], data: DecodedData, split: Split
) -> HeadLosses:
    """Fit the recipe's head on both sets of blocks, as `fit_predictor` does after training."""
    head, rows = data.pipeline.recipe.head, split.development
    fitters = [build_recipe_fitter(blocks, data, split) for blocks in (frozen, tuned)]
    reference = fitters[0].fit(head, rows, make_inner_folds(data.cohort, split)).predictor
    results = [
        replace(fitter, reference=reference).fit(head, rows, [split.val]) for fitter in fitters
    ]
    held_out = results[0].held_out_rows
    targets, groups = data.cohort.targets[held_out], data.cohort.groups[held_out]

    def compute_losses(indices: np.ndarray) -> list[float]:
        return [
            data.task.compute_tuning_loss(result.held_out_outputs[indices], targets[indices])
            for result in results
        ]

    frozen_loss, tuned_loss = compute_losses(np.arange(len(held_out)))
    error = compute_bootstrap_error(lambda indices: np.subtract(*compute_losses(indices)), groups)
    return HeadLosses(frozen=frozen_loss, tuned=tuned_loss, standard_error=error)


def is_tuned_better(losses: HeadLosses) -> bool:
    """Apply the one-standard-error rule, since the same images have already chosen the epoch."""
    return losses["tuned"] + losses["standard_error"] < losses["frozen"]
