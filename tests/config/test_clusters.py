"""Configs and clusters on real ranks."""

import re
import textwrap
from pathlib import Path

import pytest
from jobs import run_script, start_script

PRELUDE = """
import os, signal, time, warnings
import numpy as np, paradev, pytest
from mpi4py import MPI
from paradev import Code, DeadlineExceededError, InvalidArgumentError, ParallelDevice

pytestmark = pytest.mark.job

world = MPI.COMM_WORLD
rank = world.rank
NAMES = [f"/job:{job}/replica:0/task:{task}/device:CPU:0"
         for job, task in [("ps", 0), ("worker", 0), ("worker", 1)]]

def server(workers=2, **fields):
    jobs = [{"name": "ps", "tasks": {0: ""}},
            {"name": "worker", "tasks": dict.fromkeys(range(workers), "")}]
    return paradev.ServerDef(cluster={"job": jobs}, **fields)
"""


def script(body):
    return PRELUDE + textwrap.dedent(body) + "print('done')\n"


def assert_all_finish(tmp_path, body, **options):
    result = run_script(tmp_path, script(body), 3, **options)
    assert (result.code, result.stdout.count("done")) == (0, 3), result
    return result


def test_jobs_are_sub_devices_and_configs_are_compared(tmp_path):
    body = """
    job, task = [("ps", 0), ("worker", 0), ("worker", 1)][rank]
    with ParallelDevice(config=server(job_name=job, task_index=task)) as device:
        assert (device.name, device.names) == (NAMES[rank], NAMES)
        assert [device.rank_of(name) for name in NAMES] == [0, 1, 2]
        workers, own = device.job("worker"), device.job()
        assert own.all_reduce(10**rank) == [1, 110, 110][rank]
        assert own.rank == task
        if rank == 0:
            assert workers is None
        else:
            assert workers.names == NAMES[1:]
            with pytest.raises(paradev.NotFoundError, match="2 of worker"):
                workers.rank_of(NAMES[0])
        assert device.split(0, key=-rank).names == NAMES[::-1]
        with pytest.raises(paradev.NotFoundError, match="no job 'chief'"):
            device.job("chief" if rank == 1 else "ps")
        with pytest.raises(InvalidArgumentError, match="disagree on the job"):
            device.job(job)

    for config, words in [
        (server(3), "has 4 task.*but the device has 3"),
        (server(2 + (rank == 2)), "disagree on the cluster"),
        (server(job_name="worker", task_index=rank % 2), "of rank 0 says that it is /job:worker"),
        (paradev.create_config(xla=rank == 1), "disagree on the global_jit_level"),
        (bytes.fromhex("820103d00101") if rank else None, "disagree on the streaming"),
        (b"\\x0a\\xff" if rank == 2 else None, "rank 2: Unparseable ConfigProto"),
    ]:
        with pytest.raises(InvalidArgumentError, match=words):
            ParallelDevice(config=config)

    os.environ["PARADEV_CONFIG"] = str(server())
    with ParallelDevice(world.Split(rank % 2)) as device:
        assert device.names == NAMES[rank % 2 :: 2]

    with ParallelDevice(config=f"{server(job_name='ps')} only_on_rank_{rank}: 1") as device:
        assert device.name == NAMES[rank]
    """
    stderr = assert_all_finish(tmp_path, body).stderr
    assert stderr.count("cannot honour") == 1
    assert all(f"only_on_rank_{rank}" in stderr for rank in range(3))
    assert "job_name, task_index" in stderr


@pytest.mark.slow
def test_timeouts_from_a_config_and_run_options_end_waits(tmp_path):
    body = """
    x = np.arange(3.0)

    def time_out(device, wait):
        device.all_reduce(x, timeout=60)  # The next call can take the express path.
        if rank == 0:
            start = time.monotonic()
            with pytest.raises(DeadlineExceededError, match="waited 0.05 s for rank"):
                wait()
            assert time.monotonic() - start >= 0.05
        world.Barrier()
        device.reset_collectives(timeout=60)

    def bounded(call):
        with device.run_options(paradev.RunOptions(timeout_in_ms=50)):
            return call()

    for transport in "auto", "mpi":
        with ParallelDevice(transport=transport) as device:
            time_out(device, lambda: bounded(lambda: device.all_reduce(x)))
            time_out(device, lambda: bounded(lambda: device.recv(1)))
            time_out(device, lambda: bounded(lambda: device.execute("add", x, x)))
            time_out(device, lambda: bounded(lambda: device.start_execute("add", x, x)).join())
    with paradev.join_cluster("operation_timeout_in_ms: 50") as device:
        time_out(device, device.barrier)
    """
    assert_all_finish(tmp_path, body)


@pytest.mark.slow
def test_a_late_rank_joins_in_a_retry_and_health_shows_who_is_gone(tmp_path):
    body = """
    def await_files(*paths):
        while not all(map(os.path.exists, paths)):
            time.sleep(0.01)

    if rank == 2:
        await_files("go")
    device = paradev.join_cluster(server(), timeout=0.1, retries=100)
    assert [state.code for state in device.peer_states()] == [Code.OK] * 3
    assert device.peer_health(NAMES[1]).ok
    for bad in -1, 3, None:
        with pytest.raises(InvalidArgumentError, match="must be a rank"):
            device.peer_health(bad)
    for step in device.steps(paradev.State({}), 1, min_ranks=2):
        with step:
            open(f"in_step_{rank}", "w").close()
            if rank == 1:
                await_files("in_step_0", "in_step_2")
                os.kill(os.getpid(), signal.SIGKILL)
            while device.size == 3 and device.peer_health(1).ok:
                time.sleep(0.01)
            states = device.peer_states()
            print(*[state.code.name for state in states], states[1].message)
    assert device.names == NAMES[::2]
    if rank == 2:
        device.close()
    else:
        while device.peer_health(1).ok:
            time.sleep(0.01)
        assert device.peer_health(1).message.endswith("has left")
    """
    with start_script(tmp_path, script(body), 3) as job:
        job.wait_for("s: missing rank 2\n")
        (tmp_path / "go").touch()
        result = job.finish()
    assert result.stdout.count("done") == 2, result
    assert re.fullmatch(r"OK UNAVAILABLE OK rank 1 \(/job:worker.*\) died", result.lines(0)[0])


@pytest.mark.slow
def test_a_join_that_fails_names_who_is_missing(tmp_path):
    body = """
    def join_without_rank_1(comm):
        start = time.monotonic()
        if rank != 1:
            with pytest.raises(DeadlineExceededError, match="in 3 attempts of 0.3 s") as caught:
                paradev.join_cluster(config, comm, timeout=0.3, retries=2)
            assert 1 in caught.value.ranks and rank not in caught.value.ranks
            assert f"rank 1: {NAMES[1]}" in str(caught.value)
        assert world.allreduce(time.monotonic() - start, MPI.MAX) >= 0.9

    config, linked, unused = server(), world.Dup(), world.Dup()
    ParallelDevice(linked).close()
    join_without_rank_1(linked)
    join_without_rank_1(None)  # Rank 1 has never opened a device on this communicator.
    if rank == 1:  # Or it alone would finalise MPI, and wait there for ranks that cannot.
        with pytest.raises(DeadlineExceededError):
            ParallelDevice(unused, timeout=0.01)
    world.Barrier()
    """
    assert_all_finish(tmp_path, body)


@pytest.mark.slow
def test_the_examples_of_the_manual_run(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    for name, text in re.findall(r"```textproto\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    result = run_script(tmp_path, "\n".join(blocks), 3)
    assert result.code == 0, result
    assert "cannot honour" not in result.stderr
