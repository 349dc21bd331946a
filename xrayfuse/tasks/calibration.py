"""Calibration of a head's scores into probabilities, or into predictions with intervals."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xrayfuse.runtime.modules import FittedModule, apply_in_chunks, as_tensor, get_device
from xrayfuse.stats.ranking import compute_mean_auroc

# The variance of the normal prior on the log-scale and the offsets. It matters for tiny samples.
PRIOR_VARIANCE = 4.0
COVERAGE = 0.9
MIXING_STRENGTHS = (0, 0.5, 1)
# Scores correlate far more than labels do, so their correlations get a lower strength.
SCORE_MIXING_STRENGTH = 0.1
MIN_LOCAL_CASES = 5  # The minimum number of cases, and of controls, for `refit`.


class Calibrator(FittedModule):
    """Maps a head's scores to a task's outputs, in float64 where the device has it."""

    @property
    def interval_width(self) -> float | None:
        """The width of a prediction's interval, or None if the outputs are probabilities."""
        return None

    @classmethod
    def fit(cls, scores: np.ndarray, y: np.ndarray) -> Self:
        """`scores` must be held out from every earlier fitted step."""
        raise NotImplementedError

    def refit(self, scores: np.ndarray, y: np.ndarray) -> Self:
        """Return a copy that is corrected on a few images from another site."""
        raise NotImplementedError

    def refit_if_needed(self, scores: np.ndarray, y: np.ndarray) -> Self:
        """Return a copy for a similar head's `scores`, for which it may already be right."""
        return self.refit(scores, y)

    def compute_logits(self, scores: Tensor) -> Tensor:
        raise NotImplementedError

    def apply_activation(self, logits: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, scores: Tensor) -> Tensor:
        # In float32, high probabilities would tie at 1. Not every ONNX runtime has float64.
        has_float64 = not (scores.is_mps or torch.compiler.is_exporting())
        return self.apply_activation(
            self.compute_logits(scores.double() if has_float64 else scores)
        )

    def _compute_logit_array(self, scores: np.ndarray) -> np.ndarray:
        return apply_in_chunks(self.compute_logits, [scores], get_device(self)).astype(float)


@dataclass(eq=False, repr=False)
class Calibration(Calibrator):
    """A temperature, and an offset for each class. It keeps the order of a class's margins."""

    scale: float
    offsets: Tensor

    @classmethod
    def fit(cls, scores: np.ndarray, y: np.ndarray) -> Self:
        from scipy.optimize import minimize

        class_count = scores.shape[1]
        # Platt's targets: n correct predictions of n do not prove certainty.
        smoothing = (1 / (np.bincount(y, minlength=class_count) + 2))[y]
        # With shape (K, N), NumPy reduces over the classes several times as fast.
        is_true_class = y == np.arange(class_count)[:, None]
        targets = np.where(is_true_class, 1 - smoothing, smoothing / (class_count - 1))
        scores = np.array(scores.T, float, order="C")
        scores -= scores.mean(axis=0)
        # Do not amplify tiny margins: those of the final fit may differ by more than their spread.
        score_sd = max(float(scores.std()), 1.0)

        def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            scaled = scores * (np.exp(parameters[0]) / score_sd)
            logits = scaled + parameters[1:, None]
            logits -= logits.max(axis=0)
            odds = np.exp(logits)
            totals = odds.sum(axis=0)
            residuals = odds / totals - targets
            gradient = np.append((residuals * scaled).sum(), residuals.sum(axis=1))
            loss = np.log(totals).sum() - (targets * logits).sum()
            prior = parameters / PRIOR_VARIANCE
            return loss + parameters @ prior / 2, gradient + prior

        optimum = minimize(compute_loss, np.zeros(class_count + 1), jac=True, method="L-BFGS-B").x
        return cls(float(np.exp(optimum[0])) / score_sd, as_tensor(optimum[1:]))

    def refit(self, scores: np.ndarray, y: np.ndarray) -> Self:
        logits = self._compute_logit_array(scores)
        centre = logits.mean(axis=0)  # A site can shift them further than the prior would allow.
        local = self.fit(logits - centre, y)
        offsets = local.compute_logits(self.offsets.cpu() - as_tensor(centre))
        return type(self)(self.scale * local.scale, offsets)

    def refit_if_needed(self, scores: np.ndarray, y: np.ndarray) -> Self:
        """Refit only if that lowers the BIC. On a few images, it would add noise to the offsets."""
        candidates = replace(self), self.refit(scores, y)
        current, refitted = (
            np.log(candidate.transform(scores)[np.arange(len(y)), y].clip(min=1e-12)).sum()
            for candidate in candidates
        )
        penalty = scores.shape[1] * math.log(len(y)) / 2
        return candidates[1] if refitted - current > penalty else candidates[0]

    def compute_logits(self, scores: Tensor) -> Tensor:
        return scores * self.scale + self.offsets

    def apply_activation(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=1)


