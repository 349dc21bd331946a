import numpy as np
import pytest
import torch
from sklearn.base import BaseEstimator

from xrayfuse.explanation.decision import Decision
from xrayfuse.fusion.fusion import Block, Fusion
from xrayfuse.fusion.predictor import Predictor
from xrayfuse.fusion.scaling import Scaler
from xrayfuse.heads.svm import SVM
from xrayfuse.tasks.calibration import Calibration
from xrayfuse.tasks.multiclass import Multiclass


class FunctionHead(BaseEstimator):
    """A head whose log-odds for class 1 are a function of the standardised columns."""

    def __init__(self, function):
        self.decision_function = lambda X: function(*X.T)


def make_decision(function, *blocks, target=1):
    """Every column has a training mean of 10 and a standard deviation of 2."""
    scalers = [[Scaler(False, np.full(len(b), 10, "f"), np.full(len(b), 0.5, "f"))] for b in blocks]
    fusion = Fusion(scalers, [1.0] * len(blocks), [])
    predictor = Predictor(fusion, FunctionHead(function), Calibration(1.0, np.zeros(2)), 0, {})
    features = [torch.tensor(np.array([block], "f")) for block in blocks]
    return Decision(predictor, Multiclass(["a", "b"]), features, target)


def test_shares_are_shapley_values():
    decision = make_decision(lambda a, b, c, d: a + 4 * a * b - 3 * c, [12], [12], [12], [16])
    assert decision.compute_block_shares() == pytest.approx(np.array([3, 2, -3, 0]) / 8)


def test_constant_head_has_zero_shares():
    assert not make_decision(lambda a, b: 0 * a, [12], [8]).compute_block_shares().any()


@pytest.mark.parametrize(("target", "sign"), [(1, 1), (0, -1)])
def test_linear_head_gradient_is_exact(target, sign):
    weights = np.random.default_rng(0).normal(size=300)
    values = np.linspace(5, 15, 300)
    linear = make_decision(lambda _, *X: weights @ X, [1], values, target=target)
    assert linear.compute_gradient(1).numpy() == pytest.approx(sign * weights / 2, abs=1e-4)


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize("classes", [2, 3])
def test_svm_gradient_matches_finite_differences(kernel, classes):
    rng, rows = np.random.default_rng(0), np.arange(60)
    X, y = rng.normal(10, 2, (60, 12)).astype("f"), rows % classes
    copies = {"copied": rows[:8], "copies": X[:8, 5:] + rng.normal(size=(8, 7)).astype("f")}
    blocks = [Block("", X[:, :5], weight=0.5), Block("", X[:, 5:], **copies)]
    fusion, fused = Fusion.fit_transform(blocks, [], rows, y, 0)
    calibration = Calibration(2.0, rng.normal(size=classes))
    predictor = Predictor(fusion, SVM(kernel).fit(fused, y), calibration, 12, {})
    first, second = torch.from_numpy(X[:1]).split([5, 7], dim=1)
    svm = Decision(predictor, Multiclass(list("abc")[:classes]), [first, second], 1)
    drops = svm.compute_drops(svm.compute_logits([first, second - 0.01 * torch.eye(7)]))
    assert drops.abs().max() > 1e-4
    np.testing.assert_allclose(svm.compute_gradient(1), drops / 0.01, atol=2e-3)


def test_tree_secants_cross_distant_splits():
    tree = make_decision(lambda a, b, c: 1.0 * (a > 0.2) + 1.0 * (b < -0.2), [16, 4, 16])
    assert tree.compute_gradient(0).sign().tolist() == [1, -1, 0]


def test_occluded_features_are_clamped_to_the_baseline():
    decision = make_decision(lambda *X: sum(X), [14, 14, 14, 6])
    (clamped,) = decision.clamp_to_baselines([torch.tensor([[99.0, 12, -99, 99]])])
    assert clamped.tolist() == [[14, 12, 10, 10]]
    assert decision.compute_drops(decision.compute_logits([clamped])).tolist() == pytest.approx([1])
    assert decision.features[0].tolist() == [[14, 14, 14, 6]]
