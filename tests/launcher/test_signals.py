import signal

import psutil
import pytest
from jobs import start_script

pytestmark = pytest.mark.job


@pytest.mark.slow
def test_ctrl_c_runs_every_finally_block_and_causes_no_restart(tmp_path, mpi):
    source = """
        import time
        from mpi4py import MPI
        try:
            print("ready")
            while True:
                sum(range(1000)) if MPI.COMM_WORLD.rank else time.sleep(0.1)
        finally:
            time.sleep(0.5)  # Longer than mpirun would allow.
            print("cleaned up")
    """
    with start_script(tmp_path, source, 3, mpi=mpi, options=["--restarts", 1]) as job:
        job.wait_for("ready", 3)
        job.press_ctrl_c()
        result = job.finish()
    assert result.code == 130
    assert [result.lines(rank) for rank in range(3)] == [["ready", "cleaned up"]] * 3


def test_a_second_ctrl_c_ends_the_job(tmp_path, mpi):
    source = """
        import signal, time
        from mpi4py import MPI
        signal.signal(signal.SIGINT, lambda *_: print("not yet"))
        print("ready")
        MPI.COMM_WORLD.recv(source=0) if MPI.COMM_WORLD.rank else time.sleep(600)
    """
    with start_script(tmp_path, source, 2, mpi=mpi, options=["--grace", 600]) as job:
        job.wait_for("ready", 2)
        job.press_ctrl_c()
        job.wait_for("[0] not yet")
        job.press_ctrl_c()
        assert job.finish().code == 130


SAVE_ON_TERM = """
    import os, signal, sys, time
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    from mpi4py import MPI
    print("ready", os.getpid())
    signal.sigwait([signal.SIGTERM])
    print("saving")
    time.sleep(float(sys.argv[1]))
    print("saved by", MPI.COMM_WORLD.allreduce(1))
"""


@pytest.mark.slow
def test_term_leaves_time_to_save_even_if_repeated(tmp_path, mpi):
    with start_script(tmp_path, SAVE_ON_TERM, 2, args=[1.2], mpi=mpi) as job:
        job.wait_for("ready", 2)
        job.signal(signal.SIGTERM)
        job.wait_for("saving", 2)
        job.signal(signal.SIGTERM)
        result = job.finish()
    assert (result.code, result.stdout.count("saved by 2")) == (0, 2)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=["TERM", "HUP"])
def test_the_grace_period_bounds_a_save(tmp_path, number):
    with start_script(tmp_path, SAVE_ON_TERM, 2, args=[600], options=["--grace", 2]) as job:
        job.wait_for("ready", 2)
        job.signal(number)
        result = job.finish()
    assert (result.code, result.stdout.count("saving")) == (143, 2)


WITH_CHILDREN = """
    import os, signal, subprocess, time
    from mpi4py import MPI
    subprocess.run("setsid sleep 600 &", shell=True)
    subprocess.Popen(["sleep", "600"])
    MPI.COMM_WORLD.Barrier()
    print("ready", os.getpid())
    time.sleep(600)
"""


def end_by_signal(tmp_path, mpi, victim, number):
    """Leaving the job's block checks that no process or file remains."""
    with start_script(tmp_path, WITH_CHILDREN, 2, mpi=mpi, options=["--grace", 0]) as job:
        rank = psutil.Process(int(job.wait_for("ready", 2)[0].split()[-1]))
        [parent] = psutil.Process(job.pid).children()
        [launcher] = parent.children()
        victims = {
            "rank": rank,
            "rank parent": rank.parent(),
            "launcher": launcher,
            "launcher parent": parent,
            "supervisor": job,
        }
        assert list(job.tmpdir.iterdir())
        job.signal(number, victims[victim].pid)
        return job.finish()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "name", "code"),
    [
        ("rank", "SIGINT", 130),
        ("rank", "SIGTERM", 143),
        ("supervisor", "SIGTERM", 143),
        ("launcher", "SIGINT", None),
        ("launcher", "SIGTERM", None),
        ("rank parent", "SIGKILL", None),
        ("launcher parent", "SIGKILL", None),
    ],
)
def test_nothing_remains_after_a_signal(tmp_path, victim, name, code):
    result = end_by_signal(tmp_path, "openmpi", victim, signal.Signals[name])
    assert result.code == code if code else result.code != 0, result


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["rank", "launcher", "supervisor"])
def test_nothing_remains_after_a_kill(tmp_path, mpi, victim):
    assert end_by_signal(tmp_path, mpi, victim, signal.SIGKILL).code != 0


@pytest.mark.slow
def test_a_killed_ranks_shared_memory_is_still_removed_by_multiprocessing(tmp_path, mpi):
    source = """
        import os
        from multiprocessing import shared_memory
        segment = shared_memory.SharedMemory(create=True, size=10)
        print(os.path.exists("/dev/shm/" + segment.name))
        os.kill(os.getpid(), 9)
    """
    with start_script(tmp_path, source, 1, mpi=mpi) as job:
        assert job.finish().lines(0) == ["True"]
