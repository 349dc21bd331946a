import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from xrayfuse.data.cohort import Cohort
from xrayfuse.data.manifest import read_manifest
from xrayfuse.data.plan import make_inner_folds, plan_splits
from xrayfuse.errors import XrayfuseError
from xrayfuse.splits.groups import drop_placeholder_ids, find_groups
from xrayfuse.splits.stratified import assign_stratified_folds


def read_cohort(source):
    return Cohort(read_manifest(source))


@given(st.integers(0, 999), st.integers(2, 4), st.integers(2, 6), st.integers(1, 5))
def test_folds_are_whole_groups_stratified_and_seeded(
    seed, class_count, fold_count, max_group_size
):
    rng = np.random.default_rng(seed)
    group_labels = np.append(
        np.repeat(np.arange(class_count), fold_count), rng.integers(class_count, size=40)
    )
    groups = rng.permutation(
        np.repeat(
            np.arange(len(group_labels)), rng.integers(1, max_group_size + 1, len(group_labels))
        )
    )
    strata = np.eye(class_count, dtype=bool)[group_labels[groups]]
    fold_indices = assign_stratified_folds(strata, groups, [1] * fold_count, seed)
    assert (pd.Series(fold_indices).groupby(groups).nunique() == 1).all()
    counts = pd.crosstab(group_labels[groups], fold_indices).to_numpy()
    assert counts.shape == (class_count, fold_count)
    assert counts.min() > 0
    assert np.ptp(counts, axis=1).max() <= max_group_size
    assert (fold_indices == assign_stratified_folds(strata, groups, [1] * fold_count, seed)).all()


def test_groups_are_transitive_and_ignore_empty_ids():
    groups = find_groups([np.array(["a", "a", "", "", ""]), np.array(["", "x", "x", "", ""])])
    assert groups.tolist() == [0, 0, 0, 1, 2]


def test_placeholder_patient_id_is_dropped():
    assert set(drop_placeholder_ids(np.array(["anon"] * 30 + ["p1", "p1"]))) == {"", "p1"}


def test_patients_and_duplicates_never_span_splits(tmp_path, write_noise):
    paths = write_noise(tmp_path, {"a": 30, "b": 30})
    pixels_16bit = np.asarray(Image.open(paths[0])).astype(np.uint16) * 257
    Image.fromarray(pixels_16bit).save(tmp_path / "deep.tiff")
    table = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})
    table["patient"] = np.arange(60) // 2 % 28
    table.loc[60] = [tmp_path / "deep.tiff", "a", 99]
    table.to_csv(tmp_path / "labels.csv", index=False)
    cohort = read_cohort(tmp_path / "labels.csv")
    assert cohort.groups[60] == cohort.groups[0] == cohort.groups[1] == cohort.groups[56]
    assert len(set(cohort.groups)) == 28
    for plan in (plan_splits(cohort), plan_splits(cohort, folds=3)):
        for split in plan.all_splits:
            inner_folds = make_inner_folds(cohort, split)
            for parts in ([split.train, split.val, split.test], [*inner_folds, split.test]):
                assert sorted(np.concatenate(parts)) == list(range(61))
                assert sum(len(set(cohort.groups[part])) for part in parts) == 28


def test_default_test_split_is_seeded_and_stratified(phantoms):
    cohort = read_cohort(phantoms)
    test_splits = [plan_splits(cohort, seed=seed).final.test for seed in (0, 1)]
    assert cohort.targets[test_splits[0]].sum(axis=0).tolist() == [4, 4, 4]
    assert set(test_splits[0]) != set(test_splits[1])


def test_given_split_is_kept_without_overlapping_rows(tmp_path, write_noise, capsys):
    train = write_noise(tmp_path / "train", {"a": 8, "b": 8})
    write_noise(tmp_path / "val", {"a": 1, "b": 1}, seed=1)
    write_noise(tmp_path / "test", {"a": 2, "b": 2}, seed=2)
    shutil.copy(train[0], tmp_path / "test/a/leak.png")
    cohort = read_cohort(tmp_path)
    split, paths = plan_splits(cohort).final, cohort.table["path"]
    assert (len(split.development), len(split.test)) == (17, 5)
    assert str(train[0]) not in set(paths[split.development])
    notes = capsys.readouterr().err
    assert paths[plan_splits(cohort).excluded.index].tolist() == [str(train[0])]
    assert "validation images are too few" in notes
    assert set(plan_splits(cohort, folds=3).final.development) == set(split.development)


def test_class_too_small_for_folds_is_reported(tmp_path, write_noise):
    write_noise(tmp_path, {"common": 9, "rare": 3})
    with pytest.raises(XrayfuseError, match="'rare' is too small for 5 folds"):
        plan_splits(read_cohort(tmp_path), folds=5)
