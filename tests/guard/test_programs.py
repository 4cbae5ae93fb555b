"""Unedited programs under `paradev run --guard` and `python -m paradev.guard`."""

import json
import textwrap

import pytest
from jobs import needs_mpich, run_script, start_program

pytestmark = pytest.mark.job

slow = pytest.mark.slow


def run(tmp_path, source, ranks=2, launcher="paradev", *, options=(), program=("old.py",), **more):
    (tmp_path / "old.py").write_text(textwrap.dedent(source).lstrip())
    if launcher == "paradev":
        options = ["--guard", *options]
    else:
        program = ["-m", "paradev.guard", *program]
    with start_program(tmp_path, program, ranks, launcher, options=options, **more) as job:
        return job.finish()


def test_a_mismatch_ends_the_job_also_through_a_class_of_the_users(tmp_path):
    source = """
        import mpi4py.MPI as MPI, numpy as np, pickle
        class Mine(MPI.Intracomm): pass
        comm = Mine(MPI.COMM_WORLD)
        assert pickle.loads(pickle.dumps(MPI.COMM_WORLD)) is MPI.COMM_WORLD
        grid = comm.Create_cart([2])
        if comm.rank == 0:
            MPI.Comm.Bcast(grid, np.zeros(4))
        else:
            grid.Bcast(np.zeros(3))
    """
    result = run(tmp_path, source)
    text = " ".join(result.stderr.split())
    assert result.code == 1, result
    assert "rank 0 Bcast(sends 4 DOUBLE, expects 4 DOUBLE, root=0) old.py:7" in text, result
    assert "rank 1 Bcast(expects 3 DOUBLE, root=0) old.py:9" in text, result
    assert "WARNING" not in text, result


ENDINGS = {
    "1 / 0": (1, ["rank 1", "ended with ZeroDivisionError", 'old.py", line 5']),
    "sys.exit(3)": (3, ["rank 1", "ended with SystemExit: 3", 'old.py", line 5']),
    "sys.exit()": (1, ["rank 1", "has left, but this call needs it", 'old.py", line 5']),
    "MPI.Finalize(); sys.exit()": (1, ["rank 1", "has left, but this call needs it"]),
    "comm.Abort(7)": (7, ["rank 1 called Abort(7) at old.py:5"]),
    "os.kill(os.getpid(), 9)": (137, ["Allreduce #2: rank 1", "died", 'old.py", line 6']),
}


@slow
@pytest.mark.parametrize(
    ("ending", "launcher", "mpi"),
    [
        *((ending, "paradev", "openmpi") for ending in ENDINGS),
        ("sys.exit(3)", "mpirun", "openmpi"),
        pytest.param("1 / 0", "mpirun", "mpich", marks=needs_mpich),
    ],
)
def test_a_ranks_end_is_named_by_the_rank_that_waits_for_it(tmp_path, ending, launcher, mpi):
    source = f"""
        import os, sys, numpy as np
        from mpi4py import MPI
        (comm := MPI.COMM_WORLD).Barrier()
        if comm.rank == 1:
            {ending}
        comm.Allreduce(MPI.IN_PLACE, np.ones(3))
        print("went on")
    """
    result = run(tmp_path, source, launcher=launcher, mpi=mpi)
    code, phrases = ENDINGS[ending]
    assert result.code in ((code, 1) if launcher == "mpirun" else (code,)), result
    assert all(phrase in result.stderr for phrase in phrases), result
    assert "went on" not in result.stdout, result
    assert "shrink" not in result.stderr, result


@slow
def test_a_call_that_mpi_refuses_on_one_rank_spoils_only_its_communicator(tmp_path):
    source = """
        import numpy as np
        from mpi4py import MPI
        comm, x = MPI.COMM_WORLD.Dup(), np.arange(4.0) * MPI.COMM_WORLD.rank
        ends = MPI.DOUBLE.Create_vector(2, 1, 3)
        def attempt(call, *arguments):
            try:
                call(*arguments)
            except Exception as error:
                print(type(error).__name__, str(error).splitlines()[0])
        attempt(comm.Bcast, [x, 1, ends], 1)  # All refuse it, which spoils nothing.
        for _ in range(10):  # The later ones skip Python.
            comm.Barrier()
        if comm.rank == 0:
            ends.Commit()
        attempt(comm.Bcast, [x, 1, ends], 1)
        ends.Commit()
        attempt(comm.Bcast, [x, 1, ends], 1)
        attempt(comm.Barrier), attempt(comm.Ibarrier), attempt(comm.Dup)
        MPI.COMM_WORLD.Bcast([x, 1, ends], 1)
        print(x)
    """
    result = run(tmp_path, source)
    (first, told, *later, values), (_, own, *others, _) = result.lines(0), result.lines(1)
    assert first == own == "Exception MPI_ERR_TYPE: invalid datatype", result
    assert told.startswith("UnknownError Bcast #12 was refused on rank 1: MPI_ERR_TYPE"), result
    assert ["no more collectives" in line for line in later + others] == [True] * 8, result
    assert (result.code, values) == (0, "[0. 0. 0. 3.]"), result


