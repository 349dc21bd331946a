"""Exports a model's module to ONNX."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from xrayfuse import __version__
from xrayfuse.errors import XrayfuseError, format_one_line
from xrayfuse.features.blocks import FeatureBlock
from xrayfuse.heads.adapters import EstimatorCall
from xrayfuse.model.model import Model
from xrayfuse.model.module import XrayModule

if TYPE_CHECKING:
    import onnx

OPSET_VERSION = 20
MAX_PROTOBUF_BYTES = 2**31 - 1
EXAMPLE_SHAPE = (1, 1, 300, 340)
# They sort, search or decompose in ways that ONNX cannot express.
UNEXPORTABLE_FEATURES = ("gabor-map", "glcm", "statistics", "surf")


class _GraphOutputs(nn.Module):
    """Selects the graph's two outputs from the module's details."""

    def __init__(self, module: XrayModule) -> None:
        super().__init__()
        self.module = module

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        details = self.module(image, details=True)
        return details.predictions, details.unusual


def require_exportable(model: Model) -> None:
    """Raise one error that names every part that cannot be exported."""
    calls = [step for step in model.predictor.modules() if isinstance(step, EstimatorCall)]
    parts = [
        *model.preprocessor.list_unexportable_steps(),
        *(f"the feature {b.name}" for b in model.blocks if b.part["name"] in UNEXPORTABLE_FEATURES),
        *(f"the covariate {name}" for name in model.covariates),
        *dict.fromkeys(type(call.estimator).__name__ for call in calls),
    ]
    if parts:
        raise XrayfuseError(f"these parts cannot be exported to ONNX: {', '.join(parts)}")


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, ("torch.onnx", "onnx_ir", "onnxscript")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


@_suppress_exporter_warnings()
def export_graph(model: Model) -> "onnx.ModelProto":
    """Return the graph, with the class names and thresholds in its metadata."""
    import onnx
    from onnxscript import ir, optimizer

    module, example = _GraphOutputs(model.module).cpu().eval(), torch.rand(EXAMPLE_SHAPE)
    with torch.no_grad():
        module(example)  # Filters are cached on first use, which must not happen in a trace.
    dynamic_axes = dict.fromkeys([2, 3], torch.export.Dim.DYNAMIC)
    output_names = ["probabilities" if model.task.metrics.auroc_names else "prediction", "unusual"]
    try:
        program = _export_module(module, example, [dynamic_axes], output_names)
    except torch.onnx.OnnxExporterError as error:
        failed = [block.name for block in model.blocks if not _is_exportable(block)]
        raise XrayfuseError(
            f"{', '.join(failed) or 'the model'} cannot be exported to ONNX: "
            f"{format_one_line(error.__cause__ or error)[:300]}"
        ) from error

    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    graph = program.model.graph
    graph.inputs[0].shape = ir.Shape([1, 1, "height", "width"])
    constants = [value.const_value for value in graph.initializers.values()]
    if sum(constant.nbytes for constant in constants if constant is not None) > MAX_PROTOBUF_BYTES:
        raise XrayfuseError("the model takes over 2 GB, which one ONNX file cannot hold")
    for node in graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, which hold local paths.
    proto = program.model_proto
    proto.producer_name, proto.producer_version = "xrayfuse", __version__
    onnx.helper.set_model_props(proto, _build_metadata(model))
    return proto


def _build_metadata(model: Model) -> dict[str, str]:
    values: dict[str, object] = {
        "classes": model.classes,
        "thresholds": model.named_thresholds,
        "holds_training_features": model.holds_training_features,
    }
    if interval_width := model.predictor.calibration.interval_width:
        values["interval_half_width"] = interval_width / 2
    texts = {"model": model.id, "task": model.task.kind, "contrast": model.preprocessor.contrast}
    return texts | {key: json.dumps(value) for key, value in values.items()}


def _export_module(
    module: nn.Module, example: Tensor, dynamic_shapes: list | None, output_names: list[str]
) -> torch.onnx.ONNXProgram:
    with torch.no_grad():
        program = torch.onnx.export(
            module,
            (example,),
            input_names=["image"],
            output_names=output_names,
            dynamic_shapes=dynamic_shapes,
            opset_version=OPSET_VERSION,
            verbose=False,
            optimize=False,  # Its rules round a tiny constant to zero, and flat areas become NaN.
        )
    assert program
    return program


def _is_exportable(block: FeatureBlock) -> bool:
    try:
        example = torch.rand(1, 1, block.size, block.size)
        _export_module(block.extractor, example, None, ["features"])
    except torch.onnx.OnnxExporterError:
        return False
    return True
