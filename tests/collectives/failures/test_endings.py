"""However one rank's script ends, its peers hear why and the job ends with a fitting code."""

import pytest
from jobs import MPI, needs_mpich, run_script, start_script

pytestmark = pytest.mark.job

ONE_RANK_ENDS = """
    import contextlib, sys
    {imports}
    import numpy as np
    import paradev

    device = paradev.ParallelDevice(timeout=600)
    sys.excepthook = lambda *exception: sys.__excepthook__(*exception)  # as rich and others do
    with {block}:
        if device.rank == 1:
            {ending}
        try:
            device.all_reduce(np.ones(3))
        except paradev.StatusError as error:
            line = {ending!r} in error.statuses[1].traceback
            sys.stdout.write(f"caught {{error.code.name}} {{error.ranks}} {{line}}\\n")
            raise
"""
MPI4PY = "from mpi4py import MPI"
NO_BLOCK = "contextlib.nullcontext()"
RAISE, EXIT = "raise KeyError(7)", "sys.exit(3)"


def grace(launcher, seconds):
    if launcher == "paradev":
        return {"options": ["--grace", seconds]}
    return {"env": {"PARADEV_GRACE": seconds}}


def cut_short(launcher):
    """For a job whose ranks get killed. What a plain launcher then leaves is its own affair."""
    return {**grace(launcher, 0.5), "tidy": launcher == "paradev"}


@pytest.mark.parametrize(
    ("launcher", "imports", "block", "ending", "code"),
    [
        ("mpirun", "", "device", RAISE, "ABORTED"),
        ("mpirun", "", NO_BLOCK, RAISE, "ABORTED"),
        ("mpirun", MPI4PY, NO_BLOCK, RAISE, "ABORTED"),
        ("mpirun", MPI4PY, "device", EXIT, "ABORTED"),
        ("mpirun", "", NO_BLOCK, EXIT, "UNAVAILABLE"),  # Python shows this exception to nobody.
        ("paradev", MPI4PY, NO_BLOCK, RAISE, "ABORTED"),
        ("paradev", "", NO_BLOCK, EXIT, "ABORTED"),
    ],
)
@pytest.mark.slow
def test_peers_catch_an_ending_with_its_traceback(tmp_path, launcher, imports, block, ending, code):
    source = ONE_RANK_ENDS.format(imports=imports, block=block, ending=ending)
    result = run_script(
        tmp_path, source, 3, launcher, **grace(launcher, 600), tidy=launcher == "paradev"
    )
    assert result.stdout.count(f"caught {code} (1,) True") == 2, result
    assert result.code != 0


@pytest.mark.parametrize(
    ("launcher", "imports"), [("mpirun", ""), ("mpirun", MPI4PY), ("paradev", "")]
)
@pytest.mark.slow
def test_an_exception_ends_the_job_while_peers_are_in_their_own_mpi_calls(
    tmp_path, launcher, imports
):
    source = f"""
        {imports}
        import paradev

        device = paradev.ParallelDevice()
        from mpi4py import MPI

        if device.rank == 1:
            raise KeyError("no such sample")
        MPI.COMM_WORLD.recv(source=device.rank)
    """
    result = run_script(tmp_path, source, 2, launcher, **cut_short(launcher))
    assert "no such sample" in result.stderr
    assert result.code != 0


RANK_1_RAISES_EARLY = """
    import os, sys, time
    {imports}
    import paradev

    if "1" in (os.environ.get("OMPI_COMM_WORLD_RANK"), os.environ.get("PMI_RANK")):
        raise KeyError("no such file")
    {others}
"""


@pytest.mark.parametrize(
    ("launcher", "imports"), [("mpirun", MPI4PY), ("paradev", ""), ("paradev", MPI4PY)]
)
@pytest.mark.slow
def test_an_exception_before_the_device_is_open_ends_the_job(tmp_path, launcher, imports):
    source = RANK_1_RAISES_EARLY.format(imports=imports, others="paradev.ParallelDevice()")
    result = run_script(tmp_path, source, 2, launcher, **cut_short(launcher))
    assert "no such file" in result.stderr
    assert result.code != 0


