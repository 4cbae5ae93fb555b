"""A finished rank waits for peers that work, and not for those that are silent."""

import pytest
from jobs import MPI, run_script

pytestmark = pytest.mark.job

QUICK = """
    import atexit, ctypes, os, signal, sys, time
    {imports}
    import paradev
    from paradev.transport import lifetime, mpi

    lifetime._PING_SECONDS, lifetime._LEAST_PATIENCE_SECONDS = 0.2, 3

    def freeze(*arguments):
        os.kill(os.getpid(), signal.SIGSTOP)
"""
MPI4PY = "from mpi4py import MPI"


def run(tmp_path, source, ranks, launcher, imports="", options=(), env=None):
    options = ["--grace", 0.5, *options] if launcher == "paradev" else options
    env, tidy = {"PARADEV_GRACE": 0.5, **(env or {})}, launcher == "paradev"
    source = QUICK.format(imports=imports) + source
    return run_script(tmp_path, source, ranks, launcher, env, options=options, tidy=tidy)


@pytest.mark.parametrize("launcher", ["paradev", "mpirun"])
@pytest.mark.slow
def test_the_wait_outlasts_a_rank_that_holds_the_gil_but_not_one_that_is_stopped(
    tmp_path, launcher
):
    source = """
    with paradev.ParallelDevice() as device:
        device.barrier()
        device._group.set_timeout(1)
    if device.member == 1:
        ctypes.PyDLL(None).sleep(5)
        print("worked to the end")
    elif device.member == 2:
        freeze()
    """
    result = run(tmp_path, source, 3, launcher)
    assert "worked to the end" in result.stdout, result
    assert "rank 0 has ended, and waits no longer for rank 2 " in result.stderr, result
    assert "no longer for rank 1" not in result.stderr, result
    assert result.code != 0


@pytest.mark.parametrize(
    ("imports", "ending"),
    [
        ("", "if device.member == 1: mpi.finalise = freeze"),
        (f"{MPI4PY}; atexit.register(lambda: MPI.COMM_WORLD.rank and freeze())", ""),
        (MPI4PY, "freeze() if device.member else MPI.Finalize()"),
    ],
    ids=["ours", "mpi4py's", "the user's"],
)
@pytest.mark.slow
def test_no_finalisation_waits_for_ever_for_a_rank_that_is_stopped(tmp_path, imports, ending):
    source = f"""
    lifetime._FINALISE_SECONDS = 1
    with paradev.ParallelDevice() as device:
        device._group.set_timeout(1)
    {ending}
    """
    result = run(tmp_path, source, 2, "mpirun", imports)
    assert "MPI_Finalize did not return" in result.stderr, result


@pytest.mark.parametrize("ending", ["", "sys.exit(3)"])
def test_the_scripts_globals_are_finalised(tmp_path, ending):
    source = f"""
    # Any module that is loaded could keep a reference that leads to them.
    from paradev import *

    class Last:
        def __del__(self):
            print("finalised")

    last, log = Last(), open("log", "w")
    log.write("never closed")
    device = paradev.ParallelDevice()
    paradev.register_op("same")(lambda x: x)
    device.execute("same", device.tensor(1))
    {ending}
    """
    result = run(tmp_path, source, 1, "paradev", options=["--grace", 600])
    assert (result.code, result.lines(0)) == (3 if ending else 0, ["finalised"]), result
    assert (tmp_path / "log").read_text() == "never closed"


@pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI survives a death")
@pytest.mark.parametrize("goes_on", [True, False], ids=["goes on", "only tidies up"])
def test_a_death_is_excused_once_the_program_has_gone_on(tmp_path, goes_on):
    source = f"""
    import numpy as np

    with paradev.ParallelDevice() as device:
        pair = device.split(0 if device.rank < 2 else None)
        if device.rank == 2:
            device.recv(0), device.recv(1)
            os.kill(os.getpid(), signal.SIGKILL)
        pair.barrier()
        device.send(None, 2)
        try:
            device.recv(2)
        except paradev.UnavailableError:
            pair.barrier()
        if {goes_on}:
            print(pair.all_reduce(np.arange(2) + pair.rank))
    """
    result = run(tmp_path, source, 3, "paradev", options=["--grace", 600])
    assert (result.code, result.lines(0)) == ((0, ["[1 3]"]) if goes_on else (137, [])), result
