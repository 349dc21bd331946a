"""Runs scikit-learn's estimator checks on every built-in head and selector."""

import pytest
from sklearn.utils.estimator_checks import check_estimator

from xrayfuse import registry

FAST_OPTIONS = {"trees": 8, "members": 3, "epochs": 60, "hidden": [8], "learning_rate": 0.05}
PARTS = [(kind, name) for kind in ("head", "selector") for name in registry.BUILT_IN[kind]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "name"), PARTS)
def test_estimator_passes_scikit_learn_checks(kind, name):
    estimator = registry.build_part(kind, name)
    estimator.set_params(
        **{key: FAST_OPTIONS[key] for key in FAST_OPTIONS.keys() & estimator.get_params()}
    )
    results = check_estimator(estimator, on_fail=None)
    assert len(results) > 30
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
