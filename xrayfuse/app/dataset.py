"""Reads the selected data, within the allowed directories."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
from PIL import Image

from xrayfuse.app.background import capture_errors
from xrayfuse.app.choices import DataChoice
from xrayfuse.app.directories import Directories, hash_file_versions
from xrayfuse.app.previews import create_thumbnail
from xrayfuse.console import console
from xrayfuse.data.directories import read_directory_tree
from xrayfuse.data.manifest import Manifest
from xrayfuse.data.tables import find_role_column, read_table
from xrayfuse.errors import XrayfuseError
from xrayfuse.io.cache import hash_values
from xrayfuse.model.recipe import Recipe
from xrayfuse.report.formatting import format_count
from xrayfuse.workflows.audit import read_optional_labels

SAMPLES_PER_CLASS, MAX_SAMPLED_CLASSES = 6, 10
MAX_DROPDOWN_VALUES = 50
MIN_GROUPS = 3  # One each for training, validation and test.


@dataclass(eq=False)
class Dataset:
    """An opened data set.

    Attributes:
        label_error: Why the images have no labels, or only one. They can then only be audited.
        samples: For each class, sample paths mapped to a thumbnail or an error message.
        version: A hash of everything that an audit depends on: options, cells and image files.
    """

    choice: DataChoice
    manifest: Manifest
    label_error: str
    notes: list[str]
    counts: dict[str, int]
    samples: dict[str, dict[str, Image.Image | str]]
    version: str

    def describe_training_error(self, folds: int | str | None = None) -> str:
        """Return `label_error`, or why a class is too small to split. Empty if neither applies."""
        if self.label_error:
            return f"{self.label_error}. This data can be audited, but not trained on"
        has_test_split = (self.manifest.table["split"] == "test").any()
        minimum = MIN_GROUPS - 1 if has_test_split and not folds else MIN_GROUPS
        name, count = self.group_counts.idxmin(), self.group_counts.min()
        count_text = format_count(count, "patient or image", "patients or images")
        summary = f"{name} has {count_text} to learn from"
        if count < minimum:
            remedy = "Add images"
            if len(self.group_counts) > 1:
                remedy = "Pass --data.classes on Data to leave it out, or to merge it with another"
            return f"{summary}, but training needs at least {minimum}. {remedy}"
        if isinstance(folds, int) and count < folds:
            return f"{summary}, too few for {folds} folds. Lower --folds on the Build screen"
        return ""

    @cached_property
    def group_counts(self) -> pd.Series:
        """Each class's training patients. Decoding may yet merge some, as duplicates or by id."""
        table, task = self.manifest.table.reset_index(drop=True), self.manifest.task
        strata = task.strata.build_required_masks(task.labels.encode_targets(table["label"]))
        strata = strata.mul(table["split"] != "test", axis=0)
        patients = table["patient"].mask(table["patient"] == "", table["path"])
        return strata.groupby([self.manifest.source_indices, patients]).any().sum()

    def find_sample(self, is_readable: bool = True) -> str | None:
        """Return the path of the first readable, or unreadable, sample."""
        pairs = (pair for thumbnails in self.samples.values() for pair in thumbnails.items())
        return next((path for path, image in pairs if isinstance(image, str) != is_readable), None)


def read_allowed_manifest(directories: Directories, choice: DataChoice) -> tuple[Manifest, str]:
    """Return the manifest and its label error. Raise if a file is outside `directories`."""
    if not all(source.path for source in choice.sources):
        raise XrayfuseError("choose a folder or a table for each source, or use the demo data")
    test_count = sum(source.is_test for source in choice.sources)
    if test_count > 1 or test_count == len(choice.sources):
        raise XrayfuseError("only one source can be the test set, and it needs another to train on")
    for source in choice.sources:
        for path in filter(None, [source.path, source.options.get("root")]):
            directories.require_unambiguous(path)
            directories.require_allowed(path)
    recipe = Recipe.from_settings(choice.settings)
    manifest, error = read_optional_labels(recipe, recipe.skip_unreadable)
    for path in filter(None, [*manifest.table["path"], *manifest.table.get("mask", [])]):
        directories.require_allowed(path)
    error = error or capture_errors(manifest.require_learnable, bool(recipe.task)).error
    if error and len(set(manifest.table["label"]) - {""}) > 1:  # An audit refuses these too.
        manifest.require_learnable(bool(recipe.task))
    return manifest, error


def open_dataset(directories: Directories, choice: DataChoice) -> Dataset:
    with console.capture() as capture:
        manifest, error = read_allowed_manifest(directories, choice)
    table, task, samples = manifest.table, manifest.task, {}
    strata = pd.DataFrame({"All images": [True] * len(table)})
    if not error:
        strata = task.strata.build_masks(task.labels.encode_targets(table["label"]))
    for name, is_member in list(strata.items())[:MAX_SAMPLED_CLASSES]:
        paths = table["path"][is_member.array].iloc[:: max(1, is_member.sum() // SAMPLES_PER_CLASS)]
        samples[name] = {path: create_thumbnail(path) for path in paths[:SAMPLES_PER_CLASS]}
    row_hashes = pd.util.hash_pandas_object(table, index=False).tolist()
    settings = choice.settings | {"skip_unreadable": True}  # As an audit always does.
    version = hash_values(settings, row_hashes, hash_file_versions(table["path"]))
    notes, counts = capture.get().splitlines(), strata.sum().to_dict()
    return Dataset(choice, manifest, error, notes, counts, samples, version)


def read_column_values(directories: Directories, path: str) -> dict[str, list[str]]:
    """Return each column's distinct values, or [] above `MAX_DROPDOWN_VALUES`."""
    if (source := directories.require_allowed(path)).is_file():
        table = read_table(str(source), None)
    else:
        table = read_directory_tree(str(source), need_classes=True)
        for image_path in table["path"]:
            directories.require_allowed(image_path)
    values = {}
    for name, cells in table.items():
        labels = {label for cell in cells.unique() for label in cell.split("|") if label}
        values[name] = sorted(labels) if len(labels) <= MAX_DROPDOWN_VALUES else []
    return values


def get_label_names(values: dict[str, list[str]], label_columns: list[str]) -> list[str]:
    """Return the label column's values. Without a single one, return the column names."""
    with suppress(XrayfuseError):
        if len(label_columns) < 2 and (
            column := find_role_column("label", values, next(iter(label_columns), None))
        ):
            return values[column]
    return label_columns or list(values)
