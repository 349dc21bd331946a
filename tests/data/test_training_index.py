import os
import stat
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from xrayfuse.data.cohort import Cohort
from xrayfuse.data.manifest import read_manifest
from xrayfuse.data.phantoms import draw_phantom
from xrayfuse.data.training_index import FILE, TrainingIndex
from xrayfuse.errors import XrayfuseError
from xrayfuse.io.cache import hash_values
from xrayfuse.io.rendering import THUMBNAIL_SIZE, hash_patient_id, quantize_to_uint16
from xrayfuse.io.secret_key import read_or_create_key
from xrayfuse.splits.fingerprints import compute_fingerprints


class FakeCohort(SimpleNamespace):
    def __len__(self):
        return len(self.groups)


def make_cohort(images, patients):
    thumbnails = quantize_to_uint16(np.array(images))
    return FakeCohort(
        has_patient=np.array(patients) != "",
        pixel_hashes=np.array([hash_values(thumbnail.tolist()) for thumbnail in thumbnails]),
        identity_hashes=[np.array(list(map(hash_patient_id, patients)))],
        fingerprints=compute_fingerprints(thumbnails),
        groups=np.arange(len(images)),
    )


IMAGES = [draw_phantom("diffuse", THUMBNAIL_SIZE, np.random.default_rng(seed)) for seed in range(7)]
SPLIT = SimpleNamespace(train=[0, 1], val=[2], test=[3], development=[0, 1, 2])
TRAINING_COHORT = make_cohort(IMAGES[:4], ["1", "", "3", "4"])
# The training cohort, a mirrored copy, and new images of a training, a test and no patient.
EVALUATION_COHORT = make_cohort(
    [*IMAGES[:4], IMAGES[1][:, ::-1], *IMAGES[4:]], [*[""] * 5, "3", "4", ""]
)
EXPECTED_ROLES = ["train", "train", "val", "test", "related", "related", "new", "new"]
ROLES_WITHOUT_PATIENTS = [*EXPECTED_ROLES[:5], "new", "new", "new"]


@pytest.fixture(autouse=True)
def key_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XRAYFUSE_KEY", str(tmp_path / "secrets/key"))
    return tmp_path / "secrets/key"


@pytest.fixture
def run(tmp_path, key_file):
    TrainingIndex.from_cohort(TRAINING_COHORT, SPLIT).save(tmp_path)
    return tmp_path


def test_index_detects_images_duplicates_and_patients(run):
    index = TrainingIndex.load(run)
    assert index.can_match_patients
    assert index.assign_roles(EVALUATION_COHORT).tolist() == EXPECTED_ROLES
    assert (
        index.assign_roles(EVALUATION_COHORT, match_patients=False).tolist()
        == ROLES_WITHOUT_PATIENTS
    )


@pytest.mark.parametrize("has_other_key", [False, True])
def test_missing_key_disables_only_patient_matching(run, key_file, has_other_key):
    key_file.unlink()
    if has_other_key:
        read_or_create_key()
    index = TrainingIndex.load(run)
    assert not index.can_match_patients
    assert index.assign_roles(EVALUATION_COHORT).tolist() == ROLES_WITHOUT_PATIENTS
    assert key_file.exists() == has_other_key


def test_enumeration_does_not_recover_patient_ids(run, key_file):
    stored = dict(np.load(run / FILE))
    guesses = [
        hash_values(stored["salt"].item(), hash_patient_id(str(number))) for number in range(10)
    ]
    assert len(stored["patients"]) == 2
    assert not np.isin(np.array(guesses, "S32"), stored["patients"]).any()
    assert all(key_file.read_bytes().decode() not in str(array) for array in stored.values())


def test_index_without_patients_needs_no_key(tmp_path, key_file):
    TrainingIndex.from_cohort(make_cohort(IMAGES[:4], [""] * 4), SPLIT).save(tmp_path)
    assert TrainingIndex.load(tmp_path).can_match_patients
    assert not key_file.exists()


