"""A frozen timm model on uint8 images (N, 224, 224), with torch, autocast and ONNX Runtime."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch

from xrayfuse.runtime.precision import has_cpu_bfloat16


def has_fast_autocast(device: str) -> bool:
    return device == "cuda" or has_cpu_bfloat16()


def build_jobs(
    name: str, images: np.ndarray, device: str, work_directory: Path
) -> Iterator[tuple[str, Callable[[], object]]]:
    size_options = {"img_size": 224} if name.startswith("vit") else {}
    model = (
        timm.create_model(name, pretrained=True, num_classes=0, **size_options).eval().to(device)
    )
    pixels = torch.from_numpy(images)[:, None]
    batches = pixels.pin_memory().split(256) if device == "cuda" else pixels.split(8)
    yield "timm, float32", partial(_run_torch, model, batches, device, autocast=False)
    if device == "cpu":
        yield "ONNX Runtime", _build_onnx_job(model, batches, work_directory / "backbone.onnx")
    if has_fast_autocast(device):
        model.to(memory_format=torch.channels_last)
        yield "timm, autocast", partial(_run_torch, model, batches, device, autocast=True)


def _normalize(batch: torch.Tensor) -> torch.Tensor:
    return (batch.expand(-1, 3, -1, -1) / 255 - 0.45) / 0.225


@torch.inference_mode()
def _run_torch(model: torch.nn.Module, batches: tuple, device: str, autocast: bool) -> torch.Tensor:
    with torch.autocast(device, enabled=autocast):
        outputs = [model(_normalize(batch.to(device, non_blocking=True))) for batch in batches]
    return torch.cat(outputs).cpu()


def _build_onnx_job(model: torch.nn.Module, batches: tuple, file: Path) -> Callable[[], object]:
    """Export `model` to `file`, untimed, and return a job that runs it on `batches`."""
    import onnxruntime

    example, shapes = (_normalize(batches[0]),), [{0: "batch"}]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, example, file, dynamic_shapes=shapes, verbose=False)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, settings)
    name = session.get_inputs()[0].name
    return lambda: [session.run(None, {name: _normalize(batch).numpy()}) for batch in batches]
