"""Encodes table columns, such as age and sex, as a feature block."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from xrayfuse.io.column_types import parse_values
from xrayfuse.matching import MAX_AGE, get_alias, normalize_text

MAX_Z_SCORE = 4
# A number is implausible if it lies outside the training range by this multiple of its width.
MAX_RANGE_MULTIPLE = 10


@dataclass
class CovariateEncoder:
    """Numbers are standardised, and a missing one becomes the median. Other values are one-hot.

    A missing or unseen category is encoded as the training mean.

    Attributes:
        encodings: For each column its `median`, `mean`, `scale`, `low` and `high`, or the
            `shares` of its values. Formats 1 to 3 have no `low` and `high`.
    """

    encodings: dict[str, dict]

    @classmethod
    def fit(cls, table: pd.DataFrame) -> Self:
        """Treat float columns as numeric, and text columns as categorical."""
        encodings: dict[str, dict] = {}
        for name, column in table.items():
            if column.isna().all():
                encodings[name] = {"shares": {}}
            elif column.dtype.kind == "f":
                filled = column.fillna(column.median())
                scale = filled.std(ddof=0) or 1.0
                encodings[name] = {
                    "median": column.median(),
                    "mean": filled.mean(),
                    "scale": scale,
                    "low": column.min(),
                    "high": column.max(),
                }
            else:
                frequencies = column[column != ""].map(normalize_text).value_counts(normalize=True)
                encodings[name] = {"shares": frequencies.sort_index().to_dict()}
        return cls(encodings)

    def transform(self, table: pd.DataFrame) -> np.ndarray:
        """Return a float32 matrix (N, D), centred on the training rows."""
        columns = []
        for name, encoding in self.encodings.items():
            if frequencies := encoding.get("shares"):
                one_hot = _encode_one_hot(table[name], frequencies)
                centred = one_hot - np.array([*frequencies.values()])
                columns.append(one_hot.any(axis=1, keepdims=True) * centred)
            elif "median" in encoding:
                numbers = _parse_numbers(table[name]).fillna(encoding["median"]).to_numpy()
                z_scores = (numbers[:, None] - encoding["mean"]) / encoding["scale"]
                columns.append(z_scores.clip(-MAX_Z_SCORE, MAX_Z_SCORE))
            else:  # No training image had a value.
                columns.append(np.zeros((len(table), 1)))
        return np.hstack(columns, dtype=np.float32)

    def list_imputed_columns(self, table: pd.DataFrame) -> list[str]:
        """Return for each row the columns with a missing or unseen value, joined by `|`."""
        is_usable = [
            _encode_one_hot(table[name], encoding["shares"]).any(axis=1)
            if "shares" in encoding
            else _parse_numbers(table[name]).notna()
            for name, encoding in self.encodings.items()
        ]
        names = np.array(list(self.encodings))
        return ["|".join(names[~row]) for row in np.transpose(is_usable)]

    def describe_implausible(self, table: pd.DataFrame) -> np.ndarray:
        """Return for each row a message that names its implausible number, or ""."""
        reasons = np.full(len(table), "", object)
        for name, encoding in self.encodings.items():
            if "median" not in encoding:
                continue
            low, high = encoding.get("low", -np.inf), encoding.get("high", np.inf)
            margin = MAX_RANGE_MULTIPLE * (high - low) or np.inf
            low, high = low - margin, high + margin
            is_in_years = encoding["mean"] + 2 * encoding["scale"] < MAX_AGE
            if get_alias(name) == "age" and is_in_years and encoding["median"] > 0:
                low, high = 0, MAX_AGE
            numbers = _parse_numbers(table[name]).to_numpy()
            for index in np.flatnonzero((numbers < low) | (numbers > high)):
                reasons[index] = f"its {name} of {numbers[index]:g} is implausible for this model"
        return reasons


def _parse_numbers(column: pd.Series) -> pd.Series:
    return column if column.dtype.kind == "f" else parse_values(column)


def _encode_one_hot(column: pd.Series, categories: Iterable[str]) -> np.ndarray:
    values = column.astype(str).map(normalize_text).to_numpy(str)
    return values[:, None] == np.array(list(map(normalize_text, categories)), str)
