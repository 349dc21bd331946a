"""`run:RUN`: a finished run's trained network, as a part of another recipe.

The name expands to the network's own part, plus `source_run` (the path), `source_model` (the
model's id) and, for an ensemble, `source_fold`. A saved model omits `source_run`.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from torch import nn

from xrayfuse import registry
from xrayfuse.errors import XrayfuseError
from xrayfuse.features.blocks import FeatureBlock, resolve_interpolation
from xrayfuse.io.cache import hash_file
from xrayfuse.model.configs import Settings, load_builtin_recipes
from xrayfuse.model.migrations import read_preprocess_options
from xrayfuse.model.recipe import Recipe, merge_settings, to_list
from xrayfuse.model.saving import (
    BLOCK_FILE,
    CORRUPTION_ERRORS,
    INDEX,
    compute_model_id,
    find_model_directory,
    read_index,
)
from xrayfuse.model.storage import resolve_model_file
from xrayfuse.model.trust import require_trusted, validate_saved_part
from xrayfuse.networks.backbone import Backbone
from xrayfuse.networks.encoders import PRETRAINED
from xrayfuse.networks.origin import trace_saved_block
from xrayfuse.networks.weights import hash_weights, load_weights
from xrayfuse.options import format_one_line
from xrayfuse.preprocess.options import PreprocessOptions
from xrayfuse.preprocess.preprocessor import Preprocessor
from xrayfuse.references import get_display_name, is_object_name
from xrayfuse.registry import PIPELINE_KEYS, RUN_PREFIX, Part


@dataclass(frozen=True)
class SourceRun:
    """A finished run with a trained network. Its head is never loaded, and so needs no trust.

    Attributes:
        path: As the user gave it.
        directory, index: Its model directory, and the contents of its model.json.
    """

    path: str
    directory: Path
    index: dict[str, Any]

    @classmethod
    def open(cls, path: str) -> Self:
        if not path:
            raise XrayfuseError(f"{RUN_PREFIX} needs a run's directory, as in run:runs/nih")
        directory = find_model_directory(Path(path).expanduser()).resolve()
        with _report_corruption(path):
            run = cls(path, directory, read_index(directory))
            if not run.network_indices:
                names = ", ".join(block["name"] for block in run.index["blocks"])
                raise XrayfuseError(
                    f"{run} has no trained network, only fixed features ({names}). Name a run "
                    "that was trained with --network"
                )
        return run

    def __str__(self) -> str:
        return f"{RUN_PREFIX}{self.path}"

    @property
    def network_indices(self) -> list[int]:
        """The index of each trained block. An ensemble has one for each fold."""
        return [i for i, block in enumerate(self.index["blocks"]) if block["kind"] == "network"]

    def get_block_index(self, fold: Any) -> int:
        indices = self.network_indices
        if fold is None:
            return indices[0]
        if len(indices) == 1:
            raise XrayfuseError(f"source_fold has no effect, since {self} is not an ensemble")
        if type(fold) is not int or not 0 <= fold < len(indices):
            raise XrayfuseError(f"source_fold must be from 0 to {len(indices) - 1}, got {fold!r}")
        return indices[fold]

    def get_part(self, fold: Any = None) -> dict[str, Any]:
        """Return a network's name and arguments, without the options of its use in that run."""
        with _report_corruption(self.path):
            part = self.index["blocks"][self.get_block_index(fold)]["part"]
            arguments = {key: value for key, value in part.items() if key not in PIPELINE_KEYS}
            return registry.to_mapping({"name": part["name"]} | arguments)

    def find_file(self, name: str) -> Path:
        with _report_corruption(self.path):
            file = resolve_model_file(self.directory, name)
            if hash_file(file) != self.index["files"][name]:
                raise ValueError(f"{name} has changed since it was saved")
        return file

    def load_preprocessor(self) -> Preprocessor:
        preprocessor = Preprocessor(read_preprocess_options(self.index))
        for name, network in preprocessor.networks.items():
            load_weights(network, self.find_file(f"{name}.safetensors"))
        return preprocessor

    def require_options(self, options: PreprocessOptions) -> None:
        """Refuse `options` that would give the network other images than it was trained on."""
        expected = _get_effective_options(read_preprocess_options(self.index))
        for name, value in _get_effective_options(options).items():
            if value != expected[name]:
                raise XrayfuseError(
                    f"{self} was trained with preprocess.{name} {expected[name]}, but this recipe "
                    f"has {value}. All parts of a model share one preprocessing, which must be "
                    "that of the run"
                )


