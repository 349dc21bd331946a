"""Gradient-boosted trees, fitted by XGBoost, LightGBM or CatBoost."""

import sys
import tempfile
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from xrayfuse.errors import InvalidValueError
from xrayfuse.heads.base import Head, expand_binary_logits, fit_head, require_positive
from xrayfuse.heads.booster_formats import read_booster
from xrayfuse.heads.matrix import FeatureMatrix, Fold, split_rows
from xrayfuse.heads.moments import compute_column_moments, encode_classes
from xrayfuse.heads.targets import PerLabelLogOdds, has_both_labels
from xrayfuse.heads.trees import TreeEnsemble
from xrayfuse.io.large_arrays import allocate_zeros, list_row_chunks
from xrayfuse.runtime.blas_threads import map_in_threads
from xrayfuse.runtime.modules import CHUNK_ROWS, as_tensor

# With fewer rows, threads are faster on separate models than on one.
MIN_THREADED_ROWS = 1000
MAX_PARALLEL_FINDING_ROWS = 50_000  # Each concurrent finding has a copy of the binned rows.
# The leaves of rare, noisy findings overfit without an L2 penalty.
ROWS_PER_UNIT_PENALTY, MAX_LEAF_PENALTY = 128, 20


class Settings(NamedTuple):
    """The options that depend on the data."""

    tree_count: int
    bin_count: int
    column_fraction: float
    leaf_penalty: float
    class_count: int  # 0 for a number.
    thread_count: int


class NativeFile(NamedTuple):
    suffix: str
    content: bytes


@dataclass(eq=False, repr=False)
class Booster(Head):
    """Gradient-boosted trees.

    Args:
        trees: The number of boosting rounds. By default 200, or 100 for each of several findings.
        learning_rate: The weight of each tree.
        max_depth: The maximum depth of a tree.
        column_share: The fraction of the columns that a tree may split on. By default 0.3. If the
            features are screened, 0.1, or 0.03 for findings.
        columns: Wider features are screened: only this many columns are kept, those that
            correlate most with the label. Classes and findings get equal shares of them.
        last_columns: The number of trailing columns that screening always keeps. The pipeline
            sets it to the covariates' width, since they can help despite a low correlation.
    """

    trees: int | None = None
    learning_rate: float = 0.1
    max_depth: int = 4
    column_share: float | None = None
    random_state: int | None = None
    columns: int | None = 1000
    last_columns: int | None = None

    target_types = ("multiclass", "multilabel-indicator", "continuous")
    supports_out_of_core = True
    columns_ = None  # No screening.

    def check_options(self) -> None:
        require_positive(
            trees=self.trees,
            learning_rate=self.learning_rate,
            max_depth=self.max_depth,
            columns=self.columns,
        )
        if self.column_share is not None and not 0 < self.column_share <= 1:
            raise InvalidValueError(
                f"column_share must be above 0 and at most 1, got {self.column_share}"
            )

    def fit_trees(
        self, X: np.ndarray, targets: Sequence[np.ndarray], settings: Settings
    ) -> list[NativeFile]:
        """Fit a model for each of `targets`. A NaN target excludes its row."""
        raise NotImplementedError

    def fit_matrix(self, features: FeatureMatrix, y: np.ndarray) -> None:
        self.columns_, X = None, features.array
        if self.columns and features.width > self.columns:
            targets = encode_classes(y).T if self.target_type == "multiclass" else y
            ranking = _rank_by_correlation(features.tensor, targets.reshape(len(y), -1))
            trailing = np.arange(features.width - (self.last_columns or 0), features.width)
            self.columns_ = np.union1d(ranking[: self.columns], trailing)
            X = allocate_zeros((len(y), len(self.columns_)))
            for rows in list_row_chunks(features.array):
                X[rows] = features.array[rows].take(self.columns_, axis=1)
        settings = self._resolve_settings(len(y))
        if self.target_type != "multilabel-indicator":
            [self.file_] = self.fit_trees(X, [y], settings)
            return
        findings = [index for index, labels in enumerate(y.T) if has_both_labels(labels)]
        files = self.fit_trees(X, list(y.T[findings]), settings) if findings else []
        self.files_ = list(map(dict(zip(findings, files, strict=True)).get, range(y.shape[1])))

    def build_module(self) -> nn.Module:
        if self.target_type != "multilabel-indicator":
            return self._build_trees(self.file_)
        return PerLabelLogOdds.from_members(
            [file and self._build_trees(file) for file in self.files_]
        )

    @classmethod
    def score_folds(
        cls, heads: Sequence[Self], features: FeatureMatrix, folds: Sequence[Fold]
    ) -> list[np.ndarray] | None:
        """Fit the folds of a small data set concurrently."""

        def score_fold(fold: Fold) -> np.ndarray:
            train, X = features.take_rows(fold.train), features.array[fold.held_out]
            return np.array(
                [fit_head(copy(head), train, fold.y).compute_scores(X) for head in heads]
            )

        return map_in_threads(score_fold, folds) if len(features) < MIN_THREADED_ROWS else None

    def _build_trees(self, file: NativeFile) -> nn.Module:
        roots, nodes, bias = read_booster(*file)
        if self.columns_ is not None:
            nodes = nodes._replace(columns=self.columns_[nodes.columns.astype(int)])
        trees = TreeEnsemble.from_nodes(roots, nodes, self.max_depth, len(bias))
        weights = np.eye(len(bias))
        if self.target_type == "multilabel-indicator":  # As for two classes.
            weights, bias = expand_binary_logits(weights), expand_binary_logits(bias)
        return nn.Sequential(trees, self._build_output_layer(weights, bias))

    def _resolve_settings(self, row_count: int) -> Settings:
        has_findings = self.target_type == "multilabel-indicator"
        bin_count, column_fraction = 64, 0.3
        if self.columns_ is not None:
            # Screened columns are highly correlated, so coarser trees lose no accuracy on them.
            bin_count, column_fraction = 16, 0.03 if has_findings else 0.1
        # On macOS, the boosters' OpenMP runtime and torch's crash if both start threads.
        uses_threads = row_count >= MIN_THREADED_ROWS and sys.platform != "darwin"
        return Settings(
            tree_count=self.trees or (100 if has_findings else 200),
            bin_count=bin_count,
            column_fraction=self.column_share or column_fraction,
            leaf_penalty=has_findings * min(row_count / ROWS_PER_UNIT_PENALTY, MAX_LEAF_PENALTY),
            class_count=len(self.classes_)
            if self.target_type == "multiclass"
            else 2 * has_findings,
            thread_count=torch.get_num_threads() if uses_threads else 1,
        )