@pytest.mark.parametrize("has_key", [False, True])
def test_earlier_format_matches_unnormalized_ids(tmp_path, phantoms, has_key):
    if has_key:
        read_or_create_key()
    paths = sorted(phantoms.glob("*/*000.png"))
    table = pd.DataFrame({"path": paths, "label": list("aba"), "patient": ["7", "AB", "9"]})
    table.to_csv(tmp_path / "labels.csv", index=False)
    np.savez(
        tmp_path / FILE,
        salt="salt",
        images=np.array(
            [hash_values("salt", image) for image in TRAINING_COHORT.pixel_hashes], "S32"
        ),
        roles=EXPECTED_ROLES[:4],
        patients=np.array(
            [hash_values("salt", hash_patient_id(name)) for name in ("007", "AB")], "S32"
        ),
        fingerprints=TRAINING_COHORT.fingerprints[:3],
        fingerprint_version=1,
    )
    (tmp_path / "metrics.json").write_text('{"data": {"images_without_patient": 1}}')
    index = TrainingIndex.load(tmp_path)
    assert index.can_match_patients and index.has_patients and index.images_without_patient == 1
    cohort = Cohort(read_manifest(tmp_path / "labels.csv"))
    assert index.assign_roles(cohort).tolist() == ["related", "related", "new"]


def test_unknown_fingerprint_version_is_rejected(run):
    np.savez(run / FILE, **dict(np.load(run / FILE)) | {"fingerprint_version": 2})
    with pytest.raises(XrayfuseError, match="has fingerprint_version 2"):
        TrainingIndex.load(run)


def test_inherited_indexes_round_trip(run):
    other_cohort = make_cohort(
        [draw_phantom("clear", THUMBNAIL_SIZE, np.random.default_rng(9))], [""]
    )
    split = SimpleNamespace(train=[0], val=np.arange(0), test=np.arange(0), development=[0])
    for _ in range(2):
        TrainingIndex.from_cohort(other_cohort, split, [TrainingIndex.load(run)]).save(run)
    index = TrainingIndex.load(run)
    assert index.assign_roles(EVALUATION_COHORT).tolist() == EXPECTED_ROLES
    assert (index.has_patients, index.images_without_patient) == (True, 3)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no permission bits")
def test_index_and_key_have_owner_only_permissions(run, key_file):
    (run / FILE).chmod(0o644)
    TrainingIndex.from_cohort(TRAINING_COHORT, SPLIT).save(run)
    assert {stat.S_IMODE(file.stat().st_mode) for file in (run / FILE, key_file)} == {0o600}


def test_concurrent_jobs_share_one_key(key_file):
    with ThreadPoolExecutor(8) as pool:
        keys = set(pool.map(lambda _: read_or_create_key(), range(8)))
    assert keys == {key_file.read_bytes()}


def test_unwritable_key_file_does_not_fail_training(key_file, capsys):
    key_file.parent.write_text("not a directory")
    index = TrainingIndex.from_cohort(TRAINING_COHORT, SPLIT)
    assert "XRAYFUSE_KEY" in capsys.readouterr().err
    assert not index.can_match_patients
    assert index.assign_roles(EVALUATION_COHORT).tolist() == ROLES_WITHOUT_PATIENTS


def test_short_key_is_rejected_and_preserved(run, key_file):
    key_file.write_text("1234")
    with pytest.raises(XrayfuseError, match="too short"):
        TrainingIndex.from_cohort(TRAINING_COHORT, SPLIT)
    assert key_file.read_text() == "1234"


def test_missing_index_loads_as_none(tmp_path):
    assert TrainingIndex.load(tmp_path) is None


@pytest.mark.parametrize("length", [0, 3, 2000])
def test_truncated_index_is_reported(run, length):
    os.truncate(run / FILE, length)
    with pytest.raises(XrayfuseError, match=r"seen\.npz is damaged"):
        TrainingIndex.load(run)


@pytest.mark.parametrize("overrides", [{"fingerprints": np.zeros((3, 5))}, {"roles": ["train"]}])
def test_inconsistent_array_shapes_are_reported(run, overrides):
    np.savez(run / FILE, **dict(np.load(run / FILE)) | overrides)
    with pytest.raises(XrayfuseError, match=r"seen\.npz is damaged"):
        TrainingIndex.load(run)
