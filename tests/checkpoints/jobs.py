"""What the tests run in other processes: python -m checkpoints.jobs NAME ARGUMENT..."""

import os
import sys
from pathlib import Path

import pytest
from checkpoints.support import assert_same, files_in, snapshot_at, steps_in

from paradev.checkpoints import BackgroundWriter, CheckpointStore, file_format
from paradev.status import PermissionDeniedError, ResourceExhaustedError


def pause_inside_save(location, step, size):
    """Stops after the first array's bytes, until a line arrives."""
    byte_chunks = file_format.byte_chunks

    def pausing(array):
        yield from byte_chunks(array)
        print("paused", flush=True)
        sys.stdin.readline()

    file_format.byte_chunks = pausing
    CheckpointStore(location).save(snapshot_at(int(step), size=int(size)))


def save_and_load_repeatedly(location, seed):
    store = CheckpointStore(location, keep=1)
    print("ready", flush=True)
    sys.stdin.readline()
    for step in range(60):
        store.save(snapshot_at(step, int(seed), size=20_000))
        loaded = store.load_latest()
        assert loaded.step >= step
        assert_same(loaded, snapshot_at(loaded.step, loaded.seed, size=20_000))


def submit_and_exit(location):
    BackgroundWriter(CheckpointStore(location)).submit(snapshot_at(7, size=2_000_000))


def fill_the_disk(location):
    folder = Path(location)
    store = CheckpointStore(folder)
    store.save(snapshot_at(1))
    with pytest.raises(ResourceExhaustedError, match=r"step 2 .*No space left"):
        store.save(snapshot_at(2, size=1_000_000))
    # With no room at all, a small file fails in the flush and not in a write.
    with open(folder / "ballast", "wb", buffering=0) as ballast:
        ballast.write(bytes(2**21))
    with pytest.raises(ResourceExhaustedError):
        store.save(snapshot_at(2))
    os.remove(folder / "ballast")
    assert list(folder.iterdir()) == files_in(folder)
    assert_same(store.load_latest(), snapshot_at(1))
    store.save(snapshot_at(2))
    assert steps_in(folder) == [1, 2]


def save_on_a_read_only_disk(location):
    with pytest.raises(PermissionDeniedError, match="Read-only"):
        CheckpointStore(location).save(snapshot_at(1))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
