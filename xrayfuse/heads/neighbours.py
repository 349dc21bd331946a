"""k nearest neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor, nn

from xrayfuse.heads.base import Head, require_positive
from xrayfuse.heads.layers import SmoothedLog
from xrayfuse.heads.matrix import FeatureMatrix, Fold
from xrayfuse.heads.products import compute_squared_distances, compute_squared_norms
from xrayfuse.runtime.modules import FittedModule, apply_in_chunks, as_tensor


@dataclass(eq=False, repr=False)
class SquaredDistances(FittedModule):
    """The distances between each input and each of `rows`, whose squared norms are `norms`."""

    rows: Tensor
    norms: Tensor

    def forward(self, features: Tensor) -> Tensor:
        norms = features.square().sum(dim=1)
        return compute_squared_distances(features @ self.rows.T, norms, self.norms)


@dataclass(eq=False, repr=False)
class NeighbourMean(FittedModule):
    """Maps distances (B, N) to the mean of the `k` nearest rows of `values`, (N, K)."""

    values: Tensor
    k: int

    def forward(self, distances: Tensor) -> Tensor:
        return self.values[distances.topk(self.k, largest=False).indices].mean(dim=1)


@dataclass(eq=False, repr=False)
class VoteLogOdds(FittedModule):
    """Maps the fractions of positive votes, then of negative ones, (B, 2K), to log-odds."""

    smoothing: float

    def forward(self, votes: Tensor) -> Tensor:
        positive, negative = (votes + self.smoothing).chunk(2, dim=1)
        return (positive / negative).log()


@dataclass(eq=False, repr=False)
class KNN(Head):
    """The vote or the mean of the nearest training rows, by Euclidean distance.

    Args:
        k: The number of neighbours.
    """

    k: int = 5

    target_types = ("multiclass", "multilabel-indicator", "continuous")

    def check_options(self) -> None:
        require_positive(k=self.k)

    def has_cheap_folds(self, features: FeatureMatrix) -> bool:
        return features.has_small_gram

    def fit_encoded(self, X: np.ndarray, y: np.ndarray) -> None:
        self.rows_, self.norms_, self.labels_ = X, compute_squared_norms(X), y

    def build_module(self) -> nn.Module:
        distances = SquaredDistances(as_tensor(self.rows_), as_tensor(self.norms_))
        return nn.Sequential(distances, *self._build_vote(self.labels_))

    @classmethod
    def score_folds(
        cls, heads: Sequence[Self], features: FeatureMatrix, folds: Sequence[Fold]
    ) -> list[np.ndarray] | None:
        def score_fold(fold: Fold) -> np.ndarray:
            distances = compute_squared_distances(*features.get_products(fold.held_out, fold.train))
            votes = (head._build_vote(head._encode_targets(fold.y)) for head in heads)
            return np.array([apply_in_chunks(vote, [distances]) for vote in votes])

        return list(map(score_fold, folds)) if features.has_small_gram else None

    def _build_vote(self, labels: np.ndarray) -> nn.Sequential:
        """Return a module from the distances to the training rows to scores."""
        k = min(self.k, len(labels))
        output: nn.Module
        if self.target_type == "continuous":
            values, output = labels[:, None], self._build_output_layer(np.eye(1), np.zeros(1))
        elif self.target_type == "multilabel-indicator":
            values, output = np.hstack([labels == 1, labels == 0]), VoteLogOdds(0.5 / k)
        else:
            values, output = labels[:, None] == np.arange(labels.max() + 1), SmoothedLog()
        return nn.Sequential(NeighbourMean(as_tensor(values.astype(np.float32)), k), output)
