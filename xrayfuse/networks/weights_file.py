"""Loads a user's weights file into a backbone, strictly and atomically."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import timm
import torch
from torch import Tensor, nn

from xrayfuse.errors import XrayfuseError

State = dict[str, Tensor]

# A file may hold these beside the backbone: classifiers of any shape, and a loss's weights.
IGNORED_KEYS = re.compile(
    r"(fc|heads?|head_dist|classif\w*|last_linear|AuxLogits|aux\w*|loss\w*|criterion|objective)[._\d]"
)
PARALLEL_WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod)\.")


def read_state(file: str) -> State:
    """Return the file's tensors by name. Only tensors and primitive values are unpickled."""
    try:
        content = timm.models.load_state_dict(file, weights_only=True)
    except Exception as error:  # Each format fails in its own way.
        raise XrayfuseError(
            f"cannot read weights from {file}: it is damaged, or holds more than tensors and plain "
            "values. Save them with torch.save(model.state_dict(), FILE), or as .safetensors"
        ) from error
    return {PARALLEL_WRAPPER.sub("", name): tensor for name, tensor in _flatten_state(content)}


def load_state(
    module: nn.Module,
    state: State,
    file: str,
    full_model: nn.Module,
    convert: Callable[[State], State] = dict,
) -> None:
    """Fill every tensor of `module`, which is `full_model` or its first stages.

    `convert` renames the keys of a `state` that does not match as it is.
    """
    known_names = {_normalize_key(name): name for name in full_model.state_dict()}
    module_state = module.state_dict()
    required = {
        _normalize_key(name): tensor
        for name, tensor in _select_prefix(
            _find_prefixes(module_state, known_names)[0], module_state
        ).items()
        if not name.endswith("num_batches_tracked")
    }

    def select_matching(candidate: State) -> State:
        return {
            _normalize_key(name): tensor
            for name, tensor in candidate.items()
            if _normalize_key(name) in required
            and required[_normalize_key(name)].shape == tensor.shape
        }

    prefixes = _find_prefixes(state, known_names)
    full_matches = [
        prefix
        for prefix in prefixes
        if len(select_matching(_select_prefix(prefix, state))) == len(required)
    ]
    if len(full_matches) > 1:
        raise XrayfuseError(
            f"{file} holds several networks that match ({', '.join(map(repr, full_matches))}). "
            "Save the one that you mean in a file of its own"
        )

    def iterate_candidates() -> Iterator[State]:
        unwrapped = _select_prefix((full_matches or prefixes)[0], state)
        yield unwrapped
        yield convert(
            {
                known_names.get(_normalize_key(name), name): value
                for name, value in unwrapped.items()
            }
        )
        if unwrapped.keys() != state.keys():  # With foreign key names, the prefix may be spurious.
            yield convert(state)

    failures = []
    for candidate in iterate_candidates():
        matching = select_matching(candidate)
        missing = [known_names.get(name, name) for name in required if name not in matching]
        unexpected = [
            key
            for key in candidate
            if _normalize_key(key) not in known_names and not IGNORED_KEYS.match(key)
        ]
        if not missing and not unexpected:
            for name, tensor in matching.items():
                required[name].copy_(tensor)
            return
        failures.append((len(missing), len(unexpected), missing, unexpected))
    raise _make_mismatch_error(file, len(required), *min(failures)[2:])


def convert_with_timm(state: State, name: str, options: Mapping[str, Any]) -> State:
    """Convert other libraries' keys to timm's, and resize position embeddings.

    timm converts only while it builds a model, and does not report the result. A `load_state_dict`
    hook therefore captures the converted state.
    """
    converted: State = {}

    def capture_state(module: nn.Module, incoming_state: State, *_: Any) -> None:
        converted.update(incoming_state)
        raise StopIteration

    def register_capture(parent: nn.Module, *_: Any) -> None:
        parent.register_load_state_dict_pre_hook(capture_state)

    with (
        torch.nn.modules.module.register_module_module_registration_hook(register_capture),
        suppress(Exception),
    ):
        overlay = {"state_dict": state}
        timm.create_model(name, pretrained=bool(state), pretrained_cfg_overlay=overlay, **options)
    return converted


def _flatten_state(content: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping):
            yield from _flatten_state(value, f"{prefix}{key}.")


def _normalize_key(name: str) -> str:
    """Map `stages.0`, `stages_0` and `stages0`, which name the same layer, to one key."""
    return re.sub(r"(?<=[a-z])\.(?=\d)", "", name.replace("_", "."))


def _find_prefixes(state: State, known_names: Mapping[str, str]) -> list[str]:
    """Return the prefixes, such as `model.`, of the known names, the most frequent first.

    If no name is known, return the common prefix of all keys.
    """
    counts = Counter(
        name[: start.end()]
        for name in state
        for start in re.finditer(r"^|\.", name)
        if _normalize_key(name[start.end() :]) in known_names
    )
    common_prefix = os.path.commonprefix(list(state))  # noqa: RUF071 (these are not paths)
    return [prefix for prefix, _ in counts.most_common()] or [
        common_prefix[: common_prefix.rfind(".") + 1]
    ]


def _select_prefix(prefix: str, state: State) -> State:
    return {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}


def _make_mismatch_error(
    file: str, required_count: int, missing: list[str], unexpected: list[str]
) -> XrayfuseError:
    match_count = required_count - len(missing)
    message = f"{file} is not for this architecture: {match_count} of {required_count} keys match."
    if missing:
        message += f" '{missing[0]}' is missing or has another shape."
    if unexpected:
        message += f" It has {len(unexpected)} unexpected keys, such as '{unexpected[0]}'."
    return XrayfuseError(message)
