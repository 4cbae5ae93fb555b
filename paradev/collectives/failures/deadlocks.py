"""The I/O around the proof of a deadlock: a process's `Detector`, and each device's `Waits`.

A wait takes part by calling `Detector.attend` each time it has found that it must go on. Only then
does a process answer questions, so a wait needs no mark of its end, and a brief one costs nothing.
"""

from __future__ import annotations

import logging
import math
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Protocol

from paradev.collectives.call import KERNEL, Calls, Watch
from paradev.collectives.failures import errors
from paradev.collectives.failures.proof import (
    Inquiry,
    Knot,
    Place,
    Scope,
    Standing,
    Testimony,
    Wait,
    knots,
)
from paradev.collectives.ledger import Abort, Deadlock
from paradev.native import _native
from paradev.process import threads
from paradev.process.frames import call_site
from paradev.process.ids import Peer
from paradev.status import Code
from paradev.transport.hub import Hub

_LONG_WAIT_SECONDS = 1.0

_detectors: weakref.WeakKeyDictionary[Detector, None] = weakref.WeakKeyDictionary()


class Charge(NamedTuple):
    """What a deadlock means for one of the scopes in which its ranks wait."""

    status: Deadlock
    culprits: tuple[Peer, ...]
    finished: int
    """The number of the last call that it leaves good."""
    serials: Mapping[Peer, int]
    """Which wait of each culprit it concerns."""


class Party(Protocol):
    """Something in which ranks wait for each other. Its methods run under the hub's lock."""

    def standings(self) -> Mapping[Scope, Standing]: ...

    def doubt(self) -> str:
        """Names what could free a peer while the calling thread waits, or else is empty.

        It may be called under another communicator's lock instead.
        """

    def joiners(self) -> Collection[int]:
        """Gives the threads that only wait for the calling thread's call."""

    def convict(self, charges: Mapping[Scope, Charge]) -> bool:
        """Ends the waits of its own scopes among these, and says whether that is news."""


class _Question(NamedTuple):
    """Asks for a `Testimony`, now or whenever the peer next waits long."""


class _Verdict(NamedTuple):
    charges: dict[Scope, Charge]


