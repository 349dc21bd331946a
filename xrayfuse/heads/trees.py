"""Decision trees of any library as one batched module."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from xrayfuse.runtime.modules import FittedModule, as_tensor


class Nodes(NamedTuple):
    """A row takes the second child if its value in the node's column exceeds the threshold.

    Attributes:
        children: (2, N). In a single tree, a leaf has negative children.
        values: (N, V), read at the leaves.
    """

    children: np.ndarray
    columns: np.ndarray
    thresholds: np.ndarray
    values: np.ndarray


def concatenate_trees(trees: Sequence[Nodes]) -> tuple[np.ndarray, Nodes]:
    children, *other_fields = zip(*trees, strict=True)
    nodes = Nodes(np.hstack(children), *map(np.concatenate, other_fields))
    return link_trees(nodes, [len(tree.columns) for tree in trees])


def link_trees(nodes: Nodes, node_counts: list[int]) -> tuple[np.ndarray, Nodes]:
    """Return the roots of consecutive trees, and global indices with each leaf as its own child."""
    roots = np.cumsum([0, *node_counts[:-1]])
    children = nodes.children + roots.repeat(node_counts)
    children = np.where(nodes.children < 0, np.arange(sum(node_counts)), children)
    return roots, nodes._replace(children=children, columns=nodes.columns.clip(min=0))


@dataclass(eq=False, repr=False)
class TreeEnsemble(FittedModule):
    """Sums the leaf values of all trees. Trees with scalar leaves cycle through the outputs.

    Attributes:
        child_nodes: Node n has its children at 2n and 2n + 1.
    """

    roots: Tensor
    child_nodes: Tensor
    columns: Tensor
    thresholds: Tensor
    values: Tensor
    depth: int
    output_count: int

    @classmethod
    def from_nodes(cls, roots: np.ndarray, nodes: Nodes, depth: int, output_count: int) -> Self:
        # Rounded down to float32, a threshold splits all float32 values as it did before.
        rounded = nodes.thresholds.astype(np.float32)
        rounded = np.where(rounded > nodes.thresholds, np.nextafter(rounded, -np.inf), rounded)
        indices = [roots, nodes.children.T.ravel(), nodes.columns]
        root_nodes, children, columns = (as_tensor(array.astype(np.int64)) for array in indices)
        thresholds, values = as_tensor(rounded), as_tensor(nodes.values)
        return cls(root_nodes, children, columns, thresholds, values, depth, output_count)

    def forward(self, features: Tensor) -> Tensor:
        batch_size, tree_count = features.shape[0], len(self.roots)
        nodes = self.roots.repeat(batch_size)
        for _ in range(self.depth):
            columns = self.columns.index_select(0, nodes).view(batch_size, tree_count)
            thresholds = self.thresholds.index_select(0, nodes)
            is_above = features.gather(1, columns).flatten() > thresholds
            nodes = self.child_nodes.index_select(0, 2 * nodes + is_above.long())
        return self.values.index_select(0, nodes).view(batch_size, -1, self.output_count).sum(dim=1)
