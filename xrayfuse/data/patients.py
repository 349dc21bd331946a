"""Identifies each image's patient and study from the table, the file name and the DICOM header."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest

import numpy as np
import pandas as pd

from xrayfuse.data.columns import are_image_ids
from xrayfuse.data.manifest import Manifest
from xrayfuse.data.patient_id_matching import assign_id_namespaces
from xrayfuse.io.column_types import blank_missing
from xrayfuse.io.images import Images
from xrayfuse.io.rendering import hash_patient_id
from xrayfuse.matching import normalize_header, normalize_identifier
from xrayfuse.splits.groups import drop_placeholder_ids, find_groups
from xrayfuse.splits.patient_names import parse_patient_ids

# Wider than any hospital's record number.
MAX_PADDED_WIDTH = 20
STUDY_HEADER = re.compile(r"study(instance)?(u?id|no|number)(dicom)?|accession(no|number)?")
STUDY_DIRECTORY = r"(patient\d+[/\\_]study\d+)[/\\_]"  # As in CheXpert.
# An id with more images, by the median, names a research study and not an examination.
MAX_IMAGES_PER_STUDY = 6


def hash_identities(manifest: Manifest, images: Images) -> list[np.ndarray]:
    """Hash the patient ids of the table, the file names and DICOM, and then DICOM's study UIDs."""
    return [
        _hash_ids(map(normalize_identifier, manifest.table["patient"])),
        _hash_ids(parse_patient_ids(images.paths)),
        drop_placeholder_ids(_decode_hashes(images.metadata["patient"]), "PatientID"),
        drop_placeholder_ids(_decode_hashes(images.metadata["study"]), "StudyInstanceUID"),
    ]


def hash_identity_spellings(manifest: Manifest, images: Images) -> Iterator[np.ndarray]:
    """Yield `hash_identities`, and then the hashes of each other spelling of the patient ids.

    The training indexes of formats 1 to 3 hashed ids as they were written.
    """
    identity_hashes = hash_identities(manifest, images)
    yield from identity_hashes
    header_ids = [
        _read_patient_id(path) if id_hash else ""
        for path, id_hash in zip(images.paths, identity_hashes[2], strict=True)
    ]
    for ids in (manifest.table["patient"].tolist(), header_ids):
        spellings = {patient: _list_spellings(patient) for patient in set(ids)}
        for alternative_ids in zip_longest(*map(spellings.__getitem__, ids), fillvalue=""):
            yield _hash_ids(alternative_ids)


def find_known_patients(manifest: Manifest, identity_hashes: list[np.ndarray]) -> np.ndarray:
    """Return whether each image has a patient id that is not merely its image id."""
    table_hashes, filename_hashes, header_hashes, _ = identity_hashes
    is_known = filename_hashes != ""
    table = manifest.table.reset_index(drop=True)
    for _, rows in table.groupby(manifest.source_indices.to_numpy()):
        for hashes in (table_hashes[rows.index], header_hashes[rows.index]):
            if not are_image_ids(pd.Series(hashes, rows.index), rows, hash_patient_id):
                is_known[rows.index] |= hashes != ""
    return is_known


def assign_patient_indices(
    manifest: Manifest, identity_hashes: list[np.ndarray], get_duplicates: Callable[[], np.ndarray]
) -> np.ndarray:
    """Return a patient index for each image. An image with no patient id gets a unique index."""
    table_hashes, filename_hashes, header_hashes, _ = identity_hashes
    table, source_indices = manifest.table, manifest.source_indices.to_numpy()
    # One table's ids may be the PatientID of files that no table gives a patient.
    table_hashes = np.where(table_hashes == "", header_hashes, table_hashes)

    def qualify_ids(hashes: np.ndarray) -> np.ndarray:
        ids = _recover_ids(hashes, table["patient"])
        namespaces = assign_id_namespaces(
            manifest.sources, table.assign(patient=ids), source_indices, get_duplicates()
        )
        return np.where(ids == "", "", namespaces[source_indices].astype(str) + ":" + ids)

    if len(manifest.sources) > 1:
        is_header_only = np.array_equal(table_hashes, header_hashes)
        table_hashes = qualify_ids(table_hashes)
        header_hashes = table_hashes if is_header_only else qualify_ids(header_hashes)
    return find_groups([table_hashes, filename_hashes, header_hashes])


def find_study_ids(manifest: Manifest) -> np.ndarray:
    """Return each image's study id, qualified by its source and patient, or ""."""
    table = manifest.table
    ids = table["path"].astype(str).str.extract(STUDY_DIRECTORY, expand=False).fillna("")
    for column in filter(lambda name: STUDY_HEADER.fullmatch(normalize_header(name)), table):
        ids = ids.mask(ids == "", blank_missing(table[column]).map(normalize_identifier))
    is_known = ids != ""
    if is_known.any():
        patients = table["patient"].map(normalize_identifier)
        ids = manifest.source_indices.astype(str) + ":" + patients + ":" + ids
        is_known &= ids[is_known].value_counts().median() <= MAX_IMAGES_PER_STUDY
    return ids.where(is_known, "").to_numpy(str)


def _hash_ids(ids: Iterable[str]) -> np.ndarray:
    return np.array(list(map(hash_patient_id, ids)), str)


def _list_spellings(patient: str) -> list[str]:
    spellings = {patient, patient.upper(), patient.title()}
    if (number := normalize_identifier(patient)).isdecimal():
        spellings |= {f"{number}.0", *map(number.zfill, range(MAX_PADDED_WIDTH + 1))}
    return sorted(spellings)


def _read_patient_id(path: str) -> str:
    """Read PatientID from the file, since the cache holds only the hash of the normalised id."""
    from pydicom import dcmread

    from xrayfuse.io.dicom_header import get_text

    return get_text(dcmread(path, force=True, stop_before_pixels=True), "PatientID")


def _decode_hashes(hashes: np.ndarray) -> np.ndarray:
    """Convert bytes to text. If all are empty, a narrow dtype saves 128 bytes per row."""
    return hashes.astype(str if (hashes != b"").any() else "U1")


def _recover_ids(hashes: np.ndarray, table_ids: pd.Series) -> np.ndarray:
    """Replace the hashes of the table's ids, and of an anonymiser's 1, 2, 3, with the ids."""
    if (hashes == "").all():
        return hashes
    ids = {*map(normalize_identifier, table_ids.unique()), *map(str, range(len(hashes) + 1))}
    id_by_hash = {hash_patient_id(patient): patient for patient in ids}
    return np.array([id_by_hash.get(id_hash, id_hash) for id_hash in hashes.tolist()])
