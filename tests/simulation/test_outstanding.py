"""A call has its number from its issue, and may be outstanding while others are issued."""

import threading

import numpy as np
import pytest

import paradev
from paradev.collectives import reductions
from paradev.collectives.call import Phase
from simulation.world import World

pytestmark = pytest.mark.simulation

on_both_transports = pytest.mark.parametrize("transport", ["auto", "mpi"], ids="over {}".format)


def run(script, transport):
    for seed in range(5):
        world = World("aaa", 0, 10, seed, [], transport)
        world.run(script)
        for process in world.processes:
            if process.error:
                raise process.error
            assert process.fate == "finished"


def issue_sum(device, x):
    return device._group.issue("all_reduce", lambda call: reductions.all_reduce(call, None, x))


@on_both_transports
@pytest.mark.usefixtures("simulated")
def test_outstanding_calls_keep_their_order_and_match_blocking_ones(transport):
    def script(device, process):
        group, one = device._group, np.ones(2)
        device.all_reduce(one)  # The next call could be express.
        if device.rank:
            assert [device.all_reduce(one * n)[0] for n in (1, 2, 3)] == [3, 6, 9]
            return
        first, second = issue_sum(device, one), issue_sum(device, one * 2)
        assert (first.number, second.number) == (2, 3)
        assert first.phase is second.phase is Phase.ISSUED
        assert device.all_reduce(one * 3)[0] == 9
        assert first.phase is second.phase is Phase.ENDED
        assert (group.join(second)[0], group.join(first)[0]) == (6, 3)
        assert not group.gate.reasons

    run(script, transport)


@on_both_transports
@pytest.mark.usefixtures("simulated")
def test_an_outstanding_call_fails_alone(transport):
    def script(device, process):
        bad, good = issue_sum(device, np.ones(1 + device.rank // 2)), issue_sum(device, np.ones(1))
        assert device._group.join(good)[0] == 3
        with pytest.raises(paradev.InvalidArgumentError, match="#1: ranks disagree") as caught:
            device._group.join(bad)
        assert caught.value.ranks == (2,)

    run(script, transport)


@on_both_transports
@pytest.mark.usefixtures("simulated")
def test_a_reset_cancels_the_calls_that_have_not_begun(transport):
    def script(device, process):
        calls = [issue_sum(device, np.ones(1)) for _ in range(device.rank)]
        device.reset_collectives()
        assert device.all_reduce(1) == 3
        for call in calls:
            with pytest.raises(paradev.CancelledError, match="had not begun"):
                device._group.join(call)

    run(script, transport)


def test_a_call_is_issued_while_another_thread_runs_one():
    is_inside, may_end = threading.Event(), threading.Event()
    with paradev.ParallelDevice() as device:
        group = device._group
        first = group.issue("first", lambda call: (is_inside.set(), may_end.wait(30))[1])
        runner = threading.Thread(target=group.join, args=[first])
        runner.start()
        assert is_inside.wait(30)
        second = group.issue("second", lambda call: first.phase)
        assert (first.phase, second.number) == (Phase.PREPARING, first.number + 1)
        may_end.set()
        assert group.join(second) is Phase.ENDED
        runner.join()
        assert group.join(first) is True


@on_both_transports
@pytest.mark.usefixtures("simulated")
def test_a_call_that_is_skipped_behind_an_outstanding_one_keeps_its_place(transport):
    def script(device, process):
        first = issue_sum(device, np.ones(1))
        if device.rank == 0:
            device._group.skip("barrier", paradev.DataLossError("refused"), "")
        else:
            with pytest.raises(paradev.DataLossError, match="barrier #2 failed on rank 0: refused"):
                device.barrier()
        assert device.all_reduce(1) == device._group.join(first)[0] == 3

    run(script, transport)


def test_no_call_is_issued_inside_another_or_behind_a_bar():
    with paradev.ParallelDevice() as device:
        group = device._group
        with pytest.raises(paradev.FailedPreconditionError, match="must run in place"):
            group.run("outer", lambda call: issue_sum(device, 1))
        barred = pytest.raises(paradev.FailedPreconditionError, match="not here")
        with barred, group.gate.barring("not here"):
            issue_sum(device, 1)
        assert issue_sum(device, 1).number == 2


@on_both_transports
@pytest.mark.usefixtures("simulated")
def test_a_call_belongs_to_the_step_that_issued_it(transport):
    def script(device, process):
        group = device._group
        group.set_step(1)
        call = issue_sum(device, np.ones(1))
        if device.rank:
            group.set_step(2)
        assert group.join(call)[0] == 3

    run(script, transport)


def test_a_blocking_call_that_is_interrupted_behind_another_never_runs():
    def interrupt(call):
        raise KeyboardInterrupt

    with paradev.ParallelDevice() as device:
        out = np.zeros(2)
        device._group.issue("first", interrupt)
        with pytest.raises(KeyboardInterrupt):
            device.all_reduce(np.ones(2), out=out)
        assert device.all_reduce(1) == 1
        assert not out.any()
