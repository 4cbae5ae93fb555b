"""Tests against SeaweedFS. Only test_s3.py runs them, with a private network and dummy keys."""

import json
import os
import socket
import subprocess
import time
import uuid
from pathlib import Path

import fsspec
import pytest
from checkpoints.killing import run_until
from checkpoints.sharing import blocks_at, load, save
from checkpoints.support import DEADLINE, assert_same, child, job, next_line, snapshot_at

import paradev
from paradev.checkpoints import BackgroundWriter, CheckpointStore, file_format
from paradev.status import PermissionDeniedError, ResourceExhaustedError

# fsspec's block cache never closes the file that it maps.
pytestmark = pytest.mark.filterwarnings("ignore:unclosed file:ResourceWarning:fsspec.caching")

MULTIPART_SIZE = 7_000_000  # float64s: more than the 50 MiB that s3fs sends in one request
PORT = int(os.environ["FSSPEC_S3_ENDPOINT_URL"].removeprefix("http://127.0.0.1:"))
PORTS = {part: PORT + index for index, part in enumerate(["s3", "master", "volume", "filer"])}
SERVER = [
    *("weed", "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
    *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024"),
    *("-volume.max=16", "-volume.minFreeSpace=0", "-s3.port.iceberg=0"),
    *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-s3.config=keys.json"),
    *(f"-{part}.port={port}" for part, port in PORTS.items()),
]


def identity(key, *actions):
    keys = {"accessKey": key, "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"]}
    return {"name": key, "credentials": [keys], "actions": actions}


IDENTITIES = [
    identity(os.environ["AWS_ACCESS_KEY_ID"], "Admin"),
    identity("team", "Read:bucket/team/*", "Write:bucket/team/*", "List:bucket/team*"),
]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    log.with_name("keys.json").write_text(json.dumps({"identities": IDENTITIES}))
    try:
        with (
            log.open("wb") as output,
            child(*SERVER, cwd=log.parent, stdout=output, stderr=subprocess.STDOUT) as server,
        ):
            deadline = time.monotonic() + DEADLINE
            while not is_listening():
                assert server.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            filesystem = fsspec.filesystem("s3", use_listings_cache=False)
            filesystem.mkdir("bucket")
            yield filesystem
    finally:
        for part, port in PORTS.items():  # no option moves these
            Path(f"/tmp/seaweedfs-{part}-grpc-{port + 10_000}.sock").unlink(missing_ok=True)


def is_listening():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", PORT)) == 0


@pytest.fixture
def url(s3):
    return f"s3://bucket/{uuid.uuid4().hex}/run"


@pytest.mark.parametrize("cache", ["", "blockcache::", "simplecache::", "filecache::"])
def test_save_prune_fall_back_and_save_again(cache, url, s3, caplog):
    reader = CheckpointStore(cache + url, keep=2)
    assert reader.load_latest() is None
    s3.pipe(f"{url}/notes.txt", b"mine")
    writer = BackgroundWriter(CheckpointStore(cache + url, keep=2))
    for step in (1, 2, 3):
        writer.submit(snapshot_at(step), DEADLINE)
    writer.close(DEADLINE)
    notes, _, newest = sorted(s3.ls(url))
    s3.pipe(newest, s3.cat(newest)[:-1])
    assert_same(reader.load_latest(), snapshot_at(2))
    reader.save(snapshot_at(3, seed=8))
    for _ in ("from the server", "from the cache"):
        assert_same(reader.load_latest(), snapshot_at(3, seed=8))
    assert caplog.text.count("falling back to step 2") == 1
    assert (len(s3.ls(url)), s3.cat(notes)) == (3, b"mine")


def test_a_checkpoint_of_several_parts(url):
    snapshot = snapshot_at(1, size=MULTIPART_SIZE)
    CheckpointStore(url).save(snapshot)
    assert_same(CheckpointStore(f"blockcache::{url}").load_latest(), snapshot)


