"""The names that model files use for fitted steps, and the migration table for renamed ones.

A module is stored under its class name and the names of its constructor's arguments. To rename
either, add a row to `RENAMES`. Formats 1 to 3 store heads and selectors as estimators, by their
attributes; `Predictor` and `Fusion` convert those to modules.
"""

from torch import nn

from xrayfuse.evaluation.legacy_outliers import LegacyOutlierDetector
from xrayfuse.evaluation.outliers import OutlierDetector
from xrayfuse.fusion.covariates import CovariateEncoder
from xrayfuse.fusion.fusion import Fusion
from xrayfuse.fusion.nuisance import NuisanceDamping
from xrayfuse.fusion.predictor import Predictor
from xrayfuse.fusion.reduction import PCA, KernelPCA
from xrayfuse.fusion.scaling import Scaler
from xrayfuse.fusion.selection import Entropy, Fisher
from xrayfuse.heads.adapters import EstimatorCall
from xrayfuse.heads.bayes import DiagonalGaussians, NaiveBayes
from xrayfuse.heads.boosters import CatBoost, LightGBM, XGBoost
from xrayfuse.heads.combiners import AdaBoost, ArcX4, Bagging, MeanEnsemble, Subspaces
from xrayfuse.heads.dense import MLP, Softmax
from xrayfuse.heads.forest import RandomForest
from xrayfuse.heads.interactions import Interactions
from xrayfuse.heads.layers import ColumnSelection, Linear, RBFKernel, SmoothedLog
from xrayfuse.heads.neighbours import KNN, NeighbourMean, SquaredDistances, VoteLogOdds
from xrayfuse.heads.svm import SVM, LeastSquaresSVM
from xrayfuse.heads.targets import PerLabelClassifier, PerLabelLogOdds
from xrayfuse.heads.trees import TreeEnsemble
from xrayfuse.model.fold_ensemble import FoldEnsemble
from xrayfuse.tasks.kinds import TASKS

# From an earlier name to its successor. An attribute's key starts with its class's current name,
# as in `"Scaler.old_name": "new_name"`.
RENAMES = {
    "Classifier": "Predictor",
    "OneForEachFinding": "PerLabelClassifier",
    "Novelty": "LegacyOutlierDetector",
    "ImageCheck": "OutlierDetector",
    "OutlierDetector.kinds": "accepted_views",
    "OutlierDetector.halves": "training_moments",
}

CLASSES: dict[str, type] = {
    "SoftmaxActivation" if cls is nn.Softmax else cls.__name__: cls
    for group in (
        (Predictor, Fusion, FoldEnsemble, Scaler, NuisanceDamping, CovariateEncoder),
        (OutlierDetector, LegacyOutlierDetector),
        (Linear, RBFKernel, ColumnSelection, SmoothedLog, nn.ReLU, nn.Softmax, EstimatorCall),
        (TreeEnsemble, DiagonalGaussians, MeanEnsemble, PerLabelLogOdds, Interactions),
        (SquaredDistances, NeighbourMean, VoteLogOdds),
        [task.calibrator for task in TASKS.values()],
    )
    for cls in group
}
ESTIMATORS: dict[str, type] = {
    cls.__name__: cls
    for group in (
        (Fisher, Entropy, PCA, KernelPCA),
        (SVM, KNN, NaiveBayes, Softmax, MLP, RandomForest, XGBoost, LightGBM, CatBoost),
        (LeastSquaresSVM, PerLabelClassifier, Bagging, Subspaces, AdaBoost, ArcX4),
    )
    for cls in group
}


def migrate_name(name: str, prefix: str = "") -> str:
    """Return the current name of a class or, with the `prefix` "Class.", of an attribute."""
    while prefix + name in RENAMES:
        name = RENAMES[prefix + name]
    return name
