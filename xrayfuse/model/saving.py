"""The model directory: `model.json`, and the arrays, weights and booster files that it names."""

import json
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from safetensors import SafetensorError
from torch import nn

from xrayfuse import __version__
from xrayfuse.console import print_note
from xrayfuse.errors import XrayfuseError, prefix_errors
from xrayfuse.features.blocks import FeatureBlock, build_seeded
from xrayfuse.io.cache import hash_file
from xrayfuse.model.migrations import migrate_index, read_preprocess_options
from xrayfuse.model.model import Model
from xrayfuse.model.published import build_published_model, is_published
from xrayfuse.model.storage import Packer, Unpacker, resolve_model_file
from xrayfuse.model.trust import validate_saved_part
from xrayfuse.networks.custom_modules import compute_probe_signature
from xrayfuse.networks.origin import Origin
from xrayfuse.networks.weights import count_weight_bytes, load_weights, save_weights
from xrayfuse.preprocess.preprocessor import Preprocessor
from xrayfuse.references import Reference, get_display_name, is_object_name
from xrayfuse.registry import Kind
from xrayfuse.runtime.precision import is_convolutional
from xrayfuse.tasks.base import Task
from xrayfuse.tasks.kinds import get_task_class

FORMAT = 4
INDEX = "model.json"
BLOCK_FILE = "block-{}.safetensors"
CORRUPTION_ERRORS = (
    *(OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError),
    *(BadZipFile, SafetensorError),
)


def save_model(model: Model, directory: Path) -> None:
    directory.mkdir(parents=True)
    packer = Packer()
    fitted = packer.pack({"predictor": model.predictor, "outlier_detector": model.outlier_detector})
    packer.write(directory)
    for name, module in _find_modules_with_weights(model).items():
        save_weights(module, directory / name)
    index = {
        "format": FORMAT,
        "xrayfuse": __version__,
        "task": {"kind": model.task.kind, **asdict(model.task)},
        "label_rules": model.label_rules,
        "thresholds": model.named_thresholds,
        "preprocess": asdict(model.preprocessor.options),
        "own_masks": model.preprocessor.trained_with_custom_masks,
        "blocks": [_describe_block(block) for block in model.blocks],
        "fitted": fitted,
        "files": {file.name: hash_file(file) for file in sorted(directory.iterdir())},
    }
    (directory / INDEX).write_text(json.dumps(index, indent=1))
    for file in directory.glob("*.safetensors"):  # safetensors creates them with mode 0600.
        file.chmod((directory / INDEX).stat().st_mode)
    if model.holds_training_features:
        print_note(model.privacy_notice)


def load_model(
    run: str | os.PathLike[str],
    allow: Collection[str] = (),
    modules: nn.Module | Sequence[nn.Module] = (),
) -> Model:
    """Open a saved model.

    Args:
        run: A run's directory, its `model` directory, or a torchxrayvision classifier such as
            `xrv:densenet121-res224-all`.
        allow: Classes, modules or packages that the model may use, besides the trusted ones.
        modules: If the model was trained with your own `nn.Module` instances, new ones that are
            built in the same way: first those of `features`, then the `network`. The saved
            weights are loaded into copies of them.

    Returns:
        The model. It has `predict`, and can stand for its run in any other function.

    Examples:
        >>> import xrayfuse
        >>> xrayfuse.load("runs/first").predict("scan.dcm")["path"].tolist()
        ['scan.dcm']
    """
    if isinstance(loaded := getattr(run, "opened_model", run), Model):
        return loaded
    if is_published(run):
        return build_published_model(os.fspath(run))
    directory = find_model_directory(run)
    with prefix_errors(f"{directory}: the model is damaged", *CORRUPTION_ERRORS):
        index = read_index(directory)
        for name, expected in index["files"].items():
            if hash_file(resolve_model_file(directory, name)) != expected:
                raise ValueError(f"{name} has changed since it was saved")
        _attach_modules(index, [modules] if isinstance(modules, nn.Module) else list(modules))
        model = _build_model(index, directory, [allow] if isinstance(allow, str) else allow)
    return attach_directory(model, directory)


def attach_directory(model: Model, directory: Path) -> Model:
    return replace(model, id=compute_model_id(directory), directory=directory.absolute())


def compute_model_id(directory: Path) -> str:
    """The index holds every other file's checksum, so its hash identifies the whole model."""
    return f"sha256:{hash_file(directory / INDEX)[:12]}"


def load_task_and_thresholds(run: str | os.PathLike[str]) -> tuple[Task, np.ndarray]:
    """Return a model's task and thresholds, without loading its weights."""
    if is_published(run):
        model = load_model(run)
        return model.task, model.thresholds
    return _parse_task_and_thresholds(read_index(find_model_directory(run)))


def find_model_directory(run: str | os.PathLike[str]) -> Path:
    if not isinstance(run, str | os.PathLike):
        raise XrayfuseError(f"a run is named by its folder, not by {type(run).__name__}")
    for directory in (Path(run, "model"), Path(run)):
        if (directory / INDEX).is_file():
            return directory
    raise XrayfuseError(f"{os.fspath(run)} is not a finished run: it has no model/{INDEX}")


