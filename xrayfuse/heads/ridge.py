"""Ridge regression, which is a linear least-squares SVM."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from xrayfuse.errors import InvalidValueError
from xrayfuse.heads.base import Head, encode_signs, require_positive
from xrayfuse.heads.interactions import MAX_COMPONENTS, Interactions
from xrayfuse.heads.least_squares import (
    FIT_TOLERANCE,
    get_validation_tolerance,
    solve_dual,
    solve_primal,
)
from xrayfuse.heads.matrix import FeatureMatrix, Fold, split_rows
from xrayfuse.heads.products import compute_mean_norm
from xrayfuse.runtime.modules import CHUNK_ROWS, as_tensor


class LeastSquaresHead(Head):
    """A head that regresses on a numeric encoding of the targets."""

    def _build_targets(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the centred float32 targets (N, K) of the encoded `y`, and their means."""
        if self.target_type == "multiclass":
            y = encode_signs(y)
        elif self.target_type == "multilabel-indicator":
            # Without this scaling, the scores of a rare finding would all be tiny.
            prevalence = (np.nansum(y, axis=0) + 1) / ((~np.isnan(y)).sum(axis=0) + 2)
            y = (y - prevalence) / (prevalence * (1 - prevalence))
        targets = y.reshape(len(y), -1).astype(np.float32)
        means = np.nansum(targets, axis=0, dtype=float) / (~np.isnan(targets)).sum(axis=0).clip(1)
        return targets - means.astype(np.float32), means

    def _cross_predict(
        self, predict: Callable[[Tensor], Tensor], features: FeatureMatrix, folds: Sequence[Fold]
    ) -> list[np.ndarray]:
        """Return each fold's scores, from one call of `predict` with the targets of all folds.

        `predict` maps targets (N, K) to the fitted values (P, N, K) of P candidates.
        """
        fold_targets, output_layers = [], []
        for fold in folds:
            head = copy(self)
            known, means = head._build_targets(head._encode_targets(fold.y))
            fold_targets.append(np.full((len(features), len(means)), np.nan, np.float32))
            fold_targets[-1][fold.train] = known
            output_layers.append(head._build_output_layer(np.eye(len(means)), means))
        widths = [targets.shape[1] for targets in fold_targets]
        targets = as_tensor(np.hstack(fold_targets)).to(features.device)
        fold_targets.clear()
        fitted = predict(targets).cpu().split(widths, dim=2)
        return [
            layer(values[:, fold.held_out]).numpy()
            for layer, values, fold in zip(output_layers, fitted, folds, strict=True)
        ]


@dataclass(eq=False, repr=False)
class Ridge(LeastSquaresHead):
    """A linear model with a squared loss and an L2 penalty. It stores no training row.

    Args:
        C: The inverse regularisation strength, for rows with a mean squared norm of 1. If None,
            it is tuned.
        interactions: Also regress on the pairwise products of this many principal components.
    """

    C: float | None = None
    interactions: int | None = None

    target_types = ("multiclass", "multilabel-indicator", "continuous")
    supports_out_of_core = True
    tunes_on_sample = True

    def check_options(self) -> None:
        require_positive(C=self.C)
        if not 0 <= (self.interactions or 0) <= MAX_COMPONENTS:
            raise InvalidValueError(
                f"interactions must be from 0 to {MAX_COMPONENTS}, got {self.interactions}"
            )

    def get_search_grid(self) -> dict[str, list[Any]]:
        # Findings are noisier than classes, and need a stronger penalty.
        is_multilabel = self.target_type == "multilabel-indicator"
        costs = (
            [0.03, 0.07, 0.15, 0.3, 1.0, 3.0, 30.0]
            if is_multilabel
            else [0.3, 1.0, 3.0, 10.0, 30.0, 100.0]
        )
        return {"C": costs} if self.C is None else {}

    def has_cheap_folds(self, features: FeatureMatrix) -> bool:
        return features.has_small_gram

    def fit_matrix(self, features: FeatureMatrix, y: np.ndarray) -> None:
        self.steps_, features = self._expand_features(features)
        targets, means = self._build_targets(y)
        solution = _fit_path([self], features, as_tensor(targets).to(features.device))
        weights, bias = (array[0].numpy(force=True) for array in solution)
        self.weights_, self.bias_ = weights, bias[0] + means

    def build_module(self) -> nn.Module:
        output = self._build_output_layer(self.weights_, self.bias_)
        return nn.Sequential(*self.steps_, output) if self.steps_ else output

    @classmethod
    def score_folds(
        cls, heads: Sequence[Self], features: FeatureMatrix, folds: Sequence[Fold]
    ) -> list[np.ndarray] | None:
        if len({head.interactions for head in heads}) > 1:
            return None
        _, features = heads[0]._expand_features(features)
        tolerance = get_validation_tolerance(len(features))

        def predict(targets: Tensor) -> Tensor:
            if _uses_gram(features):
                kernel, _, penalties = _build_dual_problem(heads, features)
                return kernel @ solve_dual(kernel, targets, penalties, tolerance)
            weights, biases = _fit_path(heads, features, targets, tolerance)
            chunks = split_rows(features.tensor, CHUNK_ROWS)
            return torch.cat([chunk.to(weights) @ weights + biases for chunk in chunks], dim=1)

        return heads[0]._cross_predict(predict, features, folds)

    def _expand_features(self, features: FeatureMatrix) -> tuple[list[nn.Module], FeatureMatrix]:
        """Return the modules that precede the output layer, and their output for `features`."""
        if not self.interactions:
            return [], features
        step = Interactions.fit(features, self.interactions)
        return [step], step.expand_matrix(features)


def _uses_gram(features: FeatureMatrix) -> bool:
    return features.has_small_gram and len(features) <= 3 * features.width


def _fit_path(
    heads: Sequence[Ridge],
    features: FeatureMatrix,
    targets: Tensor,
    tolerance: float = FIT_TOLERANCE,
) -> tuple[Tensor, Tensor]:
    """Return the weights (P, D, K) and the biases (P, 1, K) of the P `heads`."""
    X = features.tensor
    if not _uses_gram(features):
        scale = compute_mean_norm(X.norm(dim=1).square())
        penalties = [scale / (head.C or 1.0) for head in heads]
        return solve_primal(X, targets, penalties, tolerance, bias_variance=scale)
    kernel, scale, penalties = _build_dual_problem(heads, features)
    dual_weights = solve_dual(kernel, targets, penalties, tolerance)
    return (dual_weights.mT.to(X) @ X).mT, scale * dual_weights.sum(dim=1, keepdim=True)


def _build_dual_problem(
    heads: Sequence[Ridge], features: FeatureMatrix
) -> tuple[Tensor, float, list[float]]:
    """Return the kernel matrix, the constant in it that acts as the bias, and the penalties."""
    scale = compute_mean_norm(features.gram.diagonal())
    return features.gram + scale, scale, [scale / (head.C or 1.0) for head in heads]