@pytest.mark.parametrize("mpi", ["openmpi", pytest.param("mpich", marks=needs_mpich)])
@pytest.mark.slow
def test_a_rank_that_raises_before_mpi_starts_lets_its_peers_connect_first(tmp_path, mpi):
    """MPICH would wait for ever, and Open MPI may hang if it kills a rank that is connecting."""
    imports = "import atexit; atexit.register(lambda: print('mpi4py.MPI' in sys.modules))"
    source = RANK_1_RAISES_EARLY.format(imports=imports, others="paradev.ParallelDevice()")
    result = run_script(tmp_path, source, 2, "mpirun", {"PARADEV_GRACE": 600}, mpi=mpi, tidy=False)
    assert "no such file" in result.stderr
    assert (result.code != 0, "True" in result.stdout) == (True, True), result


@pytest.mark.skipif(MPI != "openmpi", reason="MPICH ignores a rank that exits this early")
@pytest.mark.slow
def test_it_waits_only_for_the_grace_period_for_peers_that_start_no_mpi(tmp_path):
    """Here a stand-in waits, as a real start-up that is cut short could upset the launcher."""
    imports = "import paradev.transport.mpi as mpi; mpi.start = lambda: time.sleep(600)"
    source = RANK_1_RAISES_EARLY.format(imports=imports, others="time.sleep(600)")
    result = run_script(tmp_path, source, 2, "mpirun", **cut_short("mpirun"))
    assert (result.code, "no such file" in result.stderr) == (1, True), result


@pytest.mark.slow
def test_a_ranks_subprocess_that_raises_does_not_take_its_place(tmp_path):
    source = """
        import sys
        from subprocess import PIPE, run
        import paradev

        child = "import atexit, sys; atexit.register(lambda: print('mpi4py' in sys.modules)); "
        ended = run([sys.executable, "-c", child + "import paradev; 1 / 0"], stdout=PIPE)
        assert (ended.returncode, ended.stdout) == (1, b"False\\n")
        assert paradev.ParallelDevice().all_reduce(1) == 2
    """
    result = run_script(tmp_path, source, 2, "mpirun")
    assert result.code == 0, result


@pytest.mark.slow
def test_the_first_opening_has_a_deadline(tmp_path):
    source = """
        import time
        from mpi4py import MPI
        import paradev

        if MPI.COMM_WORLD.rank == 1:
            time.sleep(600)
        paradev.ParallelDevice(timeout=0.2)
    """
    result = run_script(tmp_path, source, 2, "mpirun", **cut_short("mpirun"))
    assert "did not open the device within 0.2 s" in result.stderr
    assert result.code != 0


@needs_mpich
@pytest.mark.slow
def test_no_rank_finalises_when_a_peer_has_given_up_a_first_opening(tmp_path):
    source = """
        import pytest
        from mpi4py import MPI
        import paradev.transport.lifetime

        paradev.transport.lifetime._FINALISE_SECONDS = 600  # No watchdog may hide a hang.
        paradev.ParallelDevice().close()
        comm = MPI.COMM_WORLD.Dup()
        if comm.rank == 0:
            with pytest.raises(paradev.DeadlineExceededError):
                paradev.ParallelDevice(comm, timeout=0.1)
    """
    result = run_script(tmp_path, source, 2, mpi="mpich")
    assert result.code == 0, result


@needs_mpich
@pytest.mark.slow
def test_a_finalisation_that_hangs_is_cut_short(tmp_path):
    source = """
        import os
        import paradev.transport.lifetime

        paradev.transport.lifetime._FINALISE_SECONDS = 1
        if paradev.ParallelDevice().rank == 1:
            paradev.transport.mpi.finalise = lambda: os._exit(0)
    """
    result = run_script(tmp_path, source, 2, mpi="mpich")
    assert result.code == 0, result


