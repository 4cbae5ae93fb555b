"""What one rank knows about failures on a device. A state machine with no I/O.

Calls are numbered alike on all ranks, and every failure says which numbers it concerns:

* An `Abort` concerns all from its start, until a reset begins the next epoch.
  A reset that fails begins one too, aborted from number 0, so that ranks count resets alike.
* A `Departure` concerns all that the rank had not finished, until a shrink drops the rank.
* A `Report` concerns one call. Each rank answers it with its own, so that all tell one story.

Ranks appear here as peers of the hub, which keep their ids when a device is renumbered.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from paradev.process.ids import Peer, Rank
from paradev.status import Code, Status
from paradev.values.nests import Leaf


class Abort(NamedTuple):
    """Fails every call of an epoch from number `start` on."""

    epoch: int
    start: int
    status: Status
    culprits: tuple[Peer, ...]
    is_weak: bool = False
    """Only there to free waiting peers, so any other cause makes the better error."""


class Deadlock(Status):
    """The status of an abort for a deadlock. No rank was late, and a retry would end alike."""


class Manner(enum.Enum):
    LEFT = enum.auto()
    RAISED = enum.auto()
    DIED = enum.auto()


class Departure(NamedTuple):
    """A rank is gone for good, having finished the calls up to number `finished`."""

    manner: Manner
    finished: int
    status: Status
    is_knock_on: bool = False
    """The rank ended with the error that another's departure gave it, on whatever device."""
    agreements: int = 0
    """How many agreements it had concluded."""


DEATH = Departure(Manner.DIED, -1, Status(Code.UNAVAILABLE))


class Casualty(NamedTuple):
    """A peer's death has made the sender give a call up.

    Others may have heard only that the peer left with the call finished, and would go on waiting.
    """

    peer: Peer


class Description(NamedTuple):
    """What one rank passed to a call. It is made only when the call has failed."""

    facts: dict[str, str]
    """On which ranks must agree, the most basic first."""
    leaves: dict[str, Leaf] | None = None
    """By path. None where a rank need not pass anything."""
    site: str = ""
    has_free_rows: bool = False


def label(kind: str | None, number: int, name: object) -> str:
    """How errors name a call."""
    return f"{kind} #{number}" + ("" if name is None else f' "{name}"')


class Report(NamedTuple):
    """One rank's side of a call that has failed."""

    number: int
    description: Description
    status: Status | None
    """None if the rank has no error of its own."""
    is_final: bool
    """Some ranks may have completed the call, so nobody can wait for every report."""
    absentees: tuple[Rank, ...] = ()
    """The ranks to blame in place of the sender, which gave up waiting for them."""


class Noticed(NamedTuple):
    """The sender has met a departure, so whatever it does next is a consequence."""

    epoch: int
    culprits: tuple[Peer, ...]
    """Empty until the sender has settled on them."""


class Reset(NamedTuple):
    """The sender has called `reset_collectives`, as its call of this number."""

    epoch: int
    number: int


News = Abort | Casualty | Departure | Noticed | Report | Reset