def _rank_by_correlation(X: Tensor, targets: np.ndarray) -> np.ndarray:
    """Return all column indices. The rankings for the columns of `targets`, (N, K), interleave."""
    centred = as_tensor(targets.astype(np.float32)).to(X.device)
    centred = (centred - centred.nanmean(dim=0)).nan_to_num()
    means, variances = compute_column_moments(X)
    chunks = split_rows(X, CHUNK_ROWS)
    products = X.new_zeros(targets.shape[1], X.shape[1])
    for chunk, chunk_targets in zip(chunks, centred.split(len(chunks[0])), strict=True):
        products.addmm_(chunk_targets.T, chunk)
    # The targets sum to zero only up to rounding, which a column's mean would amplify.
    correlations = (products - centred.sum(dim=0).outer(means)).square() / variances
    correlations = torch.where(variances > 1e-10 * means.square(), correlations, 0)
    ranks = correlations.argsort(dim=1, descending=True, stable=True)
    return pd.unique(ranks.T.flatten().numpy(force=True))


class XGBoost(Booster):
    def fit_trees(
        self, X: np.ndarray, targets: Sequence[np.ndarray], settings: Settings
    ) -> list[NativeFile]:
        import xgboost

        objectives = {0: "reg:squarederror", 2: "binary:logistic"}
        parameters = {
            "objective": objectives.get(settings.class_count, "multi:softprob"),
            "num_class": settings.class_count if settings.class_count > 2 else None,
            "learning_rate": self.learning_rate,
            "max_depth": self.max_depth,
            "max_bin": settings.bin_count,
            "colsample_bytree": settings.column_fraction,
            "lambda": max(settings.leaf_penalty, 1),
            "nthread": settings.thread_count,
            "seed": self.random_state,
        }
        # Its thresholds are training values, which rounding could move to either side of a split.
        shifted, margin = allocate_zeros(X.shape), 1e-5 * abs(X[:1000]).max(axis=0)
        for rows in list_row_chunks(X):
            shifted[rows] = X[rows] - margin
        dataset = xgboost.QuantileDMatrix(
            shifted, max_bin=settings.bin_count, nthread=settings.thread_count
        )

        def fit_target(y: np.ndarray) -> NativeFile:
            dataset.set_info(label=np.nan_to_num(y), weight=1.0 - np.isnan(y))
            booster = xgboost.train(parameters, dataset, settings.tree_count)
            return NativeFile("ubj", bytes(booster.save_raw("ubj")))

        return list(map(fit_target, targets))


