import weakref

import numpy as np

import xrayfuse
from xrayfuse.stages import networks


def test_fold_network_is_released_once_its_features_are_cached(phantoms, tmp_path, monkeypatch):
    references, live_counts, fit_learner = [], [], networks.fit_learner

    def fit_and_track(learner, *arguments):
        live_counts.append(sum(reference() is not None for reference in references))
        references.append(weakref.ref(next(learner.network.parameters())))
        return fit_learner(learner, *arguments)

    monkeypatch.setattr(networks, "fit_learner", fit_and_track)
    xrayfuse.train(phantoms, tmp_path, "demo", size=32, folds=2, trainer={"max_epochs": 1})
    assert live_counts == [0, 0, 0]
    assert [reference() for reference in references] == [None] * 3


def test_reloaded_network_predicts_as_the_trained_one(phantoms, tmp_path):
    # With repeats, the saved model's network is released too, and then reloaded.
    run = xrayfuse.train(phantoms, tmp_path, "demo", size=32, repeats=2, trainer={"max_epochs": 1})
    expected = run.predictions
    actual = run.predict(expected["path"].tolist())
    np.testing.assert_allclose(actual.filter(regex="^p_"), expected.filter(regex="^p_"), atol=1e-4)
