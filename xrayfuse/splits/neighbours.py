"""Approximate nearest-neighbour search with Faiss, in nearly constant time per query."""

import math
import sys
from typing import Any

import numpy as np
import pandas as pd

from xrayfuse.splits.fingerprints import iterate_batches

MAX_EXACT_COUNT = 4096
DESCRIPTORS_PER_CELL, PROBE_COUNT = 512, 6
SAMPLE_SIZE, KMEANS_ITERATIONS = 2**16, 8
# Only this many images of a group are indexed, so that a search always reaches other groups.
MAX_IMAGES_PER_GROUP = 16
CANDIDATE_COUNTS = (6, 32, 1024)


class DescriptorIndex:
    """Indexes descriptors (N, K, D) of equal or zero norm. Each of the N images is in a group."""

    def __init__(self, descriptors: np.ndarray, groups: np.ndarray) -> None:
        self.keypoint_count, length = descriptors.shape[1:]
        self.descriptors = descriptors.reshape(-1, length)
        self.index, self.indexed_images = _train_index(descriptors), np.empty(0, int)
        self.set_groups(groups)

    def set_groups(self, groups: np.ndarray) -> None:
        """Assign the images to `groups`, and index them again if that selects other images."""
        self.groups = groups
        images = np.flatnonzero(pd.Series(groups).groupby(groups).cumcount() < MAX_IMAGES_PER_GROUP)
        if np.array_equal(images, self.indexed_images):
            return
        self.index.reset()
        self.indexed_images, keypoints = images, np.arange(self.keypoint_count)
        for batch in iterate_batches(len(images), 4096):
            rows = (images[batch, None] * self.keypoint_count + keypoints).ravel()
            rows = rows[self.descriptors[rows].any(axis=1)]
            self.index.add_with_ids(_interleave_axes(self.descriptors[rows]), rows)

    def find_nearest(
        self, queries: np.ndarray, groups: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the nearest image outside each query's group, and their descriptors' dot product.

        `queries` has shape (Q, D). The product is zero for a zero query, or if no image is found.
        """
        neighbours, products = np.zeros(len(queries), int), np.zeros(len(queries), np.float32)
        pending = np.flatnonzero(queries.any(axis=1))
        for count in CANDIDATE_COUNTS:
            unresolved = [pending[:0]]
            for batch in iterate_batches(len(pending), 2**18 // count):
                rows = pending[batch]
                _, candidates = self.index.search(_interleave_axes(queries[rows]), count)
                images, positions = candidates // self.keypoint_count, np.arange(len(rows))
                is_other = (candidates >= 0) & (self.groups[images] != groups[rows, None])
                # The index quantises its vectors, so rerank the candidates exactly.
                descriptors, batch_queries = self.descriptors[candidates], queries[rows, None]
                scores = np.vecdot(descriptors, batch_queries, dtype=np.float32)
                scores[~is_other] = 0
                best = scores.argmax(axis=1)
                neighbours[rows], products[rows] = (
                    images[positions, best],
                    scores[positions, best],
                )
                unresolved.append(rows[~is_other.any(axis=1) & (candidates[:, -1] >= 0)])
            pending = np.concatenate(unresolved)
        return np.where(products > 0, neighbours, 0), products


def _train_index(descriptors: np.ndarray) -> Any:
    import faiss

    if sys.platform == "darwin":  # Its OpenMP runtime and torch's crash if both start threads.
        faiss.omp_set_num_threads(1)
    image_count, keypoint_count, length = descriptors.shape
    if (count := image_count * keypoint_count) <= MAX_EXACT_COUNT:
        return faiss.IndexIDMap(faiss.IndexFlatL2(length))
    # An inverted multi-index: a cell for each pair of centroids of the vectors' halves.
    bits = math.ceil(math.log2(count / DESCRIPTORS_PER_CELL) / 2)
    index: Any = faiss.index_factory(length, f"IMI2x{bits},PQ{length // 2}x4fs")
    index.nprobe, index.cp.min_points_per_centroid = PROBE_COUNT, 1
    index.cp.niter = index.pq.cp.niter = KMEANS_ITERATIONS
    sample = np.random.default_rng(0).permutation(image_count)[: SAMPLE_SIZE // keypoint_count]
    index.train(_interleave_axes(descriptors[sample].reshape(-1, length)))
    return index


def _interleave_axes(descriptors: np.ndarray) -> np.ndarray:
    """Distribute the axes, which are sorted by importance, evenly between the two halves."""
    return np.hstack([descriptors[:, ::2], descriptors[:, 1::2]], dtype=np.float32)