class LightGBM(Booster):
    def fit_trees(
        self, X: np.ndarray, targets: Sequence[np.ndarray], settings: Settings
    ) -> list[NativeFile]:
        import lightgbm

        is_parallel = len(targets) > 1 and len(X) <= MAX_PARALLEL_FINDING_ROWS
        parameters = {
            "objective": {0: "l2", 2: "binary"}.get(settings.class_count, "multiclass"),
            "num_class": settings.class_count if settings.class_count > 2 else 1,
            "learning_rate": self.learning_rate,
            "max_depth": self.max_depth,
            "num_leaves": min(2**self.max_depth, 31),
            "max_bin": settings.bin_count,
            "feature_fraction": settings.column_fraction,
            "lambda_l2": settings.leaf_penalty,
            # At its default of 20, a small data set gets no split at all.
            "min_data_in_leaf": int(np.clip(len(X) // 10, 1, 20)),
            "bin_construct_sample_cnt": max(32 * settings.bin_count, min(len(X) // 8, 20_000)),
            "enable_bundle": False,
            "deterministic": True,
            "force_col_wise": True,
            "num_threads": settings.thread_count,
            "seed": self.random_state,
            "verbose": -1,
        }
        dataset = lightgbm.Dataset(X, np.nan_to_num(targets[0]), params=parameters).construct()
        parameters |= {"num_threads": 1} if is_parallel else {}

        def fit_target(y: np.ndarray) -> NativeFile:
            rows, known = np.flatnonzero(~np.isnan(y)), dataset
            if self.target_type == "multilabel-indicator":
                known = dataset.subset(rows.tolist(), parameters).construct().set_label(y[rows])
            booster = lightgbm.Booster(parameters, known)
            for _ in range(settings.tree_count):
                booster.update()
            return NativeFile("txt", booster.model_to_string().encode())

        return map_in_threads(fit_target, targets, settings.thread_count if is_parallel else 1)


class CatBoost(Booster):
    def check_options(self) -> None:
        super().check_options()
        if not find_spec("catboost"):
            raise InvalidValueError("it needs the catboost extra: pip install catboost")

    def build_module(self) -> nn.Module:
        self.check_options()
        return super().build_module()

    def fit_trees(
        self, X: np.ndarray, targets: Sequence[np.ndarray], settings: Settings
    ) -> list[NativeFile]:
        from catboost import CatBoostClassifier, CatBoostRegressor

        def fit_target(y: np.ndarray) -> NativeFile:
            model = (CatBoostClassifier if settings.class_count else CatBoostRegressor)(
                n_estimators=settings.tree_count,
                learning_rate=self.learning_rate,
                max_depth=self.max_depth,
                max_bin=settings.bin_count,
                rsm=settings.column_fraction,
                l2_leaf_reg=max(settings.leaf_penalty, 3),
                thread_count=settings.thread_count,
                random_state=self.random_state,
                verbose=False,
                allow_writing_files=False,
            )
            rows = ~np.isnan(y) if np.isnan(y).any() else slice(None)
            with tempfile.TemporaryDirectory() as directory:
                file = Path(directory, "model.cbm")
                model.fit(X[rows], y[rows]).save_model(str(file))
                return NativeFile("cbm", file.read_bytes())

        return list(map(fit_target, targets))
