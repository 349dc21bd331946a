"""The whole model, from images to calibrated predictions, as one scikit-learn estimator."""

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from xrayfuse.data.frames import make_image_frame, to_text_table
from xrayfuse.data.search_groups import find_search_groups, look_up_groups
from xrayfuse.data.tables import find_role_column
from xrayfuse.errors import InvalidValueError, XrayfuseError
from xrayfuse.model.inference import predict_rows
from xrayfuse.runtime.devices import choose_device
from xrayfuse.workflows.fit import fit_model

LABEL, GROUP, CLASS_INDEX = "label", "patient", "class number"


class EstimatorNotFittedError(XrayfuseError, NotFittedError):
    pass


@dataclass(eq=False, repr=False)
class _XrayEstimator(BaseEstimator):
    config: Any = None
    features: Any = None
    network: Any = None
    select: Any = None
    head: Any = None
    covariates: Any = None
    size: int | None = None
    threshold: str | None = None
    preprocess: Any = None
    augment: Any = None
    training: Any = None
    trainer: Any = None
    seed: int | None = None

    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        tags.input_tags.string = True
        return tags

    def __sklearn_clone__(self) -> Self:
        clone = super().__sklearn_clone__()
        # Kept on `self` too, since joblib makes later clones in a thread outside the search's call.
        if search_groups := find_search_groups() or getattr(self, "_search_groups", None):
            self._search_groups = clone._search_groups = search_groups
        return clone

    def _fit(self, X: Any, labels: pd.DataFrame, groups: Any, task: str, **data: Any) -> Any:
        """Fit `model_`, and return the table of the images that were used."""
        if groups is None and hasattr(self, "_search_groups") and not _has_patient_column(X):
            groups = look_up_groups(self._search_groups, X)
        added_columns = labels.copy()
        if groups is not None:
            added_columns[GROUP] = _encode_groups(groups, len(labels))
        data |= {
            "label_column": [name for name in labels if name != CLASS_INDEX],
            "patient_column": None if groups is None else GROUP,
        }
        settings = {
            key: value for key, value in self.get_params(False).items() if value is not None
        }
        rows = _to_rows(X)
        if len(rows) != len(labels):
            raise InvalidValueError(f"there are {len(rows):,} images, but {len(labels):,} labels")
        table = rows.drop(columns=added_columns.columns, errors="ignore").join(added_columns)
        self.model_, used_rows = fit_model(table, task=task, data=data, **settings)
        return used_rows

    def _predict_outputs(self, X: Any) -> np.ndarray:
        if not hasattr(self, "model_"):
            raise EstimatorNotFittedError(
                f"this {type(self).__name__} is not fitted yet. Call `fit` first"
            )
        rows = _to_rows(X)
        self.model_.require_covariates(rows)
        self.model_.preprocessor.use_masks(rows, None)
        result = predict_rows(self.model_, rows, choose_device(self.trainer or {}))
        result.require_all_read(rows["path"])
        if len(flagged := result.diagnostics["unusual_reason"][result.diagnostics["unusual"]]):
            details = [
                f"{len(group):,} because {reason} (rows {', '.join(map(str, group.index))})"
                for reason, group in flagged.groupby(flagged, sort=False)
            ]
            warnings.warn(
                f"{len(flagged):,} of {len(rows):,} images are unusual, so their predictions are "
                f"meaningless: {'; '.join(details)}",
                stacklevel=3,
            )
        return result.outputs


