import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

import xrayfuse
from xrayfuse import XrayClassifier, XrayfuseError, XrayRegressor
from xrayfuse.fusion import fitting

# The other checks feed it tables of numbers, where it takes images.
CHECKS = [
    "check_estimator_cloneable",
    "check_estimator_repr",
    "check_no_attributes_set_in_init",
    "check_parameters_default_constructible",
    "check_get_params_invariance",
    "check_set_params",
    "check_do_not_raise_errors_in_init_or_set_params",
    "check_valid_tag_types",
    "check_mixin_order",
    "check_estimators_unfitted",
]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("kind", [XrayClassifier, XrayRegressor])
def test_estimator_passes_sklearn_check(kind, check):
    getattr(estimator_checks, check)(kind.__name__, kind())


@pytest.mark.parametrize("labels", [[10, 2, 1], ["b", "+ve", "a|c"], [True, False, False]])
def test_classes_keep_the_callers_values_and_order(labels, frame, lbp):
    y = np.repeat(labels, 20)
    model = XrayClassifier(features=lbp).fit(frame["path"], y)
    assert model.classes_.tolist() == sorted(set(labels))
    predicted, probabilities = model.predict(frame), model.predict_proba(frame["path"])
    assert predicted.dtype == y.dtype and (predicted == y).mean() > 0.9
    np.testing.assert_array_equal(model.classes_[probabilities.argmax(axis=1)], predicted)
    repeated = pickle.loads(pickle.dumps(model)).predict_proba([frame["path"].iloc[0]] * 2)
    np.testing.assert_allclose(repeated, probabilities[[0, 0]], atol=1e-5)


PATIENTS = np.arange(60) // 2


@pytest.fixture
def fold_checks(monkeypatch):
    """For each fit, whether every inner fold holds both images of each of its patients."""
    results, fit = [], fitting.Fitter.fit

    def spy(self, part, rows, folds):
        results.append(all(set(fold) == set(fold ^ 1) for fold in folds))
        return fit(self, part, rows, folds)

    monkeypatch.setattr(fitting.Fitter, "fit", spy)
    return results


def read_images(paths):
    return np.stack([xrayfuse.read_image(path) for path in paths])


@pytest.mark.parametrize("has_routing", [False, True])
def test_search_groups_reach_the_inner_folds(has_routing, frame, lbp, fold_checks):
    images = read_images(frame["path"]) if has_routing else frame["path"]
    with sklearn.config_context(enable_metadata_routing=has_routing):
        search = GridSearchCV(XrayClassifier(features=lbp), {"head": ["svm"]}, cv=GroupKFold(2))
        search.fit(images, frame["label"], groups=PATIENTS)
    assert fold_checks == [True] * 3 and search.best_score_ > 0.4


def test_cross_validation_groups_reach_the_inner_folds_through_a_pipeline(frame, lbp, fold_checks):
    pipeline = make_pipeline(FunctionTransformer(read_images), XrayClassifier(features=lbp))
    cross_val_score(pipeline, frame["path"], frame["label"], groups=PATIENTS, cv=GroupKFold(2))
    assert fold_checks == [True] * 2


def test_unusual_images_get_a_warning_that_names_their_rows(frame, lbp):
    chest, noise = xrayfuse.read_image(frame["path"].iloc[0]), np.random.default_rng(0).random
    images = [chest, np.zeros((64, 64)), noise((64, 64)), noise((64, 64))]
    classifier = XrayClassifier(features=lbp).fit(frame["path"], frame["label"])
    regressor = XrayRegressor(features=lbp).fit(frame["path"], np.arange(60.0))
    for predict in classifier.predict, classifier.predict_proba, regressor.predict:
        with pytest.warns(match=r"3 of 4 .* blank \(rows 1\).* frontal .* \(rows 2, 3\)"):
            assert len(predict(images)) == 4


def test_estimators_support_multilabel_regression_and_thresholds(frame, lbp):
    findings = pd.DataFrame({"Mass": np.repeat([0, 1, 0], 20), "Edema": np.repeat([0, 0, 1.0], 20)})
    findings.iloc[:3, 1] = np.nan
    model = XrayClassifier(features=lbp).fit(frame, findings)
    assert model.classes_.tolist() == ["Mass", "Edema"]
    assert (model.predict(frame) == findings.fillna(0)).mean(axis=None) > 0.8
    numbers = np.repeat([20.0, 50, 80], 20)
    assert XrayRegressor(features=lbp).fit(frame, numbers).score(frame, numbers) > 0.5
    sensitive = XrayClassifier(features=lbp, threshold="sensitivity=0.99").fit(
        frame, findings["Mass"]
    )
    threshold = np.nanmax(sensitive.model_.thresholds)
    np.testing.assert_array_equal(
        sensitive.predict(frame), sensitive.predict_proba(frame)[:, 1] >= threshold
    )


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([0, 1], "60 images, but 2 labels"),
        ([None] * 60, "missing values"),
        (np.repeat(["Mass", "mass", "clear"], 20), "spelt alike"),
        (np.repeat(["Mass", "?", "clear"], 20), "unknown"),
    ],
)
def test_fit_rejects_invalid_labels(y, message, frame, lbp):
    with pytest.raises(XrayfuseError, match=message):
        XrayClassifier(features=lbp).fit(frame, y)


@pytest.mark.parametrize("is_search", [False, True])
def test_groups_reach_parallel_fits(is_search, frame, lbp, monkeypatch):
    """joblib makes later clones outside the caller's thread, and pickles them for its workers."""
    received = []

    def record_fit(table, **settings):
        received.append(table.get("patient"))
        return None, table

    monkeypatch.setattr("xrayfuse.estimator.fit_model", record_fit)

    def clone_and_pickle(self, clone=XrayRegressor.__sklearn_clone__):
        return pickle.loads(pickle.dumps(clone(self)))

    monkeypatch.setattr(XrayRegressor, "__sklearn_clone__", clone_and_pickle)
    model, arguments = XrayRegressor(features=lbp), (frame["path"], np.arange(60.0))
    options = {"cv": GroupKFold(6), "n_jobs": 2, "scoring": lambda *_: 0}
    with joblib.parallel_config("threading"):
        if is_search:
            GridSearchCV(model, {"seed": [0]}, refit=False, **options).fit(
                *arguments, groups=PATIENTS
            )
        else:
            cross_val_score(model, *arguments, groups=PATIENTS, **options)
    assert [patients.value_counts().tolist() for patients in received] == [[2] * 25] * 6
