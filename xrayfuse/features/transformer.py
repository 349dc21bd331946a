"""scikit-learn's transformer protocol, for extractors. It does not import scikit-learn."""

import inspect
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import Any, Self

import numpy as np
import torch
from joblib import cpu_count
from torch import Tensor

from xrayfuse.io.arrays import to_scan
from xrayfuse.io.preprocessing import Preprocessing
from xrayfuse.io.readers import read_scan
from xrayfuse.io.rendering import BATCH_SIZE, quantize_to_uint16
from xrayfuse.runtime.batches import run_batches
from xrayfuse.runtime.devices import choose_device


class Transformer:
    """Its parameters are the constructor's. `fit` has no effect, so test data cannot leak."""

    size: int
    names: Callable[[], list[str]]
    build_inference_function: Callable[[torch.device, int], Callable[[Tensor], Tensor]]
    _init_arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        instance._init_arguments = (args, kwargs)
        return instance

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        args, kwargs = self._init_arguments
        bound = inspect.signature(self.__init__).bind(*args, **kwargs)  # type: ignore[misc]
        bound.apply_defaults()
        return dict(bound.arguments)

    def set_params(self, **changes: Any) -> Self:
        vars(self).update(vars(type(self)(**self.get_params() | changes)))
        return self

    def fit(self, X: Any, y: Any = None) -> Self:
        return self

    def fit_transform(self, X: Iterable[Any], y: Any = None) -> np.ndarray:
        return self.transform(X)

    def transform(self, X: Iterable[Any]) -> np.ndarray:
        """Read and resize images, and compute their features, on a GPU if there is one.

        Args:
            X: Paths of image files, or 2-D arrays of any size and range of values. From a
                DataFrame, the first column is used.

        Returns:
            A float32 array with one row for each image, as `xrayfuse extract` gives without
                preprocessing.

        Examples:
            >>> from xrayfuse.features import LBP
            >>> LBP(regions=2).transform(["scan.dcm"]).shape
            (1, 236)
        """
        images = list(X.iloc[:, 0] if hasattr(X, "columns") else X)  # type: ignore[attr-defined]
        device = choose_device({})
        extract = self.build_inference_function(device, len(images))
        with ThreadPoolExecutor(cpu_count()) as pool:
            batches = (
                (None, [np.stack(list(pool.map(self._load_resized, batch)))])
                for batch in batched(images, BATCH_SIZE)
            )
            results = run_batches(lambda inputs: list(map(extract, inputs)), batches, device)
            # Copy each result, since a GPU's pinned buffer is reused for the next batch.
            return np.concatenate([features.copy() for _, (features,) in results])

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        return np.array(self.names(), object)

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags, TransformerTags

        return Tags(None, TargetTags(required=False), TransformerTags(), requires_fit=False)

    def _load_resized(self, image: Any) -> np.ndarray:
        is_file = isinstance(image, str | os.PathLike)
        values = (read_scan(image) if is_file else to_scan(image)).values.astype(np.float32)
        resized = Preprocessing()([torch.from_numpy(values)], [self.size]).resized[self.size]
        return quantize_to_uint16(resized[0, 0])
