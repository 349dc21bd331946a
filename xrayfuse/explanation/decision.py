"""The evidence for one target in one image, as a function of the image's features."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import comb

import numpy as np
import torch
from torch import Tensor

from xrayfuse.fusion.predictor import Predictor
from xrayfuse.tasks.base import Task

CHUNK_ROWS = 256


@dataclass
class Decision:
    """Needs only the predictor's scores, so it works with any head.

    Attributes:
        features: The image's row of each block, (1, D), on the predictor's device.
        target: The index of the class, finding or quantity to explain.
    """

    predictor: Predictor
    task: Task
    features: list[Tensor]
    target: int

    @property
    def baselines(self) -> list[Tensor]:
        """Each block's training mean. Empty for a network's own output layer, which has none."""
        if not self.predictor.fusion:
            return []
        means = [scaler.baseline for scaler in self.predictor.fusion.scalers]
        # Any covariates come last, and are centred.
        return means + [torch.zeros_like(block[0]) for block in self.features[len(means) :]]

    def compute_logits(self, blocks: Sequence[Tensor]) -> Tensor:
        """Return the logits of the image, then of each row. A block of one row is broadcast."""
        row_count = max(map(len, blocks))
        pairs = zip(self.features, blocks, strict=True)
        rows = [torch.cat([original, block.expand(row_count, -1)]) for original, block in pairs]
        return self.predictor.calibration.compute_logits(self.predictor.compute_scores(*rows))

    def compute_drops(self, logits: Tensor) -> Tensor:
        """Return the evidence of the first row minus that of each other row.

        The evidence is the log-odds, since a probability near 1 saturates, or the prediction.
        """
        evidence = self.task.compute_evidence(logits, self.target)
        return evidence[0] - evidence[1:]

    def clamp_to_baselines(self, blocks: Sequence[Tensor]) -> Sequence[Tensor]:
        """Clamp each feature between the image's value and the training mean."""
        if not self.baselines:
            return blocks
        bounds = zip(self.features, self.baselines, strict=True)
        return [
            block.clamp(torch.minimum(*pair), torch.maximum(*pair))
            for block, pair in zip(blocks, bounds, strict=True)
        ]

    def compute_block_shares(self) -> np.ndarray:
        """Return exact Shapley values against the training mean, scaled to an L1 norm of 1."""
        block_count = len(self.features)
        if block_count == 1:
            return np.ones(1)
        subsets = np.arange(2**block_count)
        is_included = (subsets[:, None] >> np.arange(block_count) & 1).astype(bool)
        pairs, chunks = list(zip(self.features, self.baselines, strict=True)), []
        for mask in torch.tensor(is_included, device=self.features[0].device).split(CHUNK_ROWS):
            blocks = [torch.where(mask[:, [index]], *pair) for index, pair in enumerate(pairs)]
            chunks.append(self.compute_drops(self.compute_logits(blocks)))
        drops = torch.cat(chunks).numpy(force=True)
        subset_counts = np.array([comb(block_count - 1, size) for size in range(block_count)])
        weights = 1 / (block_count * subset_counts)
        values = np.zeros(block_count)
        for index in range(block_count):
            excluding = subsets[~is_included[:, index]]
            gains = drops[excluding] - drops[excluding | 1 << index]
            values[index] = weights[is_included[excluding].sum(axis=1)] @ gains
        return values / (abs(values).sum() or 1)

    def compute_gradient(self, index: int) -> Tensor:
        """Return the gradient of the evidence with respect to one block, of shape (D,)."""
        blocks = list(self.features)
        blocks[index] = blocks[index].clone().requires_grad_()
        with torch.enable_grad():
            scores = self.predictor.compute_scores(*blocks)
            logits = self.predictor.calibration.compute_logits(scores)
            evidence = self.task.compute_evidence(logits, self.target)
        if not evidence.requires_grad:
            return self._compute_secants(index)
        return torch.autograd.grad(evidence, blocks[index])[0][0]

    def _compute_secants(self, index: int) -> Tensor:
        """Finite differences, for trees, neighbours and other packages' estimators.

        A tree is locally constant, so each step is long: from the image's value to one standard
        deviation beyond the training mean.
        """
        assert self.predictor.fusion
        scaler, row = self.predictor.fusion.scalers[index], self.features[index][0]
        offsets = row - scaler.mean
        steps = torch.where(scaler.factor > 0, offsets + (1 / scaler.factor).copysign(offsets), 0)
        secants, blocks = torch.zeros_like(row), list(self.features)
        for columns in steps.nonzero()[:, 0].split(CHUNK_ROWS):
            blocks[index] = row.repeat(len(columns), 1)
            blocks[index][torch.arange(len(columns)), columns] -= steps[columns]
            secants[columns] = self.compute_drops(self.compute_logits(blocks)) / steps[columns]
        return secants
