"""Limits on YAML and JSON, checked on the parser's events before any value is built."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from xrayfuse.errors import XrayfuseError

MAX_DEPTH = 32
MAX_CHARACTERS = 1_000_000


@dataclass
class _Node:
    """`size` counts characters and `depth` levels of nesting, with aliases expanded."""

    size: int = 1
    depth: int = 0


def read_limited_yaml(file: Path) -> bytes:
    """Return the content of `file`, after `check_yaml_limits`."""
    if (size := file.stat().st_size) > MAX_CHARACTERS:
        raise XrayfuseError(f"{file}: YAML may have at most {MAX_CHARACTERS:,} bytes, got {size:,}")
    content = file.read_bytes()
    check_yaml_limits(content, str(file))
    return content


def check_yaml_limits(text: str | bytes, origin: str, is_quoted: bool = False) -> None:
    """Reject `text` if it is too deep or too large. Syntax errors are left to the loader."""
    stack = [_Node()]
    anchors: dict[str | None, _Node] = {}
    with suppress(yaml.YAMLError):
        for event in yaml.parse(text, yaml.SafeLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                stack.append(node := _Node())
                anchors[event.anchor] = node
            elif isinstance(event, yaml.CollectionEndEvent):
                node = stack.pop()
            elif isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = node = _Node(1 + len(event.value))
                if event.style and not is_quoted:  # jsonargparse parses a string as YAML again.
                    check_yaml_limits(event.value, origin, is_quoted=True)
            elif isinstance(event, yaml.AliasEvent):
                node = anchors.get(event.anchor, _Node())
                if any(node is ancestor for ancestor in stack):
                    raise XrayfuseError(f"{origin}: the alias *{event.anchor} contains itself")
            else:
                continue
            if not isinstance(event, yaml.CollectionStartEvent):
                stack[-1].size += node.size
                stack[-1].depth = max(stack[-1].depth, node.depth + 1)
            if len(stack) + node.depth > MAX_DEPTH:
                raise XrayfuseError(f"{origin}: YAML may be nested at most {MAX_DEPTH} levels deep")
            if sum(ancestor.size for ancestor in stack) > MAX_CHARACTERS:
                raise XrayfuseError(
                    f"{origin}: YAML may have at most {MAX_CHARACTERS:,} characters with its "
                    "aliases expanded"
                )
