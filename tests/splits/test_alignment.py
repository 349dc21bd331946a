import numpy as np
from scipy.ndimage import affine_transform, gaussian_filter

from xrayfuse.splits.alignment import estimate_transforms, refine_transforms, warp_images

SIZE = 48
IMAGE = gaussian_filter(np.random.default_rng(0).normal(0, 3, (SIZE, SIZE)), 1.5).astype("f4")
# A reflection, rotation, anisotropic scaling and translation.
TRANSFORM = np.array([[-1.05, 0.2, 45], [0.25, 0.9, -2]], np.float32)
WARPED = affine_transform(IMAGE.T, TRANSFORM).T


def test_warp_matches_scipy_on_valid_pixels():
    (warped,), (is_valid,) = warp_images(IMAGE[None], TRANSFORM[None])
    assert 0.7 < is_valid.mean() < 0.95
    np.testing.assert_allclose(warped[is_valid], WARPED[is_valid], atol=0.15)


def test_refinement_tolerates_occlusion():
    occluded = WARPED.copy()
    occluded[:, :10] = 0
    initial = TRANSFORM + np.array([[0.02, 0, 0.5], [0, -0.03, -0.5]], np.float32)
    (actual,) = refine_transforms(occluded[None], IMAGE[None], initial[None])
    corners = np.array([[10, 10, 40, 40], [10, 40, 10, 40], [1, 1, 1, 1]])
    np.testing.assert_allclose(actual @ corners, TRANSFORM @ corners, atol=0.15)


def test_estimation_tolerates_a_majority_of_outliers():
    rng = np.random.default_rng(0)
    sources, targets = np.tile(np.eye(2, 3, dtype=np.float32), (2, 24, 1, 1))
    sources[:, :, 2], targets[:, :, 2] = rng.uniform(0, SIZE, (2, 24, 2))
    targets[-5:] = TRANSFORM[:, :2] @ sources[-5:]
    targets[-5:, :, 2] += TRANSFORM[:, 2]
    (actual,), (weight,) = estimate_transforms(
        sources[None], targets[None], np.ones((1, 24), np.float32)
    )
    np.testing.assert_allclose(actual, TRANSFORM, atol=0.05)
    assert round(weight) == 5
