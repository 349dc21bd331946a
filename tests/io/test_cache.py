import os
import pickle
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from xxhash import xxh3_128_hexdigest

from xrayfuse.errors import XrayfuseError
from xrayfuse.io import cache, cache_space, decoding, file_keys, shards
from xrayfuse.io.cache import Store
from xrayfuse.io.images import Images, UnreadableImagesError

pytestmark = pytest.mark.usefixtures("empty_cache")


def fill_store(name, count=10):
    store = Store("test", name)
    with store.open_writer() as add:
        for index in range(count):
            add([str(index)], np.full((1, 250), index, np.float32))
    return store


def test_rows_are_read_in_any_order_across_shards(monkeypatch):
    monkeypatch.setattr(cache, "SHARD_BYTES", 3000)
    store = fill_store("a")
    assert len(list(store.directory.glob("*.rows"))) == 4
    assert store.get_rows(["9", "0", "4", "9"])[[3, 2, 1]][:, 0].tolist() == [9, 4, 0]
    assert store.find_missing_indices(["1", "x", "y", "x"]).tolist() == [1, 2]


def test_shard_without_index_is_ignored():
    store = fill_store("a")
    next(store.directory.glob("*.arrow")).unlink()
    assert store.find_missing_indices(["0"]).tolist() == [0]


def test_files_are_decoded_once_and_again_only_when_changed(tmp_path, write_noise, monkeypatch):
    paths = write_noise(tmp_path, {"a": 3})
    decoded, read_scan = [], decoding.read_scan
    monkeypatch.setattr(decoding, "read_scan", lambda path: decoded.append(path) or read_scan(path))
    first = Images(paths).load_resized([16, 24])
    assert sorted(decoded) == paths
    moved = [shutil.move(paths[0], tmp_path / "moved.png"), *paths[1:]]
    np.testing.assert_array_equal(Images(moved).load_resized([16])[16][:], first[16][:])
    assert len(decoded) == 3
    write_noise(tmp_path, {"b": 1}, seed=5)[0].replace(paths[1])
    changed = Images(moved).load_resized([16])[16][:]
    assert decoded[3:] == [paths[1]]
    assert (changed != first[16][:]).any(axis=(1, 2)).tolist() == [False, True, False]


def test_unreadable_files_are_grouped_by_cause(tmp_path, write_noise):
    paths = write_noise(tmp_path, {"a": 5})
    paths[0].write_bytes(b"")
    paths[1].write_bytes(b"")
    paths[2].write_bytes(paths[2].read_bytes()[:99])
    with pytest.raises(
        UnreadableImagesError, match=r"3 files.*scan1.png \(empty file\).*truncated"
    ):
        Images(list(map(str, paths))).load_resized([16])


def test_cache_is_readable_only_by_owner(empty_cache):
    assert fill_store("a").directory.stat().st_mode & 0o77 == empty_cache.stat().st_mode & 0o77 == 0


def test_eviction_keeps_recent_locked_and_unrelated_directories(empty_cache):
    used = fill_store("used")
    old, recent = (fill_store(name).directory for name in ("old", "recent"))
    (empty_cache / "holiday-photos").mkdir()
    cache_space.evict_stores(limit=25_000)
    assert [directory.exists() for directory in (used.directory, old, recent)] == [
        True,
        False,
        True,
    ]
    cache_space.evict_stores(0)
    assert {directory.name for directory in empty_cache.iterdir()} == {used.name, "holiday-photos"}


def test_cache_command_shows_and_clears(cli, empty_cache):
    fill_store("a")
    assert str(empty_cache) in cli("cache").out
    cli("cache", "--clear")
    assert not list(empty_cache.iterdir())


def make_overwriter(change):
    return lambda file: file.write_bytes(change(file.read_bytes()))


CORRUPTIONS = {
    "missing": lambda file: file.unlink(),
    "emptied": make_overwriter(lambda old: b""),
    "truncated": make_overwriter(lambda old: old[:-9]),
    "zeroed": make_overwriter(lambda old: bytes(len(old))),
    "garbled": make_overwriter(lambda old: b"\xff\xfe" + old[::-1]),
    "other JSON": make_overwriter(lambda old: b"[1]"),
    "one bit": make_overwriter(lambda old: old[:-5] + bytes([old[-5] ^ 1]) + old[-4:]),
}


