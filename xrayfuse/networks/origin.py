"""What a module's weights were trained on before the current run."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from pickle import UnpicklingError
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
import yaml
from torch import nn

from xrayfuse import registry
from xrayfuse.io.cache import hash_file
from xrayfuse.networks.encoders import PRETRAINED, RANDOM
from xrayfuse.references import get_display_name

if TYPE_CHECKING:
    from xrayfuse.data.cohort import Cohort
    from xrayfuse.data.training_index import TrainingIndex

# The public X-ray sets that an encoder was pretrained on, by a pattern in its name.
PRETRAINING = {
    r"rad[-_]?dino": "MIMIC-CXR, CheXpert, NIH ChestX-ray14, PadChest and BRAX",
    r"xrv:densenet.*-all": "NIH ChestX-ray14, PadChest, CheXpert, MIMIC-CXR, Open-i and RSNA",
    r"xrv:resnet.*-all": "NIH ChestX-ray14, PadChest, RSNA, SIIM and VinDr-CXR",
    r"xrv:.*-nih": "NIH ChestX-ray14",
    r"xrv:.*-rsna": "RSNA, whose images are from NIH ChestX-ray14",
    r"xrv:.*-pc": "PadChest",
    r"xrv:.*-chex": "CheXpert",
    r"xrv:.*-mimic": "MIMIC-CXR",
}
# The names whose pretraining is known: the sets above, or else general photographs.
KNOWN_ENCODERS = re.compile(
    r"[^:]+|hf-hub:timm/.+|xrv:.+-(all|nih|rsna|pc|chex|mimic_..)|hf:("
    r"microsoft/(rad-dino|(resnet|swin|swinv2|beit)-.+)|google/vit-.+"
    r"|facebook/(dino|dinov2|dinov3|vit-mae|deit|convnext|convnextv2)-.+)"
)
CHECKPOINT_KEY = "xrayfuse_origin"


@dataclass(frozen=True)
class Origin:
    """The default describes a module that has no weights, or randomly initialised ones.

    Attributes:
        name: The published model, weights file or class that the weights came from.
        pretraining: The public X-ray sets that they were pretrained on. If `is_unknown` is set,
            this is only inferred from a name.
        is_unknown: Whether any part of their training data is unknown.
        has_record: Whether xrayfuse trained them, and the index of that training came with them.
        revision: The hub commit of the pretrained weights, if that is known.
        records: The indexes of earlier training. A run saves them in seen.npz, not in its model.
    """

    name: str = ""
    pretraining: str = ""
    is_unknown: bool = False
    has_record: bool = False
    revision: str | None = None
    records: tuple["TrainingIndex", ...] = field(default=(), compare=False, repr=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies of a network share the records, which can be large and never change."""
        return self

    def describe(self) -> dict[str, Any]:
        """Return the fields that model.json and metrics.json hold."""
        return {key: value for key, value in vars(self).items() if key != "records"}

    def add_records(self, records: Iterable["TrainingIndex"]) -> Self:
        combined = (*self.records, *records)
        return replace(self, records=combined, has_record=self.has_record or bool(combined))

    def find_seen_rows(self, cohort: "Cohort", match_patients: bool = True) -> np.ndarray:
        """Mark the training images in `cohort`, their near-duplicates and their patients."""
        is_seen = np.zeros(len(cohort), bool)
        for record in self.records:
            is_seen |= ~np.isin(record.assign_roles(cohort, match_patients), ("new", "test"))
        return is_seen


def find_encoder_origin(model: str, weights: str, published_name: str = "") -> Origin:
    """Return the origin of a backbone. `published_name` is the name in its own configuration."""
    if weights == RANDOM:
        return Origin()
    if weights != PRETRAINED and (traced := _trace_file(Path(weights).resolve())):
        return replace(traced, name=Path(weights).name)
    is_published = KNOWN_ENCODERS.fullmatch(model.partition("@")[0])
    is_local = model.startswith("hf:") and Path(model.removeprefix("hf:")).is_dir()
    return Origin(
        name=model if weights == PRETRAINED else Path(weights).name,
        pretraining=_find_pretraining(f"{model} {published_name} {Path(weights).name}"),
        is_unknown=weights != PRETRAINED or is_local or not is_published,
    )


def collect_origins(module: nn.Module) -> Origin:
    """Merge the origins of the backbones and Learners in `module`."""
    children = module.modules()
    origins = [origin for child in children if (origin := getattr(child, "weights_origin", None))]
    return Origin(
        name=next(filter(None, (origin.name for origin in origins)), ""),
        pretraining="; ".join(
            filter(None, dict.fromkeys(origin.pretraining for origin in origins))
        ),
        is_unknown=any(origin.is_unknown for origin in origins),
        has_record=any(origin.has_record for origin in origins),
        revision=next(filter(None, (origin.revision for origin in origins)), None),
        records=tuple(dict.fromkeys(record for origin in origins for record in origin.records)),
    )


def find_initial_origin(network: nn.Module) -> Origin:
    """Return the origin of a Learner's network. Another library's may have been pretrained."""
    origin = collect_origins(network)
    is_known = type(network).__module__.startswith("xrayfuse.") or hasattr(
        network, "weights_origin"
    )
    return origin if is_known else replace(origin, is_unknown=True)


def is_learner(module: nn.Module) -> bool:
    """Test for a `Learner` without importing Lightning."""
    return any(cls.__module__ == "xrayfuse.networks.learner" for cls in type(module).__mro__)


