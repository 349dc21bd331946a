"""Second-order features, which give a linear head the nonlinearity of a kernel without its rows."""

from dataclasses import dataclass
from typing import Self

import torch
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from xrayfuse.heads.matrix import FeatureMatrix, allocate_matrix, split_rows
from xrayfuse.runtime.modules import CHUNK_ROWS, CPU, FittedModule, as_tensor

MAX_COMPONENTS = 128
MAX_SAMPLE_ROWS = 512  # The leading components need no more.
# Components that spanned the training rows would reproduce them.
MIN_ROWS_PER_COMPONENT = 4


@dataclass(eq=False, repr=False)
class Interactions(FittedModule):
    """Appends the pairwise products of a row's projections on `components`, of shape (D, K).

    The products are divided by the row's norm, so an outlier's grow only linearly.
    """

    components: Tensor

    @classmethod
    def fit(cls, features: FeatureMatrix, count: int) -> Self:
        """Find the `count` leading components of evenly spaced rows of the centred `features`."""
        indices = torch.linspace(0, len(features) - 1, min(len(features), MAX_SAMPLE_ROWS))
        sample = features.tensor[indices.round().long()].numpy(force=True)
        count = max(1, min(count, features.width, len(sample) // MIN_ROWS_PER_COMPONENT))
        _, _, components = randomized_svd(sample, count, n_iter=1, random_state=0)
        return cls(as_tensor(components.T))

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([features, self._compute_products(features)], dim=1)

    def expand_matrix(self, features: FeatureMatrix) -> FeatureMatrix:
        """Equal `forward`, but update the Gram matrix instead of recomputing it."""
        chunks = split_rows(features.tensor, CHUNK_ROWS)
        products = allocate_matrix(len(features), self.components.shape[1] ** 2, CPU)
        for chunk, output in zip(chunks, products.split(len(chunks[0])), strict=True):
            output.copy_(self._compute_products(chunk))
        return features.append_columns(products.numpy())

    def _compute_products(self, features: Tensor) -> Tensor:
        projections = features @ self.components.to(features.device)
        norms = features.square().sum(dim=1, keepdim=True).clamp(min=1e-12).sqrt()
        return (projections[:, :, None] * (projections / norms)[:, None]).flatten(1)
