"""Which folder a location names, and filesystems that have no transactions."""

import os
from pathlib import Path

import fsspec
import pytest
from checkpoints.support import assert_same, snapshot_at, steps_in
from fsspec.implementations.arrow import ArrowFSWrapper

from paradev import InvalidArgumentError, PermissionDeniedError
from paradev.checkpoints import CheckpointStore
from paradev.checkpoints.folders import folder_at

NAMES = ["net", "net::v1", "net::v2", "s3::net", "local:net", "file:net", "ne[t]"]
NAMES += ["ne*", "ne?", "net?a=1", "net#1", "ne%74", "net~", "~net of nobody", " net", "{net}"]


@pytest.mark.parametrize(
    "spell",
    [str, Path, os.path.abspath, lambda name: f"simplecache::file://{os.path.abspath(name)}"],
)
def test_each_local_name_is_a_folder_of_its_own(spell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(NAMES):
        store = CheckpointStore(spell(name), keep=1)
        assert store.load_latest() is None
        for step in 1, 2:
            store.save(snapshot_at(step, seed))
    assert sorted(os.listdir()) == sorted(NAMES)
    for seed, name in enumerate(NAMES):
        assert steps_in(tmp_path / name) == [2]
        assert_same(CheckpointStore(spell(name)).load_latest(), snapshot_at(2, seed))


def test_a_path_is_anchored_when_it_is_given(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    stores = [CheckpointStore(name) for name in ("~/a", Path("blockcache::b"), "./blockcache::c")]
    monkeypatch.chdir("/")
    for store in stores:
        store.save(snapshot_at(1))
    for name in "home/a", "blockcache::b", "blockcache::c":
        assert steps_in(tmp_path / name) == [1]


def test_a_url_with_colons_in_its_path_is_refused():
    with pytest.raises(InvalidArgumentError, match="'::' for a link in a chain"):
        CheckpointStore("memory://runs/net::v1")


@pytest.fixture
def arrow(tmp_path):
    """A URL of Arrow's local filesystem, which goes through the same wrapper as its HDFS."""
    filesystems = pytest.importorskip("pyarrow.fs")

    class OnDisk(ArrowFSWrapper):
        def __init__(self, **options):
            super().__init__(filesystems.LocalFileSystem(), **options)

    fsspec.register_implementation("arrowdisk", OnDisk, clobber=True)
    return f"arrowdisk://host{tmp_path}"


@pytest.mark.parametrize("cache", ["", "simplecache::"])
def test_an_arrow_store_saves_prunes_and_loads(cache, arrow, tmp_path):
    store = CheckpointStore(f"{cache}{arrow}/runs/[a]#1", keep=2)
    assert store.load_latest() is None
    for step in range(4):
        store.save(snapshot_at(step))
        assert_same(store.load_latest(), snapshot_at(step))
    assert len(os.listdir(tmp_path / "runs/[a]#1")) == 2
    with pytest.raises(InvalidArgumentError, match=r"'\?' for the end of the path"):
        CheckpointStore(f"{cache}{arrow}/net?v1")


def test_a_file_of_an_arrow_store_counts_only_once_it_is_whole(arrow, tmp_path):
    name = "step-0000000001-0000000000000001.safetensors"

    def fail_midway():
        with folder_at(arrow).create(name) as file:
            file.write(b"half")
            file.flush()
            assert len(os.listdir(tmp_path)) == 1
            assert CheckpointStore(arrow).load_latest() is None  # as after a kill
            raise MemoryError

    with pytest.raises(MemoryError):
        fail_midway()
    assert not os.listdir(tmp_path)


def test_an_arrow_store_removes_only_temporaries_that_are_long_dead(arrow, tmp_path):
    dead, live, other = (tmp_path / n for n in (".paradev-1.partial", ".paradev-2.partial", "old"))
    for path in dead, live, other:
        path.touch()
    for path in dead, other:
        os.utime(path, (0, 0))
    CheckpointStore(arrow).save(snapshot_at(1))
    assert [path.exists() for path in (dead, live, other)] == [False, True, True]


def test_a_folder_that_may_not_be_made_is_reported_as_denied(arrow, monkeypatch):
    def deny(*arguments, **options):
        raise PermissionError("not here")

    monkeypatch.setattr(ArrowFSWrapper, "makedirs", deny)
    with pytest.raises(PermissionDeniedError, match="not here"):
        CheckpointStore(f"{arrow}/new").save(snapshot_at(1))