class Ledger:
    """The news of failures that has reached this rank. The hub's lock guards changes to it."""

    def __init__(self, peers: list[Peer]) -> None:
        self.peers = peers
        self.epoch = 0
        self.agreements = 0
        """How many this rank has concluded, which is also the serial of the next."""
        self.departures: dict[Peer, Departure] = {}
        self.stoppages: list[Abort | Departure] = []
        """The lasting failures, in order of arrival. Each stops every call from some number on."""
        self._reports: dict[int, dict[Peer, Report]] = {}
        self._notices: list[tuple[Peer, Noticed]] = []
        self._consequences: set[Peer] = set()  # peers that left after noticing a departure
        self._casualties: set[Peer] = set()
        self._resets: dict[int, dict[Peer, int]] = {}

    def record(self, peer: Peer, news: News) -> None:
        if isinstance(news, Report):
            self._reports.setdefault(news.number, {}).setdefault(peer, news)
        elif isinstance(news, Casualty):
            if news.peer not in self._casualties:
                self._casualties.add(news.peer)
                self.record(news.peer, self.departures.pop(news.peer, DEATH)._replace(finished=-1))
        elif isinstance(news, Departure):
            if peer not in self.departures:
                self.departures[peer] = news
                if news.is_knock_on or peer in self.noticers():
                    self._consequences.add(peer)
                if peer in self.peers:
                    self.stoppages.append(news)
        elif news.epoch < self.epoch:
            return
        elif isinstance(news, Abort):
            # One that starts no sooner than an earlier one could never be the first to apply.
            if not any(_covers(event, news) for event in self.stoppages):
                self.stoppages.append(news)
        elif isinstance(news, Noticed):
            self._notices.append((peer, news))
        else:
            self._resets.setdefault(news.epoch, {}).setdefault(peer, news.number)

    def stoppage(self, number: int) -> Abort | Departure | None:
        """The first lasting failure that concerns a call."""
        weak = None
        for event in self.stoppages:
            if isinstance(event, Departure):
                if event.finished < number:
                    return event
            elif event.epoch == self.epoch and event.start <= number:
                if not event.is_weak:
                    return event
                weak = weak or event
        return weak

    def untold_deaths(self) -> list[Peer]:
        dead = (peer for peer, gone in self.departures.items() if gone.manner is Manner.DIED)
        return [peer for peer in dead if peer in self.peers and peer not in self._casualties]

    def has_told_death(self) -> bool:
        """Whether some rank has announced a death, which frees all from every call."""
        told = self._casualties.intersection(self.peers)
        return any(self.departures[peer].manner is Manner.DIED for peer in told)

    def pair_stoppage(self) -> Abort | Departure | None:
        """The same for sends and receives, which do not need a rank that has simply left."""
        events = [
            event
            for event in self.stoppages
            if (event.epoch == self.epoch if isinstance(event, Abort) else not _has_left(event))
        ]
        return min(events, key=lambda e: isinstance(e, Abort) and e.is_weak, default=None)

    def reports(self, number: int) -> dict[Peer, Report]:
        return self._reports.get(number, {})

    def has_all_reports(self, number: int) -> bool:
        reports = self.reports(number)
        return any(report.is_final for report in reports.values()) or all(
            peer in reports or peer in self.departures for peer in self.peers
        )

    def forget_reports_before(self, number: int) -> None:
        if self._reports:
            self._reports = {at: found for at, found in self._reports.items() if at >= number}

    def noticers(self) -> set[Peer]:
        return {peer for peer, notice in self._notices if notice.epoch == self.epoch}

    def settled_culprits(self) -> tuple[Peer, ...]:
        """Those that some rank has already named to its user."""
        named = (notice.culprits for _, notice in self._notices if notice.epoch == self.epoch)
        return next(filter(None, named), ())

    def everyone_is_accounted_for(self) -> bool:
        return self.noticers().union(self.departures).issuperset(self.peers)

    def culprits(self) -> tuple[Peer, ...]:
        return self.causes_among([peer for peer in self.peers if peer in self.departures])

    def causes_among(self, gone: Sequence[Peer]) -> tuple[Peer, ...]:
        """The departed ranks that are the cause and not a consequence."""
        causes = [peer for peer in gone if peer not in self._consequences] or gone
        return tuple([peer for peer in causes if not _has_left(self.departures[peer])] or causes)

    def has_noticer_before(self, peer: Peer) -> bool:
        """Whether a lower rank has met the departure too, and so is about to name the culprits."""
        lower = self.peers[: self.peers.index(peer)]
        return bool(self.noticers().intersection(lower).difference(self.departures))

    def failed_reset(self) -> Abort | None:
        """Why a rank gave up on the reset that began this epoch."""
        aborts = (event for event in self.stoppages if isinstance(event, Abort))
        return next((a for a in aborts if a.epoch == self.epoch and a.start == 0), None)

    def missing_resets(self) -> list[Peer]:
        return [peer for peer in self.peers if peer not in self._resets.get(self.epoch, {})]

    def highest_reset_number(self) -> int:
        return max(self._resets[self.epoch].values())

    def renew(self, epoch: int, peers: list[Peer]) -> None:
        """Begins an epoch. What faster ranks have already said about it stays."""
        self.epoch, self.peers = epoch, peers
        self._resets = {at: numbers for at, numbers in self._resets.items() if at >= epoch}
        self._notices = [(peer, notice) for peer, notice in self._notices if notice.epoch >= epoch]
        self._consequences.clear()
        aborts = [e for e in self.stoppages if isinstance(e, Abort) and e.epoch >= epoch]
        self.stoppages = [
            *(gone for peer, gone in self.departures.items() if peer in peers),
            *aborts,
        ]


def is_deadline(stoppage: Abort | Departure | None) -> bool:
    return isinstance(stoppage, Abort) and stoppage.status.code is Code.DEADLINE_EXCEEDED


def _has_left(departure: Departure) -> bool:
    return departure.manner is Manner.LEFT


def _covers(old: Abort | Departure, new: Abort) -> bool:
    return (
        isinstance(old, Abort)
        and old.epoch == new.epoch
        and old.start <= new.start
        and old.is_weak <= new.is_weak
    )
