"""Deadlines count neither a suspension of the whole job nor the time that a rank holds them."""

import math
import signal
import time

import pytest
from jobs import start_script

from paradev.process.clock import Clock, Deadline


class Stepped(Clock):
    """Time passes only when somebody sleeps."""

    def __init__(self):
        self.time, self.naps = 0.0, []
        super().__init__()

    def monotonic(self):
        return self.time

    def sleep(self, seconds):
        self.naps.append(seconds)
        self.time += seconds

    def give_way(self):
        self.time += 1e-4


def test_a_suspension_counts_as_one_tick():
    clock = Stepped()
    deadline = Deadline(1, clock.now)
    clock.time += 3600
    assert (deadline.waited, deadline.left, deadline.has_passed) == (0.25, 0.75, False)
    assert Deadline(None, clock.now).left == math.inf


@pytest.mark.parametrize(("reading", "seconds"), [("now", 3), ("awake", 1)])
def test_a_hold_delays_only_a_users_deadline_and_lapses_by_itself(reading, seconds):
    clock = Stepped()
    clock.hold("debugger", 2)
    assert not clock.wait_until(lambda: False, deadline=Deadline(1, getattr(clock, reading)))
    assert clock.time == pytest.approx(seconds, abs=0.02)


def test_a_brief_wait_only_spins_and_a_long_one_naps_within_its_bound():
    clock, checks = Stepped(), []
    assert clock.wait_until(lambda: clock.time > 5e-4, lambda: checks.append(1))
    assert (checks, clock.naps) == ([], [])
    assert clock.wait_until(lambda: clock.time > 1, lambda: checks.append(1), longest_nap=0.02)
    assert (len(checks), max(clock.naps)) == (len(clock.naps), 0.02)


def test_the_check_ends_a_wait_by_raising():
    with pytest.raises(ZeroDivisionError):
        Stepped().wait_until(lambda: False, lambda: 1 / 0)


@pytest.mark.job
@pytest.mark.slow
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
