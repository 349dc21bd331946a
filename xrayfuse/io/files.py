"""Find image files: all those under a directory, or the ones that a table names."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path

from xrayfuse.console import print_note
from xrayfuse.errors import XrayfuseError, format_os_error
from xrayfuse.io.readers import HEAD_BYTES, is_dicom
from xrayfuse.io.scan import InMemoryImage
from xrayfuse.matching import format_truncated_list, normalize_text
from xrayfuse.references import Reference

IMAGE_SUFFIX = re.compile(r"\.(png|jpe?g|jfif|jp2|tiff?|bmp|webp|gif|pgm|ppm|dcm|dicom)$", re.I)
SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*")
SYSTEM_FILE = re.compile(r"\..*|__MACOSX|@eaDir|Thumbs\.db|desktop\.ini|DICOMDIR", re.I)
MASK_DIRECTORY = re.compile(
    r"(?!.*(and|with|no).?masks?$).*masks?|masks?[ _-].*|segmentations?", re.I
)
MASK_FILE = re.compile(r"(.+)[ _-]mask\.\w+", re.I)

Inputs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def find_images(inputs: Inputs) -> list[str]:
    """Return the files in `inputs` and the images under its directories, in order, each once."""
    entries = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    names = [os.fspath(entry) for entry in entries]
    images: list[str] = []
    for name in names:
        # One missing image among several gets an error row, like any unreadable file.
        may_be_missing = len(names) > 1 and IMAGE_SUFFIX.search(name)
        if not (isinstance(name, Reference) or may_be_missing or Path(name).exists()):
            raise XrayfuseError(f"{name}: no such file or folder")
        images += list_images_recursively(name) if Path(name).is_dir() else [name]
    if not images:
        raise XrayfuseError(f"{format_truncated_list(names) or 'INPUT'}: no images found")
    return list(dict.fromkeys(images))


def list_images_recursively(directory: str, *, report: bool = True) -> list[str]:
    """Return the images at any depth, sorted by name, without masks, hidden or system files."""
    ignored: dict[str, list[str]] = defaultdict(list)
    try:
        images = list(_walk_images(directory, (os.path.realpath(directory),), ignored))
    except OSError as error:
        raise XrayfuseError(format_os_error(error)) from error
    for kind, paths in ignored.items() if report else ():
        print_note(f"Ignored {kind}: {format_truncated_list(paths)}.")
    return images


def is_image(path: str) -> bool:
    """Judge by the extension, or else by the first bytes: DICOM files often have no extension."""
    if IMAGE_SUFFIX.search(path):
        return True
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        head = file.read(HEAD_BYTES)
    return is_dicom(head) or head.startswith(SIGNATURES)


def _walk_images(
    directory: str, real_paths: tuple[str, ...], ignored: dict[str, list[str]]
) -> Iterator[str]:
    """`real_paths` holds the resolved paths from the walk's root down to `directory`."""
    entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    stems = {IMAGE_SUFFIX.sub("", entry.name) for entry in entries}
    for entry in entries:
        if SYSTEM_FILE.fullmatch(entry.name):
            continue
        if entry.is_dir():
            real_path = os.path.join(real_paths[-1], entry.name)
            if entry.is_symlink() or entry.is_junction():
                real_path = os.path.realpath(real_path)
            if MASK_DIRECTORY.fullmatch(entry.name):
                ignored["masks"].append(entry.path)
            elif real_path not in real_paths:  # A link to an ancestor would be a cycle.
                yield from _walk_images(entry.path, (*real_paths, real_path), ignored)
        elif (mask := MASK_FILE.fullmatch(entry.name)) and mask[1] in stems:
            ignored["masks"].append(entry.path)
        elif not is_image(entry.path):
            ignored["files that are not images"].append(entry.path)
        elif re.search("[\udc80-\udcff]", entry.path):
            raise XrayfuseError(f"{entry.path!a}: the name is not valid Unicode; rename it")
        else:
            yield entry.path


class PathIndex:
    """Matches names against `paths`, which need not exist, by their components under `root`."""

    def __init__(self, paths: Iterable[str], root: str | Path = "") -> None:
        self._normalize = cache(normalize_text)  # Path components repeat.
        # Each path, name and stem, by every suffix of the path. The whole path's key begins with /.
        self._entries: dict[str, list[tuple[str, str, str]]] = defaultdict(list)
        prefix = os.path.join(root, "")
        for path in paths:
            directories, file, stem = self._split_path(path.removeprefix(prefix))
            entry = (path.removeprefix(os.curdir + os.sep), file, stem)
            components = ["", *directories, _strip_zeros(stem)]
            for start in range(len(components)):
                self._entries["/".join(components[start:])].append(entry)

    def find_candidates(self, name: str) -> list[str]:
        """Return the best matches: none for an unknown name, several for an ambiguous one."""
        directories, file, stem = self._split_path(name)
        key = _strip_zeros(stem)
        # The name may have fewer directories than the path, or more, but no other ones.
        entries = [*self._entries.get("/".join([*directories, key]), ())]
        for start in range(1, len(directories) + 1):
            entries += self._entries.get("/".join(["", *directories[start:], key]), ())
        matches = (
            [path for path, indexed_file, _ in entries if indexed_file == file]
            or [path for path, _, indexed_stem in entries if indexed_stem == stem]
            or [path for path, _, _ in entries if stem == key]
        )
        return sorted(matches)

    def _split_path(self, path: str) -> tuple[list[str], str, str]:
        """Return the normalised directory names, file name and stem."""
        *directories, file = map(self._normalize, path.replace("\\", "/").split("/"))
        stem = self._normalize(IMAGE_SUFFIX.sub("", file))
        return [name for name in directories if name not in ("", ".")], file, stem


class FileFinder:
    """Resolves a table's file names. It walks `root` at most once, and only if a name needs it.

    Attributes:
        images: The images under `root`, or None if it has not been walked.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.images: list[str] | None = None

    def find_candidates(self, name: str) -> list[str]:
        """Return the best matches: none for a missing file, several for an ambiguous name."""
        if isinstance(name, InMemoryImage):
            return [name]
        name = name.replace("\\", "/")
        for path in (os.path.join(self.root, name), *([name] if "/" in name else [])):
            if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an overlong name)
                return [str(Path(path))]
        return self._index.find_candidates(name)

    @cached_property
    def _index(self) -> PathIndex:
        self.images = list_images_recursively(str(self.root), report=False)
        return PathIndex(self.images, self.root)


def _strip_zeros(stem: str) -> str:
    """Spreadsheets turn 007 into 7."""
    return (stem.lstrip("0") or "0") if stem.isdecimal() else stem
