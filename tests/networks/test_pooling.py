from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import norm

from xrayfuse.explanation.region_moments import pool_occluded, split_by_stage
from xrayfuse.networks.pooling import pool_features


def test_avgstd_is_accurate_for_large_means():
    maps = 500 + torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    regions = maps.double().unfold(2, 3, 3).unfold(3, 3, 3).flatten(4)
    expected = torch.cat([regions.mean(4).flatten(1), regions.std(4, correction=0).flatten(1)], 1)
    torch.testing.assert_close(
        pool_features(maps, "avgstd", 2), expected.float(), atol=1e-3, rtol=0
    )


def test_gaussian_pooling_equals_weighted_moments():
    maps = torch.randn(1, 1, 12, 8, generator=torch.Generator().manual_seed(0)) + 1000
    values, expected = maps[0, 0].double().numpy(), np.empty((2, 3, 3))
    for row, column in np.ndindex(3, 3):
        weights = np.outer(
            norm.pdf((np.arange(12) + 0.5) / 12, (row + 0.5) / 3, 1 / 6),
            norm.pdf((np.arange(8) + 0.5) / 8, (column + 0.5) / 3, 1 / 6),
        )
        mean = np.average(values, weights=weights)
        expected[:, row, column] = mean, np.average((values - mean) ** 2, weights=weights) ** 0.5
    with torch.autocast("cpu", torch.bfloat16):
        pooled = pool_features(maps, "gaussian", 3)
    np.testing.assert_allclose(pooled[0], expected.ravel(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("pooling", ["avg", "avgstd", "gaussian"])
def test_pooling_without_occlusion_equals_the_features(pooling):
    maps, network = torch.rand(1, 4, 6, 6), SimpleNamespace(pooling=pooling, grid=3)
    features = pool_features(maps, pooling, 3)
    [baseline] = split_by_stage(network, [maps], torch.rand(features.shape[1]))
    pooled = pool_occluded(network, maps, torch.zeros(1, 1, 6, 6), baseline)
    torch.testing.assert_close(pooled, features)