@dataclass(eq=False, repr=False)
class FindingCalibration(Calibrator):
    """Platt's slope and offset for each finding, from the images whose label for it is known.

    First, the scores of correlated findings are mixed, if that raises the mean AUROC. This helps
    most with rare findings and noisy labels.

    Attributes:
        weights: (K, K). Column k maps all scores to the log-odds of finding k.
    """

    weights: Tensor
    offsets: Tensor

    @classmethod
    def fit(cls, scores: np.ndarray, y: np.ndarray) -> Self:
        scores = scores.astype(float)
        weights, identity = _compute_mixing_weights(scores, y), np.eye(y.shape[1])
        mixings = [identity + strength * weights for strength in MIXING_STRENGTHS]
        mixings.append(identity + SCORE_MIXING_STRENGTH * _compute_mixing_weights(scores, scores))
        mixing = max(mixings, key=lambda mixing: compute_mean_auroc(y, scores @ mixing))
        slopes, offsets = np.transpose(list(map(_fit_platt, (scores @ mixing).T, y.T)))
        return cls(as_tensor(mixing * slopes), as_tensor(offsets))

    def refit(self, scores: np.ndarray, y: np.ndarray) -> Self:
        """Refit slopes and offsets. The ranking, and findings with too few cases, are unchanged."""
        fits = np.array(list(map(_fit_platt, self._compute_logit_array(scores).T, y.T)))
        slopes, offsets = as_tensor(np.where(has_enough_cases(y)[:, None], fits, [1, 0])).T
        return type(self)(self.weights.cpu() * slopes, self.offsets.cpu() * slopes + offsets)

    def compute_logits(self, scores: Tensor) -> Tensor:
        return scores @ self.weights.to(scores.dtype) + self.offsets

    def apply_activation(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()


def has_enough_cases(y: np.ndarray) -> np.ndarray:
    return np.minimum((y == 0).sum(axis=0), (y == 1).sum(axis=0)) >= MIN_LOCAL_CASES


def _compute_mixing_weights(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the correlations of `y`, soft-thresholded by one standard error, in score units."""
    correlations = np.nan_to_num(pd.DataFrame(y).corr().to_numpy())
    is_known = (~np.isnan(y)).astype(float)
    standard_errors = 1 / np.sqrt((is_known.T @ is_known).clip(min=1))
    correlations = np.sign(correlations) * (abs(correlations) - standard_errors).clip(min=0)
    np.fill_diagonal(correlations, 0)
    score_sds = scores.std(axis=0)
    return correlations * score_sds / np.where(score_sds > 1e-6, score_sds, np.inf)[:, None]


def _fit_platt(margins: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    is_known = ~np.isnan(labels)
    margins, labels = margins[is_known], labels[is_known].astype(int)
    if len(np.unique(labels)) < 2:  # Predict the smoothed prevalence.
        return 0, math.log((labels.sum() + 1) / ((1 - labels).sum() + 1))
    centre = margins.mean()
    fitted = Calibration.fit((margins - centre)[:, None] * [-0.5, 0.5], labels)
    return fitted.scale, float(fitted.offsets.diff()) - fitted.scale * centre


@dataclass(eq=False, repr=False)
class ConformalInterval(Calibrator):
    """A split-conformal interval that covers the label of a new image with probability 0.9."""

    half_width: float
    offset: float = 0.0

    @property
    def interval_width(self) -> float:
        return 2 * self.half_width

    @classmethod
    def fit(cls, scores: np.ndarray, y: np.ndarray) -> Self:
        errors = np.sort(abs(scores[:, 0] - y))
        return cls(float(errors[min(math.ceil(COVERAGE * (len(y) + 1)), len(y)) - 1]))

    def refit(self, scores: np.ndarray, y: np.ndarray) -> Self:
        residuals = y - scores[:, 0]
        offset = float(residuals.mean())
        return replace(self.fit(scores + offset, y), offset=offset)

    def compute_logits(self, scores: Tensor) -> Tensor:
        return scores + self.offset

    def apply_activation(self, logits: Tensor) -> Tensor:
        """Return the prediction and the interval's lower and upper bounds, of shape (B, 3)."""
        return torch.cat([logits, logits - self.half_width, logits + self.half_width], dim=1)
