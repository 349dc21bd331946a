import numpy as np
import pytest

from xrayfuse.splits.neighbours import DescriptorIndex

RNG = np.random.default_rng(0)
DESCRIPTORS = RNG.normal(size=(3000, 4, 32)).astype(np.float32)
DESCRIPTORS /= np.linalg.norm(DESCRIPTORS, axis=2, keepdims=True)


@pytest.fixture(params=[500, 3000], ids=["exact", "approximate"])
def descriptors(request):
    return DESCRIPTORS[: request.param].copy()


def test_search_has_high_recall(descriptors, capfd):
    groups = np.arange(len(descriptors))
    queries = (descriptors[:, 1] + RNG.normal(0, 0.05, (len(descriptors), 32))).astype(np.float32)
    neighbours, products = DescriptorIndex(descriptors, groups).find_nearest(
        queries, np.full(len(descriptors), -1)
    )
    is_correct = neighbours == groups
    assert is_correct.mean() > 0.9
    expected = np.vecdot(queries, descriptors[:, 1])
    np.testing.assert_allclose(products[is_correct], expected[is_correct], atol=1e-5)
    assert capfd.readouterr() == ("", "")


def test_search_excludes_query_group(descriptors):
    groups = np.arange(len(descriptors))
    descriptors[:400], groups[:400] = descriptors[0, 0], 0
    descriptors[400, 2] = 0.99 * descriptors[0, 0]
    assert DescriptorIndex(descriptors, groups).find_nearest(descriptors[:1, 0], groups[:1])[
        0
    ].tolist() == [400]


def test_zero_descriptor_matches_nothing(descriptors):
    groups, no_groups = np.arange(len(descriptors)), np.full(len(descriptors), -1)
    assert (
        not DescriptorIndex(descriptors, groups)
        .find_nearest(0 * descriptors[:, 0], no_groups)[1]
        .any()
    )
    assert (
        not DescriptorIndex(0 * descriptors, groups)
        .find_nearest(descriptors[:, 0], no_groups)[1]
        .any()
    )