@slow
def test_a_death_inside_a_collective_that_mpi_carries_frees_the_others(tmp_path):
    source = """
        import os, time, numpy as np
        from mpi4py import MPI
        def fold(a, b, datatype):
            time.sleep(0.3)  # The others are then past the check, and wait for MPI.
            os.kill(os.getpid(), 9)
        comm, x = MPI.COMM_WORLD, np.ones(3)
        op = MPI.Op.Create(fold if comm.rank == 0 else lambda *_: None, commute=False)
        try:
            comm.Allreduce(x, x.copy(), op)
            comm.Barrier()
        except Exception as error:
            print(error.ranks, str(error).splitlines()[0])
    """
    result = run(tmp_path, source, ranks=3)
    lines = [*result.lines(1), *result.lines(2)]
    assert [line.startswith("(0,) ") and line.endswith("died") for line in lines] == [1, 1], result


@slow
def test_ranks_that_wait_to_make_different_communicators_are_a_deadlock(tmp_path):
    source = """
        from mpi4py import MPI
        comm = MPI.COMM_WORLD
        comm.Create_group(comm.group) if comm.rank else comm.Ibarrier().Wait()
    """
    result = run(tmp_path, source)
    text = " ".join(result.stderr.split())
    assert result.code == 1, result
    assert "rank 0 Wait for Ibarrier #1 waits for rank 1 old.py:3" in text, result
    assert "rank 1 Create_group waits for rank 0 old.py:3" in text, result


@slow
def test_a_module_that_starts_mpi_itself_is_guarded_restarted_and_traced(tmp_path):
    source = """
        import os, sys, mpi4py
        mpi4py.rc(initialize=False, finalize=False, thread_level="single")
        from mpi4py import MPI
        assert not MPI.Is_initialized()
        MPI.Init()
        is_first = os.environ["PARADEV_ATTEMPT"] == "0"
        print(sys.argv[1:], MPI.COMM_WORLD.bcast(5, root=MPI.COMM_WORLD.rank * is_first))
        MPI.Finalize()
    """
    options = ["--restarts", "1", "--trace", "trace.json"]
    result = run(tmp_path, source, options=options, program=["-m", "old", "--guard"])
    assert result.code == 0, result
    assert "ranks disagree on the root" in result.stderr, result
    assert result.lines(0) == result.lines(1) == ["['--guard'] 5"], result
    assert '"bcast' in json.dumps(json.loads((tmp_path / "trace.json").read_text()))


@slow
def test_futures_and_a_device_work_beside_the_guard(tmp_path):
    source = """
        import paradev
        with paradev.ParallelDevice() as device:
            from mpi4py.futures import MPICommExecutor
            with MPICommExecutor() as pool:
                if pool:
                    print(list(pool.map(abs, range(-3, 1))))
            print(device.all_reduce(1))
    """
    result = run(tmp_path, source, 3)
    assert (result.code, result.stderr) == (0, ""), result
    assert (result.lines(0), result.lines(2)) == (["[3, 2, 1, 0]", "3"], ["3"]), result


@slow
def test_parts_of_the_world_are_wrapped_and_freed_without_the_whole(tmp_path):
    source = """
        import paradev.guard
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        side = world.Split(world.rank > 0)
        across = paradev.guard.wrap(side.Create_intercomm(0, world, int(world.rank == 0)))
        twin = paradev.guard.wrap(side).Dup()
        side.Free()
        print(across.allgather(world.rank), twin.allreduce(world.rank))
        twin.Free()
        try:
            across.Barrier() if world.rank else across.Dup()
        except paradev.InvalidArgumentError:
            print("refused")
        across.Free()
    """
    result = run_script(tmp_path, source, 3)
    assert (result.code, result.stderr) == (0, ""), result
    assert (result.lines(0), result.lines(2)) == (["[1, 2] 0", "refused"], ["[0] 3", "refused"])


def test_a_script_without_mpi_runs_as_under_python(tmp_path):
    source = """
        import sys
        print(__name__, sys.argv, [*sys.modules.keys() & {"mpi4py", "torch", "numpy"}])
        sys.exit(4)
    """
    result = run(tmp_path, source, 1, "python", program=["old.py", "-x"])
    assert (result.code, result.stdout) == (4, "__main__ ['old.py', '-x'] []\n"), result


def test_a_missing_script_is_refused(tmp_path):
    result = run(tmp_path, "", 1, "python", program=["missing.py"])
    assert result.code == 2, result
    assert "'missing.py' is no script" in result.stderr, result


@pytest.mark.parametrize(
    ("launcher", "ending"),
    [("paradev", "pass"), pytest.param("mpirun", "sys.exit()", marks=slow), ("unguarded", "pass")],
)
def test_at_exit_an_object_may_send_and_an_open_file_is_flushed(tmp_path, launcher, ending):
    source = f"""
        import sys
        from mpi4py import MPI
        class Pool:
            def __del__(self):
                MPI.COMM_WORLD.send("stop", 1)
        if MPI.COMM_WORLD.rank == 0:
            pool, log = Pool(), open("log.txt", "w")
            log.write("never closed")
            {ending}
        else:
            print("told to", MPI.COMM_WORLD.recv(source=0))
    """
    is_guarded = launcher != "unguarded"
    result = run(tmp_path, source, 2, launcher) if is_guarded else run_script(tmp_path, source, 2)
    assert (result.code, "told to stop" in result.stdout) == (0, True), result
    assert (tmp_path / "log.txt").read_text() == "never closed"
