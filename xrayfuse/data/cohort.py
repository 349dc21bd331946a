"""A study's table and images, and which of the images belong together."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from xrayfuse.data.columns import find_named_columns, get_dicom_values, get_named_cells, is_alias
from xrayfuse.data.exclusions import ExclusionKind
from xrayfuse.data.frontal import FRONTAL_ONLY_HINT, find_metadata_reasons, find_pixel_reasons
from xrayfuse.data.manifest import Manifest
from xrayfuse.data.patients import (
    assign_patient_indices,
    find_known_patients,
    find_study_ids,
    hash_identities,
)
from xrayfuse.data.tables import find_column
from xrayfuse.data.view_classifier import VIEW_REASONS, View, ViewClassifier, map_thumbnails
from xrayfuse.errors import NotAnImageError, XrayfuseError
from xrayfuse.io.cache import ShardedArray, Store, hash_source_files, hash_values
from xrayfuse.io.images import Images, UnreadableImagesError
from xrayfuse.io.rendering import Preprocessing
from xrayfuse.splits.fingerprints import compute_fingerprints
from xrayfuse.splits.groups import find_groups
from xrayfuse.splits.near_duplicates import find_near_duplicates
from xrayfuse.tasks.base import Task

MAX_EXCLUDED_SHARE = 0.9


class Cohort:
    """Row i of `table` is image i of `images`, and entry i of every array here."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest = replace(manifest, table=manifest.table.reset_index(drop=True))
        self.table, self.exclusions = manifest.table, manifest.exclusions
        self.images = Images(self.table["path"].tolist())
        self.set_task(manifest.task)

    def __len__(self) -> int:
        return len(self.table)

    def set_task(self, task: Task) -> None:
        self.task = self.manifest.task = task
        self.targets = task.labels.encode_targets(self.table["label"])

    def select_rows(self, rows: np.ndarray) -> Self:
        return type(self)(replace(self.manifest, table=self.table.iloc[rows]))

    def decode(
        self,
        sizes: Collection[int] = (),
        preprocessing: Preprocessing | None = None,
        skip_unreadable: bool = False,
        features: int = 0,
        *,
        is_test_set: bool = False,
    ) -> Self:
        """Cache the images, reserving space for `features` values each, and return the usable rows.

        Files that hold no image or no frontal chest are excluded. Test rows, which are all rows if
        `is_test_set`, are excluded for a stated view but never for their pixels.
        """
        try:
            self.images.decode(sizes, preprocessing, features)
        except UnreadableImagesError as error:
            failures = error.failures
            read_errors = {
                row: failure
                for row, failure in failures.items()
                if not isinstance(failure, NotAnImageError)
            }
            if len(failures) == len(self) or (read_errors and not skip_unreadable):
                raise UnreadableImagesError(read_errors or failures) from None
            causes = pd.Series({row: failure.cause for row, failure in failures.items()})
            is_unreadable = causes.index.isin(read_errors)
            self._exclude("it is " + causes[~is_unreadable], ExclusionKind.NOT_AN_IMAGE)
            causes = causes[is_unreadable]
            reasons = "it cannot be read (" + causes + ")"
            self._exclude(reasons, ExclusionKind.UNREADABLE, causes=causes)
            return self._drop_rows(pd.Index(list(failures)))._drop_non_frontal(is_test_set)
        return self._drop_non_frontal(is_test_set)

    def is_label(self, name: str) -> bool:
        """Whether the name is the header of the one label column that each source has."""
        headers = self.manifest.label_columns
        return len(find_named_columns(headers, name)) == len(headers) == len(self.manifest.sources)

    def get_column(self, name: str, option: str) -> pd.Series:
        """Return the column `name`. Sex, age and view may also come from DICOM headers."""
        if self.is_label(name):
            return self.table["label"].rename(name)
        if not is_alias(name):
            name = find_column(self.table, name, option)
        cells = get_named_cells(self.table, name, get_dicom_values(self.images.metadata, name))
        if (cells == "").all():
            raise XrayfuseError(f"{option}: neither the table nor a DICOM header gives '{name}'")
        same_name = [header for header in self.table if header.casefold() == name.casefold()]
        return cells.rename(next(iter(same_name), name))

    @cached_property
    def pixel_hashes(self) -> np.ndarray:
        return self.images.metadata["pixels"].astype(str)

    @cached_property
    def identity_hashes(self) -> list[np.ndarray]:
        """Patients by the table or directories, by file name and by DICOM; then DICOM's studies."""
        return hash_identities(self.manifest, self.images)

    @cached_property
    def fingerprints(self) -> ShardedArray:
        thumbnails = self.images.thumbnails
        source_hash = hash_source_files("splits/fingerprints.py")
        store = Store("fingerprints", thumbnails.store.name, source_hash)
        return store.get_or_compute(
            thumbnails.keys, lambda rows: compute_fingerprints(thumbnails[rows]), 2048
        )

    @cached_property
    def duplicates(self) -> np.ndarray:
        """A cluster index for each image, which its exact copies and near-duplicates share."""
        fingerprints = self.fingerprints
        store = Store("duplicates", fingerprints.store.name, hash_source_files("splits/*.py"))

        def find_clusters(_: np.ndarray) -> np.ndarray:
            return find_groups([self.pixel_hashes], find_near_duplicates(fingerprints))[None]

        # The whole set's indices are one row, so one rank searches and a rerun does not.
        return store.get_or_compute([hash_values(fingerprints.keys)], find_clusters, 1)[:][0]

    @cached_property
    def patients(self) -> np.ndarray:
        """A patient index for each image. An image without a patient has a unique one."""
        return assign_patient_indices(self.manifest, self.identity_hashes, lambda: self.duplicates)

    @cached_property
    def groups(self) -> np.ndarray:
        ids = [self.duplicates, self.patients, self.identity_hashes[-1]]
        return find_groups([*ids, self.studies])

    @cached_property
    def studies(self) -> np.ndarray:
        """Each image's study id from the table or its directory, or ""."""
        return find_study_ids(self.manifest)

    def find_labelled_studies(self, rows: np.ndarray) -> np.ndarray | None:
        """Return a study index for each of `rows`, if the labels belong to studies."""
        ids, header_ids = self.studies[rows], self.identity_hashes[-1][rows]
        studies = find_groups([ids, header_ids])
        study_count = len(np.unique(studies))
        # Every DICOM file has a study, which matters only if images share one.
        is_known = study_count > 1 and (study_count < len(rows) or (ids != "").any())
        label_counts = self.table["label"].iloc[rows].groupby(studies).nunique()
        return studies if is_known and (label_counts == 1).all() else None

    @cached_property
    def has_patient(self) -> np.ndarray:
        """For each image, whether anything names its patient."""
        return find_known_patients(self.manifest, self.identity_hashes)

    @cached_property
    def views(self) -> np.ndarray:
        """The `View` of each image, by its pixels."""
        thumbnails, classifier = self.images.thumbnails, ViewClassifier()
        store = Store("views", thumbnails.store.name, hash_source_files("data/view?classifier.*"))
        return store.get_or_compute(
            thumbnails.keys, lambda rows: map_thumbnails(classifier, thumbnails[rows]), 2048
        )[:]

    def _drop_non_frontal(self, is_test_set: bool) -> Self:
        frontal_only = np.array([source.data.frontal_only for source in self.manifest.sources])
        is_checked = frontal_only[self.manifest.source_indices]
        reasons = np.where(is_checked, find_metadata_reasons(self.table, self.images.metadata), "")
        # A test set must not lose its hardest images to the view classifier's errors.
        is_training = (self.table["split"] != "test").to_numpy() & (not is_test_set)
        is_candidate = is_checked & is_training & (reasons == "")
        if is_candidate.any():
            reasons[is_candidate] = find_pixel_reasons(self.views[is_candidate])
        excluded = pd.Series(reasons)[reasons != ""]
        # What remains of a set of lateral views would be the classifier's errors.
        if len(excluded) == len(self) or (
            (reasons[is_candidate] != "").sum() > MAX_EXCLUDED_SHARE * is_candidate.sum()
        ):
            raise XrayfuseError(
                f"{len(excluded):,} of {len(self):,} images are not frontal chest X-rays. The "
                f"first is {self.table['path'][excluded.index[0]]}: {excluded.iloc[0]}. "
                f"{FRONTAL_ONLY_HINT}"
            )
        is_blank = excluded == VIEW_REASONS[View.BLANK]
        self._exclude(excluded[~is_blank], ExclusionKind.NOT_FRONTAL, FRONTAL_ONLY_HINT)
        self._exclude(excluded[is_blank], ExclusionKind.BLANK, FRONTAL_ONLY_HINT)
        return self._drop_rows(excluded.index)

    def _exclude(
        self, reasons: pd.Series, kind: ExclusionKind, advice: str = "", causes: Iterable[str] = ""
    ) -> None:
        paths = self.table["path"][reasons.index]
        self.exclusions.add(paths, reasons, advice, kind=kind, causes=causes)

    def _drop_rows(self, rows: pd.Index) -> Self:
        return self.select_rows(np.setdiff1d(self.table.index, rows)) if len(rows) else self