class Detector:
    """Speaks for all the parties of a process on one communicator. The hub's lock guards it."""

    def __init__(self, hub: Hub) -> None:
        self._hub, self._inquiry = hub, Inquiry(hub.own, hub.size)
        self._parties: weakref.WeakKeyDictionary[Party, None] = weakref.WeakKeyDictionary()
        self._askers: set[Peer] = set()
        self.watch: Watch | None = None
        """Of the latest long wait, whose number among them is `serial`."""
        self.serial, self._attended_at = 0, -math.inf
        self._warned: set[frozenset[str]] = set()  # the lines of each cycle
        _detectors[self] = None
        hub.services |= dict.fromkeys([_Question, Testimony, _Verdict], self)

    @classmethod
    def for_party(cls, party: Party, hub: Hub) -> Detector:
        """Gives the hub's detector, which from now on speaks for this party too."""
        with hub.lock:
            found = hub.services.get(_Question)
            detector = found if isinstance(found, cls) else cls(hub)
            detector._parties[party] = None
        return detector

    def __call__(self, peer: Peer, message: _Question | Testimony | _Verdict, body: object) -> None:
        if isinstance(message, _Question):
            self._askers.add(peer)
            self._inquiry.hear_question(peer, self._hub.clock.monotonic())
        elif isinstance(message, Testimony):
            self._inquiry.hear_answer(peer, message)
        else:
            self._enforce(peer, message)

    def attend(self, watch: Watch, describe: Callable[[], Wait]) -> None:
        """Declares that the calling thread still waits, and that only a peer can end that."""
        if watch.waited < _LONG_WAIT_SECONDS:
            return
        hub, inquiry, warning = self._hub, self._inquiry, ""
        with hub.lock:
            now = hub.clock.monotonic()
            if watch is not self.watch:
                if now < self._attended_at + _LONG_WAIT_SECONDS / 2:  # Another thread has the word.
                    return
                self.watch, self.serial = watch, self.serial + 1
                inquiry.begin_wait(now)
            self._attended_at = now
            if inquiry.is_due(now):
                witnesses, asked = inquiry.next_round(now, self._peers())
                warning = self._judge(witnesses)
                for peer in asked:
                    hub.ask_service(peer, _Question())
            if self._askers:
                self._testify(describe())
        if warning:
            logging.getLogger("paradev").warning("paradev: %s", warning)

    def _peers(self) -> list[Peer]:
        hub = self._hub
        return sorted(hub.peers.keys() - hub.dead - hub.farewells.keys())

    def _parties_of_process(self) -> list[Party]:
        """Includes those on other communicators, whose pending work could free a peer too."""
        others = [found for reference in _detectors.keyrefs() if (found := reference())]
        # Simulated processes share this module, and each has a clock of its own.
        own = [detector for detector in others if detector._hub.clock is self._hub.clock]
        return [party for each in own for weak in each._parties.keyrefs() if (party := weak())]

    def _testify(self, wait: Wait) -> None:
        parties = list(self._parties)
        standings = {scope: at for party in parties for scope, at in party.standings().items()}
        doubts = [party.doubt() for party in self._parties_of_process()]
        users = threads.other_users({ident for party in parties for ident in party.joiners()})
        doubts += [f'the thread "{name}" has used a device' for name in users]
        if threads.unattended:
            doubts.append("the controller may yet send other work")
        testimony = Testimony(self.serial, wait, standings, next(filter(None, doubts), ""))
        askers, self._askers = self._askers, set()
        for peer in sorted(askers.intersection(self._peers())):
            self._hub.ask_service(peer, testimony)

    def _judge(self, witnesses: Mapping[Peer, Testimony]) -> str:
        """Ends the deadlocks that are proved. Gives a warning of any that is new and in doubt."""
        if proved := knots({peer: said for peer, said in witnesses.items() if not said.doubt}):
            self._enforce(self._hub.own, _Verdict(self._charges(proved, witnesses)))
            return ""
        for knot in knots(witnesses):
            lines = frozenset(witnesses[peer].wait.site for peer in knot)
            if lines not in self._warned:
                self._warned.add(lines)
                return errors.deadlock_text(knot, witnesses, self._hub.peers)
        return ""

    def _enforce(self, sender: Peer, verdict: _Verdict) -> None:
        """Passes a verdict on at once, so that whatever this rank does next arrives later."""
        hub = self._hub
        news = [party.convict(verdict.charges) for party in list(self._parties)]
        if sender == hub.own or any(news):
            for peer in self._peers():
                if peer not in (sender, hub.own):
                    hub.ask_service(peer, verdict)

    def _charges(
        self, proved: list[Knot], witnesses: Mapping[Peer, Testimony]
    ) -> dict[Scope, Charge]:
        """Charges each scope with the knots that pass through it."""
        cycles: dict[Scope, Knot] = {}
        finished: dict[Scope, int] = {}
        for knot in proved:
            for wait in (witnesses[peer].wait for peer in knot):
                cycles.setdefault(wait.scope, {}).update(knot)
                finished[wait.scope] = min(wait.finished, finished.get(wait.scope, wait.finished))
        charges = {}
        for scope, cycle in cycles.items():
            text = errors.deadlock_text(cycle, witnesses, self._hub.peers)
            status = Deadlock(Code.DEADLINE_EXCEEDED, text)
            serials = {peer: witnesses[peer].serial for peer in cycle}
            charges[scope] = Charge(status, tuple(sorted(cycle)), finished[scope], serials)
        return charges


