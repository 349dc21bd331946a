"""Adapts any head to a target type: classes, findings or a number."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import clone, is_regressor
from torch import Tensor, nn

from xrayfuse.errors import XrayfuseError
from xrayfuse.heads.adapters import as_head_module
from xrayfuse.heads.base import Head, fit_head
from xrayfuse.heads.layers import ColumnSelection, Linear
from xrayfuse.heads.matrix import FeatureMatrix
from xrayfuse.heads.svm import SVM, LeastSquaresSVM
from xrayfuse.runtime.modules import FittedModule
from xrayfuse.tasks.base import TargetType


def adapt_to_targets(head: Any, target_type: TargetType) -> Any:
    """Return the unfitted `head`, or a variant or wrapper of it, that supports `target_type`."""
    if type(head) is SVM and target_type != "multiclass":
        head = LeastSquaresSVM(**head.get_params())
    if isinstance(head, Head) and target_type in head.target_types:
        head.target_type = target_type
        return head
    if is_regressor(head) != (target_type == "continuous"):
        kinds = "classes", "a number"
        actual, expected = kinds[::-1] if is_regressor(head) else kinds
        raise XrayfuseError(
            f"the head {type(head).__name__} predicts {actual}, not {expected}. Choose another, "
            "such as svm"
        )
    return PerLabelClassifier(head) if target_type == "multilabel-indicator" else head


@dataclass(eq=False, repr=False)
class PerLabelLogOdds(FittedModule):
    """Concatenates the log-odds of binary classifiers."""

    members: list[nn.Module]

    @classmethod
    def from_members(cls, members: Sequence[Any]) -> Self:
        """A member is a module, a fitted classifier, or None for constant log-odds of 0."""
        first_column = ColumnSelection(torch.tensor([0]))
        zero = nn.Sequential(first_column, Linear(torch.zeros(1, 2), torch.zeros(2)))
        return cls([zero if member is None else as_head_module(member) for member in members])

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([member(features).diff(dim=1) for member in self.members], dim=1)


@dataclass(eq=False, repr=False)
class PerLabelClassifier(Head):
    """A clone of a classifier for each finding, fitted on the rows where its label is known."""

    base: Any

    target_type = "multilabel-indicator"

    def get_search_grid(self) -> dict[str, list[Any]]:
        return self.base.get_search_grid() if isinstance(self.base, Head) else {}

    def fit_matrix(self, features: FeatureMatrix, y: np.ndarray) -> None:
        def fit_member(labels: np.ndarray) -> Any:
            if not has_both_labels(labels):
                return None
            rows = np.flatnonzero(~np.isnan(labels))
            known = features if len(rows) == len(labels) else features.take_rows(rows)
            return fit_head(clone(self.base), known, labels[rows].astype(int))

        self.members_ = list(map(fit_member, y.T))

    def build_module(self) -> nn.Module:
        return PerLabelLogOdds.from_members(self.members_)


def has_both_labels(labels: np.ndarray) -> bool:
    return bool((labels == 1).any() and (labels == 0).any())
