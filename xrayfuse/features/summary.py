"""Fourteen summary statistics of a map of any shape."""

import math

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xrayfuse.features.levels import compute_histograms

STATISTICS = (
    "sum",
    "mean",
    "std",
    "skewness",
    "kurtosis",
    "energy",
    "entropy",
    "max",
    "mad",
    "median",
    "min",
    "range",
    "rms",
    "uniformity",
)

_BINS_PER_LOG_UNIT = 64
_MIN_VARIANCE = 1e-12  # Below it, skewness and kurtosis would describe rounding errors.


def compute_statistics(maps: Tensor) -> Tensor:
    """Map floats or non-negative integers, (B, M, H, W), to their `STATISTICS`, (B, M, 14)."""
    if not maps.is_cpu:
        statistics = _summarize_by_sorting(maps)
    elif maps.is_floating_point():
        statistics = _summarize_floats(maps.double())
    else:
        statistics = _summarize_integers(maps)
    statistics["range"] = statistics["max"] - statistics["min"]
    return torch.stack([statistics[name].double() for name in STATISTICS], -1)


def quantize_logarithmically(values: Tensor) -> Tensor:
    """Return the bin index sign(x) × round(64 ln(1 + |x|)) of each value x.

    Bins are 1/64 wide near zero and 1.6% of large values, which suits both wavelet details and
    Fourier peaks. Their edges are irrational, so no integer lies on one, where its bin would depend
    on the device's rounding.
    """
    bins = values.abs().add_(1).log_().mul_(_BINS_PER_LOG_UNIT).round_()
    return bins.copysign_(values).int()


def _summarize_by_sorting(maps: Tensor) -> dict[str, Tensor]:
    """Avoid data-dependent histogram lengths, which would synchronise a GPU with the host."""
    sorted_values = maps.flatten(2).sort().values
    value_count = sorted_values.shape[2]
    levels = quantize_logarithmically(sorted_values) if maps.is_floating_point() else sorted_values
    run_indices = (levels.diff(prepend=levels[..., :1]) != 0).cumsum(-1, dtype=torch.int32)
    values, (lower, upper) = sorted_values.double(), _get_median_ranks(value_count)
    return {
        **_compute_moments(values, None, value_count),
        **_compute_diversity(compute_histograms(run_indices[..., None], value_count)),
        "min": values[..., 0],
        "median": (values[..., lower] + values[..., upper]) / 2,
        "max": values[..., -1],
    }


def _summarize_integers(maps: Tensor) -> dict[str, Tensor]:
    """Compute all statistics from the histogram, which is far smaller than the map."""
    counts = compute_histograms(maps, int(maps.max()) + 1)
    values = counts.sum((0, 1)).nonzero()[:, 0]
    counts = counts[..., values]
    value_count = maps[0, 0].numel()
    ranks = counts.new_tensor([0, *_get_median_ranks(value_count), value_count - 1])
    ranked = values[_find_rank_bins(ranks, counts)].double()
    return {
        **_compute_moments(values.double(), counts, value_count),
        **_compute_diversity(counts),
        "min": ranked[..., 0],
        "median": ranked[..., 1:3].mean(-1),
        "max": ranked[..., 3],
    }


def _summarize_floats(maps: Tensor) -> dict[str, Tensor]:
    if maps.mT.is_contiguous():
        maps = maps.mT  # The order of the values is irrelevant, and this layout needs no copy.
    bins = quantize_logarithmically(maps)
    bins -= bins.min()
    counts = compute_histograms(bins, int(bins.max()) + 1)
    values = maps.flatten(2)
    value_count = values.shape[2]
    return {
        **_compute_moments(values, None, value_count),
        **_compute_diversity(counts),
        "min": values.amin(-1),
        "median": _compute_median(values, bins.flatten(2), counts),
        "max": values.amax(-1),
    }


def _compute_moments(values: Tensor, counts: Tensor | None, value_count: int) -> dict[str, Tensor]:
    """Reduce the last axis of `values`, weighted by `counts`, which sum to `value_count`."""

    def sum_terms(terms: Tensor) -> Tensor:
        return (terms if counts is None else terms * counts).sum(-1)

    def average_terms(terms: Tensor) -> Tensor:
        return sum_terms(terms) / value_count

    # Both sums are exact for integers, so they do not depend on the batch.
    total, energy = sum_terms(values), sum_terms(values.square())
    mean = total / value_count
    deviations = values - mean[..., None]
    squares = deviations.square()
    variance = average_terms(squares)
    is_flat = variance < _MIN_VARIANCE
    return {
        "sum": total,
        "mean": mean,
        "std": variance.sqrt(),
        "skewness": torch.where(is_flat, 0, average_terms(squares * deviations) / variance**1.5),
        "kurtosis": torch.where(is_flat, 0, average_terms(squares.square_()) / variance**2 - 3),
        "energy": energy,
        "mad": average_terms(deviations.abs_()),
        "rms": (energy / value_count).sqrt(),
    }


def _compute_diversity(counts: Tensor) -> dict[str, Tensor]:
    frequencies = counts.double() / counts.sum(-1, keepdim=True)
    return {
        "entropy": torch.special.entr(frequencies).sum(-1) / math.log(2),
        "uniformity": frequencies.square().sum(-1),
    }


def _compute_median(values: Tensor, bins: Tensor, counts: Tensor) -> Tensor:
    """Return the exact median, by sorting only the one or two bins that contain it."""
    ranks = counts.new_tensor(_get_median_ranks(values.shape[-1]))
    first_bin, last_bin = _find_rank_bins(ranks, counts).split(1, -1)
    cumulative = counts.cumsum(-1)
    count_below = (cumulative - counts).gather(-1, first_bin)
    candidate_counts = cumulative.gather(-1, last_bin) - count_below
    is_candidate = bins.clamp(first_bin.int(), last_bin.int()) == bins
    candidates = values.flatten()[is_candidate.flatten()].split(candidate_counts.flatten().tolist())
    padded = pad_sequence(list(candidates), batch_first=True, padding_value=torch.inf)
    return padded.sort()[0].unflatten(0, values.shape[:2]).gather(-1, ranks - count_below).mean(-1)


def _get_median_ranks(value_count: int) -> tuple[int, int]:
    return (value_count - 1) // 2, value_count // 2


def _find_rank_bins(ranks: Tensor, counts: Tensor) -> Tensor:
    """Return the bin that contains the value of each of `ranks`, for each histogram."""
    return torch.searchsorted(counts.cumsum(-1), ranks.repeat(*counts.shape[:2], 1), right=True)
