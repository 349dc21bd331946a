"""Converts any fitted head or selector, including those of other packages, to a module."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import is_regressor
from torch import Tensor, nn

from xrayfuse.errors import prefix_errors
from xrayfuse.heads.base import Head, Selector, expand_binary_logits
from xrayfuse.heads.layers import Linear, SmoothedLog
from xrayfuse.runtime.modules import FittedModule, apply_in_chunks, as_tensor

LINEAR_MODELS = (
    *("LogisticRegression", "LinearSVC", "RidgeClassifier"),
    *("LinearRegression", "LinearSVR", "Ridge", "Lasso", "ElasticNet"),
)


@dataclass(eq=False, repr=False)
class EstimatorCall(FittedModule):
    """Calls a `method` of an estimator on the CPU. It has no gradient and cannot be exported."""

    estimator: Any
    method: str

    def forward(self, features: Tensor) -> Tensor:
        with prefix_errors(type(self.estimator).__name__, ValueError):
            result = getattr(self.estimator, self.method)(features.numpy(force=True))
        result = np.asarray(result).reshape(len(features), -1)
        if self.method == "decision_function":
            result = expand_binary_logits(result)
        return as_tensor(result).to(features)


def as_head_module(head: Any) -> nn.Module:
    """Return a module from features (B, D) to scores (B, K)."""
    if isinstance(head, nn.Module):
        return head
    if isinstance(head, Head):
        return head.build_module()
    if type(head).__module__.startswith("sklearn.") and type(head).__name__ in LINEAR_MODELS:
        return _convert_linear_model(head)
    if is_regressor(head):
        return EstimatorCall(head, "predict")
    if hasattr(head, "predict_proba"):
        return nn.Sequential(EstimatorCall(head, "predict_proba"), SmoothedLog())
    return EstimatorCall(head, "decision_function")


def as_selector_module(selector: Any) -> nn.Module:
    if isinstance(selector, Selector):
        return selector.build_module()
    return selector if isinstance(selector, nn.Module) else EstimatorCall(selector, "transform")


def compute_scores(head: Any, X: np.ndarray) -> np.ndarray:
    return apply_in_chunks(as_head_module(head), [X])


def _convert_linear_model(model: Any) -> nn.Module:
    parameters = [np.atleast_2d(model.coef_).T, np.atleast_1d(model.intercept_)]
    if model.fit_intercept is False:  # `intercept_` is then one zero for all classes.
        parameters[1] = np.zeros(parameters[0].shape[1])
    if not is_regressor(model):
        parameters = list(map(expand_binary_logits, parameters))
    linear = Linear(*map(as_tensor, parameters))
    if hasattr(model, "predict_proba"):
        return nn.Sequential(linear, nn.Softmax(dim=1), SmoothedLog())
    return linear