def expand_source_runs(layers: Sequence[Mapping[str, Any]]) -> Settings:
    """Merge `layers`, expand the parts that name runs, and add the first run's preprocessing.

    That replaces the preprocessing of `default`. Any other must agree with it.
    """
    settings = merge_settings(*layers)
    features = [item for part in settings.get("features", []) for item in _expand_part(part, True)]
    networks = [item for part in to_list(settings.get("network")) for item in _expand_part(part)]
    parts: list[Any] = networks + features
    path = next(part["source_run"] for part in parts if registry.has_source_run(part))
    stored = read_preprocess_options(SourceRun.open(path).index)
    default = load_builtin_recipes()["default"]
    given = merge_settings(*(layer for layer in layers if layer is not default)).get("preprocess")
    preprocess = {item.name: getattr(stored, item.name) for item in fields(PreprocessOptions)}
    expanded = {"features": features, "network": networks, "preprocess": preprocess}
    return settings | merge_settings(expanded, {"preprocess": given or {}})


def build_source_network(part: Mapping[str, Any]) -> nn.Module:
    """Build an expanded `part`, with the run's weights and its training record."""
    run, fold = SourceRun.open(part["source_run"]), part.get("source_fold")
    if compute_model_id(run.directory) != part["source_model"]:
        raise XrayfuseError(
            f"{run} has changed: the recipe needs its model {part['source_model']}. To use the "
            f"present one, name it again as {run}"
        )
    saved, block_index = run.get_part(fold), run.get_block_index(fold)
    fixed: dict[str, Any] = {key: saved[key] for key in ("name", "model") if key in saved}
    fixed |= _get_recipe_overrides(saved)
    for key, value in fixed.items():
        if part.get(key, value) != value:
            raise XrayfuseError(f"{run} determines the network's `{key}`, got {part[key]!r}")
    options = {key: value for key, value in part.items() if key not in (*PIPELINE_KEYS, *fixed)}
    rebuilt = validate_saved_part("network", saved | options, [part["name"]])
    module = registry.build_part("network", rebuilt)
    if module.state_dict():
        file = run.find_file(BLOCK_FILE.format(block_index))
        try:
            load_weights(module, file)
        except RuntimeError as error:
            if not isinstance(module, Backbone) or module.dense or saved.get("dense"):
                changed = [key for key in options if options[key] != saved.get(key, options[key])]
                raise XrayfuseError(
                    f"the weights of {run} do not fit the network with another "
                    f"{' and '.join(changed) or 'implementation'}"
                ) from error
            # This loader resizes position embeddings, and skips the layers that are not used.
            module = registry.build_part("network", rebuilt | {"weights": str(file)})
    origin = trace_saved_block(run.index, block_index, run.directory)
    for child in module.modules():
        vars(child).pop("weights_origin", None)
    module.weights_origin = replace(origin, name=f"xrayfuse model {part['source_model']}")
    return module


def list_source_files(recipe: Recipe) -> list[Path]:
    """Return the model.json of each run that `recipe` reuses, which `--overwrite` must spare."""
    parts = filter(registry.has_source_run, to_list(recipe.features) + to_list(recipe.network))
    return [SourceRun.open(part["source_run"]).directory / INDEX for part in parts]


