"""Thresholds on a probability, chosen on held-out images. `truth` is 1, 0 or NaN for unknown."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from xrayfuse.errors import XrayfuseError

# The goal of a threshold that was given as a number, and so aims at nothing.
FIXED_GOAL = "fixed"
THRESHOLD_FOLDS = 10


@dataclass(frozen=True)
class OperatingPoint:
    """A sensitivity or a specificity to reach."""

    measure: str
    value: float

    @classmethod
    def parse(cls, text: str) -> Self:
        measure, _, number = (word.strip() for word in text.partition("="))
        is_number = number.replace(".", "", 1).isdigit()
        if measure not in ("sensitivity", "specificity") or not is_number or float(number) > 1:
            raise XrayfuseError(
                f"--threshold must be like sensitivity=0.95 or specificity=0.9, not {text}"
            )
        return cls(measure, float(number))

    def __str__(self) -> str:
        return f"{self.measure}={self.value:g}"

    def find_threshold(self, truth: np.ndarray, probabilities: np.ndarray) -> float:
        """Return the threshold whose expected `measure` on new images is at least `value`.

        A new score is below the k-th lowest of n held-out scores with probability k / (n + 1).
        """
        sign = 1 if self.measure == "sensitivity" else -1
        class_probabilities = probabilities[truth == (1 if sign == 1 else 0)]
        scores = np.sort(sign * class_probabilities)
        if not len(scores):
            return math.nan
        miss_count = math.floor((1 - self.value) * (len(scores) + 1) + 1e-9)
        threshold = sign * scores[np.clip(miss_count - 1, 0, len(scores) - 1)]
        return float(threshold if sign == 1 else np.nextafter(threshold, 2))


def find_best_f1_threshold(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the midpoint between the two adjacent probabilities at which F1 is highest."""
    is_known = ~np.isnan(truth)
    if not (truth == 1).any():
        return 0.5
    levels, level_indices = np.unique(probabilities[is_known], return_inverse=True)
    predicted_counts = np.bincount(level_indices)[::-1].cumsum()[::-1]
    true_positives = np.bincount(level_indices, truth[is_known])[::-1].cumsum()[::-1]
    best = int(np.argmax(true_positives / (predicted_counts + true_positives[0])))
    return float(levels[max(best - 1, 0) : best + 1].mean())
