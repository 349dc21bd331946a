"""Gaussian naive Bayes. scikit-learn's copies the features several times, and is slower."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from xrayfuse.heads.base import Head, require_positive
from xrayfuse.heads.moments import compute_class_moments
from xrayfuse.runtime.modules import FittedModule, as_tensor


@dataclass(eq=False, repr=False)
class DiagonalGaussians(FittedModule):
    """A normal distribution for each class. `biases` hold the priors and normalising constants."""

    means: Tensor
    precisions: Tensor
    biases: Tensor

    def compute_log_joint(self, features: Tensor) -> Tensor:
        pairs = zip(self.means, self.precisions, strict=True)
        distances = [(features - mean).square_() @ precision for mean, precision in pairs]
        return self.biases - torch.stack(distances, dim=1) / 2

    def forward(self, features: Tensor) -> Tensor:
        # Correlated columns push the log-odds into the thousands. Compress them, in their order.
        log_joint = self.compute_log_joint(features)
        return -(log_joint.amax(dim=1, keepdim=True) - log_joint).log1p()


@dataclass(eq=False, repr=False)
class NaiveBayes(Head):
    """Gaussian naive Bayes: the columns are independent and normal within each class.

    Args:
        smoothing: The fraction of the mean variance that is added to every variance.
    """

    smoothing: float = 1e-3

    def check_options(self) -> None:
        require_positive(smoothing=self.smoothing)

    def fit_encoded(self, X: np.ndarray, y: np.ndarray) -> None:
        self.means_, variances = compute_class_moments(X, y)
        self.variances_ = variances + self.smoothing * (variances.mean() or 1)
        self.log_priors_ = np.log(np.bincount(y) / len(y))

    def build_module(self) -> DiagonalGaussians:
        biases = self.log_priors_ - np.log(2 * np.pi * self.variances_).sum(axis=1, dtype=float) / 2
        arrays = self.means_, 1 / self.variances_, biases - biases.mean()
        return DiagonalGaussians(*map(as_tensor, arrays))
