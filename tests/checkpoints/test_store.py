import errno
import fcntl
import os
import time

import fsspec
import numpy as np
import pytest
from checkpoints.support import (
    assert_same,
    files_in,
    flip_bit,
    rewrite_header,
    snapshot_at,
    steps_in,
)
from safetensors.numpy import save_file

from paradev.checkpoints import CheckpointStore
from paradev.checkpoints.folders import LocalFolder
from paradev.status import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    PermissionDeniedError,
)


def save_steps(folder, *steps, keep=3):
    store = CheckpointStore(folder, keep)
    for step in steps:
        store.save(snapshot_at(step))
    return store


def failing_with(number):
    def fail(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return fail


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 100),
    "header flipped": lambda path: flip_bit(path, 150),
    "data flipped": lambda path: flip_bit(path, -100),
    "text": lambda path: path.write_text("these are somebody's notes"),
    "other safetensors": lambda path: save_file({"w": np.ones(3)}, path),
    "another step": lambda path: path.write_bytes(files_in(path.parent)[0].read_bytes()),
}
NEWER = {
    "version": (b'"version":"1"', b'"version":"2"', "format version 2"),
    "kind": (b'\\"array\\"', b'\\"hologram\\"', "unknown kind 'hologram'"),
}


def test_no_checkpoint_is_none_and_creates_nothing(tmp_path):
    assert CheckpointStore(tmp_path / "absent").load_latest() is None
    assert not list(tmp_path.iterdir())
    (tmp_path / "model.safetensors").write_text("mine")
    assert CheckpointStore(tmp_path).load_latest() is None


def test_the_newest_are_kept_and_the_newest_loads(tmp_path, caplog):
    folder = tmp_path / "runs" / "ä [1]*"
    save_steps(folder, 0, 9, 10, 9_999_999_999, 10**10, keep=2)
    assert sorted(steps_in(folder)) == [9_999_999_999, 10**10]
    assert_same(CheckpointStore(folder).load_latest(), snapshot_at(10**10))
    assert not caplog.records


def test_saving_a_step_again_replaces_it_though_the_clock_went_back(tmp_path, monkeypatch):
    store = save_steps(tmp_path, 1, 2)
    monkeypatch.setattr(time, "time_ns", lambda: 0)
    store.save(snapshot_at(2, seed=5))
    assert steps_in(tmp_path) == [1, 2]
    assert store.load_latest().seed == 5


def test_a_save_never_prunes_itself(tmp_path):
    save_steps(tmp_path, 10, 20, 5, keep=2)
    assert steps_in(tmp_path) == [5, 10, 20]


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_falls_back_with_one_message_and_the_step_saves_again(damage, tmp_path, caplog):
    save_steps(tmp_path, 1, 2, 3)
    newest = files_in(tmp_path)[-1]
    DAMAGE[damage](newest)
    store = CheckpointStore(tmp_path)
    assert_same(store.load_latest(), snapshot_at(2))
    store.save(snapshot_at(3))
    assert_same(CheckpointStore(tmp_path).load_latest(), snapshot_at(3))
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("paradev", "WARNING")
    assert "step 2" in record.message
    assert newest.name in record.message


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_files_do_not_count_towards_keep(damage, tmp_path):
    save_steps(tmp_path, 1, 3, 4)
    for path in files_in(tmp_path)[1:]:
        DAMAGE[damage](path)
    save_steps(tmp_path, 2, keep=2)
    assert steps_in(tmp_path) == [1, 2, 3, 4]


def test_old_damaged_files_are_pruned_and_foreign_ones_are_not(tmp_path):
    save_steps(tmp_path, 1, 2, 3)
    for path, damage in zip(files_in(tmp_path), ["truncated", "text", "emptied"], strict=True):
        DAMAGE[damage](path)
    save_steps(tmp_path, 4, keep=1)
    assert steps_in(tmp_path) == [2, 4]


def test_no_whole_file_is_data_loss(tmp_path):
    store = save_steps(tmp_path, 1, 2)
    for path in files_in(tmp_path):
        DAMAGE["data flipped"](path)
    with pytest.raises(DataLossError) as caught:
        store.load_latest()
    assert all(path.name in str(caught.value) for path in files_in(tmp_path))


@pytest.mark.parametrize("novelty", NEWER)
def test_a_file_from_a_later_release_is_refused_not_skipped(novelty, tmp_path):
    old, new, message = NEWER[novelty]
    store = save_steps(tmp_path, 1, 2)
    rewrite_header(files_in(tmp_path)[-1], old, new)
    with pytest.raises(FailedPreconditionError, match=message):
        store.load_latest()


