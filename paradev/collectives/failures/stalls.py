"""Gathers a device's flight record when it has stalled or failed, and marks the trace.

A rank reads the recorders of its own host itself. For another host it asks ranks there, which
answer for all their neighbours, dead or stuck ones included.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from paradev.diagnostics import flight, rings, stacks, tracing
from paradev.diagnostics.flight import History
from paradev.process import clock
from paradev.status import StatusError, UnavailableError, name_ranks

if TYPE_CHECKING:
    from paradev.collectives.group import Group

_PATIENCE_SECONDS = 0.5
_ASKED_PER_HOST, _MOST_STACKS = 2, 4


class _Question(NamedTuple):
    serial: int
    silent: list[int]
    wants_stack: bool
    histories: dict[int, History]
    """Of the asker's host, since it may have left by the time that it is asked in turn."""


class _Answer(NamedTuple):
    serial: int
    histories: dict[int, History]


class FlightRecords:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._serials = itertools.count()
        self._answers: dict[int, dict[int, dict[int, History]]] = {}  # by serial, then peer
        self._hearsay: dict[int, History] = {}
        self._records: dict[tuple[int, ...], str] = {}  # by culprits
        self._peers: list[int] = []
        self._failed_at: int | None = None
        self._marked: BaseException | None = None
        self.expects_losses = False
        """Whether a loop will retry after a loss, whose record each rank would take in vain."""
        rings.own()
        stacks.appoint_witness()
        tracing.serve(group.hub)
        group.handle(_Question, self._answer)
        group.handle(_Answer, self._note)

    def renew(self) -> None:
        """Opens the neighbours' recorders while they live, and names the epoch for the trace."""
        group, hub = self._group, self._group.hub
        self._hearsay, self._records, self._marked = {}, {}, None
        for peer in hub.neighbours.keys() & group.addresses.keys() - hub.dead:
            rings.of(hub.peers[peer].pid)
        members = [hub.peers[peer].member for peer in group.peers]
        identity = group.addresses[group.peers[0]], group.ledger.epoch, *members
        group.sequence.device, group.sequence.ranks = hash(identity) & 0xFFFFFFFF, group.size
        if group.ledger.epoch:
            self._mark_recovery()
        self._peers, self._failed_at = list(group.peers), None

    def explain(self, error: StatusError, record: str = "") -> None:
        """Adds the flight record to an abort's or a departure's error, as a note."""
        self.mark(error)
        if not record and not (self.expects_losses and isinstance(error, UnavailableError)):
            if error.ranks not in self._records:
                self._records[error.ranks] = self.record(error.ranks)
            record = self._records[error.ranks]
        if record:
            error.add_note(record)

    def mark(self, error: BaseException) -> None:
        if tracing.is_on() and self._marked is not error:
            self._marked, self._failed_at = error, self._failed_at or time.monotonic_ns()
            text = error.message if isinstance(error, StatusError) else str(error)
            tracing.mark("failure", type(error).__name__, text)

    def stall_warning(self, stuck: Collection[int], silent: list[int], is_shared: bool) -> str:
        """Where all ranks wait in one call, only the lowest adds the record to its warning."""
        group = self._group
        if is_shared and any(rank not in stuck for rank in range(group.rank)):
            return ""
        record = self.record(stuck, stuck, silent, None if is_shared else [group.rank, *stuck])
        return record and "\n" + record

    def record(
        self,
        culprits: Collection[int],
        stuck: Collection[int] = (),
        silent: Collection[int] = (),
        shown: list[int] | None = None,
    ) -> str:
        """All arguments are ranks. Those that are stuck show their stacks."""
        group, peers = self._group, list(self._group.peers)
        if group.is_lobby or not rings.of(group.hub.peers[group.hub.own].pid):
            return ""
        talkers = [peers[rank] for rank in sorted(stuck) if rank not in silent][:_MOST_STACKS]
        found = self._gather(talkers, [peers[rank] for rank in sorted(silent)])
        histories = {}
        for rank in shown or range(len(peers)):
            peer = peers[rank]
            unknown = f"no rank on host {group.hub.peers[peer].host} can tell"
            history = found.get(peer, History((), remark=unknown))
            if peer in group.hub.dead:
                history = history._replace(remark="dead" if history.lines else f"dead; {unknown}")
            histories[rank] = history
        return flight.render(histories, culprits)

    def _gather(self, talkers: list[int], silent: list[int]) -> dict[int, History]:
        group, hub = self._group, self._group.hub
        found, hosts = self._read_host(silent), self._informants(silent)
        serial, give_up = next(self._serials), clock.awake() + _PATIENCE_SECONDS
        answers = self._answers[serial] = {}
        try:
            for peer in {*talkers, *itertools.chain(*hosts)}:
                group.tell(peer, _Question(serial, silent, peer in talkers, found))
            for choices in [*hosts, *([peer] for peer in talkers)]:
                while clock.awake() < give_up and self._is_worth_waiting(choices, answers):
                    time.sleep(0.002)
                    hub.poll()
        finally:
            del self._answers[serial]
        with hub.lock:
            for histories in [*answers.values(), self._hearsay]:
                found = histories | found
                found |= {peer: history for peer, history in histories.items() if history.stack}
        return found

    def _is_worth_waiting(self, choices: list[int], answers: Collection[int]) -> bool:
        gone = self._group.ledger.departures
        return not any(peer in answers for peer in choices) and any(p not in gone for p in choices)

    def _informants(self, silent: list[int]) -> list[list[int]]:
        """Whom to ask on each other host. Ranks in the same place on their hosts ask each other."""
        group, hub = self._group, self._group.hub
        hosts: dict[str, list[int]] = {}
        for peer in group.peers:
            if peer == hub.own or (peer not in group.ledger.departures and peer not in silent):
                hosts.setdefault(hub.peers[peer].machine, []).append(peer)
        place = hosts.pop(hub.peers[hub.own].machine).index(hub.own)
        return [
            [peers[(place + step) % len(peers)] for step in range(_ASKED_PER_HOST)]
            for peers in hosts.values()
        ]

    def _read_host(self, silent: list[int]) -> dict[int, History]:
        group, neighbours = self._group, self._group.hub.neighbours
        probed = silent[:_MOST_STACKS]
        return {
            peer: history
            for peer in group.peers
            if peer in neighbours
            and (history := flight.history_of(neighbours[peer].pid, is_silent=peer in probed))
        }

    def _answer(self, peer: int, question: _Question, body: object) -> None:
        self._hearsay |= {p: History(history.lines) for p, history in question.histories.items()}
        # Getting stacks means reading source files, and waiting for a silent neighbour's dump.
        if question.wants_stack or question.silent:
            self._group.hub.defer(lambda: self._testify(peer, question))
        else:
            self._testify(peer, question)

    def _testify(self, peer: int, question: _Question) -> None:
        hub = self._group.hub
        if peer not in hub.neighbours:
            histories = self._read_host(question.silent)
        else:
            own = flight.history_of(hub.peers[hub.own].pid)
            histories = {hub.own: own} if own else {}
        if question.wants_stack and hub.own in histories:
            histories[hub.own] = histories[hub.own]._replace(stack=stacks.of_this_process())
        with hub.lock:
            if not self._group.closed_because:
                self._group.tell(peer, _Answer(question.serial, histories))

    def _note(self, peer: int, answer: _Answer, body: object) -> None:
        self._answers.get(answer.serial, {})[peer] = answer.histories

    def _mark_recovery(self) -> None:
        group = self._group

        def members(peers: set[int]) -> str:
            return name_ranks(group.hub.peers[peer].member for peer in peers)

        before, after = set(self._peers), set(group.peers)
        changes = [f"went on without {members(before - after)}"] if before - after else []
        if after - before:
            changes.append(f"joined by {members(after - before)}")
        tracing.mark("recovery", "recovered", " and ".join(changes) or "reset", self._failed_at)
