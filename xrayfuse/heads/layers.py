"""The modules that fitted heads and selectors are composed of. Each maps (B, D) to (B, K)."""

from dataclasses import dataclass

from torch import Tensor

from xrayfuse.heads.products import compute_rbf
from xrayfuse.runtime.modules import FittedModule

# Keeps the score of a class with zero probability finite.
MIN_PROBABILITY = 1e-3


@dataclass(eq=False, repr=False)
class Linear(FittedModule):
    """An affine map with `weights` of shape (D, K)."""

    weights: Tensor
    bias: Tensor

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.weights + self.bias


@dataclass(eq=False, repr=False)
class RBFKernel(FittedModule):
    """The RBF kernel between each input and each of `rows`, whose squared norms are `norms`."""

    rows: Tensor
    norms: Tensor
    gamma: float

    def forward(self, features: Tensor) -> Tensor:
        norms = features.square().sum(dim=1)
        return compute_rbf(features @ self.rows.T, norms, self.norms, self.gamma)


@dataclass(eq=False, repr=False)
class ColumnSelection(FittedModule):
    columns: Tensor

    def forward(self, features: Tensor) -> Tensor:
        return features.index_select(1, self.columns)


@dataclass(eq=False, repr=False)
class SmoothedLog(FittedModule):
    """Converts probabilities to scores."""

    def forward(self, probabilities: Tensor) -> Tensor:
        return (probabilities + MIN_PROBABILITY).log()
