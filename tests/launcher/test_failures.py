import pytest
from jobs import run_script

pytestmark = pytest.mark.job

PRELUDE = """
        import atexit, contextlib, json, os, select, signal, sys, time
        from mpi4py import MPI
        world, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank

        def meet():
            # A rank that dies once all have arrived can fail the barrier for slower ones.
            with contextlib.suppress(MPI.Exception):
                world.Barrier()

        from paradev.process.syscalls import pidfd_open
        peers = [pidfd_open(pid) for pid in world.allgather(os.getpid())]
        meet()

        def wait_for_death(peer):
            select.select([peers[peer]], [], [])

        def tell(**event):
            os.write(int(os.environ["PARADEV_SUPERVISOR_FD"]), json.dumps(event).encode() + b"\\n")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("death", "code", "message"),
    [
        ("os.kill(os.getpid(), 9)", 137, "rank 0 died of SIGKILL"),
        ("os._exit(3)", 3, "rank 0 exited with code 3"),
    ],
)
def test_open_mpi_tells_survivors_of_a_death(tmp_path, death, code, message):
    source = f"""
        if rank == 0:
            world.recv(source=1), world.recv(source=2)
            {death}
        try:
            world.send(None, dest=0)
            world.recv(source=0)
        except MPI.Exception as error:
            print(error.Get_error_class() == MPI.ERR_PROC_FAILED)
    """
    result = run_script(tmp_path, PRELUDE + source, 3, mpi="openmpi")
    assert (result.code, result.lines(1), result.lines(2)) == (code, ["True"], ["True"])
    assert message in result.stderr


def test_survivors_outlive_a_kill_and_the_kill_gives_the_code(tmp_path, mpi):
    source = """
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        wait_for_death(2)
        if rank == 1:
            raise RuntimeError("knock-on")
        wait_for_death(1)
        print("still here")
    """
    result = run_script(tmp_path, PRELUDE + source, 3, mpi=mpi, options=["--grace", 600])
    assert (result.code, result.lines(0)) == (137, ["still here"])
    assert "[1] RuntimeError: knock-on" in result.stderr


@pytest.mark.slow
def test_grace_runs_from_the_exception_and_ends_every_kind_of_straggler(tmp_path, mpi):
    source = """
        if rank == 0:
            atexit.register(time.sleep, 600)
            world.recv(source=1)
            raise ValueError("first")
        if rank == 1:
            signal.signal(signal.SIGTERM, lambda *_: print("asked to go"))
            world.send("ready", 0)
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(600)
        world.recv(source=1)
    """
    result = run_script(tmp_path, PRELUDE + source, 3, mpi=mpi, options=["--grace", 0.5])
    assert (result.code, result.lines(1)) == (1, ["asked to go"])
    assert "[0] ValueError: first" in result.stderr
    assert "ending ranks 0-2 after the grace period of 0.5 s" in result.stderr


def test_mpi_abort_gives_its_code(tmp_path, mpi):
    source = """
        if rank == 1:
            print("last words")
            world.Abort(7)
        time.sleep(600)
    """
    result = run_script(tmp_path, PRELUDE + source, 2, mpi=mpi, options=["--grace", 0])
    assert (result.code, result.lines(1)) == (7, ["last words"])


@pytest.mark.slow
def test_an_exit_code_that_wraps_to_zero_is_still_a_failure(tmp_path):
    assert run_script(tmp_path, "raise SystemExit(256)", 1).code == 1


@pytest.mark.slow
def test_a_rank_that_succeeds_starts_no_timer(tmp_path, mpi):
    source = """
        MPI.Finalize()
        if rank == 1:
            wait_for_death(0)
            time.sleep(0.3)
            print("finished")
    """
    result = run_script(tmp_path, PRELUDE + source, 2, mpi=mpi, options=["--grace", 0])
    assert (result.code, result.stdout, result.stderr) == (0, "[1] finished\n", "")


def test_recovery_forgives_a_dead_rank_and_kills_a_stopped_one(tmp_path, mpi):
    source = """
        tell(event="resilient", on=True)
        tell(event="from a later version")
        meet()
        if rank:
            os.kill(os.getpid(), {1: signal.SIGKILL, 2: signal.SIGSTOP}[rank])
        wait_for_death(1)
        time.sleep(0.3)  # Well past the grace period.
        tell(event="recovered", lost=[1, 2])
        tell(event="resilient", on=False)
        print("carried on")
    """
    result = run_script(tmp_path, PRELUDE + source, 3, mpi=mpi, options=["--grace", 0])
    assert (result.code, result.lines(0)) == (0, ["carried on"])
    assert "carries on without ranks 1, 2" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "owns_exit", "noted", "finalized"),
    [
        ("pass", False, "None", True),
        ("sys.exit(0)", True, "SystemExit(0)", False),
        ("raise KeyError(1)", False, "KeyError(1)", False),
    ],
)
def test_the_runtime_hears_first_and_mpi_is_finalized_last(
    tmp_path, ending, owns_exit, noted, finalized
):
    source = f"""
        import atexit, sys, types
        from mpi4py import MPI
        sys.modules["paradev.transport.lifetime"] = types.SimpleNamespace(
            note_ending=lambda exception: print(repr(exception)),
            owns_exit=lambda: {owns_exit},
            forget_script=list,
        )
        finalize = MPI.Finalize
        MPI.Finalize = lambda: (finalize(), print("finalized"))
        atexit.register(print, "exit handler")
        {ending}
    """
    result = run_script(tmp_path, source, 1)
    assert result.lines(0) == [noted, "exit handler", *["finalized"] * finalized]


@pytest.mark.slow
def test_a_fork_speaks_for_no_rank(tmp_path):
    source = """
        import os
        if os.fork() == 0:
            raise ValueError("in the fork")
        os.wait()
    """
    result = run_script(tmp_path, source, 1)
    assert result.code == 0
    assert "[0] ValueError: in the fork" in result.stderr


def test_a_failed_job_restarts_until_it_succeeds(tmp_path, mpi):
    source = """
        print(os.environ["PARADEV_ATTEMPT"])
        meet()
        if os.environ["PARADEV_ATTEMPT"] == "0" and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
    """
    options = ["--restarts", 3, "--grace", 0]
    result = run_script(tmp_path, PRELUDE + source, 2, mpi=mpi, options=options)
    assert (result.code, result.lines(0)) == (0, ["0", "1"])
    assert "failed with code 137; restart 1 of 3" in result.stderr


@pytest.mark.slow
def test_restarts_run_out(tmp_path):
    source = "import os; raise SystemExit(10 + int(os.environ['PARADEV_ATTEMPT']))"
    assert run_script(tmp_path, source, 1, options=["--restarts", 1]).code == 11


@pytest.mark.slow
@pytest.mark.parametrize("when", ["on import", "on request"])
def test_a_rank_that_leaves_before_starting_mpi_strands_nobody(tmp_path, when):
    source = f"""
        import os, mpi4py
        mpi4py.rc.initialize = {when == "on import"}
        if os.environ["PARADEV_MEMBER"] == "0":
            from mpi4py import MPI
            MPI.Init()
    """
    result = run_script(tmp_path, source, 2, options=["--grace", 0])
    assert result.code == 1, result
    assert "rank 1 left without starting MPI" in result.stderr
