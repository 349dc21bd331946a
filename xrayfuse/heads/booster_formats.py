"""Reads the trees from the model files of XGBoost, LightGBM and CatBoost."""

import json
import re
import tempfile
from functools import lru_cache
from pathlib import Path

import numpy as np

from xrayfuse.heads.trees import Nodes, concatenate_trees, link_trees

# The root indices, the nodes, and the constant that is added to each output.
type Forest = tuple[np.ndarray, Nodes, np.ndarray]


@lru_cache(maxsize=1)
def read_booster(suffix: str, content: bytes) -> Forest:
    return {"ubj": _read_xgboost, "txt": _read_lightgbm, "cbm": _read_catboost}[suffix](content)


def _read_lightgbm(content: bytes) -> Forest:
    def read_field(name: bytes, dtype: type = int) -> np.ndarray:
        return np.fromstring(b" ".join(re.findall(b"\n%s=(.+)" % name, content)), dtype, sep=" ")

    # Number the inner nodes of all trees first, then the leaves. A tree refers to leaf i as ~i.
    leaf_counts = read_field(b"num_leaves")
    inner_counts = leaf_counts - 1
    first_inner = inner_counts.cumsum() - inner_counts
    first_leaf = leaf_counts.cumsum() - leaf_counts + inner_counts.sum()
    local = np.stack([read_field(b"left_child"), read_field(b"right_child")])
    children = np.where(
        local < 0,
        first_leaf.repeat(inner_counts) + ~local,
        first_inner.repeat(inner_counts) + local,
    )
    splits = read_field(b"split_feature"), read_field(b"threshold", float)
    nodes = _append_leaves(children, *splits, read_field(b"leaf_value", float)[:, None])
    roots = np.where(inner_counts > 0, first_inner, first_leaf)
    return roots, concatenate_trees([nodes])[1], np.zeros(read_field(b"num_tree_per_iteration"))


def _read_xgboost(content: bytes) -> Forest:
    import xgboost

    def find_arrays(name: bytes) -> list[bytes]:
        return re.findall(rb'"%s":\[([^]]*)' % name, text)

    # Parse only the required fields, since every inner fold converts a model.
    def read_field(name: bytes, dtype: type = int) -> np.ndarray:
        return np.fromstring(b",".join(find_arrays(name)), dtype, sep=",")

    booster = xgboost.Booster({"nthread": 1}, model_file=bytearray(content))
    text = bytes(booster.save_raw("json"))
    children = np.stack([read_field(b"left_children"), read_field(b"right_children")])
    conditions = read_field(b"split_conditions", np.float32)  # For a leaf, its value.
    thresholds = np.nextafter(conditions, -np.inf)  # An equal value takes the second child.
    nodes = Nodes(children, read_field(b"split_indices"), thresholds, conditions[:, None])
    # The stored base score is in the objective's units, so measure it in those of the margins.
    row = np.zeros((1, booster.num_features()), np.float32)
    margins = booster.inplace_predict(row, predict_type="margin").ravel()
    unbiased = booster.inplace_predict(row, predict_type="margin", base_margin=0 * margins[None])
    node_counts = [array.count(b",") + 1 for array in find_arrays(b"left_children")]
    return *link_trees(nodes, node_counts), margins - unbiased.ravel()


def _read_catboost(content: bytes) -> Forest:
    from catboost import CatBoost

    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "model.json")
        CatBoost().load_model(blob=content).save_model(str(file), format="json")
        model, trees = json.loads(file.read_text()), []
    scale, bias = model["scale_and_bias"]
    for tree in model["oblivious_trees"]:
        # All nodes of a level share one split. The last split is the leaf index's highest bit.
        splits = (tree["splits"] or [])[::-1]
        level_sizes = 2 ** np.arange(len(splits))
        columns = np.repeat([split["float_feature_index"] for split in splits], level_sizes)
        thresholds = np.repeat([split["border"] for split in splits], level_sizes)
        children = 2 * np.arange(len(columns)) + np.array([[1], [2]])
        leaves = scale * np.reshape(tree["leaf_values"], (len(columns) + 1, -1))
        trees.append(_append_leaves(children, columns, thresholds, leaves))
    return *concatenate_trees(trees), np.zeros(leaves.shape[1]) + bias


def _append_leaves(
    children: np.ndarray, columns: np.ndarray, thresholds: np.ndarray, leaves: np.ndarray
) -> Nodes:
    """Build a tree from the arrays of its inner nodes and the values of its leaves."""
    padding = np.full(len(leaves), -1)
    return Nodes(
        np.hstack([children, [padding, padding]]),
        np.append(columns, padding),
        np.append(thresholds, padding),
        np.vstack([np.zeros((len(columns), leaves.shape[1])), leaves]),
    )
