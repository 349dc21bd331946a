"""Applies a saved model on all ranks. It imports no scoring code, so `predict` starts quickly."""

import numpy as np
import pandas as pd
import torch

from xrayfuse.model.inference import PredictionResult, predict_rows
from xrayfuse.model.model import Model
from xrayfuse.runtime.ranks import Ranks


def predict_on_ranks(
    model: Model, rows: pd.DataFrame, device: torch.device, ranks: Ranks
) -> PredictionResult:
    """Give each rank a share of `rows`, and return all predictions in the order of `rows`."""
    shards = ranks.map(lambda rank, count: predict_rows(model, rows.iloc[rank::count], device))
    scores, outputs, diagnostics, summaries = zip(*shards[: len(rows) or 1], strict=True)
    row_ranks = np.arange(len(rows)) % ranks.count
    order = np.argsort(np.argsort(row_ranks, kind="stable"))
    return PredictionResult(
        np.concatenate(scores)[order],
        np.concatenate(outputs)[order],
        pd.concat(diagnostics).iloc[order].reset_index(drop=True),
        np.concatenate(summaries)[order],
    )