def find_object_origin(module: nn.Module) -> Origin:
    """Return the origin of a caller's module, which may have been trained on anything."""
    if not module.state_dict():
        return Origin()
    origin = replace(collect_origins(module), name=type(module).__name__)
    return origin if is_learner(module) and origin.records else replace(origin, is_unknown=True)


def write_checkpoint_origin(origin: Origin, checkpoint: dict[str, Any]) -> None:
    """Store plain values only, without the fingerprints, which show the training images."""
    records = [
        replace(record, fingerprints=record.fingerprints[:0]).to_arrays()
        for index in origin.records
        for record in index.flatten()
    ]
    checkpoint[CHECKPOINT_KEY] = origin.describe() | {
        "records": [
            {
                name: (array.dtype.str, array.shape, array.tobytes().hex())
                for name, array in arrays.items()
            }
            for arrays in records
        ]
    }


def read_checkpoint_origin(checkpoint: Mapping[str, Any]) -> Origin | None:
    """Return None if no Learner wrote the checkpoint."""
    from xrayfuse.data.training_index import TrainingIndex

    if file_keys := checkpoint.get("learnt_from"):  # 0.3.0 did not record the initial weights.
        return Origin(is_unknown=True).add_records([TrainingIndex.from_file_keys(file_keys)])
    if not (fields := dict(checkpoint.get(CHECKPOINT_KEY, {}))):
        return None
    records = [
        {
            name: np.frombuffer(bytes.fromhex(content), dtype).reshape(shape)
            for name, (dtype, shape, content) in arrays.items()
        }
        for arrays in fields.pop("records")
    ]
    origin = Origin(**fields).add_records(
        TrainingIndex.from_arrays(arrays, "the checkpoint") for arrays in records
    )
    return origin if origin.records else None


def read_saved_origins(index: Mapping[str, Any], model_directory: Path) -> list[Origin]:
    """Return the origin of each block of a model.json, without the records."""
    if all("origin" in block for block in index["blocks"]):  # Format 4, or a migrated index.
        return [Origin(**block["origin"]) for block in index["blocks"]]
    origins, built_in = [], registry.BUILT_IN["network"] | registry.BUILT_IN["feature"]
    initial_weights = _read_initial_weights(index["blocks"], model_directory.resolve().parent)
    for block_index, (block, weights) in enumerate(
        zip(index["blocks"], initial_weights, strict=True)
    ):
        name = block["part"].get("model", block["part"]["name"])
        if f"block-{block_index}.safetensors" not in index["files"] or name in built_in:
            origins.append(Origin())
        elif weights in (PRETRAINED, RANDOM):
            origins.append(find_encoder_origin(name, weights))
        else:
            origins.append(Origin(get_display_name(name), _find_pretraining(name), is_unknown=True))
    return origins


def _read_initial_weights(blocks: list[dict[str, Any]], run: Path) -> list[str | None]:
    """Return each block's `weights` option, which formats 1 to 3 keep only in config.yaml."""
    # A copied model may have no such file beside it, or an unrelated one.
    with suppress(OSError, yaml.YAMLError, LookupError, TypeError, RecursionError):
        recipe = yaml.safe_load((run / "config.yaml").read_bytes())
        parts = [*recipe["features"], *filter(None, [recipe["network"]])]
        if [part["name"] for part in parts] == [block["part"]["name"] for block in blocks]:
            return [part.get("weights") for part in parts]
    return [None] * len(blocks)


def _find_pretraining(name: str) -> str:
    matches = (sets for pattern, sets in PRETRAINING.items() if re.search(pattern, name, re.I))
    return next(matches, "")


def _load_checkpoint(file: Path) -> Mapping[str, Any]:
    """Read a torch file without its tensors. One that holds objects has no readable record."""
    try:
        return torch.load(file, map_location="meta", weights_only=True)
    except UnpicklingError:  # timm's loader also accepts an argparse namespace.
        return {}


def _trace_file(file: Path) -> Origin | None:
    """Find the training record of a run's block file, or of a Learner's checkpoint."""
    from xrayfuse.data.training_index import TrainingIndex

    if file.suffix not in (".safetensors", ".npz"):
        origin = read_checkpoint_origin(_load_checkpoint(file))
        run = next((parent.parent for parent in file.parents if parent.name == "logs"), None)
        run_index = run and TrainingIndex.load(run)  # It adds the fingerprints.
        return origin and origin.add_records([run_index] if run_index else [])

    index_file, block_name = file.with_name("model.json"), re.fullmatch(r"block-(\d+)", file.stem)
    if not (block_name and index_file.is_file()):
        return None
    index, block_index = json.loads(index_file.read_bytes()), int(block_name[1])
    if index["files"].get(file.name) != hash_file(file):
        return None
    return trace_saved_block(index, block_index, file.parent)


def trace_saved_block(index: Mapping[str, Any], block_index: int, directory: Path) -> Origin:
    """Return the origin of a block of the model in `directory`, with its run's records."""
    from xrayfuse.data.training_index import TrainingIndex

    origin = read_saved_origins(index, directory)[block_index]
    is_trained = index["blocks"][block_index]["kind"] == "network"
    if not is_trained and not origin.has_record:  # The run's images did not change a frozen block.
        return origin
    run_index = TrainingIndex.load(directory.parent) if directory.name == "model" else None
    if not run_index:
        return replace(origin, is_unknown=True, has_record=False)
    return origin.add_records([run_index] if is_trained else run_index.inherited)
