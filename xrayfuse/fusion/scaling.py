"""Column standardisation."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from xrayfuse.heads.moments import compute_column_moments
from xrayfuse.runtime.modules import FittedModule

# In standard deviations. A column that is nearly always zero must not outweigh all others.
MAX_Z_SCORE = 8
MIN_FREQUENCY = 1e-30  # The gradient of the square root is infinite at 0.


@dataclass(eq=False, repr=False)
class Scaler(FittedModule):
    """Standardises and clips columns. With `takes_root`, it takes their square root first."""

    takes_root: bool
    mean: Tensor
    factor: Tensor

    chunk_values = 2**18

    @classmethod
    def fit(cls, X: Tensor, takes_root: bool) -> Self:
        mean, variance = compute_column_moments(X, takes_root)
        deviation = variance.sqrt()
        is_constant = deviation <= 1e-6 * mean.abs() + 1e-30
        return cls(takes_root, mean.float(), torch.where(is_constant, 0, 1 / deviation).float())

    @property
    def baseline(self) -> Tensor:
        """The input row that is scaled to zero."""
        return self.mean.square() if self.takes_root else self.mean

    def forward(self, features: Tensor) -> Tensor:
        if self.takes_root:
            features = features.clamp(min=MIN_FREQUENCY).sqrt_()
        return (features - self.mean).mul_(self.factor).clamp_(-MAX_Z_SCORE, MAX_Z_SCORE)
