import numpy as np
import pytest
import torch

from xrayfuse.data.scanners import get_scanner_copies
from xrayfuse.fusion.fusion import Block, Fusion
from xrayfuse.fusion.nuisance import NuisanceDamping
from xrayfuse.heads.svm import SVM
from xrayfuse.io.images import Images
from xrayfuse.runtime.modules import CPU

RNG = np.random.default_rng(0)
DISEASE, SCANNER = RNG.normal(size=(2, 300)).astype(np.float32)
LABELS, ROWS = np.arange(200) % 2, np.arange(200)


def make_features(scanner):
    noise = RNG.normal(size=(200, 300))
    return (np.outer(LABELS, 0.3 * DISEASE) + np.outer(scanner, SCANNER) + noise).astype("f4")


def make_copies(X):
    changes = np.outer(RNG.normal(size=len(X)), SCANNER) + 0.2 * RNG.normal(size=X.shape)
    return (X + changes).astype("f4")


def test_damping_removes_a_scanner_confound():
    source, target = make_features(LABELS), make_features(1 - LABELS)

    def compute_accuracy(**copies):
        fusion, X = Fusion.fit_transform([Block("", source, **copies)], [], ROWS, LABELS, 0)
        return SVM().fit(X, LABELS).score(fusion.transform_blocks([target]), LABELS)

    assert compute_accuracy() < 0.2
    assert compute_accuracy(copied=ROWS[:40], copies=make_copies(source[:40])) > 0.9


def test_copies_of_other_rows_are_not_read():
    X, train_rows = make_features(LABELS), ROWS[20:]
    copies = make_copies(X[:40])
    _, clean = Fusion.fit_transform(
        [Block("", X, copied=ROWS[:40], copies=copies)], [], train_rows, 0, 0
    )
    X[:20] = copies[:20] = np.nan
    _, masked = Fusion.fit_transform(
        [Block("", X, copied=ROWS[:40], copies=copies)], [], train_rows, 0, 0
    )
    np.testing.assert_array_equal(clean, masked)


@pytest.mark.parametrize("differences", [torch.zeros(5, 3), torch.ones(1, 3)])
def test_degenerate_differences_give_the_identity(differences):
    X = RNG.normal(size=(4, 3)).astype("f4")
    np.testing.assert_array_equal(NuisanceDamping.fit(differences, 3).transform(X.copy()), X)


def test_scanner_copy_is_independent_of_image_order(phantoms, tmp_path, monkeypatch):
    paths, results = sorted(map(str, phantoms.rglob("*.png")))[:4], []
    for order in (1, -1):
        monkeypatch.setenv("XRAYFUSE_CACHE", str(tmp_path / str(order)))
        resized = Images(paths[::order]).load_resized([48])[48]
        results.append(get_scanner_copies(resized, np.arange(4), CPU)[:][::order])
    np.testing.assert_array_equal(*results)
    for copy, image in zip(results[0], resized[:][::-1], strict=True):
        assert 0.5 < np.corrcoef(copy.ravel(), image.ravel())[0, 1] < 0.995
