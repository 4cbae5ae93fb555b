"""A job says what holds it up or goes wrong in the background, and carries on."""

import pytest
from jobs import run_script, start_script

pytestmark = [pytest.mark.job, pytest.mark.slow]


def test_a_rank_that_is_late_to_open_is_told_of(tmp_path):
    source = """
        import os, time
        from mpi4py import MPI
        import paradev
        from paradev.transport import hub

        hub._WARNING_SECONDS = 0.2
        while MPI.COMM_WORLD.rank == 1 and not os.path.exists("go"):
            time.sleep(0.01)
        with paradev.ParallelDevice() as device:
            print(device.all_reduce(device.rank + 1))
    """
    with start_script(tmp_path, source, 2) as job:
        job.wait_for("did not open the device within 0.2 s")
        (tmp_path / "go").touch()
        result = job.finish()
    assert (result.code, result.lines(0), result.lines(1)) == (0, ["3"], ["3"]), result


@pytest.mark.parametrize(("rank", "step"), [(0, "create_segment"), (1, "attach_segment")])
def test_ranks_that_cannot_share_a_segment_fall_back_together(tmp_path, rank, step):
    source = f"""
        import errno
        from mpi4py import MPI
        import paradev
        from paradev.transport import shared_memory

        def refuse(*arguments):
            raise OSError(errno.ENOMEM, "no room")

        if MPI.COMM_WORLD.rank == {rank}:
            shared_memory.{step} = refuse
        with paradev.ParallelDevice() as device:
            print(device._group.transport, device.all_reduce(device.rank + 1))
    """
    result = run_script(tmp_path, source, 2)
    assert (result.code, result.lines(0), result.lines(1)) == (0, ["mpi 3"], ["mpi 3"]), result
    assert result.stderr.count("no room), so it uses MPI alone") == 1, result


def test_the_progress_thread_outlives_its_errors_and_logs_the_first(tmp_path):
    source = """
        import threading
        import paradev
        from paradev.transport import lifetime

        poll, failures, has_recovered = lifetime._poll_hubs, [1, 2, 3], threading.Event()

        def failing_poll(notices):
            if failures:
                raise MemoryError(failures.pop(0))
            has_recovered.set()
            return poll(notices)

        with paradev.ParallelDevice() as device:
            lifetime._poll_hubs = failing_poll
            print(has_recovered.wait(60), device.all_reduce(device.rank + 1))
    """
    result = run_script(tmp_path, source, 2)
    assert (result.code, result.lines(0), result.lines(1)) == (0, ["True 3"], ["True 3"]), result
    assert result.stderr.count("could not move its messages") == 2, result
