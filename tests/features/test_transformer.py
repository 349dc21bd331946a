import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import xrayfuse
from xrayfuse import registry
from xrayfuse.features import HOG, Frozen


@pytest.mark.parametrize("name", registry.BUILT_IN["feature"])
def test_transform_of_paths_and_arrays_matches_extract(name, phantoms, tmp_path):
    xrayfuse.extract(phantoms / "clear", tmp_path / "f.npz", features=name, size=64)
    exported = np.load(tmp_path / "f.npz")
    extractor = clone(registry.build_part("feature", {"name": name, "size": 64}))
    paths = exported["path"]
    arrays = np.stack([Image.open(path) for path in paths])
    for images in (paths, pd.DataFrame({"path": paths}), arrays):
        np.testing.assert_array_equal(extractor.fit_transform(images), exported["X"])
    assert len(extractor.get_feature_names_out()) == exported["X"].shape[1]


def test_grid_search_sets_extractor_options(phantoms):
    paths = sorted(phantoms.rglob("*.png"))
    pipeline = make_pipeline(HOG(size=64), StandardScaler(), SVC())
    search = GridSearchCV(pipeline, {"hog__cell": [8, 32]}, cv=3, error_score="raise")
    search.fit(paths, [path.parent.name for path in paths])
    assert len(set(search.cv_results_["mean_test_score"])) == 2
    assert search.best_estimator_[0].get_params()["cell"] == search.best_params_["hog__cell"]


def test_frozen_backbone_works_in_pipeline(phantoms):
    frozen = clone(Frozen("test_resnet", 32, weights="random")).set_params(layers=[-1], grid=2)
    assert make_pipeline(frozen).transform(sorted(phantoms.rglob("*.png"))).shape == (60, 4 * 96)
