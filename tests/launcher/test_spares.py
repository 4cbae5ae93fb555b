import math

import pytest
from jobs import needs_mpich, run_script

from paradev.launcher.policy import Policy

PRELUDE = """
        import fcntl, os, select, termios, time
        from mpi4py import MPI
        rank = MPI.COMM_WORLD.rank

        def join():
            while fcntl.ioctl(1, termios.FIONREAD, bytes(4)) != bytes(4):
                time.sleep(0.001)
            os.write(int(os.environ["PARADEV_SUPERVISOR_FD"]), b'{"event": "admitted"}\\n')
"""


@pytest.mark.job
def test_a_spare_is_heard_from_the_moment_it_is_admitted(tmp_path):
    source = """
        print(MPI.COMM_WORLD.size, os.environ["PARADEV_SPARES"], os.environ["PARADEV_RESTARTS"])
        if rank:
            print("more than a pipe holds\\n" * 10000, end="half a line")
        if rank == 1:
            join()
        if rank:
            print("at once")
    """
    result = run_script(
        tmp_path, PRELUDE + source, 1, mpi="openmpi", options=["--spares", 2, "--restarts", 4]
    )
    assert (result.code, sorted(result.stdout.splitlines())) == (0, ["[0] 3 2 4", "[1] at once"])
    assert result.stderr == "paradev: spare rank 1 joined the job\n"


@pytest.mark.job
@pytest.mark.slow
def test_a_spare_that_dies_in_reserve_harms_nobody(tmp_path):
    source = """
        if rank == 1:
            MPI.COMM_WORLD.ssend(os.getpid(), 0)
            MPI.COMM_WORLD.recv(source=0)
            os._exit(3)
        from paradev.process.syscalls import pidfd_open
        spare = pidfd_open(MPI.COMM_WORLD.recv(source=1))
        MPI.COMM_WORLD.send(None, 1)
        select.select([spare], [], [])
        time.sleep(0.3)  # Well past the grace period.
        print("finished")
    """
    result = run_script(
        tmp_path, PRELUDE + source, 1, mpi="openmpi", options=["--spares", 1, "--grace", 0]
    )
    assert (result.code, result.lines(0)) == (0, ["finished"])
    assert "rank 1 exited with code 3" in result.stderr


def test_a_spare_counts_only_once_admitted():
    policy = Policy(1, grace=10, announce=lambda message, ranks: None, spares=3)
    policy.set_resilient(3, True)
    policy.ended(1, 5)
    policy.advance(0)
    assert (policy.deadline, policy.exit_code(0)) == (math.inf, 0)
    policy.admitted(2)
    policy.ended(2, 6)
    policy.advance(0)
    assert (policy.deadline, policy.exit_code(0)) == (10, 6)


@pytest.mark.job
@needs_mpich
def test_spares_are_refused_where_no_kill_is_survived(tmp_path):
    result = run_script(tmp_path, "print('ran')", 2, mpi="mpich", options=["--spares", 1])
    assert (result.code, result.stdout) == (2, "")
    assert f"paradev run -n 2 --restarts 3 {tmp_path / 'script.py'}\n" in result.stderr
