"""The proof of a deadlock. A state machine with no I/O.

A rank that has waited long gives *testimony*: what it waits for, and how far it has come on each of
its devices. One rank *holds up* another if it has not entered the other's collective, or if all
that it has sent to the other's receive has arrived. A *knot* is a set of ranks that only each other
could free. None of them can be the first to go on, so the testimony need not be of one moment. A
rank that is busy, stopped or dead gives none, and so is in no knot.

A signal handler can still end a wait. So an `Inquiry` asks twice, and believes only what it has
heard both times. All those waits stood together at the moment of the second question.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from paradev.process.ids import Peer

Scope = Hashable
"""Names a series of calls and messages alike on all its ranks, such as a device's in one epoch."""
Place = tuple[int, float]
"""How far a series has come: the number of a call, and of a collective within that call."""
Knot = dict[Peer, set[Peer]]
"""For each rank of a cycle, those that hold it up."""

# The rounds of an inquiry begin short, to be quick, and grow long, to be cheap.
_FIRST_ROUND_SECONDS, _LONGEST_ROUND_SECONDS = 0.25, 1.0


class Wait(NamedTuple):
    """What one rank waits for."""

    scope: Scope
    ranks: Sequence[Peer]
    """All of the scope's, in order."""
    finished: int
    """The number of the last call that this rank has finished there."""
    label: str
    site: str
    place: Place | None = None
    """A rank that has come this far does not hold it up."""
    arrived: Mapping[Peer, int] | None = None
    """For a receive, the sources of which any one can end it, each with its count of messages."""
    advice: str = ""
    """How to avoid it in a guarded program. A device's waits have none of their own."""


class Standing(NamedTuple):
    """How far a rank has come in a scope."""

    reached: Place
    sent: Mapping[Peer, int]


class Testimony(NamedTuple):
    serial: int
    """Tells a wait from a later one that looks the same."""
    wait: Wait
    standings: Mapping[Scope, Standing]
    """Of the scopes that are open and have not failed. News of either end frees their waits."""
    doubt: str = ""
    """What else in this process could go on, and free a peer."""


def knots(witnesses: Mapping[Peer, Testimony]) -> list[Knot]:
    """Gives the cycles that nothing can free, without the ranks that only wait behind one."""
    stuck = _stuck(witnesses)
    reach = {peer: _reach(peer, stuck) for peer in stuck}
    closed = {r for peer, r in reach.items() if all(peer in reach[other] for other in r)}
    return [{peer: stuck[peer] for peer in peers} for peers in sorted(map(sorted, closed))]


def _stuck(witnesses: Mapping[Peer, Testimony]) -> Knot:
    """Strikes off each rank that could be freed, until the rest hold each other up."""
    stuck = {peer: _holders(peer, witnesses) for peer in witnesses}

    def is_held(peer: Peer) -> bool:
        sources = witnesses[peer].wait.arrived
        return bool(stuck[peer]) and stuck[peer].issuperset(sources or ())

    while freed := {peer for peer in stuck if not is_held(peer)}:
        stuck = {peer: holders - freed for peer, holders in stuck.items() if peer not in freed}
    return stuck


def _holders(waiter: Peer, witnesses: Mapping[Peer, Testimony]) -> set[Peer]:
    wait = witnesses[waiter].wait

    def holds_up(peer: Peer) -> bool:
        standing = witnesses[peer].standings.get(wait.scope)
        if standing is None or (wait.place and standing.reached >= wait.place):
            return False
        return wait.arrived is None or standing.sent.get(waiter, 0) <= wait.arrived[peer]

    needed = wait.ranks if wait.arrived is None else wait.arrived
    return set(filter(holds_up, witnesses.keys() & needed))


def _reach(start: Peer, stuck: Knot) -> frozenset[Peer]:
    found, fresh = {start}, {start}
    while fresh:
        fresh = set().union(*(stuck[peer] for peer in fresh)) - found
        found |= fresh
    return frozenset(found)


class Role(enum.Enum):
    LISTENING = enum.auto()
    """It leaves the asking to another rank, until its own turn comes."""
    ASKING = enum.auto()
    """It asks every peer, round after round."""


class Inquiry:
    """When a rank that waits asks its peers, and what it may believe of their answers.

    One rank's inquiry serves all. So ranks take their turns in order, a rank that is asked puts its
    turn off, and of two that ask the higher gives way. A peer has at most one question to answer,
    so nothing piles up for one that is slow, and an answer is never older than its question.
    """

    def __init__(self, own: Peer, size: int) -> None:
        self._own, self._delay = own, _LONGEST_ROUND_SECONDS * own / size
        self.role, self._due = Role.LISTENING, -math.inf
        self._round_seconds = _FIRST_ROUND_SECONDS
        self._unanswered: set[Peer] = set()
        self._earlier: dict[Peer, Testimony] = {}
        self._latest: dict[Peer, Testimony] = {}

    def begin_wait(self, now: float) -> None:
        self.role, self._due = Role.LISTENING, max(self._due, now + self._delay)

    def hear_question(self, peer: Peer, now: float) -> None:
        if peer < self._own or (peer > self._own and self.role is Role.LISTENING):
            self.role, self._due = Role.LISTENING, now + 1.5 * _LONGEST_ROUND_SECONDS + self._delay

    def hear_answer(self, peer: Peer, testimony: Testimony) -> None:
        self._unanswered.discard(peer)
        self._latest[peer] = testimony

    def is_due(self, now: float) -> bool:
        return now >= self._due

    def next_round(
        self, now: float, peers: Iterable[Peer]
    ) -> tuple[dict[Peer, Testimony], list[Peer]]:
        """Gives the testimony that the last two rounds share, and the peers to ask now."""
        was_stopped = now > self._due + _LONGEST_ROUND_SECONDS
        if self.role is Role.LISTENING or was_stopped:  # What it has heard is stale.
            self.role, self._round_seconds, self._latest = Role.ASKING, _FIRST_ROUND_SECONDS, {}
        confirmed = {p: said for p, said in self._latest.items() if self._earlier.get(p) == said}
        self._earlier, self._latest = self._latest, {}
        self._due = now + self._round_seconds
        self._round_seconds = min(2 * self._round_seconds, _LONGEST_ROUND_SECONDS)
        asked = [peer for peer in peers if peer not in self._unanswered]
        self._unanswered.update(asked)
        return confirmed, asked
