"""Finds out where the ranks are when a device has stalled or failed.

A roll call asks each rank which call it is in. A flight record shows the last calls of all ranks.
Each rank's progress thread answers for it, so a rank that is merely busy still answers.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

from paradev.collectives.call import Calls
from paradev.collectives.ledger import label
from paradev.collectives.messenger import Messenger, Reply
from paradev.diagnostics import flight, recorder, stacks, tracing
from paradev.diagnostics.flight import History
from paradev.process.ids import Peer, Rank
from paradev.status import StatusError, UnavailableError, name_ranks

_ASKED_PER_HOST, _MOST_STACKS = 2, 4

Histories = dict[Peer, History]


class _PlaceRequest(NamedTuple):
    """Asks a rank for its `_Place`."""


class _Place(NamedTuple):
    number: int
    finished: int
    is_inside: bool
    label: str


class RollCall:
    """Names the ranks that hold up a wait."""

    def __init__(self, messenger: Messenger, calls: Calls) -> None:
        self._messenger, self._calls = messenger, calls
        messenger.answer(_PlaceRequest, self._answer)

    def absentees(
        self, ranks: list[Rank], number: int | None
    ) -> tuple[dict[Rank, str], list[Rank]]:
        """Says where each of these ranks is, and which of them did not answer.

        Those that wait in call `number` too are left out. Across hosts a rank that stops halfway
        lets some finish the call and leaves others in it. Those that have done their part are not
        named, nor those that wait for a rank that is.
        """
        messenger = self._messenger
        peers = {messenger.view.peers[rank]: rank for rank in ranks}
        questions = dict.fromkeys(peers, _PlaceRequest())
        answers: dict[Peer, _Place] = messenger.ask(questions, lambda got: len(got) == len(peers))
        places: dict[Rank, str] = {}
        waiting = places if number is None else {}
        for peer, rank in peers.items():
            answer, host = answers.get(peer), messenger.hub.peers[peer].host
            if answer is None:
                places[rank] = f"{self._calls.place_of(rank)}; it is stopped, or holds the GIL"
            elif number is not None and answer.finished >= number:
                continue
            elif answer.number == 0:
                places[rank] = f"host {host}, no collective yet"
            elif not answer.is_inside:
                places[rank] = f"host {host}, last op {answer.label}"
            elif answer.number != number or len(peers) == 1:
                waiting[rank] = f"host {host}, inside {answer.label}"
        return places or waiting, [rank for peer, rank in peers.items() if peer not in answers]

    def _answer(self, peer: Peer, request: _PlaceRequest, reply: Reply) -> None:
        calls, now = self._calls, self._calls.sequence
        last = label(now.kind, now.number, now.name)
        reply(_Place(now.number, calls.finished, calls.is_waiting, last))


class _HistoryRequest(NamedTuple):
    """Asks a rank for the `Histories` of its host."""

    silent: list[Peer]
    wants_stack: bool
    histories: Histories
    """Those of the asker's host, since it may have left by the time that it is asked in turn."""


