"""Deadlines count neither a suspension of the whole job nor the time that a rank holds them."""

import signal
import time

from jobs import start_script


def test_deadlines_outlast_a_suspension_and_a_hold_but_not_a_frozen_holder(tmp_path):
    source = """
        import os, signal, time
        import numpy as np
        import pytest
        import paradev
        from paradev.transport import lifetime

        lifetime._HOLD_SECONDS = 2.0
        with paradev.ParallelDevice() as device:
            pids = device.all_gather(np.array([os.getpid()]))
            print("pid", os.getpid())
            if device.rank == 1:
                while not os.path.exists("continued"):
                    time.sleep(0.01)
            print("after the suspension", device.all_reduce(device.rank + 1, timeout=3))
            if device.rank == 1:
                with lifetime.deadlines_held():
                    device.send(None, 0)
                    time.sleep(3)
            else:
                device.recv(1)
            print("after the hold", device.all_reduce(device.rank + 2, timeout=1.5))
            if device.rank == 1:
                with lifetime.deadlines_held():
                    os.kill(os.getpid(), signal.SIGSTOP)
            else:
                with pytest.raises(paradev.DeadlineExceededError) as caught:
                    device.barrier(timeout=0.2)
                print("blamed", caught.value.ranks)
                os.kill(pids[1], signal.SIGCONT)
    """
    with start_script(tmp_path, source, 2) as job:
        pids = [int(line.split()[-1]) for line in sorted(job.wait_for("pid", 2))]
        for pid in pids:
            job.signal(signal.SIGSTOP, pid)
        time.sleep(3.5)
        job.signal(signal.SIGCONT, pids[0])
        time.sleep(0.1)  # Ranks never wake at once.
        job.signal(signal.SIGCONT, pids[1])
        (tmp_path / "continued").touch()
        result = job.finish()
    expected = ["after the suspension 3", "after the hold 5", "blamed (1,)"]
    assert (result.code, result.lines(0)[1:]) == (0, expected), result