def test_a_failed_save_leaves_no_object_or_upload_and_spares_the_users_writes(url, s3, monkeypatch):
    def fail_midway(array):
        yield array.view("u1")
        with fsspec.filesystem("s3").open(f"{url}/notes.txt", "wb") as file:
            file.write(b"mine")
        raise MemoryError

    store = CheckpointStore(f"blockcache::{url}")
    monkeypatch.setattr(file_format, "byte_chunks", fail_midway)
    with pytest.raises(ResourceExhaustedError):
        store.save(snapshot_at(1))
    assert [path.rpartition("/")[2] for path in s3.ls(url)] == ["notes.txt"]
    keys = [upload["Key"] for upload in s3.list_multipart_uploads("bucket")]
    assert not [key for key in keys if f"s3://bucket/{key}".startswith(url)]


def test_a_writer_killed_between_parts_leaves_the_last_checkpoint(url, s3):
    store = CheckpointStore(url)
    store.save(snapshot_at(9))
    with job("pause_inside_save", url, 10, MULTIPART_SIZE) as writer:
        assert next_line(writer) == "paused"
        writer.kill()
    assert len(s3.ls(url)) == 1
    assert_same(store.load_latest(), snapshot_at(9))


def test_wrong_keys_are_an_error_and_not_an_empty_folder(url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-dummy")
    with pytest.raises(PermissionDeniedError):
        CheckpointStore(url).load_latest()


def test_keys_that_are_limited_to_a_prefix_save_there_and_nowhere_else(s3, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "team")
    with pytest.raises(PermissionError):
        fsspec.filesystem("s3", skip_instance_cache=True).ls("bucket")
    for url in "s3://bucket/team", "s3://bucket/team/runs/a":
        store = CheckpointStore(url, keep=1)
        assert store.load_latest() is None
        for step in 1, 2:
            store.save(snapshot_at(step))
        assert_same(CheckpointStore(url).load_latest(), snapshot_at(2))
        assert len(s3.ls(url)) == 1
    with pytest.raises(PermissionDeniedError):
        CheckpointStore("s3://bucket/other").save(snapshot_at(1))


def test_marks_in_a_key_stand_for_themselves(url):
    """Through the cache that fetches whole files, which could take the name for a pattern."""
    stores = [CheckpointStore(f"simplecache::{url}{name}", 1) for name in ("1", "[1]", "?#%31*")]
    for step in 1, 2:
        for seed, store in enumerate(stores):
            store.save(snapshot_at(step, seed))
    for seed, store in enumerate(stores):
        assert_same(store.load_latest(), snapshot_at(2, seed))


def test_a_missing_bucket_is_made(s3):
    CheckpointStore("s3://fresh/run").save(snapshot_at(1))
    assert len(s3.ls("fresh/run")) == 1


@pytest.mark.parametrize("cache", ["", "blockcache::", "simplecache::"])
def test_blocks_are_reused_and_pruned_and_a_missing_part_falls_back(cache, url, s3):
    url += "[1]*"
    store, blocks = CheckpointStore(cache + url, keep=2), {}
    for step in 1, 2, 3:
        blocks[step] = blocks_at(1) | {0: blocks_at(step)[0]}
        table = save(store, step, blocks[step])
    assert [name.split("-")[1][-1] for name in table.parts] == list("3111")
    assert len(s3.ls(url)) == 2 + 3 + 2  # manifests, the first save's parts, and the others'
    assert_same(load(cache + url), (3, blocks[3]))
    s3.rm_file(f"{url}/{max(table.parts)}")
    assert_same(load(cache + url), (2, blocks[2]))


def test_real_ranks_write_together_and_one_is_killed_meanwhile(url, s3, tmp_path):
    run_until(tmp_path, url, 2, 9, victim=1, point="part", fatal_step=4)
    assert run_until(tmp_path, url, 3, 5) == 2
    step, _ = load(url)
    parts = CheckpointStore(url).load_latest().blocks.parts
    assert (step, len(s3.ls(url))) == (5, len(parts) + 1)


@pytest.mark.parametrize("cache", ["", "simplecache::"])
def test_a_named_save_replaces_the_last_and_outlasts_pruning(cache, url, s3):
    store, name = CheckpointStore(cache + url, keep=1), "../b*st?#%"
    for step in 5, 3:
        save(store.named(name), step, blocks_at(step), ranks=1)
        save(store, step + 10, blocks_at(step + 10), ranks=1)
    assert_same(paradev.load_checkpoint(cache + url, name)["u"].gather(), blocks_at(3))
    assert_same(paradev.load_checkpoint(cache + url)["u"][2], blocks_at(15)[2])
    assert len([path for path in s3.find(url) if "/run/named-" in path]) == 2
