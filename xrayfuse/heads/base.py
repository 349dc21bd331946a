"""The base classes of heads and selectors: scikit-learn estimators that build torch modules.

An estimator keeps its fitted state in NumPy arrays, and `build_module` wraps them without a copy.
`predict` and `transform` call that module.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin, is_regressor
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import nn

from xrayfuse import registry
from xrayfuse.errors import InvalidValueError, XrayfuseError, prefix_errors
from xrayfuse.heads.layers import Linear
from xrayfuse.heads.matrix import FeatureMatrix, Fold
from xrayfuse.runtime.modules import apply_in_chunks, as_tensor
from xrayfuse.tasks.base import TargetType

FLOAT_DTYPES = (np.float64, np.float32)


class Head(ClassifierMixin, BaseEstimator):
    """Subclasses are dataclasses of their options, with `build_module` and one way to fit.

    `fit_encoded` gets an array. `fit_matrix` also gets its tensor, Gram matrix and device.

    Attributes:
        target_type: The type of `y`. `heads.targets.adapt_to_targets` sets it.
        target_types: The target types that the head supports without a wrapper.
        supports_out_of_core: Whether `fit` reads `X` in chunks, so that `X` may exceed the memory.
        tunes_on_sample: Whether its options are tuned on a sample, if the rows are many.
    """

    classes_: np.ndarray
    target_type: TargetType = "multiclass"
    target_types: ClassVar[tuple[TargetType, ...]] = ("multiclass",)
    supports_out_of_core: ClassVar[bool] = False
    tunes_on_sample: ClassVar[bool] = False

    def fit_encoded(self, X: np.ndarray, y: np.ndarray) -> None:
        """`y` holds class indices, a matrix of 1, 0 and NaN, or standardised numbers."""
        raise NotImplementedError

    def fit_matrix(self, features: FeatureMatrix, y: np.ndarray) -> None:
        self.fit_encoded(features.array, y)

    def build_module(self) -> nn.Module:
        """Return a module from features (B, D) to scores (B, K): logits, or the predictions."""
        raise NotImplementedError

    def check_options(self) -> None:
        """Validate the options. scikit-learn requires that `fit` does so, not the constructor."""

    def get_search_grid(self) -> dict[str, list[Any]]:
        """Return the candidate values of the options that are tuned."""
        return {}

    def has_cheap_folds(self, features: FeatureMatrix) -> bool:
        """Whether `score_folds` takes little more time for many folds than for one."""
        return False

    @classmethod
    def score_folds(
        cls, heads: Sequence[Self], features: FeatureMatrix, folds: Sequence[Fold]
    ) -> list[np.ndarray] | None:
        """Return scores (heads, held-out rows, K) for each fold, or None if no work is shared."""
        return None

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        X, y = self._validate_training_data(X, y)
        return self.fit_validated(FeatureMatrix(as_tensor(X)), y)

    def fit_validated(self, features: FeatureMatrix, y: np.ndarray) -> Self:
        self.check_options()
        self.n_features_in_ = features.width
        self.fit_matrix(features, self._encode_targets(y))
        return self

    def compute_scores(self, X: np.ndarray) -> np.ndarray:
        return _apply_module(self, X)

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return softmax(_apply_module(self, _validate_input(self, X)).astype(float), axis=1)

    def predict(self, X: np.ndarray) -> np.ndarray:
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def _validate_training_data(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        if self.target_type != "multiclass":  # Unknown labels are NaN, which scikit-learn rejects.
            return validate_data(self, X, dtype=np.float32), y
        X, y = validate_data(self, X, y, dtype=np.float32)
        check_classification_targets(y)
        return X, y

    def _encode_targets(self, y: np.ndarray) -> np.ndarray:
        if self.target_type == "multiclass":
            self.classes_, y = np.unique(y, return_inverse=True)
            if len(self.classes_) < 2:
                raise InvalidValueError("two classes are needed, but y has only one class")
        elif self.target_type == "continuous":
            self.y_mean_, self.y_scale_ = float(y.mean()), float(y.std()) or 1.0
            y = (y - self.y_mean_) / self.y_scale_
        return y

    def _build_output_layer(self, weights: np.ndarray, bias: np.ndarray) -> Linear:
        """Return the affine layer with the inverse of `_encode_targets` folded into it."""
        if self.target_type == "continuous":
            weights, bias = weights * self.y_scale_, bias * self.y_scale_ + self.y_mean_
        elif self.target_type == "multiclass":
            weights, bias = expand_binary_logits(weights), expand_binary_logits(bias)
        return Linear(as_tensor(weights), as_tensor(bias))


class Selector(TransformerMixin, BaseEstimator):
    """Subclasses are dataclasses with a `count`, which is limited to what the data allow."""

    count: int

    def check_options(self) -> None:
        require_positive(count=self.count)

    def fit_validated(self, X: np.ndarray, y: np.ndarray | None) -> None:
        raise NotImplementedError

    def build_module(self) -> nn.Module:
        raise NotImplementedError

    def fit(self, X: np.ndarray, y: np.ndarray | None = None) -> Self:
        self.fit_validated(self._validate_training_data(X), y)
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        return _apply_module(self, _validate_input(self, X))

    def _validate_training_data(self, X: Any) -> np.ndarray:
        self.check_options()
        return validate_data(self, X, dtype=FLOAT_DTYPES)


def _validate_input(estimator: Head | Selector, X: Any) -> np.ndarray:
    check_is_fitted(estimator)
    return validate_data(estimator, X, dtype=FLOAT_DTYPES, reset=False)


def _apply_module(estimator: Head | Selector, X: np.ndarray) -> np.ndarray:
    """Compute in the dtype of `X`, as scikit-learn's estimators do."""
    dtype = torch.float64 if X.dtype == np.float64 else torch.float32
    return apply_in_chunks(estimator.build_module().to(dtype), [X])


def build_estimator(kind: registry.Kind, part: registry.Part, seed: int) -> Any:
    """Build a head or selector, and set every `random_state` that the recipe leaves unset."""
    estimator, name = registry.build_part(kind, part), registry.to_mapping(part)["name"]
    methods = ("transform",) if kind == "selector" else ("decision_function", "predict_proba")
    if not (is_regressor(estimator) or any(hasattr(estimator, method) for method in methods)):
        raise XrayfuseError(f"'{name}' is not a {kind}: it has no {' or '.join(methods)}")
    if isinstance(estimator, Head | Selector):
        with prefix_errors(name, ValueError):
            estimator.check_options()
    for parameter, value in estimator.get_params().items():
        if parameter.rpartition("__")[2] == "random_state" and value is None:
            estimator.set_params(**{parameter: seed})
    return estimator


def fit_head(head: Any, features: FeatureMatrix, y: np.ndarray) -> Any:
    """Fit a built-in head or any scikit-learn estimator."""
    with prefix_errors(type(head).__name__, ValueError):
        if isinstance(head, Head):
            return head.fit_validated(features, y)
        return head.fit(features.array, y)


def expand_binary_logits(logits: np.ndarray) -> np.ndarray:
    """Libraries return one column of log-odds for two classes. Return a column for each class."""
    return logits * [-0.5, 0.5] if logits.shape[-1] == 1 else logits


def encode_signs(y: np.ndarray) -> np.ndarray:
    """Return a column of ±1 for each class, or a single column for two classes."""
    targets = np.where(y[:, None] == np.arange(y.max() + 1), np.float32(1), np.float32(-1))
    return targets[:, 1:] if targets.shape[1] == 2 else targets


def require_positive(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and value <= 0:
            raise InvalidValueError(f"{name} must be positive, got {value}")