class FlightRecords:
    """Gathers a device's flight record for errors and warnings, and marks failures in the trace.

    A rank reads the recorders of its own host itself. For another host it asks ranks there, which
    answer for all their neighbours, dead or stuck ones included.
    """

    def __init__(self, messenger: Messenger) -> None:
        self._messenger, self._hub = messenger, messenger.hub
        self._heard: Histories = {}  # from the requests of others
        self._records: dict[tuple[Rank, ...], str] = {}  # by culprits
        self._peers: list[Peer] = []
        self._failed_at: int | None = None
        self._marked: BaseException | None = None
        self.expects_losses = False
        """Whether a loop will retry after a loss, whose record each rank would take in vain."""
        recorder.own()
        stacks.appoint_witness()
        tracing.serve(messenger.hub)
        messenger.answer(_HistoryRequest, self._answer)

    def begin_epoch(self) -> None:
        """Opens the neighbours' recorders while they live, and marks a recovery in the trace."""
        view, hub = self._messenger.view, self._hub
        self._heard, self._records, self._marked = {}, {}, None
        for peer in hub.neighbours.keys() & self._messenger.addresses.keys() - hub.dead:
            recorder.of(hub.peers[peer].pid)
        if view.epoch:
            self._mark_recovery(set(self._peers), set(view.peers))
        self._peers, self._failed_at = view.peers, None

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

    def stall_warning(self, stuck: Collection[Rank], silent: list[Rank], is_shared: bool) -> str:
        """Where all ranks wait in one call, only the lowest adds the record to its warning."""
        own = self._messenger.view.rank
        if is_shared and any(rank not in stuck for rank in range(own)):
            return ""
        record = self.record(stuck, stuck, silent, None if is_shared else [own, *stuck])
        return record and "\n" + record

    def record(
        self,
        culprits: Collection[Rank],
        stuck: Collection[Rank] = (),
        silent: Collection[Rank] = (),
        shown: list[Rank] | None = None,
    ) -> str:
        """Gives the flight record as text. The ranks that are stuck show their stacks."""
        hub, peers = self._hub, self._messenger.view.peers
        if self._messenger.is_lobby or not recorder.of(hub.peers[hub.own].pid):
            return ""
        talkers = [peers[rank] for rank in sorted(stuck) if rank not in silent][:_MOST_STACKS]
        found = self._gather(talkers, [peers[rank] for rank in sorted(silent)])
        histories = {}
        for rank in shown or range(len(peers)):
            peer = peers[rank]
            unknown = f"no rank on host {hub.peers[peer].host} can tell"
            history = found.get(peer, History((), remark=unknown))
            if peer in hub.dead:
                history = history._replace(remark="dead" if history.lines else f"dead; {unknown}")
            histories[rank] = history
        return flight.render(histories, culprits)

    def _gather(self, talkers: list[Peer], silent: list[Peer]) -> Histories:
        found, hosts = self._read_host(silent), self._informants(silent)
        gone = self._messenger.ledger.departures

        def is_enough(answers: Mapping[Peer, Histories]) -> bool:
            return all(
                any(peer in answers for peer in choices) or all(peer in gone for peer in choices)
                for choices in [*hosts, *([peer] for peer in talkers)]
            )

        asked = {*talkers, *itertools.chain(*hosts)}
        requests = {peer: _HistoryRequest(silent, peer in talkers, found) for peer in asked}
        answers = self._messenger.ask(requests, is_enough)
        with self._hub.lock:
            for histories in [*answers.values(), self._heard]:
                found = histories | found
                found |= {peer: history for peer, history in histories.items() if history.stack}
        return found

    def _informants(self, silent: list[Peer]) -> list[list[Peer]]:
        """Whom to ask on each other host. Ranks in the same place on their hosts ask each other."""
        hub, gone = self._hub, self._messenger.ledger.departures
        hosts: dict[str, list[Peer]] = {}
        for peer in self._messenger.view.peers:
            if peer == hub.own or (peer not in gone and peer not in silent):
                hosts.setdefault(hub.peers[peer].machine, []).append(peer)
        place = hosts.pop(hub.peers[hub.own].machine).index(hub.own)
        return [
            [peers[(place + step) % len(peers)] for step in range(_ASKED_PER_HOST)]
            for peers in hosts.values()
        ]

    def _read_host(self, silent: list[Peer]) -> Histories:
        neighbours, probed = self._hub.neighbours, silent[:_MOST_STACKS]
        return {
            peer: history
            for peer in self._messenger.view.peers
            if peer in neighbours
            and (history := flight.history_of(neighbours[peer].pid, is_silent=peer in probed))
        }

    def _answer(self, peer: Peer, request: _HistoryRequest, reply: Reply) -> None:
        self._heard |= {p: History(history.lines) for p, history in request.histories.items()}
        # Getting stacks means reading source files, and waiting for a silent neighbour's dump.
        if request.wants_stack or request.silent:
            self._hub.defer(lambda: reply(self._histories_for(peer, request)))
        else:
            reply(self._histories_for(peer, request))

    def _histories_for(self, peer: Peer, request: _HistoryRequest) -> Histories:
        hub = self._hub
        if peer not in hub.neighbours:
            histories = self._read_host(request.silent)
        else:
            own = flight.history_of(hub.peers[hub.own].pid)
            histories = {hub.own: own} if own else {}
        if request.wants_stack and hub.own in histories:
            histories[hub.own] = histories[hub.own]._replace(stack=stacks.of_this_process())
        return histories

    def _mark_recovery(self, before: set[Peer], after: set[Peer]) -> None:
        def members(peers: set[Peer]) -> str:
            return name_ranks(map(self._messenger.member_of, peers))

        changes = [f"went on without {members(before - after)}"] if before - after else []
        if after - before:
            changes.append(f"joined by {members(after - before)}")
        tracing.mark("recovery", "recovered", " and ".join(changes) or "reset", self._failed_at)
