"""Facts about Open MPI that the runtime relies on. Each names what to revisit if it changes."""

import jobs
import pytest
from jobs import run_script

pytestmark = [
    pytest.mark.job,
    pytest.mark.skipif(jobs.MPI != "openmpi", reason="these are facts about Open MPI 5"),
]

ULFM = ["--with-ft", "ulfm"]

RANK_1_IS_KILLED = """
    import os, signal, time
    from mpi4py import MPI
    from paradev.transport import mpi

    world = MPI.COMM_WORLD
    print("survives", mpi.survives_deaths(), flush=True)
    world.Barrier()
    if world.rank == 1:
        world.recv(source=0), world.recv(source=2)
        signal.raise_signal(signal.SIGKILL)
    try:
        world.send("now", 1)
        world.recv(source=1)
    except MPI.Exception:
        peer = 2 - world.rank
        heard = world.sendrecv(world.rank, peer, source=peer)
        failed = world.Get_failed().Translate_ranks(None, world.group)
        os.write(1, f"lost {failed}, heard {heard}\\n".encode())
        open(f"{world.rank} is done", "w").close()
        while not os.path.exists(f"{peer} is done"):  # Its exit would count as another failure.
            time.sleep(0.01)
    os._exit(0)
"""


def test_plain_mpirun_ends_the_job_when_a_rank_is_killed(tmp_path):
    """So a failed rank can end a job by aborting, or by leaving without finalising."""
    result = run_script(tmp_path, RANK_1_IS_KILLED, 3, "mpirun", tidy=False)
    assert (result.code != 0, result.stdout.count("False")) == (True, 3), result
    assert "lost" not in result.stdout


def test_with_ulfm_a_kill_fails_requests_and_survivors_still_talk(tmp_path):
    """The mailbox finds deaths on other hosts this way, and needs no revoke or shrink. The
    survivors then exit without finalising, as ours do."""
    result = run_script(tmp_path, RANK_1_IS_KILLED, 3, "mpirun", options=ULFM, tidy=False)
    assert result.stdout.count("True") == 3, result
    for peer in 0, 2:
        assert f"lost [1], heard {peer}" in result.stdout, result


def test_importing_starts_mpi_and_finalising_waits_for_every_process(tmp_path):
    """So mpi4py is imported late, and ranks say farewell before they finalise."""
    source = """
        import os, time
        from mpi4py import MPI

        assert MPI.Is_initialized() and MPI.Query_thread() == MPI.THREAD_MULTIPLE
        if MPI.COMM_WORLD.rank == 1:
            time.sleep(0.5)
            open("rank 1 is ready", "w").close()
        MPI.Finalize()
        assert os.path.exists("rank 1 is ready")
    """
    result = run_script(tmp_path, source, 2, "mpirun")
    assert result.code == 0, result


def test_our_pieces_stay_below_the_eager_limit_of_tcp(tmp_path):
    """Only an eager send completes with no receive posted. A larger one could deadlock the
    survivors of a kill."""
    source = """
        from mpi4py import MPI
        from paradev.transport import mpi

        world = MPI.COMM_WORLD
        wire = mpi.Wire(world)
        wire.open(MPI.Request.Wait)
        piece = bytearray(wire.piece_bytes(one_host=True))
        if world.rank == 0:
            wire.send(1, 0, piece).Wait()
        world.Barrier()
        if world.rank == 1:
            wire.receive(0, 0, piece).Wait()
    """
    tcp = {"OMPI_MCA_btl": "self,tcp"}
    result = run_script(tmp_path, source, 2, "mpirun", tcp, options=ULFM)
    assert result.code == 0, result


@pytest.mark.slow
def test_requests_for_files_are_safe_from_the_progress_thread(tmp_path):
    """Open MPI walks their list on any thread that polls. native/files.c needs its symbols."""
    source = """
        import numpy as np
        import paradev
        from mpi4py import MPI
        from paradev.transport import lifetime

        name = f"numbers of {MPI.COMM_WORLD.rank}"
        file = MPI.File.Open(MPI.COMM_SELF, name, MPI.MODE_RDWR | MPI.MODE_CREATE)
        file.Iwrite(np.arange(100.0)).Wait()
        lifetime._IDLE_SECONDS = 1e-4
        total, number = 0, np.zeros(1)
        with paradev.ParallelDevice():
            for n in range(30_000):
                file.Iread_at(8 * (n % 100), number).Wait()
                total += number[0]
        file.Close()
        print(total)
    """
    result = run_script(tmp_path, source, 2)
    assert (result.code, result.lines(0)) == (0, [str(300 * 4950.0)]), result
