"""Signals to all of a job's processes at once, as systemd and schedulers send them."""

import signal
import sys
import time

import psutil
import pytest
from jobs import OPEN_MPI_LAUNCHER, needs_mpich, run_script, start_program, start_script
from launcher import saving

from paradev.launcher.policy import Policy


def signal_all(job, number):
    for process in reversed(job.processes()):
        process.send_signal(number)


@pytest.mark.job
@pytest.mark.slow
@pytest.mark.parametrize(
    ("mpi", "name"),
    [
        ("openmpi", "SIGTERM"),
        ("openmpi", "SIGUSR1"),
        pytest.param("mpich", "SIGHUP", marks=needs_mpich),
    ],
)
def test_the_running_step_is_committed_and_saved(tmp_path, mpi, name):
    options = ["--grace", 120, "--restarts", 1]
    with start_program(tmp_path, [saving.__file__], 2, mpi=mpi, options=options) as job:
        job.wait_for("waiting", 2)
        signal_all(job, signal.Signals[name])
        job.wait_for("sent SIGTERM")
        time.sleep(1.5)  # A launcher that had heard would have killed the ranks by now.
        (tmp_path / "go").touch()
        result = job.finish()
    assert result.code == 143, result
    assert [int(path.name.split("-")[1]) for path in (tmp_path / "checkpoints").iterdir()] == [6]


@pytest.mark.job
@pytest.mark.slow
def test_loading_mpi_leaves_hup_to_the_script(tmp_path, mpi):
    source = """
        import signal
        signal.signal(signal.SIGHUP, lambda *_: print("handled"))
        from mpi4py import MPI
        signal.raise_signal(signal.SIGHUP)
    """
    with start_script(tmp_path, source, 2, mpi=mpi) as job:
        result = job.finish()
    assert result.lines(0) == result.lines(1) == ["handled"], result


def test_a_member_may_miss_its_handler_before_the_supervisor_has_the_signal():
    policy = Policy(1, 10, lambda message, ranks: None, spares=1)
    policy.unhandled(1, signal.SIGUSR2)
    policy.pass_on(signal.SIGUSR2)
    policy.unhandled(0, signal.SIGUSR1)
    assert not policy.has_passed_on_in_vain
    policy.pass_on(signal.SIGUSR1)
    assert policy.has_passed_on_in_vain


@pytest.mark.job
def test_a_scripts_handler_runs_once_for_each_signal(tmp_path):
    source = """
        import os, signal, time
        for number in signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT:
            signal.signal(number, lambda number, _: print(signal.Signals(number).name))
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        print("blocked", signal.pthread_sigmask(signal.SIG_BLOCK, []))
        time.sleep(600)
    """
    with start_script(tmp_path, source, 1, options=["--grace", 120]) as job:
        job.wait_for("blocked")
        signal_all(job, signal.SIGUSR1)
        job.wait_for("[0] SIGUSR1")
        signal_all(job, signal.SIGINT)
        job.wait_for("sent SIGINT")
        job.signal(signal.SIGUSR2)  # It takes the way that a second copy of the others would.
        job.wait_for("[0] SIGUSR2")
        [rank] = [p for p in job.processes() if "bootstrap.py" in " ".join(p.cmdline())]
        rank.terminate()
        result = job.finish()
    assert (result.code, result.lines(0)) == (0, ["blocked set()", "SIGUSR1", "SIGINT", "SIGUSR2"])


@pytest.mark.job
@pytest.mark.slow
def test_a_suspension_does_not_use_up_the_grace_period(tmp_path):
    source = """
        import os, signal, time
        signal.signal(signal.SIGTERM, lambda *_: print("saving"))
        print("ready")
        while not os.path.exists("go"):
            time.sleep(0.01)
        time.sleep(0.2)
        print("saved")
    """
    with start_script(tmp_path, source, 1, options=["--grace", 4]) as job:
        job.wait_for("ready")
        job.signal(signal.SIGTERM)
        job.wait_for("saving")
        signal_all(job, signal.SIGSTOP)
        time.sleep(5.5)
        signal_all(job, signal.SIGCONT)
        (tmp_path / "go").touch()
        result = job.finish()
    assert (result.code, result.lines(0)[-1]) == (0, "saved"), result
    assert "after the grace period" not in result.stderr


@pytest.mark.job
@pytest.mark.slow
def test_stopped_helpers_hold_up_neither_the_start_nor_the_end(tmp_path, mpi):
    source = """
        import os, time
        print("ready")
        while not os.path.exists("go"):
            time.sleep(0.01)
        from mpi4py import MPI
        raise SystemExit(MPI.COMM_WORLD.allreduce(2))
    """
    with start_script(tmp_path, source, 2, mpi=mpi) as job:
        job.wait_for("ready", 2)
        for process in psutil.Process(job.pid).children(recursive=True):
            if process.children():
                process.suspend()
        (tmp_path / "go").touch()
        result = job.finish()
    assert result.code == 4, result
    assert "without a status" not in result.stderr


@pytest.mark.job
@pytest.mark.slow
def test_a_rank_parent_that_is_stopped_before_it_connects_is_woken(tmp_path):
    # Each rank parent's process stops itself just before it starts Python.
    launcher = tmp_path / "mpirun"
    launcher.write_text(f"""#!{sys.executable}
import os, sys
words = sys.argv[1:]
if "-n" in words:
    start = words.index("-n") + 2
    words[start:start] = ["/bin/sh", "-c", 'kill -STOP $$; exec "$@"', "sh"]
os.execv("{OPEN_MPI_LAUNCHER}", ["{OPEN_MPI_LAUNCHER}", *words])
""")
    launcher.chmod(0o755)
    result = run_script(
        tmp_path, "print('ran')", 1, options=["--launcher", launcher], mpi="openmpi"
    )
    assert (result.code, result.lines(0)) == (0, ["ran"]), result
