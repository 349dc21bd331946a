"""Finds duplicates that were mirrored, rotated, shifted, scaled, cropped or re-encoded.

Different chests look similar, so keypoint matches only select candidate pairs and align them. The
correlation of fine detail decides whether a pair is a duplicate.
"""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from xrayfuse.io.large_arrays import RowSource
from xrayfuse.splits.fingerprints import iterate_batches
from xrayfuse.splits.keypoints import (
    DESCRIPTOR_LENGTH,
    KEYPOINT_COUNT,
    Keypoints,
    compute_match_weights,
    find_keypoints,
)
from xrayfuse.splits.neighbours import DescriptorIndex
from xrayfuse.splits.similarity import compute_similarities

CANDIDATES_PER_IMAGE = 3
QUERY_BATCH_SIZE = 4096
MIN_SIMILARITY = 0.75
CHAIN_THRESHOLDS = (0.8, 0.85, 0.9, 0.95, 1.0)
MIN_MATCH_FRACTION = 0.25


def find_near_duplicates(fingerprints: RowSource, others: RowSource | None = None) -> np.ndarray:
    """Return sorted index pairs (i, j): within `fingerprints` with i < j, or with j in `others`.

    Not every pair of an image's duplicates is listed. Within `fingerprints`, the pairs connect all
    of them. Between two sets, every duplicate on either side occurs in a pair.
    """
    if not len(fingerprints) or (others is not None and not len(others)):
        return np.empty((0, 2), int)
    if others is None:
        (keypoints,) = find_keypoints(fingerprints)
        return np.unique(_break_chains(*_find_pairs_within(keypoints), keypoints), axis=0)
    queries, references = find_keypoints(fingerprints, others)
    forward = _find_candidates_between(queries, references)
    backward = _find_candidates_between(references, queries)
    pairs = np.unique(np.vstack([forward, backward[:, ::-1]]), axis=0)
    return pairs[compute_similarities(pairs, queries, references) > MIN_SIMILARITY]


def find_connected_components(pairs: np.ndarray, node_count: int) -> np.ndarray:
    """Return the component index of each node in the graph whose edges are `pairs`."""
    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1]


def _find_pairs_within(keypoints: Keypoints) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of duplicates, and their similarities."""
    duplicates, scores = np.empty((0, 2), int), np.empty(0)
    groups = query_indices = np.arange(len(keypoints))
    index = DescriptorIndex(keypoints.descriptors, groups)
    while len(query_indices):
        index.set_groups(groups)
        candidates = _find_candidates(keypoints.descriptors, query_indices, groups, index)
        candidates = np.unique(np.sort(candidates), axis=0)
        similarities = compute_similarities(candidates, keypoints, keypoints)
        is_duplicate = similarities > MIN_SIMILARITY
        duplicates = np.vstack([duplicates, candidates[is_duplicate]])
        scores = np.r_[scores, similarities[is_duplicate]]
        groups = find_connected_components(duplicates, len(keypoints))
        # The nearest duplicates receive all votes, so repeat the query with them excluded.
        query_indices = np.unique(candidates[is_duplicate])
    return duplicates, scores


def _break_chains(pairs: np.ndarray, scores: np.ndarray, keypoints: Keypoints) -> np.ndarray:
    """Raise the threshold within each chain of similar images until only duplicates are linked."""
    kept = []
    for threshold in CHAIN_THRESHOLDS:
        is_chained = _detect_chained_pairs(pairs, keypoints)
        kept.append(pairs[~is_chained])
        is_remaining = is_chained & (scores > threshold)
        pairs, scores = pairs[is_remaining], scores[is_remaining]
    return np.vstack(kept)


def _detect_chained_pairs(pairs: np.ndarray, keypoints: Keypoints) -> np.ndarray:
    """Return a mask of the pairs in groups where few images match the one of highest degree."""
    groups = find_connected_components(pairs, len(keypoints))
    members, degrees = np.unique(pairs, return_counts=True)
    members = members[np.argsort(-degrees, kind="stable")]
    members = members[np.bincount(groups)[groups[members]] > 2 / MIN_MATCH_FRACTION]
    _, hubs, inverse = np.unique(groups[members], return_index=True, return_inverse=True)
    hub_pairs = np.c_[members[hubs[inverse]], members]
    is_match = compute_similarities(hub_pairs, keypoints, keypoints) > MIN_SIMILARITY
    is_chain = np.bincount(inverse, is_match) < MIN_MATCH_FRACTION * np.bincount(inverse)
    return np.isin(pairs[:, 0], members[is_chain[inverse]])


def _find_candidates(
    descriptors: np.ndarray, query_indices: np.ndarray, groups: np.ndarray, index: DescriptorIndex
) -> np.ndarray:
    """Return pairs (i, j), where j is outside the group of query i and has most of its votes."""
    candidates = []
    for batch in iterate_batches(len(query_indices), QUERY_BATCH_SIZE):
        rows = query_indices[batch]
        voters = rows.repeat(KEYPOINT_COUNT)
        queries = descriptors[rows].reshape(-1, DESCRIPTOR_LENGTH)
        neighbours, products = index.find_nearest(queries, groups[voters])
        votes = coo_array((compute_match_weights(products), (voters, neighbours)))
        votes.sum_duplicates()
        votes.eliminate_zeros()
        pairs = np.c_[votes.row, votes.col][np.lexsort((-votes.data, votes.row))]
        ranks = np.arange(len(pairs)) - np.searchsorted(pairs[:, 0], pairs[:, 0])
        candidates.append(pairs[ranks < CANDIDATES_PER_IMAGE].astype(int))
    return np.vstack(candidates)


def _find_candidates_between(queries: Keypoints, references: Keypoints) -> np.ndarray:
    index = DescriptorIndex(references.descriptors, np.arange(len(references)))
    no_groups = np.full(len(queries), -1)
    return _find_candidates(queries.descriptors, np.arange(len(queries)), no_groups, index)
