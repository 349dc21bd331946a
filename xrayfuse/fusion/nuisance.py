"""Attenuates the feature directions that vary with the scanner rather than the patient.

This is a soft form of nuisance attribute projection (Solomonoff et al. 2005). It approximates
augmenting all images, from augmented copies of a few.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from xrayfuse.runtime.modules import FittedModule

# A direction's variance is halved if scanner noise along it is this fraction of the block's.
HALF_VARIANCE_FRACTION = 1 / 300
# Weaker directions are specific to single images, so damping them would overfit.
RETAINED_FRACTION = 0.5


@dataclass(eq=False, repr=False)
class NuisanceDamping(FittedModule):
    """`directions` are orthonormal rows, and `losses` the fraction removed along each."""

    directions: Tensor
    losses: Tensor

    @classmethod
    def fit(cls, differences: Tensor, variance: float) -> Self:
        """`differences` are copies minus originals, and `variance` is the block's total."""
        copy_count = len(differences)
        values, vectors = torch.linalg.eigh((differences @ differences.T).cpu().double())
        cutoff = max(
            float(values[int((1 - RETAINED_FRACTION) * copy_count)]),
            1e-5 * float(values[-1]),
            1e-12,
        )
        values, vectors = values[values > cutoff], vectors[:, values > cutoff]
        directions = (vectors / values.sqrt()).T.to(differences) @ differences
        excess = (values - cutoff) / (copy_count * HALF_VARIANCE_FRACTION * (variance or 1))
        return cls(directions, (1 - (1 + excess) ** -0.5).to(differences))

    def forward(self, features: Tensor, out: Tensor | None = None) -> Tensor:
        components = features @ self.directions.T * self.losses
        return torch.addmm(features, components, self.directions, alpha=-1, out=out)