class XrayClassifier(ClassifierMixin, _XrayEstimator):
    """Preprocessing, features, any network, fusion, head and calibration, fitted together.

    `X` holds paths, arrays, tensors or PIL images, or is a DataFrame with a column of them and any
    covariates. Tuning and calibration use inner folds that keep groups and near-duplicates
    together. An outer split is the caller's, and does not know the near-duplicates.

    Args:
        config: A recipe file or a shipped recipe's name. By default `default`, unless `features`
            is given. Every other argument that is not None overrides the recipe's setting.

    Attributes:
        classes_: The labels as they were given, or the findings' names.
        model_: The fitted model, which `xrayfuse.export` takes.

    Examples:
        >>> import pandas as pd, xrayfuse
        >>> table = pd.read_csv("labels.csv")
        >>> model = xrayfuse.XrayClassifier(features=["lbp"]).fit(table["path"], table["label"])
        >>> model.predict_proba(["scan.dcm"]).shape
        (1, 3)
    """

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit on all the images.

        Args:
            X: The images.
            y: A class for each image, or a column of 1, 0 and NaN for each finding.
            groups: Each image's patient. By default, `X`'s patient column, or the `groups` of an
                enclosing search or cross-validation, and the DICOM headers.

        Returns:
            The fitted estimator.
        """
        if np.ndim(y) == 2 and np.shape(y)[1] > 1:
            findings = pd.DataFrame(y).reset_index(drop=True)
            self.classes_ = findings.columns.to_numpy()
            names = findings.columns.astype(str)
            if not isinstance(y, pd.DataFrame):
                names = "finding " + names
            self._fit(X, findings.set_axis(names, axis=1), groups, "multilabel", blank="ignore")
            self._store_column_order(names)
            return self
        self.classes_, class_indices = np.unique(_as_label_column(y), return_inverse=True)
        labels = pd.DataFrame({LABEL: self.classes_[class_indices], CLASS_INDEX: class_indices})
        # As everywhere in scikit-learn, the second of two classes is the positive one.
        positive = {"positive": str(self.classes_[-1])} if self.threshold else {}
        used_rows = self._fit(X, labels, groups, "multiclass", **positive)
        self._store_column_order(
            used_rows["label"].groupby(used_rows[CLASS_INDEX].astype(int)).first()
        )
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return calibrated probabilities of shape (N, K), in the order of `classes_`."""
        return self._predict_outputs(X)[:, self.columns_]

    def predict(self, X: Any) -> np.ndarray:
        """Return each image's class, or 1 and 0 for each finding, applying any `threshold`."""
        outputs = self._predict_outputs(X)
        task = self.model_.task
        decisions = task.decisions.apply_thresholds(outputs, self.model_.thresholds)[
            :, self.columns_
        ]
        if task.is_multilabel:
            return decisions.astype(int)
        return self.classes_[decisions.argmax(axis=1)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _store_column_order(self, names: Any) -> None:
        """Map `classes_` to the model's columns. The model normalises and reorders labels."""
        self.columns_ = pd.Index(self.model_.classes).get_indexer(names)
        if sorted(self.columns_) != list(range(len(self.classes_))):
            raise InvalidValueError(
                f"y has {self.classes_.tolist()}, but the model reads that as "
                f"{self.model_.classes}. Rename labels that are spelt alike or mean 'unknown', and "
                "leave out any column for 'no finding'"
            )


class XrayRegressor(RegressorMixin, _XrayEstimator):
    """As `XrayClassifier`, for a number such as an age.

    Examples:
        >>> import pandas as pd, xrayfuse
        >>> table = pd.read_csv("labels.csv")
        >>> model = xrayfuse.XrayRegressor(features=["lbp"]).fit(table["path"], table["age"])
        >>> model.predict(["scan.dcm"]).shape
        (1,)
    """

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit on all the images. `groups` holds each one's patient."""
        self._fit(X, pd.DataFrame({LABEL: _as_label_column(y)}), groups, "regression")
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return a number for each image."""
        return self._predict_outputs(X)[:, 0]


def _to_rows(X: Any) -> pd.DataFrame:
    """Return a table of text with a row for each image, including repeated ones."""
    rows = to_text_table(X if isinstance(X, pd.DataFrame) else make_image_frame(X))
    if not (column := find_role_column("path", rows, None)) and rows.shape[1] > 1:
        raise InvalidValueError("X needs a column called path or image")
    return rows.rename(columns={column or rows.columns[0]: "path"})


def _has_patient_column(X: Any) -> bool:
    return isinstance(X, pd.DataFrame) and bool(find_role_column("patient", map(str, X), None))


def _as_label_column(values: Any) -> np.ndarray:
    column = np.ravel(values)
    if values is None or pd.isna(column).any():
        raise InvalidValueError("every image needs a label, but y has missing values")
    return column


def _encode_groups(groups: Any, label_count: int) -> pd.Series:
    codes = pd.Series(pd.factorize(np.ravel(groups))[0])
    if len(codes) != label_count:
        raise InvalidValueError(f"there are {label_count:,} labels, but {len(codes):,} groups")
    return ("group " + codes.astype(str)).mask(codes < 0, "")
