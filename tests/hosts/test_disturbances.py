"""Signals, suspensions, kills and breakpoints in a job on several hosts."""

import contextlib
import signal
import subprocess
import time

import psutil
import pytest
from hosts.launching import assert_tidy, start, write
from jobs import needs_mpich
from launcher import saving

pytestmark = [pytest.mark.job, pytest.mark.hosts]

WAIT_FOR_GO = """
    import os, time
    print("waiting")
    while not os.path.exists("go"):
        time.sleep(0.01)
    print("finished")
"""


def signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def everyone(network, job):
    top = psutil.Process(job.pid)
    remote = [process for host in network.hosts for process in network.processes(host)]
    return [*remote, *top.children(recursive=True), top]


def running(network, host, module):
    """Those of the host's processes that run this module of the launcher's helpers."""
    code = f"helpers.{module} import"
    return [p for p in network.processes(host) if code in "".join(p.cmdline()[4:5])]


@pytest.mark.slow
@pytest.mark.parametrize("mpi", ["openmpi", pytest.param("mpich", marks=needs_mpich)])
def test_term_to_every_process_of_every_host_saves(network, tmp_path, mpi):
    options = ["--hosts", "host0,host1", "--grace", 120, "--restarts", 1]
    with start(network, tmp_path, *options, saving.__file__, mpi=mpi) as job:
        job.wait_for("waiting", 2)
        signal_all(everyone(network, job), signal.SIGTERM)
        job.wait_for("sent SIGTERM")
        time.sleep(1.5)  # A launcher that had heard would have killed the ranks by now.
        (tmp_path / "go").touch()
        result = job.finish()
    assert result.code == 143, result
    assert [int(path.name.split("-")[1]) for path in (tmp_path / "checkpoints").iterdir()] == [6]
    assert_tidy(network, *network.hosts)


@pytest.mark.slow
def test_a_suspension_is_no_silence_and_a_stopped_host_agent_is_woken(network, tmp_path):
    options = ["--hosts", "host0,host1", "--host-timeout", 6]
    with start(network, tmp_path, *options, write(tmp_path, WAIT_FOR_GO)) as job:
        job.wait_for("waiting", 2)
        signal_all(processes := everyone(network, job), signal.SIGSTOP)
        time.sleep(7)
        _, agent = running(network, "host1", "host_agent")
        signal_all([process for process in processes if process != agent], signal.SIGCONT)
        (tmp_path / "go").touch()
        result = job.finish()
    assert (result.code, result.stdout.count("finished"), result.stderr) == (0, 2, ""), result
    assert_tidy(network, *network.hosts)


@pytest.mark.slow
def test_stopped_daemons_do_not_outlast_the_job(network, tmp_path):
    with start(network, tmp_path, "--hosts", "host0", write(tmp_path, WAIT_FOR_GO)) as job:
        job.wait_for("waiting")
        daemons = [process for process in network.processes("host0") if process.name() == "prted"]
        assert daemons
        signal_all(daemons, signal.SIGSTOP)
        (tmp_path / "go").touch()
        result = job.finish()
    assert result.code == 0, result
    assert_tidy(network, "host0")


@pytest.mark.slow
def test_a_spare_behind_a_cut_link_does_not_hold_a_finished_job(network, tmp_path):
    source = """
        import os, time, paradev
        with paradev.ParallelDevice():
            print("waiting")
            while not os.path.exists("go"):
                time.sleep(0.01)
    """
    options = ["--hosts", "host0,host1", "--spares", 1, "--grace", 0]
    with start(network, tmp_path, *options, write(tmp_path, source)) as job:
        job.wait_for("waiting")
        network.partition(["host0"], ["host1"])
        (tmp_path / "go").touch()
        result = job.finish()
    assert result.code == 0, result
    assert_tidy(network, *network.hosts)


def test_killed_host_agents_leave_nothing_behind(network, tmp_path):
    options = ["--hosts", "host0,host1", "--grace", 0]
    with start(network, tmp_path, *options, write(tmp_path, WAIT_FOR_GO)) as job:
        job.wait_for("waiting", 2)
        both_halves, (_, inner_half) = (
            running(network, h, "host_agent") for h in ("host0", "host1")
        )
        signal_all([*both_halves, inner_half], signal.SIGKILL)
        result = job.finish()
    assert result.code == 1, result
    assert_tidy(network, *network.hosts)


def test_a_breakpoint_on_another_host_gets_the_input_and_hands_it_back(network, tmp_path):
    source = """
        from mpi4py import MPI
        value = 20
        if MPI.COMM_WORLD.rank:
            breakpoint()
        print("value", MPI.COMM_WORLD.bcast(value, 1))
        if not MPI.COMM_WORLD.rank:
            print("read", input())
    """
    words = ["--hosts", "host0,host1", write(tmp_path, source)]
    with start(network, tmp_path, *words, stdin=subprocess.PIPE) as job:
        with job.process.stdin as keyboard:
            job.wait_for("[1] (Pdb) ")
            keyboard.write(b"value += 1\ncontinue\nfor rank 0\n")
        result = job.finish()
    assert (result.code, result.lines(0)) == (0, ["value 21", "read for rank 0"]), result
