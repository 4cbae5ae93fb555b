"""Pending calls where no background thread takes them up, so that each test knows who runs them."""

import numpy as np
import pytest

import paradev
from simulation.world import World

pytestmark = [
    pytest.mark.simulation,
    pytest.mark.usefixtures("simulated"),
    pytest.mark.parametrize("transport", ["auto", "mpi"], ids="over {}".format),
]


def run(script, transport):
    for seed in range(3):
        world = World("aaa", 0, 10, seed, [], transport)
        world.run(script)
        for process in world.processes:
            if process.error:
                raise process.error
            assert process.fate == "finished"


def test_a_blocking_call_runs_the_pending_ones_first(transport):
    def script(device, process):
        one = np.ones(2)
        device.all_reduce(one)  # The next call could be express.
        if device.rank:
            assert [device.all_reduce(one * n)[0] for n in (1, 2, 3)] == [3, 6, 9]
            return
        first, second = (device.all_reduce(one * n, wait=False) for n in (1, 2))
        assert not first.done
        assert device.all_reduce(one * 3)[0] == 9
        assert (first.done, second.done) == (True, True)
        assert (second.join()[0], first.join()[0]) == (6, 3)
        assert not device._group.gate.reasons

    run(script, transport)


def test_a_reset_frees_the_calls_that_a_peer_never_made(transport):
    def script(device, process):
        pendings = [device.all_reduce(1, wait=False) for _ in range(device.rank)]
        device.reset_collectives()
        assert device.all_reduce(1) == 3
        for pending in pendings:
            with pytest.raises(paradev.FailedPreconditionError, match="called reset_collectives"):
                pending.join()

    run(script, transport)


def test_a_call_that_is_skipped_behind_a_pending_one_keeps_its_place(transport):
    def script(device, process):
        first = device.all_reduce(1, wait=False)
        if device.rank == 0:
            device._group.skip("barrier", paradev.DataLossError("refused"), "")
        else:
            with pytest.raises(paradev.DataLossError, match="barrier #2 failed on rank 0: refused"):
                device.barrier()
        assert device.all_reduce(1) == first.join() == 3

    run(script, transport)


@pytest.mark.parametrize("x", [np.ones(1), [[1.0]]], ids=["native", "general"])
def test_a_call_belongs_to_the_step_that_issued_it(transport, x):
    def script(device, process):
        device.barrier()
        device._group.set_step(1)
        pending = device.all_reduce(x, wait=False)
        device._group.set_step(1 + device.rank)
        assert np.sum(pending.join()) == 3
        pending = device.all_reduce(x, wait=False)
        device._group.set_step(None)
        with pytest.raises(paradev.InvalidArgumentError, match="step"):
            pending.join()

    run(script, transport)


def test_a_bar_stops_an_issue_and_not_what_was_issued_before(transport):
    def script(device, process):
        pending = device.all_reduce(1, wait=False)
        with device._group.gate.barring("not here"):
            with pytest.raises(paradev.FailedPreconditionError, match="not here"):
                device.all_reduce(1, wait=False)
            assert pending.join() == 3
        assert device.all_reduce(2) == 6

    run(script, transport)