def build_preprocessor(options: PreprocessOptions, blocks: Sequence[FeatureBlock]) -> Preprocessor:
    """Return the preprocessor of `options`, which is the source runs' own if `blocks` have any."""
    if not (runs := _open_runs(blocks)):
        return Preprocessor(resolve_interpolation(options, blocks))
    runs[0].require_options(options)
    preprocessor = runs[0].load_preprocessor()
    require_source_preprocessing(preprocessor, blocks)
    return preprocessor


def require_source_preprocessing(
    preprocessor: Preprocessor, blocks: Sequence[FeatureBlock]
) -> None:
    for run in _open_runs(blocks):
        run.require_options(preprocessor.options)
        for name, network in run.load_preprocessor().networks.items():
            if hash_weights(network) != hash_weights(preprocessor.networks[name]):
                raise XrayfuseError(
                    f"{run} has another version of the preprocessing network `{name}` than the "
                    "other run. All parts of a model share one preprocessing"
                )


def _expand_part(part: Part, takes_all_folds: bool = False) -> list[Part]:
    if not registry.needs_run_expansion(part):
        return [part]
    options = registry.to_mapping(part)
    is_named_by_class = not options["name"].startswith(RUN_PREFIX)
    path = options["source_run"] if is_named_by_class else options.pop("name")[len(RUN_PREFIX) :]
    run = SourceRun.open(str(path))
    saved = run.get_part(options.get("source_fold"))
    if is_object_name(saved["name"]):
        raise XrayfuseError(
            f"{run} holds the weights of {get_display_name(saved['name'])}, but not its code. "
            "Only a network that a recipe names can be reused"
        )
    if not is_named_by_class:
        _require_trusted_class(saved["name"], run)
    source = {"source_run": run.path, "source_model": compute_model_id(run.directory)}
    expanded = saved | _get_recipe_overrides(saved) | options | source
    fold_count = len(run.network_indices)
    if fold_count == 1 or "source_fold" in options:
        return [expanded]
    if not takes_all_folds:
        return [expanded | {"source_fold": 0}]
    if isinstance(weight := options.get("fusion_weight", 1), int | float):
        expanded["fusion_weight"] = weight / fold_count
    return [expanded | {"source_fold": fold} for fold in range(fold_count)]


def _require_trusted_class(name: str, run: SourceRun) -> None:
    try:
        require_trusted(filter(registry.is_class_path, [name]), allow=())
    except XrayfuseError as error:
        raise XrayfuseError(
            f"{run} needs {name}, which xrayfuse does not know to be safe. If you trust the run's "
            f"author, name the class yourself: {{name: {name}, source_run: {run.path}}}"
        ) from error


def _get_recipe_overrides(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A saved backbone has options that build it offline. A recipe shows their defaults."""
    is_backbone = "weights" in validate_saved_part(
        "network", {"name": saved["name"]}, [saved["name"]]
    )
    return {"weights": PRETRAINED, "architecture": None} if is_backbone else {}


def _get_effective_options(options: PreprocessOptions) -> dict[str, Any]:
    values = {name: value for name, value in asdict(options).items() if name != "clahe_bits"}
    return values | {
        "masks": None,
        "frame": options.uses_frame,
        "trim": options.uses_trim,
        "clahe_tiles": options.clahe and options.clahe_tiles,
        "interpolation": options.interpolation or "bilinear",
    }


def _open_runs(blocks: Sequence[FeatureBlock]) -> list[SourceRun]:
    paths = (block.part["source_run"] for block in blocks if "source_run" in block.part)
    return list(map(SourceRun.open, dict.fromkeys(paths)))


@contextmanager
def _report_corruption(path: str) -> Iterator[None]:
    try:
        yield
    except XrayfuseError:
        raise
    except CORRUPTION_ERRORS as error:
        raise XrayfuseError(f"{path}: the model is damaged: {format_one_line(error)}") from error
