"""One process's end of a communicator: messages to addresses, and news of deaths.

Every device on a communicator shares its hub. A *peer* is a rank of that communicator, and stays
the same whatever splits and shrinks do to the ranks of a device.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from paradev.process import clock
from paradev.process.shielding import Lock
from paradev.process.waiting import wait_until
from paradev.status import DeadlineExceededError, UnavailableError, name_ranks, status_of
from paradev.transport import mpi
from paradev.transport.mailbox import PING_TAG, Body, Mailbox, Undelivered
from paradev.transport.peers import Lifelines, Peer, cores_per_rank, this_process
from paradev.values.arrays import Bytes

Listener = Callable[[int, Any, Any], None]
"""Takes a peer, a message and its `Body`. If it raises, it gets `Undelivered` next."""

_OWN_ADDRESS = -1
_WARNING_SECONDS = 60.0
_NO_CONTACT = (
    "Opening is collective: every rank must do it. If all have, MPI cannot connect their hosts, as "
    "when a firewall is in the way, or when each has an interface such as docker0 with the same "
    "address. Name the right one in OMPI_MCA_btl_tcp_if_include, or your MPI's like of it."
)


class Lobby(Protocol):
    """Where the peers meet to open devices. It listens at address 0."""

    def end(self, ending: BaseException | None) -> None: ...


class Died(NamedTuple):
    """Every listener gets this when a peer's process has ended."""


class _Greeting(NamedTuple):
    process: Peer
    piece_bytes: tuple[int, int]
    """The largest that it may be sent, if the peers span hosts and if they do not."""


class _Farewell(NamedTuple):
    failed: bool
    can_finalise: bool


class _Hold(NamedTuple):
    seconds: float


