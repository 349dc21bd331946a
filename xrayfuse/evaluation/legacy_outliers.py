"""The outlier detector of models in formats 1 and 2."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from xrayfuse.data.view_classifier import View, ViewClassifier
from xrayfuse.evaluation.outliers import UNLIKE_TRAINING, BaseOutlierDetector

POOLING, QUANTILE_STEP, QUANTILE_SCALE = 4, 16, 8


class LegacyOutlierDetector(BaseOutlierDetector):
    """Flags lateral views, and images whose Mahalanobis distance from `mean` exceeds `limit`.

    The distance is that of a standardised 16×16 image and 16 of its quantiles.
    """

    mean: Any  # `FittedModule` converts arrays to buffers.
    usual_axes: Any

    def __init__(self, mean: np.ndarray, usual_axes: np.ndarray, limit: float) -> None:
        self.mean, self.usual_axes, self.limit = mean, usual_axes, limit
        self.classifier = ViewClassifier()

    def forward(self, thumbnails: Tensor) -> Tensor:
        X = avg_pool2d(thumbnails, POOLING).flatten(1)
        X = X - X.mean(dim=1, keepdim=True)
        X = X / (X.square().mean(dim=1, keepdim=True).sqrt() + 1e-6)
        quantiles = X.sort().values[:, QUANTILE_STEP // 2 :: QUANTILE_STEP]
        offsets = torch.cat([X, QUANTILE_SCALE * quantiles], dim=1) - self.mean
        squared = offsets.square().sum(dim=1) - (offsets @ self.usual_axes).square().sum(dim=1)
        codes = UNLIKE_TRAINING * (squared.sqrt() > self.limit).long()
        is_lateral = self.classifier(thumbnails) == View.LATERAL.value
        return codes.masked_fill(is_lateral, View.LATERAL.value)
