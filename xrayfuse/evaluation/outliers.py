"""Detects the images for which a model's prediction is meaningless, and gives the reason."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from xrayfuse.data.frontal import MIN_INTENDED_FRACTION
from xrayfuse.data.view_classifier import (
    CHUNK_PIXELS,
    VIEW_REASONS,
    View,
    ViewClassifier,
    build_network,
    map_thumbnails,
)
from xrayfuse.evaluation.neighbourhood import Neighbourhood, fit_neighbourhood
from xrayfuse.evaluation.shift import Moments, compute_split_moments, measure_shift
from xrayfuse.evaluation.summaries import summarize_thumbnails
from xrayfuse.io.rendering import WHITE
from xrayfuse.runtime.modules import FittedModule, apply_in_chunks, get_device
from xrayfuse.runtime.shipped_networks import load_shipped_network

# Saved neighbourhoods are in this network's embedding space, so its weights may never change.
EMBEDDING_WEIGHTS = Path(__file__).with_name("chest-prior.safetensors")
EMBEDDING_SCALE = 3
MAX_ROWS = 500
# A view is accepted if it is the majority of the training images, or reaches both minimums.
MAJORITY_FRACTION, MIN_COUNT, MIN_FRACTION = 0.5, 8, 0.1
# A minority with a larger neighbourhood is heterogeneous, and would accept photographs.
MAX_RADIUS = 25

# Indexed by reason code. A code is the rejected `View`, or `UNLIKE_TRAINING`.
REASONS = ("", *VIEW_REASONS.values(), "it does not look like the training images")
UNLIKE_TRAINING = len(REASONS) - 1


class BaseOutlierDetector(FittedModule):
    """Maps thumbnails (B, 1, 64, 64) in [0, 1] to indices (B,) into `REASONS`; 0 is an inlier."""

    @staticmethod
    def describe_codes(codes: np.ndarray) -> np.ndarray:
        return np.array(REASONS, object)[codes]

    def detect_outliers(self, thumbnails: np.ndarray) -> np.ndarray:
        """Return why each uint16 thumbnail (64, 64) is an outlier, or "" for an inlier."""
        codes = apply_in_chunks(
            lambda chunk: self(chunk[:, None].float() / WHITE),
            [thumbnails],
            get_device(self),
            chunk_values=CHUNK_PIXELS,
        )
        return self.describe_codes(codes)

    def detect_shift(self, thumbnails: np.ndarray, groups: np.ndarray) -> dict[str, Any] | None:
        """Return `is_shifted`, and the `auroc` of separating `thumbnails` from the training set.

        Return None if either set has too few groups, or the model stores no training moments.
        """
        return None


class OutlierDetector(BaseOutlierDetector):
    """Accepts an image if its view is common in training, or if it is inside `neighbourhood`.

    A fixed network classifies views, so the result is robust to site style and training outliers.

    Args:
        accepted_views: The views of chests that are common in training: frontal, negative, etc.
        allows_blank: Whether most training images are blank.
        neighbourhood: The ellipsoid of the training images with other views, if they are common.
        training_moments: The moments of two halves of the training set, for shift detection.
    """

    def __init__(
        self,
        accepted_views: list[int],
        allows_blank: bool,
        neighbourhood: Neighbourhood | None,
        training_moments: list[Moments],
    ) -> None:
        self.accepted_views, self.allows_blank = accepted_views, allows_blank
        self.neighbourhood, self.training_moments = neighbourhood, training_moments
        self.classifier = ViewClassifier()
        # A row for each view: its reason code outside the neighbourhood, and inside it.
        codes = np.array([(view or UNLIKE_TRAINING, 0) for view in View], np.int64)
        if accepted_views:
            codes[View.LATERAL, 1] = View.LATERAL
        else:
            codes[:, 0] = UNLIKE_TRAINING
        codes[accepted_views] = 0
        if not allows_blank:
            codes[View.BLANK] = View.BLANK
        self.codes: Any = codes
        if neighbourhood:
            self.embedder = ThumbnailEmbedder()
            self.mean, self.whitening = neighbourhood["mean"], neighbourhood["whitening"]

    @classmethod
    def fit(
        cls,
        thumbnails: np.ndarray,
        groups: np.ndarray,
        views: np.ndarray | None = None,
        detects_shift: bool = True,
    ) -> Self:
        """`views` holds the `View` of each thumbnail, if it is known already."""
        if views is None:
            views = map_thumbnails(ViewClassifier(), thumbnails)
        chest_views = [view.value for view in View if view not in (View.OTHER, View.BLANK)]
        accepted_views = [view for view in chest_views if _is_common(views == view)]
        is_blank = views == View.BLANK
        allows_blank = bool(is_blank.mean() >= MAJORITY_FRACTION)
        is_other = np.where(is_blank, allows_blank, ~np.isin(views, accepted_views))
        neighbourhood = None
        if _is_common(is_other):
            X = map_thumbnails(ThumbnailEmbedder(), thumbnails[is_other])
            neighbourhood = fit_neighbourhood(X, groups[is_other])
            if is_other.mean() < MIN_INTENDED_FRACTION and neighbourhood["radius"] > MAX_RADIUS:
                neighbourhood = None
        moments = compute_split_moments(thumbnails, groups) if detects_shift else []
        return cls(accepted_views, allows_blank, neighbourhood, moments)

    def forward(self, thumbnails: Tensor) -> Tensor:
        outside, inside = self.codes[self.classifier(thumbnails)].unbind(dim=1)
        if not self.neighbourhood:
            return outside
        whitened = (self.embedder(thumbnails) - self.mean) @ self.whitening
        is_inside = whitened.square().sum(dim=1) <= self.neighbourhood["radius"] ** 2
        return torch.where(is_inside, inside, outside)

    def detect_from_views(self, thumbnails: np.ndarray, views: np.ndarray) -> np.ndarray:
        """Return what `detect_outliers` does, given the `View` of each thumbnail."""
        if self.neighbourhood:
            return self.detect_outliers(thumbnails)
        return self.describe_codes(self.codes.numpy(force=True)[views, 0])

    def detect_shift(self, thumbnails: np.ndarray, groups: np.ndarray) -> dict[str, Any] | None:
        return measure_shift(self.training_moments, thumbnails, groups)


class ThumbnailEmbedder(nn.Module):
    """Maps thumbnails (B, 1, 64, 64) in [0, 1] to the vectors (B, 180) of a neighbourhood."""

    def __init__(self) -> None:
        super().__init__()
        self.network = load_shipped_network(lambda: build_network(5), EMBEDDING_WEIGHTS)[:-1]

    def forward(self, thumbnails: Tensor) -> Tensor:
        embeddings = EMBEDDING_SCALE * self.network(thumbnails)
        return torch.cat([summarize_thumbnails(thumbnails), embeddings], dim=1)


def _is_common(is_member: np.ndarray) -> bool:
    fraction = is_member.mean()
    return bool(
        fraction >= MAJORITY_FRACTION or (fraction >= MIN_FRACTION and is_member.sum() >= MIN_COUNT)
    )
