"""Orders of events that real jobs cannot be made to produce on demand."""

import math
from signal import SIGINT, SIGKILL, SIGTERM

import pytest

from paradev.launcher.policy import FINALIZE_SECONDS, SECONDS_BEFORE_KILL, STATUS_SECONDS, Policy


@pytest.fixture
def policy():
    return Policy(3, grace=10, announce=lambda message, ranks: None)


def test_stragglers_get_term_after_the_grace_period_and_then_kill(policy):
    policy.ended(1, 3)
    assert policy.advance(0) == policy.advance(9.9) == []
    assert policy.advance(10) == [(0, SIGTERM), (2, SIGTERM)]
    policy.ended(0, -SIGTERM)
    assert policy.advance(10 + SECONDS_BEFORE_KILL) == [(2, SIGKILL)]
    policy.ended(2, -SIGKILL)
    assert policy.exit_code(0) == 3
    assert [outcome.failed for outcome in policy.outcomes()] == [False, True, False]


def test_a_death_precedes_the_errors_it_causes_even_if_its_status_is_late(policy):
    policy.vanished(2, 0)
    policy.failed(0, 1, "peer died")
    policy.ended(2, -SIGKILL)
    assert policy.exit_code(0) == 137


@pytest.mark.parametrize("status_first", [True, False])
def test_recovery_may_come_before_or_after_the_status(policy, status_first):
    if status_first:
        policy.ended(1, -SIGKILL)
        policy.advance(0)
    policy.recovered(0, [1])
    assert policy.advance(1) == []
    policy.ended(1, -SIGKILL)
    policy.advance(2)
    assert (policy.deadline, policy.exit_code(0)) == (math.inf, 0)


def test_a_failure_after_a_recovery_counts(policy):
    policy.ended(1, -SIGKILL)
    policy.recovered(0, [1])
    policy.ended(2, 5)
    assert policy.exit_code(0) == 5


def test_an_evicted_rank_cannot_evict_the_survivors(policy):
    policy.recovered(0, [1])
    policy.recovered(1, [0, 2])
    assert [outcome.lost for outcome in policy.outcomes()] == [False, True, False]


def test_a_lost_rank_may_finish_but_does_not_outlast_the_job_for_long(policy):
    policy.recovered(0, [1])
    assert (policy.advance(0), policy.deadline) == ([], math.inf)
    policy.ended(0, 0)
    policy.ended(2, 0)
    assert policy.advance(100) == []
    assert policy.advance(110) == [(1, SIGTERM)]
    policy.ended(1, -SIGTERM)
    assert policy.exit_code(0) == 0


@pytest.mark.parametrize(
    "stop",
    [lambda p: p.set_resilient(0, False), lambda p: p.ended(0, 0), lambda p: p.failed(0, 1, "")],
)
def test_grace_starts_afresh_when_resilience_stops(policy, stop):
    policy.ended(1, 1)
    policy.advance(0)
    policy.set_resilient(0, True)
    assert policy.advance(100) == []
    stop(policy)
    policy.advance(200)
    assert policy.deadline == 210


def test_resilience_does_not_hold_off_an_interrupt(policy):
    policy.set_resilient(0, True)
    policy.interrupt(SIGINT)
    assert policy.advance(0) == [(rank, SIGINT) for rank in range(3)]
    assert policy.deadline == 10


def test_a_status_that_never_arrives_is_a_failure(policy):
    policy.ended(0, 0)
    policy.ended(1, 0)
    policy.vanished(2, 0)
    policy.advance(STATUS_SECONDS)
    assert (policy.finished, policy.exit_code(0)) == (True, 1)


def test_finalizing_is_cut_short_only_when_all_wait_for_a_deserter(policy):
    policy.ended(0, 0)
    policy.set_finalizing(1, True)
    assert policy.advance(0) == policy.advance(100) == []
    policy.set_finalizing(2, True)
    policy.advance(100)
    assert policy.advance(100 + FINALIZE_SECONDS) == [(1, SIGTERM), (2, SIGTERM)]


def test_a_start_that_completes_after_a_rank_has_left_is_no_failure(policy):
    policy.set_starting(0, True)
    assert policy.advance(0) == policy.advance(100) == []
    policy.ended(1, 0)
    policy.advance(101)
    policy.set_starting(0, False)
    assert (policy.advance(200), policy.exit_code(0)) == ([], 0)
