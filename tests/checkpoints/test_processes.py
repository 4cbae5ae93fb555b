import subprocess
import sys

import pytest
from checkpoints.support import (
    DEADLINE,
    assert_same,
    child,
    files_in,
    job,
    next_line,
    snapshot_at,
    steps_in,
)

from paradev.checkpoints import CheckpointStore


def test_a_writer_killed_inside_a_save_leaves_the_last_checkpoint(tmp_path, caplog):
    store = CheckpointStore(tmp_path)
    store.save(snapshot_at(9))
    with job("pause_inside_save", tmp_path, 10, 100_000) as writer:
        assert next_line(writer) == "paused"
        writer.kill()
        writer.wait(DEADLINE)
    (debris,) = set(tmp_path.iterdir()) - set(files_in(tmp_path))
    assert debris.stat().st_size > 0
    assert_same(store.load_latest(), snapshot_at(9))
    store.save(snapshot_at(10))
    assert_same(store.load_latest(), snapshot_at(10))
    assert not debris.exists()
    assert not caplog.records


def test_a_live_writers_temporary_is_left_alone(tmp_path):
    store = CheckpointStore(tmp_path)
    with job("pause_inside_save", tmp_path, 10, 100_000) as writer:
        assert next_line(writer) == "paused"
        store.save(snapshot_at(9))
        writer.communicate(b"\n", DEADLINE)
    assert writer.returncode == 0
    assert_same(store.load_latest(), snapshot_at(10, size=100_000))


@pytest.mark.slow
def test_two_jobs_on_one_folder_always_find_a_whole_checkpoint(tmp_path, capfd):
    with (
        job("save_and_load_repeatedly", tmp_path, 1) as first,
        job("save_and_load_repeatedly", tmp_path, 2) as second,
    ):
        assert next_line(first) == next_line(second) == "ready"
        first.stdin.close()
        second.stdin.close()
        assert (first.wait(DEADLINE), second.wait(DEADLINE)) == (0, 0)
    assert capfd.readouterr().err == ""
    assert sorted(tmp_path.iterdir()) == files_in(tmp_path)
    assert steps_in(tmp_path) in ([59], [59, 59])  # the last to finish spares its own file


def test_a_script_that_ends_finishes_its_save(tmp_path):
    with job("submit_and_exit", tmp_path) as script:
        assert script.wait(DEADLINE) == 0
    assert CheckpointStore(tmp_path).load_latest().step == 7


@pytest.mark.parametrize(
    ("name", "options"), [("fill_the_disk", "size=1m"), ("save_on_a_read_only_disk", "ro")]
)
def test_a_disk_that_takes_no_more_gives_a_fitting_error(name, options, tmp_path):
    mount = f'mount -t tmpfs -o {options} tmpfs "$0" && exec "$@"'
    mounted = ["unshare", "--mount", "sh", "-c", mount, tmp_path]
    with child(*mounted, "true", stderr=subprocess.DEVNULL) as probe:
        if probe.wait(DEADLINE):
            pytest.skip("mounting a tmpfs in a private namespace is not permitted")
    with job(name, tmp_path, under=mounted) as writer:
        assert writer.wait(DEADLINE) == 0


def test_importing_loads_no_heavy_library():
    script = "import sys, paradev.checkpoints; print(*sys.modules)"
    with child(sys.executable, "-c", script) as process:
        modules = set(process.communicate(timeout=DEADLINE)[0].decode().split())
    assert "paradev.checkpoints" in modules
    assert not modules & {"fsspec", "safetensors", "torch", "mpi4py.MPI"}
