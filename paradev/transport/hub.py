"""One process's end of a communicator: messages to addresses, and news of deaths.

Every device on a communicator shares its hub. A *peer* is a rank of that communicator, and stays
the same whatever splits and shrinks do to the ranks of a device.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from paradev.status import DeadlineExceededError, UnavailableError, name_ranks
from paradev.transport import clock, mpi
from paradev.transport.mailbox import Bytes, Mailbox
from paradev.transport.peers import Lifelines, Peer, cores_per_rank, this_process
from paradev.transport.waiting import wait_until

Listener = Callable[[int, Any, Bytes | None], None]

_OWN_ADDRESS = -1


class Lobby(Protocol):
    """Where the peers meet to open devices. It listens at address 0."""

    def end(self, ending: BaseException | None) -> None: ...


class Died(NamedTuple):
    """Every listener gets this when a peer's process has ended."""


class _Farewell(NamedTuple):
    failed: bool
    can_finalise: bool


class _Hold(NamedTuple):
    seconds: float


class Hub:
    def __init__(self) -> None:
        """This process alone, which needs no MPI. `connect` adds the others."""
        self.lock = threading.RLock()
        """Listeners run under it, so it also guards their state. No other lock is taken inside."""
        self.peers = {0: this_process(0)}
        self.neighbours = dict(self.peers)
        self.is_crowded = False
        self.dead: set[int] = set()
        self.farewells: dict[int, bool] = {}
        """The peers that will send no more, and whether each failed."""
        self._all_can_finalise = True
        self.needs_polling = threading.Event()
        self.is_closed = False
        self._written_off: set[int] = set()
        self.lobby: Lobby | None = None
        self.services: dict[type, Listener] = {}
        """By type of message, those for the process as a whole. See `ask_service`."""
        self._listeners: dict[int, Listener] = {}
        self._addresses = itertools.count()
        self._early: list[tuple[int, Any, Bytes | None]] = []
        self._lifelines = Lifelines()
        self._orphans: list[tuple[int, mpi.Request]] = []
        self._graveyard: list[mpi.Request] = []
        self.wire: mpi.Wire | None = None
        self._mailbox: Mailbox | None = None
        self.own, self.size, self.piece_bytes = 0, 1, 0

    def connect(self, comm: mpi.Communicator, timeout: float) -> None:
        """Collective over `comm`."""
        self.peers, self.size = {}, comm.size
        deadline = clock.now() + timeout

        def check() -> None:
            if self.dead - self.peers.keys():
                lost = self.dead - self.peers.keys()
                raise UnavailableError(f"{name_ranks(lost)} died while opening the device", lost)
            if clock.now() > deadline:
                missing = set(range(self.size)) - self.peers.keys()
                who = name_ranks(missing) if self.peers else "some rank of the communicator"
                raise DeadlineExceededError(
                    f"{who} did not open the device within {timeout:g} s. Opening is collective: "
                    "every rank must do it."
                )

        def wait_for(request: mpi.Request) -> None:
            self._graveyard.append(request)
            wait_until(lambda: mpi.is_done(request), check)

        try:
            self.wire = mpi.Wire(comm, wait_for)
        except mpi.LinkError as error:
            raise UnavailableError(f"a rank died before the device was open: {error}") from error
        self.own = self.wire.rank
        self._mailbox = Mailbox(self.wire, self._deliver)
        self.peers[self.own] = this_process(self.wire.launch_rank)
        for peer in range(self.size):
            self._mailbox.send(peer, (_OWN_ADDRESS, self.peers[self.own]))

        def knows_everyone() -> bool:
            self.poll()
            return len(self.peers) == self.size

        wait_until(knows_everyone, check)
        machine = self.peers[self.own].machine
        self.neighbours = {i: peer for i, peer in self.peers.items() if peer.machine == machine}
        kernel = self.peers[self.own].kernel
        self.is_crowded = cores_per_rank([p for p in self.peers.values() if p.kernel == kernel]) < 1
        self.piece_bytes = self.wire.piece_bytes(one_host=len(self.neighbours) == self.size)
        self._mailbox.piece_bytes = self.piece_bytes

    def listen(self, listener: Listener) -> int:
        """Gives a new address. The first is 0 on every rank, and gets what came before it."""
        with self.lock:
            address = next(self._addresses)
            self._listeners[address] = listener
            early, self._early = self._early, []
            for message in early:
                self._deliver(*message)
            return address

    def forget(self, address: int) -> None:
        with self.lock:
            self._listeners.pop(address, None)

    @property
    def listener_count(self) -> int:
        return len(self._listeners)

    @property
    def is_busy(self) -> bool:
        """Whether messages are under way, which only move while we poll."""
        return bool(self._mailbox and self._mailbox.is_busy)

    def send(self, peer: int, address: int, message: Any, body: Bytes | None = None) -> None:
        with self.lock:
            if peer == self.own:
                self._deliver(peer, (address, message), body)
            elif self._mailbox:
                self._mailbox.send(peer, (address, message), body)
                if self._mailbox.is_busy:
                    self.needs_polling.set()

    def ask_service(self, peer: int, message: Any) -> None:
        with self.lock:
            if self.own not in self.farewells and not self.is_closed:
                self.send(peer, _OWN_ADDRESS, message)

    def hold_deadlines(self, seconds: float) -> None:
        """Stops the clock of every peer for so long, or lets it go on if that is 0."""
        for peer in range(self.size):
            self.ask_service(peer, _Hold(seconds))

    def receive(self) -> bool:
        """Delivers what has arrived."""
        with self.lock:
            return not self.is_closed and self._mailbox is not None and self._mailbox.poll()

    def poll(self) -> None:
        """Delivers what has arrived, and looks for deaths."""
        with self.lock:
            if self.is_closed or not self._mailbox:
                return
            ended = self._lifelines.ended()
            # After a quiet spell, MPI may need one call to notice a message and one to give it.
            self._mailbox.poll()
            while self._mailbox.poll():
                pass
            for peer in sorted(self._mailbox.broken.union(ended) - self.dead):
                self.declare_dead(peer)
            if self._orphans:
                self._orphans = [orphan for orphan in self._orphans if not _is_over(orphan[1])]

    def declare_dead(self, peer: int) -> None:
        """Only with proof: silence is none."""
        with self.lock:
            if peer in self.dead or not self._mailbox:
                return
            self.dead.add(peer)
            clock.hold((id(self), peer), 0)
            self._mailbox.cut(peer)
            self._lifelines.forget(peer)
            self._graveyard += [request for owner, request in self._orphans if owner == peer]
            self._orphans = [orphan for orphan in self._orphans if orphan[0] != peer]
            for listener in list(self._listeners.values()):
                listener(peer, Died(), None)

    def write_off(self, peer: int) -> None:
        """Stops expecting a farewell from a peer that is silent, and may or may not be dead."""
        self._written_off.add(peer)

    def kill(self, peer: int) -> bool:
        """Ends a peer on this host. False if it is on another."""
        with self.lock:
            return self._lifelines.kill(peer)

    def adopt(self, peer: int, request: mpi.Request) -> None:
        """Keeps an abandoned request, and so its buffer, until MPI is done with it."""
        with self.lock:
            if peer in self.dead:
                self._graveyard.append(request)
            else:
                self._orphans.append((peer, request))

    def say_farewell(self, failed: bool, *, can_finalise: bool = True) -> None:
        """This process will send no more."""
        with self.lock:
            if self.own not in self.farewells:
                for peer in range(self.size):
                    self.send(peer, _OWN_ADDRESS, _Farewell(failed, can_finalise))

    @property
    def is_deserted(self) -> bool:
        """Whether no message can be under way any more."""
        return (
            len(self.dead.union(self.farewells, self._written_off)) == self.size
            and not self.is_busy
        )

    @property
    def has_lost_a_peer(self) -> bool:
        return any(self.farewells.get(peer, True) for peer in self.dead | self._written_off)

    @property
    def is_safe_to_finalise(self) -> bool:
        """Whether every peer will do so too. MPI would wait for ever for one that does not."""
        return self.is_deserted and self._all_can_finalise and not self.has_lost_a_peer

    def close(self) -> None:
        with self.lock:
            if self.is_closed:
                return
            self.is_closed = True
            for peer in range(self.size):
                self._lifelines.forget(peer)
            if self._mailbox and self.wire:
                self._mailbox.close()
                if self.is_deserted and not self.dead and not self._orphans:
                    self.wire.free()

    def _deliver(self, peer: int, addressed: tuple[int, Any], body: Bytes | None) -> None:
        address, message = addressed
        if listener := self._listeners.get(address):
            listener(peer, message, body)
        elif service := self.services.get(type(message)):
            service(peer, message, body)
        elif isinstance(message, _Farewell):
            self.farewells[peer] = message.failed
            self._all_can_finalise &= message.can_finalise
        elif isinstance(message, _Hold):
            clock.hold((id(self), peer), message.seconds)
        elif isinstance(message, Peer):
            self.peers[peer] = message
            if message.machine == self.peers[self.own].machine:
                self._lifelines.watch(peer, message.pid)
        elif address == 0 and self.own not in self.farewells:
            self._early.append((peer, addressed, body))


def _is_over(request: mpi.Request) -> bool:
    with contextlib.suppress(mpi.LinkError):
        return mpi.is_done(request)
    return True
