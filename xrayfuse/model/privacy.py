"""Detects the fitted steps that store features of training images."""

from torch import nn

from xrayfuse.heads.adapters import EstimatorCall
from xrayfuse.heads.layers import RBFKernel
from xrayfuse.heads.neighbours import SquaredDistances

ADVICE = (
    "Treat it as patient data. For a model that holds none, use --head ridge, and no "
    "kernel-pca or plug-in selector."
)


def describe_stored_features(predictor: nn.Module) -> str:
    """Return a warning if any step holds training features or is a plug-in, or else ""."""
    steps = list(predictor.modules())
    # Nyström landmarks count too: a cluster mean can be that of a single image.
    if any(isinstance(step, RBFKernel | SquaredDistances) for step in steps):
        return f"This model holds the features of training images. {ADVICE}"
    plug_ins = {type(step.estimator).__name__ for step in steps if isinstance(step, EstimatorCall)}
    if plug_ins:
        names = ", ".join(sorted(plug_ins))
        return f"This model may hold the features of training images, in {names}. {ADVICE}"
    return ""
