"""The agreement's state machine alone, through seeded interleavings."""

import itertools
import random
from collections import defaultdict, deque

import pytest

from paradev.collectives.membership.consensus import Consensus, Decision
from simulation.sweep import ROUNDS, runs

pytestmark = pytest.mark.simulation

SEEDS = range(1000 * ROUNDS)


class Assembly:
    def __init__(self, size, accepted=None):
        self.members, self.dead, self.stopped = list(range(size)), set(), set()
        self.links = defaultdict(deque)
        self.machines = [
            Consensus(self.members, own, f"vote {own}", (accepted or {}).get(own), self._port(own))
            for own in self.members
        ]

    def _port(self, own):
        return lambda peer, message: self.links[own, peer].append(message)

    def undecided(self):
        out = self.dead | self.stopped
        return [own for own in self.members if own not in out and not self.machines[own].decision]

    def busy_links(self):
        listeners = self.undecided()
        return [link for link, queue in self.links.items() if queue and link[1] in listeners]

    def deliver(self, source, dest):
        self.machines[dest].receive(source, self.links[source, dest].popleft())

    def exclude(self, own, gone=(), suspects=()):
        for peer in gone:
            self.links[peer, own].clear()
        self.machines[own].exclude(dict.fromkeys(gone, "died"), set(suspects))
        if not self.machines[own].has_majority:
            self.stopped.add(own)

    def settle(self, side):
        while links := [link for link in self.busy_links() if set(side).issuperset(link)]:
            self.deliver(*links[0])

    def decisions(self):
        return [machine.decision for machine in self.machines if machine.decision]


def play(seed, *, deaths, suspicions):
    """Ranks die, and are suspected for no reason. Then all is calm, and the rest must decide."""
    runs["interleavings of the agreement"] += 1
    chance = random.Random(seed)
    size = chance.randint(2, 5)
    smooth = Decision({own: f"vote {own}" for own in range(size)}, {}, True)
    share = chance.choice([0, 0, 0.5, 1])
    holders = [own for own in range(size) if chance.random() < share]
    assembly = Assembly(size, dict.fromkeys(holders, smooth))
    for machine in assembly.machines:
        machine.dead_may_have_decided = suspicions > 0
    deaths, suspicions = chance.randint(0, deaths(size)), chance.randint(0, suspicions)
    for own in assembly.members:
        assembly.exclude(own)
    for _ in range(chance.randrange(20 * size)):
        if not assembly.undecided():
            break
        own, draw = chance.choice(assembly.undecided()), chance.random()
        if draw < 0.06 and len(assembly.dead) < deaths:
            assembly.dead.add(chance.choice(assembly.members))
        elif draw < 0.2 and assembly.dead:
            assembly.exclude(own, gone=[chance.choice(sorted(assembly.dead))])
        elif draw < 0.35 and suspicions:
            suspicions -= 1
            assembly.exclude(own, suspects=[chance.choice(assembly.members)])
        elif links := assembly.busy_links():
            assembly.deliver(*chance.choice(links))
    for own in assembly.undecided():
        assembly.exclude(own, gone=assembly.dead)
    for turn in itertools.count():
        assert turn < 2000, f"seed {seed} never ends"
        if links := assembly.busy_links():
            assembly.deliver(*chance.choice(links))
        elif waiting := assembly.undecided():
            leaders = [own for own in waiting if assembly.machines[own].is_coordinator]
            own = chance.choice(leaders or waiting)
            assembly.exclude(own, suspects=assembly.machines[own].awaited())
        else:
            break
    decisions = assembly.decisions() + [smooth] * (len(holders) == size)
    assert all(decision == decisions[0] for decision in decisions), f"seed {seed} forked"
    for decision in decisions:
        assert all(vote == f"vote {own}" for own, vote in decision.votes.items())
    return assembly


def test_any_number_of_deaths_leaves_one_decision_with_every_survivor_in_it():
    for seed in SEEDS:
        assembly = play(seed, deaths=lambda size: size - 1, suspicions=0)
        for own in set(assembly.members) - assembly.dead:
            assert own in assembly.machines[own].decision.votes, f"seed {seed}"


def test_false_suspicions_and_any_deaths_never_give_two_decisions():
    for seed in SEEDS:
        play(seed, deaths=lambda size: size - 1, suspicions=6)


def test_ranks_that_suspect_each_other_in_a_ring_still_decide():
    assembly = Assembly(3)
    for own in assembly.members:
        assembly.exclude(own, suspects=[(own + 1) % 3])
    for _ in range(200):
        for link in assembly.busy_links()[:1]:
            assembly.deliver(*link)
    assert len(assembly.decisions()) == 3


@pytest.mark.parametrize(("gone", "suspects"), [([0, 1], [2]), ([0, 1, 2], [])])
def test_a_minority_stops_when_the_majority_dies_behind_a_partition(gone, suspects):
    assembly = Assembly(5)
    for own in 0, 1, 2:
        assembly.exclude(own, suspects=[3, 4])
    assembly.settle([0, 1, 2])
    for own in 3, 4:
        assembly.machines[own].dead_may_have_decided = True
        assembly.exclude(own, gone=gone, suspects=suspects)
    assembly.settle([3, 4])
    assert [list(decision.votes) for decision in assembly.decisions()] == [[0, 1, 2]] * 3
    assert assembly.stopped == {3, 4}


def test_the_check_catches_a_coordinator_that_ignores_what_was_accepted(monkeypatch):
    def choose_afresh(self):
        return Decision({peer: self._promises[peer].vote for peer in self._active()}, {})

    monkeypatch.setattr(Consensus, "_choose", choose_afresh)
    with pytest.raises(AssertionError, match="forked"):
        test_any_number_of_deaths_leaves_one_decision_with_every_survivor_in_it()