class Hub:
    def __init__(self) -> None:
        """This process alone, which needs no MPI. `connect` adds the others."""
        self.lock = Lock()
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
        self.silent: set[int] = set()
        """The peers on which this process has given up."""
        self.deadlines: dict[int, float] = {}
        """By peer, the longest timeout of a device in which it was a rank to the end."""
        self._chores: deque[Callable[[], None]] = deque()
        self._piece_limits: list[tuple[int, int]] = []
        self.lobby: Lobby | None = None
        self.services: dict[type, Listener] = {}
        """By type of message, those for the process as a whole. See `ask_service`."""
        self._listeners: dict[int, Listener] = {}
        self._addresses = itertools.count()
        self._early: list[tuple[int, int, Any, Body]] = []
        self._lifelines = Lifelines()
        self._orphans: list[tuple[int, mpi.Request]] = []
        self._graveyard: list[mpi.Request] = []
        self.wire: mpi.Wire | None = None
        self._mailbox: Mailbox | None = None
        self.own, self.size, self.piece_bytes = 0, 1, 0

    def connect(self, comm: mpi.Communicator, timeout: float) -> None:
        """Collective over `comm`."""
        self.peers, self.size = {}, comm.size
        began, warning_due = clock.now(), _WARNING_SECONDS

        def check() -> None:
            nonlocal warning_due
            if self.dead - self.peers.keys():
                lost = self.dead - self.peers.keys()
                raise UnavailableError(f"{name_ranks(lost)} died while opening the device", lost)
            if (waited := clock.now() - began) > min(timeout, warning_due):
                missing = set(range(self.size)) - self.peers.keys()
                who = name_ranks(missing) if self.peers else "some rank of the communicator"
                limit, warning_due = min(timeout, warning_due), timeout
                complaint = (
                    f"{who} did not open the device within {limit:g} s, or cannot be reached. "
                    f"{_NO_CONTACT}"
                )
                if waited > timeout:
                    raise DeadlineExceededError(complaint)
                logging.getLogger("paradev").warning("paradev: %s", complaint)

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
        limits = self.wire.piece_bytes(one_host=False), self.wire.piece_bytes(one_host=True)
        for peer in range(self.size):
            self.send(peer, _OWN_ADDRESS, _Greeting(self.peers[self.own], limits))

        def knows_everyone() -> bool:
            self.poll()
            return len(self.peers) == self.size

        wait_until(knows_everyone, check)
        machine = self.peers[self.own].machine
        self.neighbours = {i: peer for i, peer in self.peers.items() if peer.machine == machine}
        kernel = self.peers[self.own].kernel
        self.is_crowded = cores_per_rank([p for p in self.peers.values() if p.kernel == kernel]) < 1
        # Both ends must cut data alike, and MPI's settings may differ between hosts.
        is_one_host = len(self.neighbours) == self.size
        self.piece_bytes = min(limits[is_one_host] for limits in self._piece_limits)
        self._mailbox.piece_bytes = self.piece_bytes
        self.wire.answer_pings(PING_TAG)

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
                self._deliver(peer, address, message, body)
            elif self._mailbox:
                self._mailbox.send(peer, address, message, body)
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

    def ping(self, peer: int) -> mpi.Request:
        assert self.wire
        return self.wire.ping(peer, PING_TAG)

    def defer(self, chore: Callable[[], None]) -> None:
        """Leaves to the progress thread what a listener must not do under the lock."""
        with self.lock:
            self._chores.append(chore)
            self.needs_polling.set()

    def do_chores(self) -> None:
        while self._chores:
            self._chores.popleft()()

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
            for address in list(self._listeners):
                self._deliver(peer, address, Died(), None)

    def write_off(self, peer: int) -> None:
        """Stops expecting a farewell from a peer that is silent, and may or may not be dead."""
        self._written_off.add(peer)

    def give_up_on(self, peer: int) -> None:
        """Also stops waiting for what is under way, and rules out finalising MPI."""
        with self.lock:
            if self._mailbox and peer not in self.silent:
                self.silent.add(peer)
                self.write_off(peer)
                self._mailbox.cut(peer)
                self._all_can_finalise = False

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

    def awaited(self) -> set[int]:
        """The peers to or from which a message can still be under way."""
        with self.lock:
            staying = self.peers.keys() - self.dead - self.farewells.keys() - self._written_off
            return staying | self._mailbox.busy_peers() if self._mailbox else staying

    @property
    def is_deserted(self) -> bool:
        return not self.awaited()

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
                self.wire.stop_answering(self.dead)
                self._mailbox.close()
                if self.is_deserted and not (self.dead or self.silent or self._orphans):
                    self.wire.free()

    def _deliver(self, peer: int, address: int, message: Any, body: Body) -> None:
        """A failure concerns the listener, and not the thread that happens to be polling."""
        try:
            self._hand_over(peer, address, message, body)
        except Exception as error:
            if address in self._listeners and not isinstance(message, Undelivered):
                self._deliver(peer, address, Undelivered(status_of(error)), None)
            else:
                logging.getLogger("paradev").exception("paradev could not handle a message")

    def _hand_over(self, peer: int, address: int, message: Any, body: Body) -> None:
        if listener := self._listeners.get(address):
            listener(peer, message, body)
        elif service := self.services.get(type(message)):
            service(peer, message, body)
        elif isinstance(message, _Farewell):
            self.farewells[peer] = message.failed
            self._all_can_finalise &= message.can_finalise
        elif isinstance(message, _Hold):
            clock.hold((id(self), peer), message.seconds)
        elif isinstance(message, _Greeting):
            self.peers[peer] = process = message.process
            self._piece_limits.append(message.piece_bytes)
            if peer != self.own and process.machine == self.peers[self.own].machine:
                self._lifelines.watch(peer, process.pid)
        elif address == 0 and self.own not in self.farewells:
            self._early.append((peer, address, message, body))
        elif address == _OWN_ADDRESS and isinstance(message, Undelivered):
            logging.getLogger("paradev").error("paradev lost a message: %s", message.status.message)


def _is_over(request: mpi.Request) -> bool:
    with contextlib.suppress(mpi.LinkError):
        return mpi.is_done(request)
    return True
