"""Patient ids match by numeric value, across tables, file names and DICOM headers."""

from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image

from xrayfuse.data.cohort import Cohort
from xrayfuse.data.manifest import read_manifest
from xrayfuse.data.options import DataOptions
from xrayfuse.data.patients import hash_identity_spellings
from xrayfuse.data.sources import build_sources
from xrayfuse.errors import XrayfuseError
from xrayfuse.io.rendering import hash_patient_id

NUMBERS = [7_300_000 + 37 * index for index in range(6)]
PADDED = [f"{number:09}" for number in NUMBERS]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_source(name, table_ids=None, dicom_ids=None, stems="abcdef", **columns):
    rng = np.random.default_rng(list(name.encode()))
    Path(name).mkdir()
    paths = [f"{stem}.{'dcm' if dicom_ids else 'png'}" for stem in stems]
    for index, path in enumerate(paths):
        pixels = rng.integers(0, 256, (32, 32), np.uint8)
        if not dicom_ids:
            Image.fromarray(pixels).save(f"{name}/{path}")
            continue
        dataset = pydicom.Dataset()
        dataset.SOPClassUID = pydicom.uid.DigitalXRayImageStorageForPresentation
        dataset.PatientID = dicom_ids[index]
        dataset.set_pixel_data(pixels, "MONOCHROME2", 8)
        dataset.save_as(f"{name}/{path}", enforce_file_format=True)
    columns |= {"patient": table_ids} if table_ids else {}
    table = pd.DataFrame({"path": paths, "label": ["x", "y"] * 3, **columns})
    table.to_csv(f"{name}/t.csv", index=False)
    return f"{name}/t.csv"


def read_cohort(*paths, match_patients=None, **options):
    sources = build_sources(paths, None, DataOptions(**options), match_patients)
    cohort = Cohort(read_manifest(sources))
    cohort.images.decode(())
    return cohort


@pytest.mark.parametrize("match_patients", [True, None])
@pytest.mark.parametrize(
    "ids",
    [
        {"table_ids": NUMBERS},
        {"table_ids": [f"{number}.0" for number in NUMBERS]},
        {"table_ids": [f"{number:,}" for number in NUMBERS]},
        {"dicom_ids": [f"{number:08}" for number in NUMBERS]},
    ],
)
def test_numeric_ids_match_across_sources(ids, match_patients):
    sources = write_source("first", PADDED), write_source("second", **ids)
    cohort = read_cohort(*sources, match_patients=match_patients)
    assert cohort.patients[:6].tolist() == cohort.patients[6:].tolist()
    assert len(set(cohort.patients)) == 6
    assert cohort.has_patient.all()


def test_leading_zeros_are_stripped_only_from_numeric_ids():
    cohort = read_cohort(write_source("first", ["007", "7", "P07", "P7", "NA", "NA"]))
    assert pd.factorize(cohort.patients)[0].tolist() == [0, 0, 1, 2, 3, 4]
    assert cohort.has_patient.tolist() == [True] * 4 + [False] * 2


@pytest.mark.parametrize("cell", ["7.3E+06", "7,30004E+06", "#REF!"])
def test_corrupted_id_is_reported(cell):
    with pytest.raises(XrayfuseError, match=r"\(row 3\).*format the column as text"):
        read_manifest(write_source("first", [1, cell, 3, 4, 5, 6]))


@pytest.mark.parametrize(
    "ids",
    [
        {"table_ids": PADDED, "stems": NUMBERS},
        {"dicom_ids": PADDED, "stems": PADDED},
        {"table_ids": PADDED, "image_id": PADDED},
    ],
)
def test_image_id_is_not_a_known_patient_but_still_matches(ids):
    cohort = read_cohort(write_source("first", **ids), write_source("second", NUMBERS))
    assert cohort.has_patient.tolist() == [False] * 6 + [True] * 6
    assert cohort.patients[:6].tolist() == cohort.patients[6:].tolist()


@pytest.mark.parametrize("origin", ["table_ids", "dicom_ids"])
def test_spellings_cover_the_hashes_of_earlier_formats(origin):
    cohort = read_cohort(write_source("first", **{origin: ["7", "0012", "3", "Ab", "5", "6"]}))
    hashes = np.array(list(hash_identity_spellings(cohort.manifest, cohort.images)))
    stored = list(map(hash_patient_id, ["000007", "12", "3.0", "AB", "50"]))
    assert np.isin(hashes, stored).any(axis=0).tolist() == [True] * 4 + [False] * 2