@pytest.mark.parametrize(("launcher", "imports"), [("mpirun", ""), ("paradev", MPI4PY)])
@pytest.mark.slow
def test_ranks_may_fork_and_finish_at_different_times(tmp_path, launcher, imports):
    source = f"""
        {imports}
        import os, sys, time, warnings
        import numpy as np
        import paradev

        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        device = paradev.ParallelDevice(transport="mpi")
        pair = device.split(None if device.rank == 0 else 0)
        if (child := os.fork()) == 0:
            sys.exit(5)  # which runs the exit handlers
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5
        if device.rank == 0:
            device.send(np.arange(1e6), 1)
            device.send(np.arange(1e6), 2, name="never received")
            sys.exit()
        time.sleep(0.7)
        if device.rank == 1:
            assert np.array_equal(device.recv(0), np.arange(1e6))
        sys.stdout.write(f"sum {{pair.all_reduce(device.rank)}}\\n")
    """
    result = run_script(tmp_path, source, 3, launcher, **grace(launcher, 0.5))
    assert (result.code, result.stdout.count("sum 3"), result.stderr) == (0, 2, ""), result


@pytest.mark.parametrize(
    ("launcher", "imports"), [("mpirun", ""), ("mpirun", MPI4PY), ("paradev", MPI4PY)]
)
@pytest.mark.slow
def test_the_user_may_free_communicators_and_finalise(tmp_path, launcher, imports):
    source = f"""
        {imports}
        import sys, time
        import paradev

        world = paradev.ParallelDevice()
        from mpi4py import MPI

        comm = MPI.COMM_WORLD.Dup()
        device = paradev.ParallelDevice(comm, transport="mpi")
        comm.Free()
        assert device.all_reduce(1) == 2
        MPI.Finalize()
        time.sleep(0.1)  # in which the progress thread must not touch MPI
        for call in world.barrier, device.barrier, paradev.ParallelDevice:
            try:
                call()
            except paradev.FailedPreconditionError:
                sys.stdout.write("refused\\n")
    """
    result = run_script(tmp_path, source, 2, launcher)
    assert (result.code, result.stdout.count("refused"), result.stderr) == (0, 6, ""), result


@pytest.mark.slow
def test_an_mpi_that_the_user_started_still_works_after_the_device(tmp_path):
    source = """
        import atexit, sys
        from mpi4py import MPI

        atexit.register(lambda: sys.stdout.write(f"sum {MPI.COMM_WORLD.allreduce(1)}\\n"))
        import paradev

        with paradev.ParallelDevice() as device:
            device.barrier()
    """
    result = run_script(tmp_path, source, 2, "mpirun")
    assert (result.code, result.stdout.count("sum 2")) == (0, 2), result


@pytest.mark.slow
def test_an_aborted_transfer_does_not_hold_up_the_exit(tmp_path):
    source = """
        import contextlib, threading
        import numpy as np
        import paradev
        from paradev.transport import lifetime

        lifetime._FINALISE_SECONDS = 600  # No watchdog may hide a hang.
        with paradev.ParallelDevice(transport="mpi") as device:
            if device.rank == 0:
                threading.Timer(0.05, device.abort_collectives, [paradev.Code.INTERNAL, ""]).start()
            with contextlib.suppress(paradev.InternalError):
                while True:
                    device.all_gather(np.ones(1 << 20))
    """
    result = run_script(tmp_path, source, 3, "mpirun")
    assert result.code == 0, result


def test_an_error_that_nobody_joined_fails_the_job(tmp_path):
    source = """
        import paradev

        @paradev.register_op("fragile")
        def fragile(x):
            if x == 1:
                raise ValueError("nobody asked")
            return x

        device = paradev.ParallelDevice()
        device.start_execute("fragile", device.tensor(device.rank))
    """
    result = run_script(tmp_path, source, 2, "mpirun", tidy=False)
    assert "nobody asked" in result.stderr
    assert result.code != 0


@pytest.mark.parametrize("transport", ["auto", "mpi"], ids=["memory", "messages"])
@pytest.mark.slow
def test_ctrl_c_runs_finally_blocks_on_ranks_that_wait(tmp_path, transport):
    source = f"""
        import time
        import numpy as np
        import paradev

        with paradev.ParallelDevice(transport={transport!r}) as device:
            device.barrier()
            try:
                print("waiting")
                [
                    lambda: device.all_reduce(np.ones(3)),
                    lambda: device.recv(2),
                    lambda: time.sleep(600),
                ][device.rank]()
            finally:
                print("cleaned up")
    """
    with start_script(tmp_path, source, 3, options=["--grace", 600]) as job:
        job.wait_for("waiting", 3)
        job.press_ctrl_c()
        result = job.finish()
    assert (result.code, result.stdout.count("cleaned up")) == (130, 3), result
