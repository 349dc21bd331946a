"""The images and patients that a model was trained on. It is stored beside the model, not in it."""

import hmac
import json
import secrets
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from xrayfuse.console import print_note
from xrayfuse.data.cohort import Cohort
from xrayfuse.data.patients import hash_identity_spellings
from xrayfuse.data.plan import Split
from xrayfuse.errors import XrayfuseError
from xrayfuse.io.cache import hash_values
from xrayfuse.io.large_arrays import take_rows
from xrayfuse.io.secret_key import KEY_BYTES, open_private_file, read_key, read_or_create_key
from xrayfuse.splits.fingerprints import FINGERPRINT_BYTES, FINGERPRINT_VERSION
from xrayfuse.splits.near_duplicates import find_near_duplicates

FILE = "seen.npz"
TRAINING_ROLES = ("train", "val")
RELATED = "related"
NEW = "new"


@dataclass(eq=False)
class TrainingIndex:
    """Salted hashes, and fingerprints that detect near-duplicates.

    Patient ids are easy to guess, so their hashes also take the user's secret key.

    Attributes:
        images, roles: The hash of each image's pixels, and its role in the final fit.
        patients, fingerprints: Of the training and validation images.
        key_check: Verifies that a key is the one that was used. Empty if none was.
        split_names: Each image's `split` in splits.csv. Formats 1 to 3 lack it.
        has_normalized_ids: False in formats 1 to 3, which hashed patient ids as they were written.
        hashes_files: Whether `images` are hashes of files, as in a checkpoint of 0.3.0.
        has_sampled_hashes: False in formats 1 to 3, which hashed all pixels of each image.
        identified_count: The number of training and validation images whose patient is known.
        inherited: The indexes of earlier training, whose weights this model uses.
    """

    salt: str
    images: np.ndarray
    roles: np.ndarray
    patients: np.ndarray
    fingerprints: np.ndarray
    fingerprint_version: int = FINGERPRINT_VERSION
    key_check: str = ""
    split_names: np.ndarray | None = None
    has_normalized_ids: bool = False
    hashes_files: bool = False
    has_sampled_hashes: bool = False
    identified_count: int = 0
    inherited: tuple["TrainingIndex", ...] = ()

    @classmethod
    def from_cohort(
        cls,
        cohort: Cohort,
        split: Split,
        inherited: Iterable["TrainingIndex"] = (),
        split_names: pd.Series | None = None,
    ) -> Self:
        """Index the images of `split`. `split_names` is indexed by the rows of `cohort`."""
        salt = secrets.token_hex(16)
        rows_by_role = {"test": split.test, "val": split.val, "train": split.train}
        rows = np.concatenate(list(rows_by_role.values()))
        patients = _list_patients(cohort, split.development)
        key = _acquire_key() if len(patients) else None
        records = [record for index in inherited for record in index.flatten()]
        unique_records = {(record.salt, len(record.images)): record for record in records}
        return cls(
            salt,
            _hash_values(cohort.pixel_hashes[rows], salt),
            np.repeat(list(rows_by_role), [len(role_rows) for role_rows in rows_by_role.values()]),
            np.sort(_hash_values(patients, salt, key)),
            take_rows(cohort.fingerprints, split.development, spill=True),
            key_check=_compute_key_check(salt, key) if key else "",
            split_names=None if split_names is None else split_names.loc[rows].to_numpy(str),
            has_normalized_ids=True,
            has_sampled_hashes=True,
            identified_count=int(cohort.has_patient[split.development].sum()),
            inherited=tuple(unique_records.values()),
        )

    @classmethod
    def from_file_keys(cls, file_keys: Collection[str]) -> Self:
        """Index training images of which only the hashes of their files are known."""
        salt, no_patients = secrets.token_hex(16), np.empty(0, "S32")
        images, roles = _hash_values(np.array(file_keys), salt), np.full(len(file_keys), "train")
        no_fingerprints = np.empty((0, FINGERPRINT_BYTES), np.uint8)
        return cls(salt, images, roles, no_patients, no_fingerprints, hashes_files=True)

    @classmethod
    def load(cls, run_directory: Path) -> Self | None:
        """Return None if the run has no index."""
        file = run_directory / FILE
        try:
            with file.open("rb") as stream:
                arrays = dict(np.load(stream))
            index = cls.from_arrays(arrays, file)
            if "identified_count" not in arrays and len(index.patients):  # Formats 1 to 3.
                training_count = int(np.isin(index.roles, TRAINING_ROLES).sum())
                unidentified_count = _read_unidentified_count(run_directory)
                index.identified_count = max(training_count - unidentified_count, 0)
        except FileNotFoundError:
            return None
        except PermissionError:
            raise XrayfuseError(
                f"only its owner may read {file}. Ask for access, or use a copy of the model "
                "directory, whose training images then cannot be recognised"
            ) from None
        except (OSError, ValueError, TypeError, EOFError, BadZipFile, RuntimeError) as error:
            message = f"{file} is damaged, so the training images cannot be recognised"
            raise XrayfuseError(message) from error
        return index

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], source: Path | str) -> Self:
        """Invert `to_arrays`. Error messages name `source`."""
        fields_by_prefix: dict[str, dict[str, Any]] = {"": {}}
        for name, array in arrays.items():
            prefix, _, field_name = name.rpartition("/")
            value = array if array.ndim else array.item()
            fields_by_prefix.setdefault(prefix, {})[field_name] = value
        index, *inherited = records = [cls(**fields) for fields in fields_by_prefix.values()]
        for record in records:
            if record.fingerprint_version != FINGERPRINT_VERSION:
                raise XrayfuseError(
                    f"{source} has fingerprint_version {record.fingerprint_version}, but this "
                    f"xrayfuse reads version {FINGERPRINT_VERSION}, so it would miss "
                    "near-duplicates of the training images. Upgrade xrayfuse"
                )
            has_all_roles = np.shape(record.images) == np.shape(record.roles)
            if not has_all_roles or np.shape(record.fingerprints)[1:] != (FINGERPRINT_BYTES,):
                raise ValueError("the arrays have inconsistent shapes")
        return replace(index, inherited=tuple(inherited))

    def to_arrays(self) -> dict[str, Any]:
        """Return the fields by name. Those of inherited index N have the prefix `N/`."""
        return {
            f"{position}/{name}" if position else name: np.asarray(value)
            for position, record in enumerate(self.flatten())
            for name, value in vars(record).items()
            if name != "inherited" and value is not None
        }

    def save(self, run_directory: Path) -> None:
        with open_private_file(run_directory / FILE) as stream:
            np.savez(stream, **self.to_arrays())

    def flatten(self) -> list["TrainingIndex"]:
        """Return this index without its inherited ones, followed by those."""
        return [replace(self, inherited=()), *self.inherited]

    def add_calibration_rows(self, cohort: Cohort, rows: np.ndarray) -> "TrainingIndex":
        """Add the images that the model was calibrated on, and their patients."""
        no_rows = rows[:0]
        calibration = self.from_cohort(cohort, Split(train=no_rows, val=rows, test=no_rows))
        return replace(self, inherited=(*self.inherited, calibration))

    @property
    def has_patients(self) -> bool:
        """Whether the patient of any training image is known."""
        return any(record.identified_count for record in self.flatten())

    @property
    def images_without_patient(self) -> int:
        """The number of training and validation images whose patient is unknown."""
        return sum(
            int(np.isin(record.roles, TRAINING_ROLES).sum()) - record.identified_count
            for record in self.flatten()
        )

    @property
    def can_match_patients(self) -> bool:
        """Whether the key of every patient hash is available."""
        return all(not record.key_check or record._find_key() for record in self.flatten())

    def assign_roles(self, cohort: Cohort, match_patients: bool = True) -> np.ndarray:
        """Return `train`, `val`, `test` or `new` for each image, or else `related`.

        An image is related if it is a near-duplicate of a training image, or shares its patient.
        """
        roles = np.full(len(cohort), NEW, object)
        is_related = np.zeros(len(cohort), bool)
        for record in self.flatten():
            record_roles = record.look_up(cohort, record.roles)
            is_related |= record._find_related(cohort, record_roles == NEW, match_patients)
            is_updated = (record_roles != NEW) & ~np.isin(roles, TRAINING_ROLES)
            roles[is_updated] = record_roles[is_updated]
        is_training = np.isin(roles, TRAINING_ROLES)
        related_groups = cohort.groups[is_training | is_related]
        roles[np.isin(cohort.groups, related_groups) & ~is_training] = RELATED
        return roles

    def look_up(self, cohort: Cohort, values: np.ndarray) -> np.ndarray:
        """Map each image of `cohort` to its entry in `values`, which parallels `images`."""
        value_by_hash = dict(zip(self.images.tolist(), values.tolist(), strict=True))
        if self.hashes_files:
            keys = cohort.images.file_digests
        else:
            keys = (
                cohort.pixel_hashes if self.has_sampled_hashes else cohort.images.full_pixel_hashes
            )
        hashes = _hash_values(keys, self.salt).tolist()
        return np.array([value_by_hash.get(image_hash, NEW) for image_hash in hashes], object)

    def _find_related(self, cohort: Cohort, is_new: np.ndarray, match_patients: bool) -> np.ndarray:
        is_related, new_rows = np.zeros(len(cohort), bool), np.flatnonzero(is_new)
        if len(self.fingerprints):
            pairs = find_near_duplicates(
                take_rows(cohort.fingerprints, new_rows), self.fingerprints
            )
            matched_indices = pairs[:, 0]
            is_related[new_rows[matched_indices]] = True
        if match_patients and self.can_match_patients and len(self.patients):
            key = self._find_key()
            for patients in (
                cohort.identity_hashes
                if self.has_normalized_ids
                else hash_identity_spellings(cohort.manifest, cohort.images)
            ):
                distinct_patients = np.unique(patients[patients != ""])
                is_known = np.isin(_hash_values(distinct_patients, self.salt, key), self.patients)
                is_related |= np.isin(patients, distinct_patients[is_known])
        return is_related

    def _find_key(self) -> bytes | None:
        """Return the user's key, if it is the one that the patients were hashed with."""
        key = read_key()
        return key if key and _compute_key_check(self.salt, key) == self.key_check else None


def _list_patients(cohort: Cohort, rows: np.ndarray) -> np.ndarray:
    patients = np.unique([hashes[rows] for hashes in cohort.identity_hashes])
    return patients[patients != ""]


def _read_unidentified_count(run_directory: Path) -> int:
    file = run_directory / "metrics.json"
    metrics = json.loads(file.read_bytes()) if file.is_file() else {}
    return metrics.get("data", {}).get("images_without_patient", 0)


def _acquire_key() -> bytes:
    try:
        return read_or_create_key()
    except OSError as error:  # Such as a container's read-only home, which must not stop a run.
        print_note(
            f"No secret key can be stored ({error}), so `evaluate` will recognise this run's "
            "images but not its patients. Set XRAYFUSE_KEY to a file that can be written."
        )
        return secrets.token_bytes(KEY_BYTES)


def _compute_key_check(salt: str, key: bytes) -> str:
    return hmac.digest(key, salt.encode(), "sha256").hex()


def _hash_values(values: np.ndarray, salt: str, key: bytes | None = None) -> np.ndarray:
    hashes = [hash_values(salt, value) for value in values.tolist()]
    if key:
        hashes = [hmac.digest(key, digest.encode(), "sha256").hex() for digest in hashes]
    return np.array(hashes, "S32")
