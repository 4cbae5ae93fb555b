"""The rules of safe points, with no I/O: which copy may be overwritten, and which may be used.

Each rank has two slots in its host's vault, and each slot is in one `Phase`:

    EMPTY ──this rank has written its copies──> WHOLE ──all have agreed──> COUNTS
      ^──────────────a later safe point needs the slot──────────────────────┘

A new safe point never takes the slot of the last that counted. A rank votes only when its slot is
WHOLE, so one slot that COUNTS proves that all were. Whenever ranks or hosts die, the rest thus find
the new safe point or the last one, with all the copies that it had on their hosts.
"""

from __future__ import annotations

import enum
import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from paradev.collectives.membership.agenda import Stamp
from paradev.process.ids import Member, Rank
from paradev.transport.topology import Topology

Piece = tuple[str, Hashable]
"""What is held and moved as one: a field's name and a block's key, or one of the two below."""

FIELDS: Piece = ("", None)

# In units of the last safe point's cost. From 20 on it takes under 5% of the time.
_LEAST_INTERVAL, _USUAL_INTERVAL = 20, 30


def per_rank_of(member: Member) -> Piece:
    return "", member


class Point(NamedTuple):
    """What every slot says of the safe point that it has a part of."""

    stamp: Stamp
    loop: str
    step: int
    is_last: bool
    """Whether the loop had ended."""
    short_of: tuple[Member, ...]
    """As in a checkpoint: if the run had lost `per_rank` values, the members that it began with."""


class Phase(enum.IntEnum):
    EMPTY = 0
    WHOLE = 1
    COUNTS = 2


class Slots:
    """One rank's two slots. Each transition gives the slot whose phase must now be stored."""

    def __init__(self, phases: list[Phase], stamps: list[Stamp | None]) -> None:
        self.phases, self._stamps = phases, stamps
        self._new = 0

    def confirm(self, last: Stamp | None) -> int | None:
        """Notes that `last` counts, if this slot's writer died before it heard so."""
        for slot, stamp in enumerate(self._stamps):
            if stamp == last and self.phases[slot] is Phase.WHOLE:
                self.phases[slot] = Phase.COUNTS
                return slot
        return None

    def clear(self, last: Stamp | None) -> int:
        """Empties a slot for a new safe point. `last` is the one that must stay."""
        self._new = int(last is not None and self._stamps[0] == last)
        self.phases[self._new], self._stamps[self._new] = Phase.EMPTY, None
        return self._new

    def fill(self, stamp: Stamp) -> int:
        assert self.phases[self._new] is Phase.EMPTY
        self.phases[self._new], self._stamps[self._new] = Phase.WHOLE, stamp
        return self._new

    def count(self) -> int:
        assert self.phases[self._new] is Phase.WHOLE
        self.phases[self._new] = Phase.COUNTS
        return self._new


class Sighting(NamedTuple):
    """A slot that is not empty, as the first rank of its host reports it."""

    file: str
    point: Point
    phase: Phase
    pieces: list[Piece]


class Candidate(NamedTuple):
    """A safe point that counts, and what is left of it."""

    point: Point
    holders: dict[Piece, dict[Rank, str]]
    """For each piece, the ranks that can read a copy on their own host, and from which file."""
    missing: list[Piece]


def choose(
    hosts: Topology, sightings: Sequence[Iterable[Sighting]], loop: str, needed: Collection[Piece]
) -> Candidate | None:
    """Gives the loop's newest safe point that has all that is `needed`, or else its newest."""
    holders: defaultdict[Point, dict[Piece, dict[Rank, str]]] = defaultdict(dict)
    counting = set()
    for ranks in hosts.hosts:
        for file, point, phase, pieces in sightings[ranks[0]]:
            if point.loop == loop:
                found, readers = holders[point], dict.fromkeys(ranks, file)
                for piece in pieces:
                    found[piece] = found[piece] | readers if piece in found else readers
                if phase is Phase.COUNTS:
                    counting.add(point)
    candidates = [
        Candidate(point, holders[point], [piece for piece in needed if piece not in holders[point]])
        for point in counting
    ]
    return max(candidates, key=lambda each: (not each.missing, each.point.stamp), default=None)


def partners(hosts: Topology) -> dict[Rank, Rank]:
    """Gives each rank the one on another host that holds its second copies. One host has none.

    No rank holds those of two, unless a host has more than half of the ranks.
    """
    if len(hosts.hosts) == 1:
        return {}
    largest, *others = sorted(hosts.hosts, key=len, reverse=True)
    rest = [rank for ranks in others for rank in ranks]
    if len(largest) > len(rest):
        return dict([*zip(largest, itertools.cycle(rest)), *zip(rest, largest, strict=False)])
    return dict(zip(largest + rest, rest + largest, strict=True))


def sender_of(holders: Collection[Rank], receiver: Rank) -> Rank:
    """Gives the rank that supplies a piece: the receiver if it can, or else holders in turn."""
    return receiver if receiver in holders else list(holders)[receiver % len(holders)]


def is_due(cost: float, waited: float, last_step: float) -> bool:
    """Says if "auto" takes a safe point now. Unless one step is longer, it waits under 40 costs."""
    return waited >= max(_LEAST_INTERVAL * cost, _USUAL_INTERVAL * cost - last_step)
