"""Ensembles of any head. Each averages its members' probabilities or predictions."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from xrayfuse import registry
from xrayfuse.heads.adapters import as_head_module, compute_scores
from xrayfuse.heads.base import Head, build_estimator, require_positive
from xrayfuse.heads.layers import ColumnSelection, SmoothedLog
from xrayfuse.heads.targets import adapt_to_targets
from xrayfuse.runtime.modules import FittedModule, as_tensor


@dataclass(eq=False, repr=False)
class MeanEnsemble(FittedModule):
    members: list[nn.Module]

    def forward(self, features: Tensor) -> Tensor:
        return torch.stack([member(features) for member in self.members]).mean(dim=0)


@dataclass(eq=False, repr=False)
class Combiner(Head):
    """An ensemble in which each member is fitted on its own sample of rows and columns.

    Args:
        base: The members' head, as a name or a name with options. It is not tuned.
        members: The number of members.
    """

    base: registry.Part = "knn"
    members: int = 25
    random_state: int | None = None

    is_boosted: ClassVar[bool] = False

    def check_options(self) -> None:
        require_positive(members=self.members)

    def sample_rows(
        self, y: np.ndarray, weights: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Sample with replacement, and add one row of each missing class."""
        rows = rng.choice(len(y), len(y), p=weights / weights.sum())
        missing = np.setdiff1d(y, y[rows]) if self.target_type == "multiclass" else y[:0]
        return np.array([*rows, *(rng.choice(np.flatnonzero(y == label)) for label in missing)])

    def sample_columns(self, column_count: int, rng: np.random.Generator) -> np.ndarray | None:
        return None

    def update_weights(self, weights: np.ndarray, errors: list[np.ndarray]) -> np.ndarray:
        """Return the next member's row weights. `errors` marks each member's misclassified rows."""
        return weights

    def fit_encoded(self, X: np.ndarray, y: np.ndarray) -> None:
        rng, weights, errors = np.random.default_rng(self.random_state), np.ones(len(y)), []
        self.members_: list[Any] = []
        self.columns_: list[np.ndarray | None] = []
        for _ in range(self.members):
            rows, columns = self.sample_rows(y, weights, rng), self.sample_columns(X.shape[1], rng)
            seed = int(rng.integers(2**31))
            member = adapt_to_targets(build_estimator("head", self.base, seed), self.target_type)
            member.fit(X[rows] if columns is None else X[rows].take(columns, axis=1), y[rows])
            self.members_.append(member)
            self.columns_.append(columns)
            if self.is_boosted:
                errors.append(compute_scores(member, X).argmax(axis=1) != y)
                weights = self.update_weights(weights, errors)

    def build_module(self) -> nn.Module:
        is_regression = self.target_type == "continuous"
        members: list[nn.Module] = []
        for member, columns in zip(self.members_, self.columns_, strict=True):
            selection = [] if columns is None else [ColumnSelection(as_tensor(columns))]
            activation = [] if is_regression else [nn.Softmax(dim=1)]
            members.append(nn.Sequential(*selection, as_head_module(member), *activation))
        output = (
            self._build_output_layer(np.eye(1), np.zeros(1)) if is_regression else SmoothedLog()
        )
        return nn.Sequential(MeanEnsemble(members), output)


class Bagging(Combiner):
    target_types = ("multiclass", "continuous")


@dataclass(eq=False, repr=False)
class Subspaces(Combiner):
    """Random subspaces: each member is fitted on all rows and a sample of the columns.

    Args:
        column_share: The fraction of the columns that each member gets.
    """

    column_share: float = 0.75

    target_types = ("multiclass", "continuous")

    def sample_rows(
        self, y: np.ndarray, weights: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return np.arange(len(y))

    def sample_columns(self, column_count: int, rng: np.random.Generator) -> np.ndarray:
        sample_size = max(1, round(column_count * self.column_share))
        return np.sort(rng.permutation(column_count)[:sample_size])


class AdaBoost(Combiner):
    """SAMME's weights, applied by resampling, so that any head can be boosted."""

    is_boosted = True

    def update_weights(self, weights: np.ndarray, errors: list[np.ndarray]) -> np.ndarray:
        rate, class_count = np.average(errors[-1], weights=weights), len(self.classes_)
        if rate == 0 or rate >= (class_count - 1) / class_count:
            return np.ones_like(weights)  # The member is perfect or no better than chance.
        boosted = np.where(errors[-1], weights * (class_count - 1) * (1 - rate) / rate, weights)
        return boosted / boosted.mean()


@dataclass(eq=False, repr=False)
class ArcX4(Combiner):
    """Arcing: a row is sampled with weight 1 + p⁴.

    Args:
        p: The `count` of earlier members that misclassified the row (Breiman's), or their `share`.
    """

    p: Literal["count", "share"] = "count"

    is_boosted: ClassVar[bool] = True

    def update_weights(self, weights: np.ndarray, errors: list[np.ndarray]) -> np.ndarray:
        return 1 + (np.sum(errors, axis=0) / (len(errors) if self.p == "share" else 1)) ** 4
