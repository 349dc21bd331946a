"""The key of an extractor's cached features: version, options, weights and output on probe images.

The output identifies the code wherever that is defined: a changed helper function changes the key,
and a changed comment does not.
"""

import itertools
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xrayfuse import __version__
from xrayfuse.data.phantoms import draw_phantom
from xrayfuse.features.base import Extractor
from xrayfuse.features.deep import Embedding
from xrayfuse.io.cache import Store, hash_values
from xrayfuse.networks.backbone import Backbone
from xrayfuse.networks.custom_modules import Adapter
from xrayfuse.networks.weights import hash_weights
from xrayfuse.runtime.precision import use_full_precision

# Relative. It exceeds the rounding differences between thread counts, processors and devices.
TOLERANCE = 1e-4


def compute_cache_key(extractor: Extractor, options: Mapping[str, Any]) -> str:
    """Return the same key for as long as the probe output stays within `TOLERANCE`.

    A hash of the output would change with its rounding. So the cache stores each distinct output,
    and the key is the hash of the stored one that matches.
    """
    module = extractor.network if isinstance(extractor, Embedding) else extractor
    # The version covers built-in code, which includes the slow backbones, so one image suffices.
    is_built_in = type(module).__module__.startswith("xrayfuse.") and type(module) is not Adapter
    images = _draw_probe_images(extractor.size)[: 1 if is_built_in else None]
    output = _compute_probe_output(extractor, images.clone())
    versions = [__version__, getattr(module, "cache_version", None)]
    store = Store("probes", versions, options, hash_weights(module), output.shape)
    magnitudes = abs(output).max(axis=0)
    tolerance = TOLERANCE * (magnitudes + np.median(magnitudes))
    for index in itertools.count():
        stored = store.get_or_compute([str(index)], lambda _: output[None], 1)[:][0]
        if (abs(stored - output) <= tolerance).all():
            break
    return hash_values(store.name, stored.tobytes().hex())


@torch.no_grad()
def _compute_probe_output(extractor: Extractor, images: Tensor) -> np.ndarray:
    backbones = [module for module in extractor.modules() if isinstance(module, Backbone)]
    tensors = itertools.chain(extractor.parameters(), extractor.buffers())
    device = next(tensors, images).device
    precisions = [backbone.precision for backbone in backbones]
    try:
        for backbone in backbones:
            backbone.precision = "float32"
        with torch.random.fork_rng(devices=[]), use_full_precision(device):
            torch.default_generator.manual_seed(0)
            output = extractor.eval()(images.to(device))
    finally:
        for backbone, precision in zip(backbones, precisions, strict=True):
            backbone.precision = precision
    return output.float().nan_to_num(0, 0, 0).cpu().numpy()


@cache
def _draw_probe_images(size: int) -> Tensor:
    """Return a chest, a saturated one, a dark one and noise, of shape (4, 1, size, size)."""
    rng = np.random.default_rng(0)
    chest = draw_phantom("consolidation", size, rng)
    images = np.stack([chest, (3 * chest - 1).clip(0, 1), chest**4 / 4, rng.random((size, size))])
    return torch.from_numpy((images * 65535).round() / 65535).float()[:, None]
