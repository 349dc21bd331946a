"""Serialises fitted steps as JSON and arrays, without pickle. See `stored_names.py`."""

import inspect
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file
from torch import Tensor, nn

from xrayfuse.errors import prefix_errors
from xrayfuse.heads.boosters import NativeFile
from xrayfuse.model.stored_names import CLASSES, ESTIMATORS, migrate_name
from xrayfuse.model.trust import require_trusted

ARRAYS_FILE = "arrays.safetensors"
CLASS_NAMES = {cls: name for name, cls in CLASSES.items()}


@dataclass
class Packer:
    """Converts objects to JSON, and collects the arrays and files that the JSON refers to."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)

    def pack(self, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray | Tensor):
            name = str(len(self.arrays))
            array = value.numpy(force=True) if isinstance(value, Tensor) else value
            self.arrays[name] = np.require(array, requirements="C")
            return {"array": name}
        if isinstance(value, list | tuple | nn.ModuleList):
            return [self.pack(item) for item in value]
        if isinstance(value, nn.Sequential):
            return {"sequential": self.pack(list(value))}
        if isinstance(value, dict):
            return {"mapping": {key: self.pack(item) for key, item in value.items()}}
        if type(value) in CLASS_NAMES:
            arguments = {
                key: getattr(value, key) for key in inspect.signature(value.__init__).parameters
            }
            return {"class": CLASS_NAMES[type(value)]} | self.pack(arguments)
        import skops.io

        name = f"step-{len(self.files)}.skops"
        with prefix_errors(f"{type(value).__name__} cannot be saved", TypeError):
            self.files[name] = skops.io.dumps(value)
        return {"skops": name}

    @property
    def size(self) -> int:
        array_bytes = sum(array.nbytes for array in self.arrays.values())
        return array_bytes + sum(map(len, self.files.values()))

    def write(self, directory: Path) -> None:
        save_file(self.arrays, directory / ARRAYS_FILE)
        for name, content in self.files.items():
            (directory / name).write_bytes(content)


class Unpacker:
    """Inverts `Packer`. If `verified_files` is given, no other file is read."""

    def __init__(
        self,
        directory: Path,
        allow: Collection[str] = (),
        verified_files: Collection[str] | None = None,
    ) -> None:
        self.directory, self.allow, self.verified_files = directory, allow, verified_files
        self.arrays = load_file(self.file(ARRAYS_FILE))

    def file(self, name: str) -> Path:
        if self.verified_files is not None and name not in self.verified_files:
            raise ValueError(f"{name} has no checksum")
        return resolve_model_file(self.directory, name)

    def unpack(self, node: Any) -> Any:
        match node:
            case {"array": name}:
                return self.arrays[name]
            case {"native": name}:
                return NativeFile(name.rpartition(".")[2], self._read_bytes(name))
            case {"skops": name}:
                return self._load_skops(self._read_bytes(name))
            case {"class": name, "mapping": state}:
                return self._build_object(migrate_name(name), state)
            case {"sequential": steps}:
                return nn.Sequential(*self.unpack(steps))
            case {"mapping": items}:
                return {key: self.unpack(item) for key, item in items.items()}
            case list():
                return [self.unpack(item) for item in node]
        return node

    def _build_object(self, name: str, state: dict[str, Any]) -> Any:
        state = {migrate_name(key, f"{name}."): self.unpack(item) for key, item in state.items()}
        if name not in ESTIMATORS:
            return CLASSES[name](**state)
        estimator: Any = object.__new__(ESTIMATORS[name])
        vars(estimator).update(state)
        return estimator

    def _read_bytes(self, name: str) -> bytes:
        return self.file(name).read_bytes()

    def _load_skops(self, content: bytes) -> Any:
        import skops.io

        types = skops.io.get_untrusted_types(data=content)
        require_trusted(types, self.allow)
        return skops.io.loads(content, trusted=types)


def resolve_model_file(directory: Path, name: str) -> Path:
    file = (directory / name).resolve()
    if file.parent != directory.resolve():
        raise ValueError(f"{name} resolves outside the model directory; replace it with a copy")
    if not file.is_file():
        raise ValueError(f"{name} is missing")
    return file
