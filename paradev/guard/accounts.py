"""MPI's messages in the proof of a deadlock.

Counting them would not do, since a C library can send and receive behind our back. Instead a rank
that has waited long gives an *account* to each rank that waits for it: the operations that it has
left open towards that rank. If none matches the waiter's, the rank holds the waiter up for as long
as it stays in the same wait, and so its testimony says which account is the latest.

A small send is over for its sender while the message is still on its way. The account travels
behind it, straight from the sender, and the waiter must go on waiting for a whole round after that.
"""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Collection, Iterable, Mapping
from types import FrameType
from typing import NamedTuple

from mpi4py import MPI

from paradev.collectives.call import Watch
from paradev.collectives.failures.deadlocks import Charge, Detector
from paradev.collectives.failures.proof import Scope, Standing
from paradev.guard.operations import Communicator, Operation, Role
from paradev.native import _native
from paradev.process.ids import Peer
from paradev.transport.hub import Hub

SCOPE = "MPI's messages"

_MESSAGES = (Role.SENDS, Role.RECEIVES, Role.MATCHED, Role.SWAPS)


class _Opening(NamedTuple):
    """An operation that could end a peer's wait."""

    role: int
    key: int | None
    """Of its communicator, unless that has been freed."""
    tag: int

    def matches(self, op: Operation) -> bool:
        is_same_way = (self.role == Role.SENDS) == (op.role == Role.SENDS)
        return (
            (not is_same_way or self.role == Role.SWAPS)
            and (not op.communicator or self.key in (None, op.communicator.key))
            and (self.tag == op.tag or MPI.ANY_TAG in (self.tag, op.tag))
        )


class _Account(NamedTuple):
    version: int
    openings: frozenset[_Opening] = frozenset()
    loose_ends: frozenset[_Opening] = frozenset()
    """Buffered sends and freed requests, which may have been over for long."""


class _Subscription(NamedTuple):
    """Asks for an account whenever the peer has a new one."""


_NO_ACCOUNT = _Account(-1)


class Accounts:
    """A process's `Party` for the messages among one hub's peers. The hub's lock guards it."""

    def __init__(self, world: Communicator) -> None:
        self.world, self._hub = world, world.hub
        self.detector = Detector.for_party(self, self._hub)
        self.reported: set[Peer] = set()
        """The peers whose failure a wait has raised."""
        self.missed_since: dict[Peer, float] = {}
        """When a test or probe first came up empty after each peer's end."""
        self.has_warned_of_polls = False
        self.verdict: tuple[Watch | None, Charge] | None = None
        self._heard: dict[Peer, _Account] = {}
        self._told: dict[Peer, int] = {}  # by subscriber, the version
        self._version, self._doubted_wait = 0, -1
        self._subject: object = None  # of that version
        with self._hub.lock:
            self._hub.services |= dict.fromkeys([_Account, _Subscription], self._hear)

    def subscribe(self, peers: Iterable[Peer]) -> None:
        for peer in peers:
            if peer not in self._heard:
                self._hub.ask_service(peer, _Subscription())

    def holding(self, peer: Peer, ops: list[Operation]) -> int:
        """Gives the version of the peer's account if that matches none of these, or else -1."""
        account = self._heard.get(peer, _NO_ACCOUNT)
        if _could_end(account.loose_ends, _without_probes(ops)):
            self._doubted_wait = self.detector.serial
        return -1 if _could_end(account.openings, ops) else account.version

    def may_outlast(self, peer: Peer, ops: list[Operation]) -> bool:
        """Says whether a peer that has left may still complete one of these."""
        account = self._heard.get(peer, _NO_ACCOUNT)
        return _could_end(account.openings | account.loose_ends, _without_probes(ops))

    def give_last(self) -> None:
        """Comes before a departure. A peer that gets none knows that nothing is left open."""
        ops = _open_operations()
        for peer in self._hub.peers if ops or _native.known_loose_ends() else self._told:
            self._give(peer, -1, ops)

    def standings(self) -> dict[Scope, Standing]:
        """Also gives the accounts, since it is called just when this process has waited long."""
        ops = _open_operations() if self._told else []
        if self._subject != (subject := (self.detector.serial, ops)):
            self._subject, self._version = subject, self._version + 1
        for peer, version in self._told.items():
            if version != self._version and peer not in self._hub.farewells:
                self._told[peer] = self._version
                self._give(peer, self._version, ops)
        return {SCOPE: Standing((0, 0), dict.fromkeys(self._told, self._version))}

    def doubt(self) -> str:
        if thread := other_thread():
            return f'the thread "{thread}" is still running'
        if library := _native.unseen_library():
            return f"{library} can use MPI unseen"
        if self._doubted_wait == self.detector.serial:
            return "a peer's buffered send or freed request may be under way"
        return ""

    def joiners(self) -> Collection[int]:
        return ()

    def convict(self, charges: Mapping[Scope, Charge]) -> bool:
        charge, before = charges.get(SCOPE), self.verdict
        if charge and charge.serials.get(self._hub.own) == self.detector.serial:
            self.verdict = self.detector.watch, charge
        return self.verdict != before

    def _hear(self, peer: Peer, message: _Account | _Subscription, body: object) -> None:
        if isinstance(message, _Account):
            self._heard[peer] = message
        else:
            self._told.setdefault(peer, -1)

    def _give(self, peer: Peer, version: int, ops: list[Operation]) -> None:
        loose_ends = self._openings(map(Operation._make, _native.known_loose_ends()), peer)
        self._hub.ask_service(peer, _Account(version, self._openings(ops, peer), loose_ends))

    def _openings(self, ops: Iterable[Operation], peer: Peer) -> frozenset[_Opening]:
        """A communicator that is freed, or has another hub, could be any of the peer's."""
        found = set()
        for op in ops:
            if not (communicator := op.communicator) or communicator.hub is not self._hub:
                found.add(_Opening(op.role, None, op.tag))
            elif peer in op.peers:
                found.add(_Opening(op.role, communicator.key, op.tag))
        return frozenset(found)


by_hub: dict[Hub, Accounts] = {}
"""Of the hubs that this process has not left."""


def _could_end(openings: frozenset[_Opening], ops: list[Operation]) -> bool:
    return any(opening.matches(op) for opening in openings for op in ops)


def _without_probes(ops: list[Operation]) -> list[Operation]:
    """A probe needs only the beginning of a message, which has come before the account."""
    return [op for op in ops if op.role != Role.PROBES]


def _open_operations() -> list[Operation]:
    """Where another thread or a library may be completing requests, all are taken to be open."""
    ops = [op for op in map(Operation._make, _native.known_requests()) if op.role in _MESSAGES]
    if ops and not (other_thread() or _native.unseen_library()):
        ops = [op for op in ops if not op.is_done()]
    return sorted(ops)


def other_thread() -> str:
    """Names a thread of the program's that could yet call MPI, whether or not it has so far."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in sys._current_frames().items():
        name = names.get(ident, hex(ident))
        if not (ident == threading.get_ident() or name.startswith("paradev") or _is_idle(frame)):
            return name
    return ""


def _is_idle(top: FrameType) -> bool:
    """Knows the threads that common libraries leave behind, and that do nothing by themselves."""
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(top)]
    is_pool_waiting = modules[0] == "concurrent.futures.thread" and top.f_code.co_name == "_worker"
    return is_pool_waiting or "tqdm._monitor" in modules
