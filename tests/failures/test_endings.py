"""However one rank's script ends, its peers hear why and the job ends with a fitting code."""

import pytest
from jobs import MPI, run_script, start_script

LAUNCHERS = ["paradev", "mpirun"]
SHORT_GRACE = {"env": {"PARADEV_GRACE": 0.5}}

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


def short_grace(launcher):
    return {"options": ["--grace", 0.5]} if launcher == "paradev" else SHORT_GRACE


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
def test_peers_catch_an_ending_with_its_traceback(tmp_path, launcher, imports, block, ending, code):
    source = ONE_RANK_ENDS.format(imports=imports, block=block, ending=ending)
    result = run_script(tmp_path, source, 3, launcher, timeout=12)
    assert result.stdout.count(f"caught {code} (1,) True") == 2, result
    assert result.code != 0


@pytest.mark.parametrize(
    ("launcher", "imports"), [("mpirun", ""), ("mpirun", MPI4PY), ("paradev", "")]
)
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
    result = run_script(tmp_path, source, 2, launcher, timeout=20, **short_grace(launcher))
    assert "no such sample" in result.stderr
    assert result.code != 0


@pytest.mark.parametrize("imports", ["", MPI4PY])
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_an_exception_before_the_device_is_open_ends_the_job(tmp_path, launcher, imports):
    if (MPI, launcher, imports) == ("mpich", "mpirun", ""):
        pytest.skip("MPICH 4's mpiexec ignores a rank that exits before it starts MPI")
    source = f"""
        import os
        {imports}
        import paradev

        if "1" in (os.environ.get("OMPI_COMM_WORLD_RANK"), os.environ.get("PMI_RANK")):
            raise KeyError("no such file")
        paradev.ParallelDevice()
    """
    result = run_script(tmp_path, source, 2, launcher, timeout=20, **short_grace(launcher))
    assert "no such file" in result.stderr
    assert result.code != 0


def test_the_first_opening_has_a_deadline(tmp_path):
    source = """
        import time
        from mpi4py import MPI
        import paradev

        if MPI.COMM_WORLD.rank == 1:
            time.sleep(600)
        paradev.ParallelDevice(timeout=0.2)
    """
    result = run_script(tmp_path, source, 2, "mpirun", timeout=20)
    assert "did not open the device within 0.2 s" in result.stderr
    assert result.code != 0


@pytest.mark.parametrize(("launcher", "imports"), [("mpirun", ""), ("paradev", MPI4PY)])
def test_ranks_may_fork_and_finish_at_different_times(tmp_path, launcher, imports):
    source = f"""
        {imports}
        import os, sys, time
        import numpy as np
        import paradev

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
    result = run_script(tmp_path, source, 3, launcher, timeout=20, **short_grace(launcher))
    assert (result.code, result.stdout.count("sum 3"), result.stderr) == (0, 2, ""), result


@pytest.mark.parametrize(
    ("launcher", "imports"), [("mpirun", ""), ("mpirun", MPI4PY), ("paradev", MPI4PY)]
)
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
    result = run_script(tmp_path, source, 2, launcher, timeout=20)
    assert (result.code, result.stdout.count("refused"), result.stderr) == (0, 6, ""), result


def test_an_mpi_that_the_user_started_still_works_after_the_device(tmp_path):
    source = """
        import atexit, sys
        from mpi4py import MPI

        atexit.register(lambda: sys.stdout.write(f"sum {MPI.COMM_WORLD.allreduce(1)}\\n"))
        import paradev

        with paradev.ParallelDevice() as device:
            device.barrier()
    """
    result = run_script(tmp_path, source, 2, "mpirun", timeout=20)
    assert (result.code, result.stdout.count("sum 2")) == (0, 2), result


def test_an_aborted_transfer_does_not_hold_up_the_exit(tmp_path):
    source = """
        import contextlib, threading
        import numpy as np
        import paradev

        with paradev.ParallelDevice(transport="mpi") as device:
            if device.rank == 0:
                threading.Timer(0.05, device.abort_collectives, [paradev.Code.INTERNAL, ""]).start()
            with contextlib.suppress(paradev.InternalError):
                while True:
                    device.all_gather(np.ones(1 << 20))
    """
    result = run_script(tmp_path, source, 3, "mpirun", timeout=9)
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
    result = run_script(tmp_path, source, 2, "mpirun", timeout=20)
    assert "nobody asked" in result.stderr
    assert result.code != 0


@pytest.mark.parametrize("transport", ["auto", "mpi"], ids=["memory", "messages"])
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
    with start_script(tmp_path, source, 3, options=["--grace", 60]) as job:
        job.wait_for("waiting", 3)
        job.press_ctrl_c()
        result = job.finish(20)
    assert (result.code, result.stdout.count("cleaned up")) == (130, 3), result
