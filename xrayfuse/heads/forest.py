"""A random forest, fitted by scikit-learn."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from xrayfuse.heads.base import Head, require_positive
from xrayfuse.heads.layers import SmoothedLog
from xrayfuse.heads.trees import Nodes, TreeEnsemble, concatenate_trees


@dataclass(eq=False, repr=False)
class RandomForest(Head):
    """The mean of decision trees that are fitted on bootstrap samples.

    Args:
        trees: The number of trees.
        max_depth: The maximum depth of a tree. By default, trees grow until their leaves are pure.
    """

    trees: int = 300
    max_depth: int | None = None
    random_state: int | None = None

    target_types = ("multiclass", "continuous")

    def check_options(self) -> None:
        require_positive(trees=self.trees, max_depth=self.max_depth)

    def fit_encoded(self, X: np.ndarray, y: np.ndarray) -> None:
        from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

        is_regression = self.target_type == "continuous"
        forest = (RandomForestRegressor if is_regression else RandomForestClassifier)(
            self.trees,
            max_depth=self.max_depth,
            max_features="sqrt",
            n_jobs=torch.get_num_threads(),
            random_state=self.random_state,
        )
        trees = [member.tree_ for member in forest.fit(X, y).estimators_]
        self.roots_, nodes = concatenate_trees(list(map(_read_tree, trees)))
        self.children_, self.columns_, self.thresholds_, self.shares_ = nodes
        self.depth_ = max(tree.max_depth for tree in trees)

    def build_module(self) -> nn.Module:
        values = self.shares_ / len(self.roots_)
        nodes = Nodes(self.children_, self.columns_, self.thresholds_, values)
        mean = TreeEnsemble.from_nodes(self.roots_, nodes, int(self.depth_), values.shape[1])
        if self.target_type == "continuous":
            return nn.Sequential(mean, self._build_output_layer(np.eye(1), np.zeros(1)))
        return nn.Sequential(mean, SmoothedLog())


def _read_tree(tree: Any) -> Nodes:
    children = np.stack([tree.children_left, tree.children_right])
    return Nodes(children, tree.feature, tree.threshold, tree.value[:, 0].astype(np.float32))
