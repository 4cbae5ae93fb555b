"""Each protocol is broken on purpose, and the check that passes it otherwise must object."""

import math

import pytest

from paradev.collectives.call import Call
from paradev.collectives.ledger import Abort
from paradev.collectives.membership.consensus import Consensus
from paradev.collectives.messenger import Messenger
from paradev.native import _native
from paradev.recovery.replicas import Replicas
from paradev.recovery.spares import Spares
from simulation import scenarios
from simulation.sweep import Scenario, Violation, one_death
from simulation.world import Kill, Partition

pytestmark = [pytest.mark.simulation, pytest.mark.usefixtures("simulated")]

ABORT = Scenario(scenarios.abort_and_reset, scenarios.check_abort, "aaa")
ADMISSION = Scenario(scenarios.train, scenarios.check_admission, "aaa", spares=1)


def test_an_abort_that_misses_a_rank_is_caught(monkeypatch):
    def tell(messenger, peer, message, body=None, real=Messenger.tell):
        if not (isinstance(message, Abort) and peer == 2):
            real(messenger, peer, message, body)

    monkeypatch.setattr(Messenger, "tell", tell)
    with pytest.raises(Violation, match=r"^(a rank waited for a deadline|member \d raised)"):
        ABORT.sweep(one_death)


def test_data_of_an_aborted_call_that_outlives_the_reset_is_caught(monkeypatch):
    def verify_many():
        for seed in range(200):
            ABORT.verify(seed)

    def link_without_numbers(wire, sequence, *rest, real=_native.Link):
        return real(wire, _native.Sequence(), *rest)

    monkeypatch.setattr(_native, "Link", link_without_numbers)
    with pytest.raises(Violation, match=r"^(a sum is wrong|member \d raised)"):
        verify_many()


def test_a_commit_without_its_second_round_is_caught(monkeypatch):
    monkeypatch.setattr(Call, "meet", lambda call: None)
    scenario = Scenario(scenarios.train, scenarios.check_history, "aa")

    def verify_many():
        """A fork needs the last vote of a rank that has committed to be lost, which is rare."""
        messages = scenario.verify(0).processes[0].sent
        for seed in range(2000):
            scenario.verify(seed, [Kill(seed % 2, seed // 2 % messages)])

    with pytest.raises(Violation, match=r"^step \d forked"):
        verify_many()


def test_a_commit_without_a_majority_is_caught(monkeypatch):
    monkeypatch.setattr(Consensus, "has_majority", True)
    scenario = Scenario(scenarios.train, scenarios.check_partition, "aabb", timeout=1)
    with pytest.raises(Violation, match=r"^step \d forked"):
        scenario.verify(0, [Partition(0, 12, (0, 1), math.inf)])


def test_a_spare_that_offers_its_initial_values_is_caught(monkeypatch):
    def offer(replicas, start, weights, real=Replicas._offer):
        replicas._is_newcomer = False
        return real(replicas, start, weights)

    def holders_die(scenario, member, message, random):
        return [Kill(0, 14), Kill(1, message, after_a_death=True)]

    monkeypatch.setattr(Replicas, "_offer", offer)
    with pytest.raises(Violation, match=r"^step \d has the wrong state"):
        ADMISSION.sweep(holders_die)


def test_an_admission_that_the_spare_never_hears_of_is_caught(monkeypatch):
    def welcome(spares, newcomers):
        spares.waiting = [peer for peer in spares.waiting if peer not in newcomers]

    monkeypatch.setattr(Spares, "welcome", welcome)
    with pytest.raises(Violation, match=r"^member 2 evicted"):
        ADMISSION.sweep(one_death)