def test_a_newer_version_is_never_pruned_or_replaced(tmp_path):
    save_steps(tmp_path, 2)
    (newer,) = files_in(tmp_path)
    rewrite_header(newer, *NEWER["version"][:2])
    content = newer.read_bytes()
    save_steps(tmp_path, 2, 3, 4, keep=1)
    assert steps_in(tmp_path) == [2, 4]
    assert newer.read_bytes() == content


def test_other_files_are_never_touched(tmp_path):
    names = ["notes.txt", "step-1.safetensors", ".paradev-mine.partial", "x.tmp"]
    for name in names:
        (tmp_path / name).write_text(name)
    folder = tmp_path / "step-0000000009-0000000000000000.safetensors"
    folder.mkdir()
    assert save_steps(tmp_path, 1, 2, keep=1).load_latest().step == 2
    assert [(tmp_path / name).read_text() for name in names] == names
    assert folder.is_dir()


def test_the_file_is_synced_before_it_is_named_and_its_folders_too(tmp_path, monkeypatch):
    folder = tmp_path / "new"
    synced = []
    fsync = os.fsync

    def record(descriptor):
        synced.append((os.fstat(descriptor), steps_in(folder)))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    save_steps(folder, 1)
    (file,) = files_in(folder)
    assert [(stat.st_ino, steps) for stat, steps in synced] == [
        (tmp_path.stat().st_ino, []),
        (file.stat().st_ino, []),
        (folder.stat().st_ino, [1]),
    ]
    assert synced[1][0].st_size == file.stat().st_size


def test_a_load_looks_again_when_another_job_prunes_its_file(tmp_path, monkeypatch):
    store = save_steps(tmp_path, 1)

    def open_too_late(folder, name, *, cached):
        monkeypatch.undo()
        save_steps(tmp_path, 2, keep=1)
        return folder.open(name, cached=cached)

    monkeypatch.setattr(LocalFolder, "open", open_too_late)
    assert store.load_latest().step == 2


def test_a_save_survives_a_sweep_just_before_it_takes_its_lock(tmp_path, monkeypatch):
    def lock_too_late(file, operation):
        monkeypatch.undo()
        save_steps(tmp_path, 1)
        fcntl.flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", lock_too_late)
    save_steps(tmp_path, 2)
    assert steps_in(tmp_path) == [1, 2]


def test_a_filesystem_without_locks_saves_and_leaves_temporaries_alone(tmp_path, monkeypatch):
    temporary = tmp_path / ".paradev-0123456789abcdef.partial"
    temporary.touch()
    monkeypatch.setattr(fcntl, "flock", failing_with(errno.ENOSYS))
    assert save_steps(tmp_path, 1).load_latest().step == 1
    assert temporary.exists()


def test_a_file_that_cannot_be_read_is_an_error_and_not_damage(tmp_path, monkeypatch):
    store = save_steps(tmp_path, 1, 2)
    monkeypatch.setattr(LocalFolder, "open", failing_with(errno.EACCES))
    with pytest.raises(PermissionDeniedError):
        store.load_latest()


def test_a_failure_to_prune_warns_and_the_save_stands(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(LocalFolder, "remove", failing_with(errno.EACCES))
    assert save_steps(tmp_path, 1, 2, keep=1).load_latest().step == 2
    assert "saved step 2, but cannot prune" in caplog.text


def test_a_file_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    store = CheckpointStore(tmp_path / "file")
    with pytest.raises(FailedPreconditionError, match="cannot load"):
        store.load_latest()
    with pytest.raises(FailedPreconditionError, match="cannot save"):
        store.save(snapshot_at(1))


@pytest.mark.parametrize(
    ("location", "keep"), [("", 3), (7, 3), ("nonesuch://x", 3), ("x", 0), ("x", 1.5), ("x", True)]
)
def test_bad_arguments_are_refused(location, keep):
    with pytest.raises(InvalidArgumentError):
        CheckpointStore(location, keep)


def test_a_negative_step_is_refused(tmp_path):
    with pytest.raises(InvalidArgumentError, match="not -1"):
        save_steps(tmp_path, -1)


@pytest.mark.parametrize("prefix", ["file://", "simplecache::file://", "blockcache::"])
def test_urls_reach_local_folders(prefix, tmp_path):
    assert_same(save_steps(f"{prefix}{tmp_path}", 1, 2, keep=1).load_latest(), snapshot_at(2))
    assert steps_in(tmp_path) == [2]


@pytest.mark.parametrize("cache", ["", "simplecache::"])
def test_any_fsspec_filesystem_serves(cache, tmp_path):
    memory = fsspec.filesystem("memory")
    store = CheckpointStore(f"{cache}memory://{tmp_path}", keep=2)
    assert store.load_latest() is None
    try:
        for step in range(4):
            store.save(snapshot_at(step))
            assert_same(store.load_latest(), snapshot_at(step))
        assert len(memory.ls(str(tmp_path))) == 2
    finally:
        memory.rm(str(tmp_path), recursive=True)