class Waits:
    """A device as a `Party`. It declares the device's waits, but for those with their own timeout.

    A reset is a scope apart, since ranks come to it with different numbers, and after a failure.
    """

    def __init__(self, calls: Calls) -> None:
        self._calls, self._messenger, self._ledger = calls, calls.messenger, calls.messenger.ledger
        self._detector = Detector.for_party(self, calls.hub)
        self.post: _native.Post | None = None
        """Counts the pair messages, once the device can send any."""
        self.failed_reset: Abort | None = None
        """The deadlock that fails this epoch's reset, also on a rank that comes to it later."""

    def in_collective(self, watch: Watch) -> None:
        """No rank finishes a collective before all have entered it."""
        call = self._calls.current()
        if self._is_open_ended(call.timeout):
            self._detector.attend(watch, lambda: self._wait(watch, call.site, self._reached()))

    def for_reports(self, watch: Watch) -> None:
        """A rank reports on a call that has failed as soon as it has entered it."""
        call = self._calls.current()
        if self._is_open_ended(call.timeout):
            self._detector.attend(watch, lambda: self._wait(watch, call.site, (call.number, 0)))

    def in_reset(self, watch: Watch) -> None:
        def describe() -> Wait:
            return self._wait(watch, call_site(), (1, 0))._replace(scope=self._scope("reset"))

        if watch.seconds == self._messenger.timeout:  # A reset is given this for want of its own.
            self._detector.attend(watch, describe)

    def in_receive(self, watch: Watch, timeout: object, sources: list[Peer]) -> None:
        """Declares a wait that a message from any of the sources would end."""

        def describe() -> Wait:
            assert self.post
            staying = [peer for peer in sources if peer not in self._ledger.departures]
            arrived = {peer: self.post.arrived_from(peer) for peer in staying}
            # In an op's kernel, it also ends when the op fails on the source.
            place = (self._calls.sequence.number, math.inf) if self._calls.is_inside else None
            return self._wait(watch, call_site(), place)._replace(arrived=arrived)

        threads.note_user()
        if self._is_open_ended(timeout):
            self._detector.attend(watch, describe)

    def standings(self) -> dict[Scope, Standing]:
        if not self._is_in_use:
            return {}
        has_reset = self._calls.hub.own not in self._ledger.missing_resets()
        found = {self._scope("reset"): Standing((has_reset, 0), {})}
        if (self.post or self._messenger.is_guarded) and not self._ledger.pair_stoppage():
            post, peers = self.post, self._ledger.peers
            sent = {peer: n for peer in peers if (n := post.sent_to(peer))} if post else {}
            found[self._scope("calls")] = Standing(self._reached(), sent)
        return found

    def doubt(self) -> str:
        return "an op is pending" if self._is_in_use and self._calls.has_pending else ""

    def joiners(self) -> Collection[int]:
        line = self._calls.line
        return line.joiners.copy() if line.own_turn else ()

    def convict(self, charges: Mapping[Scope, Charge]) -> bool:
        if not self._is_in_use:
            return False
        ledger, own = self._ledger, self._calls.hub.own
        before = len(ledger.stoppages), self.failed_reset
        if charge := charges.get(self._scope("calls")):
            self._messenger.tell(own, self._abort(charge))
        if charge := charges.get(self._scope("reset")):
            self.failed_reset = self.failed_reset or self._abort(charge)
        return before != (len(ledger.stoppages), self.failed_reset)

    @property
    def _is_in_use(self) -> bool:
        messenger = self._messenger
        return bool(messenger.addresses) and not (messenger.is_lobby or messenger.closed_because)

    def _is_open_ended(self, timeout: object) -> bool:
        return timeout is None and not (self._calls.caller.timeout() or self._messenger.is_lobby)

    def _scope(self, kind: str) -> Scope:
        view = self._messenger.view
        return view.peers[0], self._messenger.addresses[view.peers[0]], view.epoch, kind

    def _reached(self) -> Place:
        sequence, call = self._calls.sequence, self._calls.running
        if not sequence.holder or self._ledger.reports(sequence.number):
            return sequence.number, math.inf
        is_in_kernel = call and (call.phase is KERNEL or call.outer)
        return sequence.number, sequence.turn + (not is_in_kernel)

    def _wait(self, watch: Watch, site: str, place: Place | None) -> Wait:
        ranks, finished = self._messenger.view.peers, self._calls.finished
        advice = errors.SYNCHRONISING if self._messenger.is_guarded else ""
        return Wait(self._scope("calls"), ranks, finished, watch.label, site, place, None, advice)

    def _abort(self, charge: Charge) -> Abort:
        return Abort(self._ledger.epoch, charge.finished + 1, charge.status, charge.culprits)
