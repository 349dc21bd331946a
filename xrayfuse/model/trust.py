"""The allowlist for code in saved models. Loading can call such code with any arguments."""

import pkgutil
from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any

from xrayfuse import registry
from xrayfuse.errors import XrayfuseError

# skops itself trusts scikit-learn's estimators and NumPy's arrays. These are what fitted
# heads and selectors hold besides. None runs code that it is given by name, or writes a file
# when it is built or predicts: check that before adding one.
REVIEWED_NAMES = {
    "catboost.core": "CatBoostClassifier CatBoostRegressor",
    "collections": "OrderedDict",
    "lightgbm.basic": "Booster",
    "lightgbm.sklearn": "LGBMClassifier LGBMRegressor",
    "numpy": "dtype mean",
    "sklearn.calibration": "_CalibratedClassifier _SigmoidCalibration _TemperatureScaling",
    "sklearn.ensemble._hist_gradient_boosting.predictor": "TreePredictor",
    "sklearn.feature_selection._mutual_info": "mutual_info_classif mutual_info_regression",
    "sklearn.feature_selection._univariate_selection": "chi2 f_classif f_regression",
    "sklearn.gaussian_process._gpc": "_BinaryGaussianProcessClassifierLaplace",
    "sklearn.gaussian_process.kernels": "ConstantKernel Product RBF",
    "sklearn.metrics._classification": "accuracy_score balanced_accuracy_score",
    "sklearn.metrics._dist_metrics": (
        "ChebyshevDistance64 EuclideanDistance64 ManhattanDistance64 MinkowskiDistance64"
    ),
    "sklearn.metrics._scorer": "_CurveScorer _PassthroughScorer _Scorer",
    "sklearn.model_selection._split": "KFold StratifiedKFold",
    "sklearn.multiclass": "_ConstantPredictor",
    "sklearn.neighbors._ball_tree": "BallTree",
    "sklearn.neighbors._kd_tree": "KDTree",
    "sklearn.neural_network._stochastic_optimizers": "AdamOptimizer SGDOptimizer",
    "sklearn.tree._tree": "Tree",
    "sklearn.utils._bunch": "Bunch",
    "sklearn.utils._metadata_requests": "MetadataRequest MethodMetadataRequest",
    "xgboost.core": "Booster",
    "xgboost.sklearn": "XGBClassifier XGBRFClassifier XGBRegressor XGBRFRegressor",
    "xrayfuse.heads.boosters": "NativeFile",
}
BACKBONE_CLASS_SUFFIXES = (".Backbone", ".Frozen", ".AttentionPooling")


def require_trusted(names: Iterable[str], allow: Collection[str]) -> None:
    """Reject `names` that are neither reviewed, registered as a part, nor listed in `allow`."""
    allowed = [_to_dotted_name(name) for name in allow]
    untrusted = [name for name in map(_to_dotted_name, names) if not _is_trusted(name, allowed)]
    if untrusted:
        raise XrayfuseError(
            f"the model needs {', '.join(untrusted)}, which xrayfuse does not know to be safe. "
            f"If you trust the model's author, pass --allow {','.join([*allow, *untrusted])}"
        )


def validate_saved_part(
    kind: registry.Kind, part: dict[str, Any], allow: Collection[str]
) -> dict[str, Any]:
    """Require trusted code for a saved `part`, and disable its external weights files."""
    if registry.is_class_path(part["name"]):
        require_trusted([part["name"]], allow)
    part = {key: value for key, value in part.items() if key != "source_run"}
    entry = registry.find_entry(registry.get_entry_kind(kind, part), part["name"])
    target = _to_dotted_name(entry.target)
    is_backbone = target.startswith("xrayfuse.") and target.endswith(BACKBONE_CLASS_SUFFIXES)
    # The saved weights are loaded afterwards.
    return (part | {"weights": "random"}) if is_backbone else part


def _is_trusted(name: str, allowed: list[str]) -> bool:
    module, _, member = name.rpartition(".")
    is_reviewed = member in REVIEWED_NAMES.get(module, "").split()
    if name in allowed or is_reviewed or _is_registered_part(name):
        return True
    if "__" in name or not _has_dotted_prefix(name, allowed):
        return False
    # Allowing a package does not allow the names that it imports from other packages.
    return _has_dotted_prefix(getattr(_import_object(name), "__module__", None) or "", allowed)


def _is_registered_part(name: str) -> bool:
    """Whether `name` is a built-in part, or one that is registered by an entry point."""
    package, member = name.partition(".")[0], name.rpartition(".")[2]
    entries = chain(*(registry.list_entries(kind).values() for kind in registry.BUILT_IN))
    targets = [entry.target for entry in entries]
    for target in [*targets, registry.BACKBONE, "xrayfuse.features.deep:Frozen"]:
        if (dotted_target := _to_dotted_name(target)) == name:
            return True
        if _has_dotted_prefix(dotted_target, [package]) and dotted_target.endswith(f".{member}"):
            # Also accept the path of the defining module, and of packages that re-export it.
            part = _import_object(target)
            is_exported = _has_dotted_prefix(part.__module__, [name.rpartition(".")[0]])
            if is_exported and _import_object(name) is part:
                return True
    return False


def _has_dotted_prefix(name: str, prefixes: list[str]) -> bool:
    return any(f"{name}.".startswith(f"{prefix}.") for prefix in prefixes)


def _import_object(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise XrayfuseError(f"the model needs {name}, which cannot be imported: {error}") from error


def _to_dotted_name(name: str) -> str:
    return name.replace(":", ".")
