"""Fits a predictor on given row indices. It reads no feature or label of any other row."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid

from xrayfuse.fusion.covariates import CovariateEncoder
from xrayfuse.fusion.fit_cache import FitCache
from xrayfuse.fusion.fusion import Block, Fusion
from xrayfuse.fusion.predictor import Predictor
from xrayfuse.heads.adapters import compute_scores
from xrayfuse.heads.base import Head, build_estimator, expand_binary_logits, fit_head
from xrayfuse.heads.layers import Linear
from xrayfuse.heads.matrix import FeatureMatrix, Fold, concatenate_matrices
from xrayfuse.heads.moments import compute_total_variance
from xrayfuse.heads.products import MAX_GRAM_ROWS, compute_gram
from xrayfuse.heads.targets import adapt_to_targets
from xrayfuse.io.large_arrays import take_rows
from xrayfuse.registry import Part, to_mapping
from xrayfuse.runtime.modules import CPU, as_tensor
from xrayfuse.runtime.precision import use_full_precision
from xrayfuse.tasks.base import Task
from xrayfuse.tasks.calibration import Calibrator

# Expensive heads use further inner folds only until this many rows are held out.
MIN_VALIDATION_ROWS = 300
# Candidates for the covariates' total variance, as a fraction of the image features'.
COVARIATE_SHARES = (0.01, 0.05, 0.25, 2.0)


class FitResult(NamedTuple):
    """A predictor, and the out-of-fold outputs of the rows that tuned and calibrated it."""

    predictor: Predictor
    held_out_rows: np.ndarray
    held_out_outputs: np.ndarray


class Trial(NamedTuple):
    """The calibrated out-of-fold result of one choice of options."""

    loss: float
    calibration: Calibrator
    outputs: np.ndarray
    options: dict[str, Any]
    covariate_share: float


@dataclass
class FusedFeatures:
    """The fused features of `rows`. The fusion was fitted on `rows[:train_count]`.

    Attributes:
        covariate_count: The number of trailing columns that hold the weighted covariates.
    """

    fusion: Fusion
    rows: np.ndarray
    train_count: int
    features: FeatureMatrix
    encoder: CovariateEncoder | None = None
    weight: float = 0.0
    covariate_count: int = 0

    def with_covariates(self, table: pd.DataFrame | None, share: float) -> Self:
        if table is None:
            return self
        encoder = CovariateEncoder.fit(table.iloc[self.rows[: self.train_count]])
        encoded = encoder.transform(table.iloc[self.rows])
        image_variance, covariate_variance = (
            compute_total_variance(X[: self.train_count]) or 1
            for X in (self.features.tensor, as_tensor(encoded))
        )
        weight = (share * image_variance / covariate_variance) ** 0.5
        features = self.features.append_columns(weight * encoded)
        return replace(
            self,
            features=features,
            encoder=encoder,
            weight=weight,
            covariate_count=encoded.shape[1],
        )


@dataclass
class Fitter:
    """`targets` and `covariates` have a row for every image, like the blocks.

    Attributes:
        device: Runs the fusion and the solvers that use torch. Predictors are on the CPU.
        reference: A predictor of the same head on similar features. Its tuned options are reused,
            and its calibration is corrected instead of being fitted anew.
    """

    blocks: Sequence[Block]
    task: Task
    targets: np.ndarray
    select: Sequence[Part] = ()
    seed: int = 0
    cache: FitCache = field(default_factory=FitCache)
    covariates: pd.DataFrame | None = None
    device: torch.device = CPU
    reference: Predictor | None = None

    def __post_init__(self) -> None:
        if self.device.type == "mps":  # The moments need float64.
            self.device = CPU

    def fit(self, part: Part, rows: np.ndarray, inner_folds: Sequence[np.ndarray]) -> FitResult:
        """Tune and calibrate by holding out inner folds, then fit on all `rows`.

        Thresholds and intervals depend on the quantiles of the held-out scores. For them, every
        inner fold is used. A single fold stays held out, so that its scores are the final model's.
        """
        with use_full_precision(self.device):
            return self._fit(part, rows, inner_folds)

    def _fit(self, part: Part, rows: np.ndarray, inner_folds: Sequence[np.ndarray]) -> FitResult:
        head = build_estimator("head", part, self.seed)
        candidates = list(ParameterGrid(get_tuning_grid(head, part, self.task)))
        shares: Sequence[float] = COVARIATE_SHARES
        if self.reference:
            candidates = [dict(self.reference.tuned)]
            shares = [candidates[0].pop("covariate_share", 0)]
        is_built_in = isinstance(head, Head)
        if (
            len(rows) > MAX_GRAM_ROWS
            and len(candidates) > 1
            and is_built_in
            and head.tunes_on_sample
        ):
            candidates = [self._tune_on_sample(part, rows, inner_folds)]
        keeps_holdout = self.task.decisions.needs_score_quantiles and len(inner_folds) == 1
        if keeps_holdout:
            rows = np.setdiff1d(rows, inner_folds[0])
        # Selectors are refitted without each inner fold; otherwise its scores would be optimistic.
        has_selectors = bool(self.select) or any(block.select for block in self.blocks)
        all_rows = None if has_selectors or keeps_holdout else self._fuse_blocks(rows)
        is_cheap = all_rows and is_built_in and head.has_cheap_folds(all_rows.features)
        if not (self.task.decisions.needs_score_quantiles or is_cheap):
            row_counts = np.cumsum([len(fold) for fold in inner_folds])
            inner_folds = inner_folds[: int(np.searchsorted(row_counts, MIN_VALIDATION_ROWS)) + 1]
        held_out = np.concatenate([np.sort(fold) for fold in inner_folds])

        def fuse_folds() -> Iterator[tuple[FusedFeatures, Sequence[np.ndarray]]]:
            if all_rows:
                yield all_rows, inner_folds
            else:
                for fold in inner_folds:
                    yield self._fuse_blocks(np.setdiff1d(rows, fold), fold), [fold]

        def run_trials(candidates: list[dict[str, Any]], share: float) -> Iterator[Trial]:
            fold_scores = [
                scores
                for fused, folds in fuse_folds()
                for scores in self._score_candidates(
                    head, candidates, fused.with_covariates(self.covariates, share), folds
                )
            ]
            for options, scores in zip(candidates, np.hstack(fold_scores), strict=True):
                yield self._calibrate_scores(scores, held_out, options, share)

        # The covariates' weight is tuned after the head's options, not together with them.
        best = _select_best(run_trials(candidates, shares[0]))
        for share in shares[1:] if self.covariates is not None else ():
            best = _select_best([best, *run_trials([best.options], share)])

        final = all_rows or self._fuse_blocks(rows)
        final = final.with_covariates(self.covariates, best.covariate_share)
        head = self._clone_head(head, best.options, final)
        head = fit_head(head, final.features, self._get_y(final.rows))
        tuned = best.options | ({"covariate_share": best.covariate_share} if final.encoder else {})
        # A cached fusion also belongs to other predictors, which may move to another device.
        fusion = deepcopy(final.fusion).cpu()
        predictor = Predictor(
            fusion, head, best.calibration, final.features.width, tuned, final.encoder, final.weight
        )
        return FitResult(predictor, held_out, best.outputs)

    def calibrate_output_layer(
        self, weights: np.ndarray, bias: np.ndarray, held_out: np.ndarray
    ) -> FitResult:
        """Use a network's output layer as the head, and fit only the calibration."""
        if self.task.target_type == "multiclass":
            weights, bias = expand_binary_logits(weights), expand_binary_logits(bias)
        head = Linear(as_tensor(weights), as_tensor(bias))
        scores = head.transform(self.blocks[0].values[held_out])
        trial = self._calibrate_scores(scores, held_out, {}, 0)
        predictor = Predictor(None, head, trial.calibration, len(weights), {})
        return FitResult(predictor, held_out, trial.outputs)

    def _tune_on_sample(
        self, part: Part, rows: np.ndarray, inner_folds: Sequence[np.ndarray]
    ) -> dict[str, Any]:
        """Tuning on the Gram matrix of a sample takes less time than one fit on all `rows`."""
        rng, extra_count = np.random.default_rng(self.seed), MAX_GRAM_ROWS // 16
        parts = [
            rng.permutation(rows)[: MAX_GRAM_ROWS // 2],
            self.task.strata.sample_rows(
                self.targets, rows, extra_count, self.seed
            ),  # For rare classes,
            rng.permutation(inner_folds[0])[:extra_count],  # and for a small validation set.
        ]
        sample = np.unique(np.concatenate(parts))
        folds = [subset for fold in inner_folds if len(subset := np.intersect1d(fold, sample))]
        return replace(self, covariates=None).fit(part, sample, folds).predictor.tuned

    def _get_y(self, rows: np.ndarray) -> np.ndarray:
        return self.task.to_y(self.targets[rows])

    def _clone_head(self, head: Any, options: dict[str, Any], fused: FusedFeatures) -> Any:
        head = clone(head).set_params(**options)
        if fused.covariate_count:
            names = [name for name in head.get_params() if name.endswith("last_columns")]
            head.set_params(**dict.fromkeys(names, fused.covariate_count))
        return adapt_to_targets(head, self.task.target_type)

    def _calibrate_scores(
        self, scores: np.ndarray, rows: np.ndarray, options: dict[str, Any], share: float
    ) -> Trial:
        fit = self.task.calibrator.fit
        if self.reference:
            fit = self.reference.calibration.refit_if_needed
        calibration = fit(scores, self._get_y(rows))
        outputs = calibration.transform(scores)
        loss = self.task.compute_tuning_loss(outputs, self.targets[rows])
        return Trial(loss, calibration, outputs, options, share)

    def _fuse_blocks(self, rows: np.ndarray, held_out: np.ndarray | None = None) -> FusedFeatures:
        """Fit the fusion on `rows`, and apply it to `held_out` as well."""
        blocks = [(b.key, b.select, b.weight, b.copied.tolist()) for b in self.blocks]
        all_rows = rows if held_out is None else np.concatenate([rows, np.sort(held_out)])
        key = (repr([blocks, self.select, self.seed]), all_rows.tobytes(), len(rows))

        def fit_fusion() -> tuple[Fusion, torch.Tensor]:
            y = self._get_y(rows)
            fusion, X = Fusion.fit_transform(
                self.blocks, self.select, rows, y, self.seed, self.device
            )
            if held_out is None:
                return fusion, X
            inputs = [take_rows(block.values, np.sort(held_out)) for block in self.blocks]
            return fusion, concatenate_matrices(
                [X, as_tensor(fusion.transform_blocks(inputs))], dim=0
            )

        fusion, X = self.cache.get(key, fit_fusion)
        load_gram = partial(self.cache.get, ("gram", key), partial(compute_gram, X, self.device))
        return FusedFeatures(fusion, all_rows, len(rows), FeatureMatrix(X, self.device, load_gram))

    def _score_candidates(
        self,
        head: Any,
        candidates: list[dict[str, Any]],
        fused: FusedFeatures,
        folds: Sequence[np.ndarray],
    ) -> list[np.ndarray]:
        """Return scores of shape (candidates, rows, K) for each fold, with its rows sorted."""

        def locate_fold(fold: np.ndarray) -> Fold:
            is_held_out = np.isin(fused.rows, fold)
            train = np.flatnonzero(~is_held_out)
            order = np.argsort(fused.rows[is_held_out])
            held_out = np.flatnonzero(is_held_out)[order]
            return Fold(train, self._get_y(fused.rows[train]), held_out)

        def clone_heads() -> Iterator[Any]:
            return (self._clone_head(head, options, fused) for options in candidates)

        def score_fold(fold: Fold) -> np.ndarray:
            train, X = features.take_rows(fold.train), take_rows(features.array, fold.held_out)
            return np.array(
                [
                    compute_scores(fit_head(candidate, train, fold.y), X)
                    for candidate in clone_heads()
                ]
            )

        features, heads, splits = fused.features, list(clone_heads()), list(map(locate_fold, folds))
        shared_scores = isinstance(heads[0], Head) and heads[0].score_folds(heads, features, splits)
        return shared_scores or list(map(score_fold, splits))


def get_tuning_grid(head: Any, part: Part, task: Task) -> dict[str, list[Any]]:
    """Return the head's own search grid, updated with the recipe's `tune` option."""
    head = adapt_to_targets(clone(head), task.target_type)
    default_grid = head.get_search_grid() if isinstance(head, Head) else {}
    return default_grid | to_mapping(part).get("tune", {})


def _select_best(trials: Iterable[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.loss)
