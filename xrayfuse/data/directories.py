"""Infers splits, labels and patients from a directory tree: [SPLIT/]CLASS/[PATIENT/]file."""

import re
from collections import defaultdict
from functools import cache, lru_cache
from itertools import filterfalse
from os.path import basename, dirname
from pathlib import Path
from statistics import median

import pandas as pd

from xrayfuse.console import print_note
from xrayfuse.errors import XrayfuseError
from xrayfuse.io.files import find_images
from xrayfuse.matching import format_truncated_list, normalize_text

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
CONTAINER_NAME = re.compile(
    r"(images?|imgs?|pngs?|jpe?gs?|dicoms?|dcm|scans|files)([ _-]\d+)?", re.I
)
PATIENT_NAME = re.compile(r"(p|pt|pat|patient|person|sub|subject|case|id)[ _-]?\d+", re.I)
MIN_PATIENT_DIRECTORIES = 5

# The names of each image's parent directories that remain to be parsed, outermost first.
PathTree = dict[str, list[str]]


@lru_cache(maxsize=1024)
def parse_split_name(text: str) -> str:
    """Return 'train', 'val' or 'test' for an alias such as 'Training set', and otherwise ''."""
    return SPLIT_ALIASES.get(re.sub(r"[ _-]?(set|data|images)$", "", normalize_text(text)), "")


def read_directory_tree(
    source: str, *, need_classes: bool, has_other_labels: bool = False
) -> pd.DataFrame:
    """Return one row for each image, with `path`, `label`, `patient` and `split`."""
    depth = len(Path(source).parts)

    @cache
    def list_parents(directory: str) -> list[str]:
        return list(filterfalse(CONTAINER_NAME.fullmatch, Path(directory).parts[depth:]))

    tree = {path: list_parents(dirname(path)) for path in find_images(source)}
    tree = _strip_common_root(tree)
    if need_classes:
        tree = _drop_nested_copy(tree)
        _reject_ambiguous_splits(source, tree)
    splits = [next(filter(None, map(parse_split_name, parents)), "") for parents in tree.values()]
    classes: dict[str, PathTree] = defaultdict(dict)
    labels = []
    for path, parents in tree.items():
        label, *subdirectories = [name for name in parents if not parse_split_name(name)] or [""]
        classes[label][path] = subdirectories
        labels.append(label)
    are_patients = not need_classes and all(map(PATIENT_NAME.fullmatch, classes))
    labels = [""] * len(tree) if are_patients else labels
    if has_other_labels or are_patients:
        # The top-level directories are then not classes, and may be patients.
        parents_without_splits = {
            path: [name for name in parents if not parse_split_name(name)]
            for path, parents in tree.items()
        }
        classes = {"": parents_without_splits}
    patients = _infer_subtree_patients(classes)
    columns = {"label": labels, "patient": [patients.get(path, "") for path in tree]}
    return pd.DataFrame({"path": list(tree), **columns, "split": splits})


def find_patient_directories(paths: pd.Series, root: Path) -> pd.Series:
    """Return the innermost directory in each of `paths` whose name matches `PATIENT_NAME`."""

    def find_patient(path: str) -> str:
        directories = Path(path.removeprefix(str(root))).parts[-2::-1]
        return next(filter(PATIENT_NAME.fullmatch, directories), "")

    patients = paths.map(find_patient)
    return patients if patients.nunique() >= MIN_PATIENT_DIRECTORIES else patients.str[:0]


def _strip_common_root(tree: PathTree) -> PathTree:
    """Strip the single top-level directories that extracting an archive often creates."""
    while all(len(parents) > 1 for parents in tree.values()):
        top_names = {parents[0] for parents in tree.values()}
        is_class_directory = any(PATIENT_NAME.fullmatch(parents[1]) for parents in tree.values())
        if len(top_names) > 1 or is_class_directory or parse_split_name(top_names.pop()):
            break
        tree = {path: parents[1:] for path, parents in tree.items()}
    return tree


def _drop_nested_copy(tree: PathTree) -> PathTree:
    """Drop copies of the splits in a sibling directory, as in Kaggle's pneumonia archive."""
    relative_paths = {(*parents, basename(path)) for path, parents in tree.items()}
    copies = {
        path
        for path, parents in tree.items()
        if len(parents) > 2
        and parse_split_name(parents[1])
        and (*parents[1:], basename(path)) in relative_paths
    }
    if copies:
        print_note(
            f"Ignored {len(copies):,} images in a nested copy of the splits: {min(copies)}, …."
        )
    return {path: parents for path, parents in tree.items() if path not in copies}


def _reject_ambiguous_splits(source: str, tree: PathTree) -> None:
    distinct_parents = sorted({tuple(parents) for parents in tree.values() if parents})
    top_names = {parents[0] for parents in distinct_parents}
    other_names = sorted(name for name in top_names if not parse_split_name(name))
    if 0 < len(other_names) < len(top_names):
        raise XrayfuseError(
            f"{source}: the split folders have other folders beside them "
            f"({format_truncated_list(other_names)}). Move them elsewhere, or use a table"
        )
    for parents in distinct_parents:
        if any(map(parse_split_name, parents[1:-1])) and not PATIENT_NAME.fullmatch(parents[-1]):
            raise XrayfuseError(
                f"{source}: cannot tell which folder of {'/'.join(parents)} is the class. "
                "Pass a subfolder as the source, or give --data.pattern with a group 'label'"
            )


def _infer_subtree_patients(trees: dict[str, PathTree]) -> dict[str, str]:
    return {path: name for tree in trees.values() for path, name in _infer_patients(tree).items()}


def _infer_patients(tree: PathTree) -> dict[str, str]:
    """Map the images of one class to patient directories, recursing into sub-type directories."""
    directories: dict[str, PathTree] = defaultdict(dict)
    for path, parents in tree.items():
        if parents:
            directories[parents[0]][path] = parents[1:]
    if not directories or _are_patient_directories(directories):
        return {path: name for name, children in directories.items() for path in children}
    if not (patients := _infer_subtree_patients(directories)):
        print_note(
            "These folders are too few or too large to be patients: "
            f"{format_truncated_list(directories)}."
        )
    return patients


def _are_patient_directories(directories: dict[str, PathTree]) -> bool:
    """Patients are many, small and mostly numbered; sub-types and sites are few and large."""
    if all(map(PATIENT_NAME.fullmatch, directories)):
        return True
    median_image_count = median(map(len, directories.values()))
    if len(directories) >= 8:
        return median_image_count <= 100
    return median_image_count <= (10 if all(re.search(r"\d", name) for name in directories) else 4)