@pytest.mark.parametrize("suffix", ["rows", "arrow"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_cache_is_recomputed(corruption, suffix, tmp_path, write_noise, empty_cache):
    paths = write_noise(tmp_path, {"a": 3})

    def read_rows():
        images = Images(paths)
        return images.load_resized([16])[16][:], images.thumbnails[:], images.metadata.tobytes()

    before = read_rows()
    for file in list(empty_cache.glob(f"*/*.{suffix}")):
        CORRUPTIONS[corruption](file)
    for recomputed, original in zip(read_rows(), before, strict=True):
        np.testing.assert_array_equal(recomputed, original)


def test_only_corrupt_shard_is_deleted(monkeypatch):
    monkeypatch.setattr(cache, "SHARD_BYTES", 5000)
    store, keys = fill_store("a"), list("0123456789")
    index = store.get_rows(["7"]).shards[0].file.with_suffix(".arrow")
    index.write_bytes(index.read_bytes().replace(b"56789", b"98765"))
    assert store.find_missing_indices(keys).tolist() == [5, 6, 7, 8, 9]
    assert len(list(store.directory.glob("*.rows"))) == 1


def test_corruption_during_job_raises():
    store = fill_store("a")
    rows = store.get_rows(["0"])
    CORRUPTIONS["truncated"](rows.shards[0].file)
    for read_rows in (lambda: rows[:], lambda: store.get_rows(["0"])):
        with pytest.raises(XrayfuseError, match="Run the command again"):
            read_rows()


def test_malformed_lock_file_does_not_block_eviction():
    directory = fill_store("a").directory
    (directory / "garbled.claim").touch()
    cache_space.evict_stores(0)
    assert not directory.exists()


def test_corruption_with_unchanged_timestamps_is_detected_on_read(monkeypatch):
    monkeypatch.setattr(shards, "get_file_version", lambda file: (file.stat().st_size,))
    store = fill_store("a")
    CORRUPTIONS["one bit"](next(store.directory.glob("*.rows")))
    with pytest.raises(XrayfuseError, match="Run the command again"):
        store.get_rows(["0"])[:]
    assert store.find_missing_indices(["0"]).tolist() == [0]


def test_interrupted_writer_leaves_no_rows():
    store = Store("test", "a")
    with pytest.raises(KeyboardInterrupt), store.open_writer() as add:
        add(["0"], np.ones((1, 3)))
        raise KeyboardInterrupt
    assert [file.suffix for file in store.directory.iterdir()] == [".claim"]


def test_index_is_parsed_once_and_shard_is_mapped_once(monkeypatch):
    store, calls = fill_store("a"), []
    for owner, name in ((shards.pa.ipc, "open_stream"), (np, "memmap")):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner,
            name,
            lambda *a, name=name, original=original, **k: calls.append(name) or original(*a, **k),
        )
    rows = store.get_rows(["1", "2"])
    for _ in range(3):
        assert not len(Store("test", "a").find_missing_indices(["1"]))
        assert rows[[1]][0, 0] == 2
    assert calls == ["open_stream", "memmap"]


def test_pickled_array_excludes_row_values():
    rows = fill_store("a", 100).get_rows(["99"])
    rows.open()
    pickled = pickle.dumps(rows)
    assert len(pickled) < 10_000
    assert pickle.loads(pickled)[:][0, 0] == 99


@pytest.fixture
def hashed_paths(monkeypatch):
    """Record the files that are hashed, with no minimum age for caching a hash."""
    paths, hash_content = [], file_keys.hash_content
    monkeypatch.setattr(file_keys, "MIN_AGE_NS", 0)
    monkeypatch.setattr(
        file_keys, "hash_content", lambda path: paths.append(path) or hash_content(path)
    )
    return paths


def test_file_is_rehashed_only_after_change_even_with_restored_mtime(tmp_path, hashed_paths):
    files = [tmp_path / "a", tmp_path / "b"]
    for file in files:
        file.write_text(file.name)
    before = file_keys.get_file_keys(files)
    assert file_keys.get_file_keys(files) == before
    assert hashed_paths == files
    stat_result = files[1].stat()
    time.sleep(0.02)
    files[1].write_text("c")
    os.utime(files[1], ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))
    assert file_keys.get_file_keys(files) == [before[0], xxh3_128_hexdigest(b"c")]
    assert hashed_paths == [*files, files[1]]


def test_recently_modified_file_is_always_hashed(tmp_path, hashed_paths, monkeypatch):
    monkeypatch.setattr(file_keys, "MIN_AGE_NS", 10**12)
    (file := tmp_path / "a").touch()
    assert file_keys.get_file_keys([file]) == file_keys.get_file_keys([file])
    assert hashed_paths == [file, file]


RANK_SCRIPT = """
import sys
from xrayfuse.io import decoding, file_keys
from xrayfuse.io.images import Images

file_keys.MIN_AGE_NS, digest, read = 0, file_keys.hash_content, decoding.read_scan
file_keys.hash_content = lambda path: sys.stdout.write(f"hashed {path}\\n") and digest(path)
decoding.read_scan = lambda path: sys.stdout.write(f"decoded {path}\\n") and read(path)
assert len(Images(sys.argv[1:]).load_resized([16])[16][:]) == len(sys.argv[1:])
"""


def test_concurrent_ranks_hash_and_decode_each_file_once(tmp_path, write_noise):
    paths = write_noise(tmp_path, {"a": 30})
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK_SCRIPT, *paths],
            env=os.environ | {"RANK": str(rank), "WORLD_SIZE": "3"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(3)
    ]
    output_lines = [line for rank in ranks for line in rank.communicate()[0].splitlines()]
    assert [rank.returncode for rank in ranks] == [0, 0, 0]
    assert sorted(output_lines) == sorted(
        f"{job} {path}" for job in ("hashed", "decoded") for path in paths
    )


def test_only_explicit_limit_evicts_stores_of_current_job(cli, phantoms, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_space, "DEFAULT_LIMIT_GB", 1e-9)
    old = fill_store("old").directory
    time.sleep(0.02)
    command = ["extract", phantoms, "--features", "lbp", "--out", tmp_path / "a.npz", "--overwrite"]
    cli(*command)
    assert not old.exists()
    assert list(old.parent.glob("features-*/*.rows"))
    monkeypatch.setenv("XRAYFUSE_CACHE_GB", "1e-9")
    cli(*command)
    assert not list(old.parent.glob("features-*/*.rows"))
