"""Ranks and spares that freeze or die while a job starts or ends."""

import math
from signal import SIGCONT, SIGKILL, SIGTERM

import pytest
from jobs import run_script

from paradev.launcher.policy import PATIENCE_SECONDS, START_SECONDS, STATUS_SECONDS, Policy

GRACE = 10
SPARE = 2


@pytest.fixture
def policy():
    return Policy(2, GRACE, lambda message, ranks: None, spares=1)


def signals_after(policy, seconds):
    """What is sent once things have stood still for so long, and no sooner."""
    assert policy.advance(0) == policy.advance(seconds - 0.1) == []
    return policy.advance(seconds)


def end(policy, *ranks, status=-SIGKILL):
    for rank in ranks:
        policy.ended(rank, status)


@pytest.mark.job
@pytest.mark.slow
def test_a_spare_that_dies_at_the_start_costs_no_restart(tmp_path):
    source = """
        import os
        if os.environ["PARADEV_MEMBER"] == "1":
            os.kill(os.getpid(), 9)
        import paradev
        with paradev.ParallelDevice() as device:
            print(device.size, os.environ["PARADEV_ATTEMPT"], os.environ["PARADEV_SPARES"])
    """
    result = run_script(tmp_path, source, 1, mpi="openmpi", options=["--spares", 1])
    assert (result.code, result.lines(0)) == (0, ["1 0 0"]), result


@pytest.mark.job
@pytest.mark.slow
def test_a_frozen_spare_does_not_hold_a_finished_job(tmp_path):
    source = """
        import os, signal, paradev
        with paradev.ParallelDevice() as device:
            [spare] = [peer for peer in device._group.hub.peers.values() if peer.member == 1]
            os.kill(spare.pid, signal.SIGSTOP)
            results = open("results", "w")
            results.write("never closed")
    """
    result = run_script(tmp_path, source, 1, mpi="openmpi", options=["--spares", 1, "--grace", 0])
    assert (result.code, (tmp_path / "results").read_text()) == (0, "never closed"), result


def test_a_spare_that_freezes_at_the_start_is_dropped(policy):
    policy.set_starting(0, True)
    policy.set_frozen(SPARE, True)
    assert signals_after(policy, PATIENCE_SECONDS) == [(rank, SIGKILL) for rank in range(3)]
    end(policy, 0, 1, SPARE)
    assert (policy.spares_in_the_way(), policy.exit_code(0)) == ([SPARE], 1)


@pytest.mark.parametrize(("spare_raised_too", "dropped"), [(False, [SPARE]), (True, [])])
def test_a_failed_opening_is_the_spares_fault_only_if_it_died(policy, spare_raised_too, dropped):
    for rank in range(3):
        policy.opening(rank, 60)
    for rank in range(2 + spare_raised_too):
        policy.failed(rank, 1, "the opening failed")
    end(policy, 0, 1, SPARE)
    assert policy.spares_in_the_way() == dropped


@pytest.mark.parametrize(
    ("spares_error", "members_error", "dropped"),
    [
        ("KeyboardInterrupt", None, [SPARE]),
        ("KeyboardInterrupt", "AbortedError", [SPARE]),
        ("InvalidArgumentError", "InvalidArgumentError", []),
        ("AbortedError", "KeyboardInterrupt", []),
    ],
)
def test_a_spare_that_raises_first_is_dropped_if_the_error_is_its_own(
    policy, spares_error, members_error, dropped
):
    for rank in range(3):
        policy.opening(rank, 60)
    policy.failed(SPARE, 1, "a traceback", spares_error)
    policy.advance(0)
    if members_error:
        policy.failed(0, 1, "a traceback", members_error)
    policy.advance(PATIENCE_SECONDS)
    assert policy.spares_in_the_way() == dropped


@pytest.mark.job
@pytest.mark.slow
def test_a_spare_that_raises_while_it_loads_mpi_costs_no_restart(tmp_path):
    source = """
        import os, sys, types, paradev
        def interrupt(name, *_):
            if name == "mpi4py.MPI":
                raise KeyboardInterrupt
        if os.environ["PARADEV_MEMBER"] == "1":
            sys.meta_path.insert(0, types.SimpleNamespace(find_spec=interrupt))
        with paradev.ParallelDevice() as device:
            print(device.size, os.environ["PARADEV_ATTEMPT"], os.environ["PARADEV_SPARES"])
    """
    result = run_script(tmp_path, source, 1, mpi="openmpi", options=["--spares", 1])
    assert (result.code, result.lines(0)) == (0, ["1 0 0"]), result


def test_a_member_that_is_killed_at_the_start_is_no_fault_of_the_spares(policy):
    for rank in range(3):
        policy.opening(rank, 60)
    end(policy, 0)
    assert signals_after(policy, GRACE) == [(1, SIGTERM), (SPARE, SIGTERM)]
    end(policy, 1, SPARE, status=-SIGTERM)
    assert (policy.spares_in_the_way(), policy.exit_code(0)) == ([], 137)


def test_a_rank_that_freezes_at_the_start_fails_the_job(policy):
    policy.set_starting(0, True)
    policy.set_frozen(1, True)
    assert signals_after(policy, GRACE) == [(rank, SIGKILL) for rank in range(3)]
    end(policy, 0, 1, SPARE)
    assert (policy.spares_in_the_way(), policy.exit_code(0)) == ([], 1)


@pytest.mark.parametrize(("timeout", "seconds"), [(1, START_SECONDS), (500, 500)])
def test_mpis_start_has_the_devices_deadline(policy, timeout, seconds):
    for rank in 0, SPARE:
        policy.opening(rank, timeout)
        policy.set_starting(rank, True)
    assert signals_after(policy, seconds) == [(rank, SIGKILL) for rank in range(3)]
    assert [outcome.failed for outcome in policy.outcomes()] == [False, True, False]


def test_a_rank_that_still_works_is_waited_for_unless_it_is_frozen(policy):
    end(policy, 0, SPARE, status=0)
    assert (policy.advance(0), policy.deadline) == ([], math.inf)
    policy.set_frozen(1, True)
    assert signals_after(policy, GRACE) == [(1, SIGKILL)]
    end(policy, 1)
    assert policy.exit_code(0) == 1


def test_ranks_that_are_all_stopped_are_left_alone(policy):
    for rank in range(3):
        policy.set_frozen(rank, True)
    assert (policy.advance(0), policy.deadline) == ([], math.inf)


def test_finished_ranks_are_freed_and_not_killed(policy):
    policy.script_finished(0)
    policy.script_finished(1)
    policy.set_frozen(1, True)
    assert signals_after(policy, GRACE) == [(SPARE, SIGKILL), (1, SIGCONT)]
    assert policy.take_notices() == ["absent 0", "absent 1", "absent 2"]
    end(policy, 0, 1, status=0)
    end(policy, SPARE)
    assert policy.exit_code(0) == 0


def test_only_a_rank_that_had_not_finished_is_announced_as_dead(policy):
    policy.script_finished(0)
    policy.vanished(0, 0)
    policy.vanished(1, 0)
    assert (policy.take_notices(), policy.take_notices()) == (["dead 1"], [])


def test_a_rank_that_cannot_be_killed_does_not_hold_the_job(policy):
    end(policy, 0, SPARE, status=3)
    assert signals_after(policy, GRACE) == [(1, SIGTERM)]
    assert policy.advance(20) == [(1, SIGKILL)]
    policy.advance(20 + STATUS_SECONDS)
    assert (policy.finished, policy.exit_code(0)) == (True, 3)
