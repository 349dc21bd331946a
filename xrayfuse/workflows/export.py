"""A saved model as one ONNX file, checked against `predict` before it is written."""

from collections.abc import Collection
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from xrayfuse.console import print_note
from xrayfuse.data.frames import make_text_column
from xrayfuse.data.inputs import read_inputs
from xrayfuse.data.phantoms import draw_phantom
from xrayfuse.data.sources import StrPath
from xrayfuse.deployment.graph import export_graph, require_exportable
from xrayfuse.errors import XrayfuseError, prefix_errors
from xrayfuse.io.arrays import to_image_paths
from xrayfuse.io.readers import read_scan
from xrayfuse.model.inference import predict_rows
from xrayfuse.model.model import Model
from xrayfuse.model.saving import load_model
from xrayfuse.report.formatting import format_count
from xrayfuse.results.output import open_output_file
from xrayfuse.results.run import Run
from xrayfuse.workflows.arguments import prepare_arguments

TOLERANCE = 0.02  # Of a probability, or of the width of a number's 90% interval.
SAMPLE_SIZE = 14


@prepare_arguments
def export(
    run: StrPath,
    out: StrPath,
    *,
    inputs: Any = None,
    allow: Collection[str] = (),
    overwrite: bool = False,
) -> Path:
    """Write one ONNX graph from the decoded image to the calibrated probabilities.

    It takes `image`: float32 grey values (1, 1, H, W) on any scale, with bone bright. It returns
    `probabilities` (1, K), or `prediction` (1, 1) for a number, and the flag `unusual` (1,). Its
    metadata holds the classes and thresholds.
    Nothing is written unless it agrees with `predict` to within 0.02.

    Args:
        run: A run, its directory or a loaded model.
        out: The `.onnx` file.
        inputs: The images to check it on. By default, some that the run scored, and two phantoms.
        allow: Classes, modules or packages that the model may use, besides the trusted ones.
        overwrite: Replace an earlier export in `out`.

    Returns:
        The file.

    Examples:
        >>> import xrayfuse
        >>> xrayfuse.export("runs/first", "model.onnx").name
        'model.onnx'
    """
    if not (find_spec("onnxscript") and find_spec("onnxruntime")):
        raise XrayfuseError("export needs ONNX. In xrayfuse's folder, run: pip install '.[onnx]'")
    if Path(out).suffix.lower() != ".onnx":
        raise XrayfuseError(f"--out {out} must end in .onnx")
    model = load_model(run, allow)
    require_exportable(model)
    with open_output_file(out, "export", inputs, overwrite) as temporary_file:
        given_paths = read_inputs(inputs)["path"].tolist() if inputs else []
        paths = given_paths or _sample_scored_images(model) + to_image_paths(_draw_phantoms())
        expected = _predict_outputs(model, paths, strict=bool(given_paths))
        print_note("Exporting. For a large network this takes a minute.")
        content = export_graph(model).SerializeToString()
        difference = _verify_graph(content, model, expected)
        temporary_file.write_bytes(content)
    print_note(
        f"Wrote {out} ({len(content) / 1e6:,.1f} MB). On {format_count(len(expected), 'image')}, "
        f"it differs from `predict` by at most {difference:.2g}."
    )
    if model.holds_training_features:
        print_note(model.privacy_notice)
    return Path(out)


def _sample_scored_images(model: Model) -> list[str]:
    with suppress(XrayfuseError):  # A model may come without its run.
        paths = Run(Path(model).parent).predictions["path"]
        return paths.sample(min(SAMPLE_SIZE, len(paths)), random_state=0).tolist()
    return []


def _draw_phantoms() -> list[np.ndarray]:
    """Return a small phantom, and a large one between blank margins."""
    rng = np.random.default_rng(0)
    padded = np.pad(draw_phantom("diffuse", 640, rng), ((0, 0), (200, 40)))
    return [draw_phantom("consolidation", 160, rng)[9:], padded]


def _predict_outputs(model: Model, paths: list[str], strict: bool) -> dict[str, np.ndarray]:
    """Return the outputs for each readable image. The run's own images may have been deleted."""
    rows = pd.DataFrame({"path": make_text_column(paths)})
    model.preprocessor.use_masks(rows, None)
    result = predict_rows(model, rows, torch.device("cpu"))
    if strict:
        result.require_all_read(rows["path"])
    return {paths[row]: result.outputs[row] for row in np.flatnonzero(result.is_read)}


def _verify_graph(content: bytes, model: Model, expected: dict[str, np.ndarray]) -> float:
    """Return the largest difference from `predict`, or raise if it exceeds the tolerance."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    # Its errors share no base class.
    with prefix_errors("ONNX Runtime cannot run this model", Exception):
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    unit, differences = model.predictor.calibration.interval_width or 1, []
    for path, outputs in expected.items():
        image = read_scan(path).values.astype(np.float32)[None, None]
        (actual,), _ = session.run(None, {"image": image})
        differences.append(abs(actual - outputs[: len(actual)]).max())
        if not differences[-1] <= TOLERANCE * unit:
            raise XrayfuseError(
                f"the ONNX graph differs from `predict` by {differences[-1]:.3g} on {path}, so it "
                "was not written"
            )
    return float(max(differences))