def count_model_bytes(model: Model) -> int:
    """Return the size of the arrays and weights that `save_model` would write."""
    packer = Packer()
    packer.pack([model.predictor, model.outlier_detector])
    return packer.size + sum(map(count_weight_bytes, _find_modules_with_weights(model).values()))


def read_index(directory: Path) -> dict[str, Any]:
    index = json.loads((directory / INDEX).read_text())
    if index["format"] > FORMAT:
        raise XrayfuseError(
            f"{directory} was saved by xrayfuse {index['xrayfuse']} in format {index['format']}, "
            f"but this one ({__version__}) reads format {FORMAT}. Upgrade xrayfuse"
        )
    return migrate_index(index, directory)


def _parse_task_and_thresholds(index: dict[str, Any]) -> tuple[Task, np.ndarray]:
    fields = dict(index["task"])
    task = get_task_class(fields.pop("kind"))(**fields)
    return task, np.array([index["thresholds"].get(name, np.nan) for name in task.names])


def _describe_block(block: FeatureBlock) -> dict[str, Any]:
    part = {key: value for key, value in block.part.items() if key not in ("select", "source_run")}
    if "size" in part:
        part["size"] = block.size
    if offline_options := getattr(block.module, "get_offline_options", None):
        part |= offline_options()
    description = {
        "name": block.name,
        "kind": block.kind,
        "part": part,
        "precision": block.precision,
        "origin": block.origin.describe(),
    }
    if is_object_name(part["name"]):
        return description | {"behaviour": compute_probe_signature(block.module.cpu())}
    return description


def _attach_modules(index: dict[str, Any], modules: list[nn.Module]) -> None:
    """Replace the name of each custom module in `index` with a reference to one of `modules`."""
    parts = [block["part"] for block in index["blocks"] if "behaviour" in block]
    names = list(dict.fromkeys(part["name"] for part in parts))
    if modules and not names:
        raise XrayfuseError("this model needs no `modules`: it holds all its parts")
    if len(modules) != len(names) or not all(isinstance(module, nn.Module) for module in modules):
        raise XrayfuseError(
            f"this model holds the weights of {' and '.join(map(get_display_name, names))}, but "
            "not the code. Open it in Python with xrayfuse.load(RUN, modules=[...]), and a new "
            "instance of each"
        )
    for part in parts:
        part["name"] = Reference(part["name"], modules[names.index(part["name"])])


def _restore_weights(block: FeatureBlock, saved: dict[str, Any], file: Path | None) -> None:
    """Load the weights. A caller's module must then compute what the saved one did."""
    if "behaviour" not in saved:
        return load_weights(block.module, file) if file else None
    with suppress(RuntimeError, ValueError):  # Its layers or its outputs have other shapes.
        if file:
            load_weights(block.module, file)
        tolerance = abs(np.array(saved["behaviour"])).max() / 100
        if np.allclose(compute_probe_signature(block.module), saved["behaviour"], atol=tolerance):
            return None
    raise XrayfuseError(
        f"the module given for {get_display_name(block.part['name'])} differs from the one that "
        "the model was trained with. Build it in the same way, with the same changes to its layers"
    )


def _build_model(index: dict[str, Any], directory: Path, allow: Collection[str]) -> Model:
    unpacker, blocks = Unpacker(directory, allow, index["files"]), []
    for block_index, block in enumerate(index["blocks"]):
        name, kind, part = block["name"], block["kind"], block["part"]
        part_kind: Kind = "network" if kind == "network" else "feature"
        part = part if is_object_name(part["name"]) else validate_saved_part(part_kind, part, allow)
        module = build_seeded(part_kind, part, seed=0)
        # Up to format 3, `mixed` did not apply to convolutional backbones.
        keeps_float32 = index["format"] <= 3 and is_convolutional(getattr(module, "prefix", module))
        precision: Any = "float32" if keeps_float32 else block["precision"]
        blocks.append(FeatureBlock(name, part, module, kind, precision))
        blocks[-1].origin = Origin(**block["origin"])
        weights = unpacker.file(BLOCK_FILE.format(block_index)) if module.state_dict() else None
        _restore_weights(blocks[-1], block, weights)
    task, thresholds = _parse_task_and_thresholds(index)
    model = Model(
        task=task,
        preprocessor=Preprocessor(read_preprocess_options(index), index["own_masks"]),
        blocks=blocks,
        thresholds=thresholds,
        label_rules=index["label_rules"],
        **unpacker.unpack(index["fitted"]),
    )
    for name, network in model.preprocessor.networks.items():
        load_weights(network, unpacker.file(f"{name}.safetensors"))
    return model


def _find_modules_with_weights(model: Model) -> dict[str, nn.Module]:
    modules = {BLOCK_FILE.format(i): block.module for i, block in enumerate(model.blocks)}
    modules |= {
        f"{name}.safetensors": network for name, network in model.preprocessor.networks.items()
    }
    return {name: module for name, module in modules.items() if module.state_dict()}
