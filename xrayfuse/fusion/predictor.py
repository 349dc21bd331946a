"""Everything that is fitted after the features, as one module."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xrayfuse.fusion.covariates import CovariateEncoder
from xrayfuse.fusion.fusion import Fusion
from xrayfuse.heads.adapters import as_head_module
from xrayfuse.runtime.modules import FittedModule, apply_in_chunks, get_device
from xrayfuse.tasks.calibration import Calibrator


@dataclass(eq=False, repr=False)
class Predictor(FittedModule):
    """Maps feature blocks, each (B, D), to calibrated outputs.

    Attributes:
        fusion: None if the head is a network's own output layer.
        head: A module. The constructor also accepts a fitted estimator.
        width: The number of columns that reach the head.
        tuned: The option values that tuning chose.
        covariates: If it is not None, its output is the last block.
    """

    fusion: Fusion | None
    head: Any
    calibration: Calibrator
    width: int
    tuned: dict[str, Any]
    covariates: CovariateEncoder | None = None
    covariate_weight: float = 0.0

    def __post_init__(self) -> None:
        self.head = as_head_module(self.head)

    def forward(self, *blocks: Tensor) -> Tensor:
        return self.calibration(self.compute_scores(*blocks))

    def compute_logits(self, *blocks: Tensor) -> Tensor:
        return self.calibration.compute_logits(self.compute_scores(*blocks))

    def compute_scores(self, *blocks: Tensor) -> Tensor:
        image_blocks = blocks[:-1] if self.covariates else blocks
        features = self.fusion(*image_blocks) if self.fusion else image_blocks[0]
        if self.covariates:
            features = torch.cat([features, self.covariate_weight * blocks[-1]], dim=1)
        return self.head(features)

    def compute_outputs(self, blocks: Sequence[np.ndarray]) -> np.ndarray:
        """Apply `forward` to arrays, in chunks."""
        return apply_in_chunks(self, blocks, get_device(self))
