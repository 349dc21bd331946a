"""Measure how far mixed precision moves a model's probabilities from those in float32.

A model is trained in each precision on the same split, and predicts the test images in both.
"""

import argparse
import tempfile
from itertools import combinations, product
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import xrayfuse
from xrayfuse.networks import backbone

PRECISIONS = ("mixed", "float32")


class Float32Accumulation(TorchDispatchMode):
    """Emulate 16-bit hardware on any CPU: multiply rounded inputs, and accumulate in float32."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        first = args[0] if args else None
        is_product = any(
            word in operator.__name__ for word in ("conv", "linear", "mm", "attention")
        )
        if not (is_product and first.dtype.itemsize == 2):
            return operator(*args, **(kwargs or {}))
        widened = [
            argument.float() if isinstance(argument, torch.Tensor) else argument
            for argument in args
        ]
        return operator(*widened, **(kwargs or {})).to(first.dtype)


def emulate_dtype(dtype: torch.dtype) -> None:
    forward = backbone.Backbone.forward

    def emulate_forward(self: backbone.Backbone, images: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(), Float32Accumulation():
            return forward(self, images)

    backbone.Backbone.forward = emulate_forward
    backbone.Backbone.get_compute_dtype = lambda self, _: (
        dtype if self.precision == "mixed" else torch.float32
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a directory for each class, or a table")
    parser.add_argument("--features", nargs="+", default=["default"], help="backbones, or default")
    parser.add_argument("--emulate", choices=["bfloat16", "float16"], help="on a CPU without it")
    options = parser.parse_args()
    if options.emulate:
        emulate_dtype(getattr(torch, options.emulate))
    for name in options.features:
        settings = {} if name == "default" else {"features": [name]}
        probabilities = {}
        with tempfile.TemporaryDirectory() as work_directory:
            for training_precision, inference_precision in product(PRECISIONS, repeat=2):
                out = Path(work_directory, training_precision)
                run = xrayfuse.train(
                    options.data, out, precision=training_precision, resume=True, **settings
                )
                run.model.blocks[-1].module.precision = inference_precision
                predicted = run.predict(list(run.predictions["path"]))
                key = training_precision, inference_precision
                probabilities[key] = predicted.filter(regex="^p_").to_numpy()
        for first, second in combinations(probabilities, 2):
            differences = abs(probabilities[first] - probabilities[second])
            mean, maximum = differences.mean(), differences.max()
            print(f"{name}: {first} against {second}: mean {mean:.4f}, maximum {maximum:.4f}")


if __name__ == "__main__":
    main()
