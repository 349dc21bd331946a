"""A stratified, seeded split of whole groups."""

from collections.abc import Sequence
from operator import add

import numpy as np


def assign_stratified_folds(
    strata: np.ndarray, groups: np.ndarray, fold_weights: Sequence[float], seed: int
) -> np.ndarray:
    """Return each image's fold index. Strata are divided by `fold_weights`, in whole groups.

    scikit-learn supports neither unequal folds nor several strata for one image.

    Args:
        strata: A bool matrix (N, S). Every image is in at least one stratum.
    """
    _, group_indices = np.unique(groups, return_inverse=True)
    stratum_counts = np.array([np.bincount(group_indices, column) for column in strata.T], int).T
    sizes = np.bincount(group_indices)
    # Assign each group by its rarest stratum. Large groups go first; small ones then balance.
    ranks = np.argsort(np.argsort(stratum_counts.sum(axis=0)))
    rarest_strata = np.where(stratum_counts > 0, ranks, len(ranks)).argmin(axis=1)
    tiebreakers = np.random.default_rng(seed).random(len(sizes))
    order = np.lexsort((tiebreakers, -sizes, ranks[rarest_strata]))

    # Use lists: with NumPy's call overhead, a million groups would take a minute.
    folds = range(len(fold_weights))
    assigned, fold_sizes = [[0] * strata.shape[1] for _ in folds], [0] * len(folds)
    remaining, group_folds = np.bincount(rarest_strata).tolist(), np.empty(len(sizes), int)
    for group, stratum, size in zip(
        order, rarest_strata[order].tolist(), sizes[order].tolist(), strict=True
    ):
        counts = stratum_counts[group].tolist()
        empty_folds = [fold for fold in folds if not assigned[fold][stratum]]
        _, _, fold = min(
            (
                (assigned[fold][stratum] + counts[stratum] / 2) / fold_weights[fold],
                fold_sizes[fold] / fold_weights[fold],
                fold,
            )
            for fold in (empty_folds if remaining[stratum] <= len(empty_folds) else folds)
        )
        group_folds[group] = fold
        assigned[fold] = list(map(add, assigned[fold], counts))
        fold_sizes[fold] += size
        remaining[stratum] -= 1
    return group_folds[group_indices]
