"""One process's end of a communicator: messages to addresses, and news of deaths.

Every device on a communicator shares its hub, and listens at an address of its own.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from paradev.native import _native
from paradev.process.clock import Clock, Deadline, process_clock
from paradev.process.ids import Peer
from paradev.process.shielding import Lock
from paradev.status import DeadlineExceededError, UnavailableError, name_ranks, status_of
from paradev.transport import mpi
from paradev.transport.mailbox import PING_TAG, Body, Mailbox, Undelivered
from paradev.transport.peers import ProcessInfo, cores_per_rank, this_process
from paradev.values.arrays import Bytes

Listener = Callable[[Peer, Any, Any], None]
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
    process: ProcessInfo
    piece_bytes: tuple[int, int]
    """The largest that it may be sent, if the peers span hosts and if they do not."""


class _Farewell(NamedTuple):
    failed: bool
    can_finalise: bool


class _Hold(NamedTuple):
    seconds: float


class Hub:
    """Delivers messages between this process and its peers, and knows which of them live.

    Messages from one peer arrive in the order sent, and before the news of its death. A peer that
    is dead, silent or has said farewell stays so. Without a wire, the process is alone and needs
    no MPI.

    It has no thread of its own. A thread that waits for a peer polls it, and the progress thread of
    `lifetime` does meanwhile, so a listener may run on any thread. `lock` guards the hub and its
    mailbox. Listeners run under it, so it guards their state too; they must not wait or run the
    user's code. No other lock is taken inside it.
    """

    def __init__(self, wire: mpi.Wire | None = None, clock: Clock = process_clock) -> None:
        self.wire, self.clock, self.lock = wire, clock, Lock()
        self.own: Peer = wire.rank if wire else 0
        self.size = wire.size if wire else 1
        self.spares = wire.spares if wire else 0
        """How many peers, the last ones, were launched as spares."""
        self.survives_deaths = bool(wire and wire.survives_deaths)

        # These are settled by `connect`.
        self.peers = {self.own: wire.process if wire else this_process(0)}
        self.neighbours = dict(self.peers)
        """The peers on this host, this process among them."""
        self.is_crowded = False
        """Whether processes outnumber cores here, so that spinning would delay a peer."""
        self.piece_bytes = 0
        self._piece_limits: list[tuple[int, int]] = []
        self._mailbox: Mailbox | None = None
        self.envelopes: _native.Envelopes | None = None
        """The mailbox's, in which native code sends and receives letters."""

        self.dead: set[Peer] = set()
        self.farewells: dict[Peer, bool] = {}
        """The peers that will send no more, and whether each failed."""
        self.silent: set[Peer] = set()
        """The peers on which this process has given up."""
        self.deadlines: dict[Peer, float] = {}
        """By peer, the longest timeout of a device in which it was a rank to the end."""
        self._written_off: set[Peer] = set()
        self._all_can_finalise = True
        self.is_closed = False

        self.lobby: Lobby | None = None
        self.services: dict[type, Listener] = {}
        """By type of message, the listeners for the process as a whole. See `ask_service`."""
        self._listeners: dict[int, Listener] = {}
        self._addresses = itertools.count()
        self._early: list[tuple[Peer, int, object, Body]] = []
        self._chores: deque[Callable[[], None]] = deque()
        self.needs_polling = threading.Event()
        self.duties: set[object] = set()
        """While there are any, the progress thread polls often. See `on_call`."""
        self._on_call_until = 0.0

        # MPI may touch a request's buffer until it is done, which some never are.
        self._kept_for_good: list[mpi.Request] = []

    def connect(self, timeout: float) -> None:
        """Opens the wire and greets every peer. It is collective, and comes before all else."""
        wire, deadline, has_warned = self.wire, Deadline(timeout, self.clock.now), False
        assert wire

        def complaint(seconds: float) -> str:
            missing = set(range(self.size)) - self.peers.keys()
            who = name_ranks(missing) if self._mailbox else "some rank of the communicator"
            return (
                f"{who} did not open the device within {seconds:g} s, or cannot be reached. "
                f"{_NO_CONTACT}"
            )

        def check() -> None:
            nonlocal has_warned
            if lost := self.dead - self.peers.keys():
                raise UnavailableError(f"{name_ranks(lost)} died while opening the device", lost)
            if deadline.has_passed:
                raise DeadlineExceededError(complaint(timeout))
            if not has_warned and _WARNING_SECONDS < deadline.waited < timeout:
                has_warned = True
                logging.getLogger("paradev").warning("paradev: %s", complaint(_WARNING_SECONDS))

        def wait_for(request: mpi.Request) -> None:
            self._kept_for_good.append(request)
            self.clock.wait_until(lambda: wire.is_done(request), check)

        def knows_everyone() -> bool:
            self.poll()
            return len(self.peers) == self.size

        try:
            wire.open(wait_for)
        except mpi.WireError as error:
            raise UnavailableError(f"a rank died before the device was open: {error}") from error
        self._mailbox, own = Mailbox(wire, self._deliver), wire.process
        limits = wire.piece_bytes(one_host=False), wire.piece_bytes(one_host=True)
        for peer in range(self.size):
            self.send(peer, _OWN_ADDRESS, _Greeting(own, limits))
        self.clock.wait_until(knows_everyone, check)

        self.neighbours = {i: p for i, p in self.peers.items() if p.machine == own.machine}
        sharing_cores = [p for p in self.peers.values() if p.kernel == own.kernel]
        self.is_crowded = cores_per_rank(sharing_cores) < 1
        wire.native.note_crowding(self.is_crowded)
        # Both ends must cut data alike, and MPI's settings may differ between hosts.
        is_one_host = len(self.neighbours) == self.size
        self.piece_bytes = min(limits[is_one_host] for limits in self._piece_limits)
        self._mailbox.piece_bytes = self.piece_bytes
        self.envelopes = self._mailbox.envelopes
        self.envelopes.limit(self.piece_bytes)
        wire.answer_pings(PING_TAG)

    def listen(self, listener: Listener) -> int:
        """Gives a new address. The first is 0 on every rank, and gets what came before it."""
        with self.lock:
            address = next(self._addresses)
            if self.envelopes:
                self.envelopes.open_trays(address)
            self._listeners[address] = listener
            early, self._early = self._early, []
            for message in early:
                self._deliver(*message)
            return address

    def forget(self, address: int) -> None:
        with self.lock:
            self._listeners.pop(address, None)
            if self.envelopes:
                self.envelopes.close_trays(address)

    @property
    def listener_count(self) -> int:
        return len(self._listeners)

    @property
    def is_busy(self) -> bool:
        """Says whether messages are under way, which only move while we poll."""
        return bool(self._mailbox and self._mailbox.is_busy)

    def send(self, peer: Peer, address: int, message: object, body: Bytes | None = None) -> None:
        """Sends without waiting. A message to this process is delivered at once."""
        with self.lock:
            if peer == self.own:
                self._deliver(peer, address, message, body)
            elif self._mailbox:
                self._mailbox.send(peer, address, message, body)
                if self._mailbox.is_busy:
                    self.needs_polling.set()

    def wake(self) -> None:
        """Has the progress thread poll, for messages that native code has left under way."""
        with self.lock:
            self.needs_polling.set()

    def ask_service(self, peer: Peer, message: object) -> None:
        """Sends to the peer's service for this type of message, unless this process has left."""
        with self.lock:
            if self.own not in self.farewells and not self.is_closed:
                self.send(peer, _OWN_ADDRESS, message)

    def hold_deadlines(self, seconds: float) -> None:
        """Stops the clock of every peer for so long, or lets it go on if that is 0."""
        for peer in range(self.size):
            self.ask_service(peer, _Hold(seconds))

    def defer(self, chore: Callable[[], None]) -> None:
        """Leaves to the progress thread what a listener must not do under the lock."""
        with self.lock:
            self._chores.append(chore)
            self.needs_polling.set()

    @contextlib.contextmanager
    def on_call(self) -> Iterator[None]:
        """Has messages answered promptly, though the user's threads are busy in the block."""
        self.duties.add(duty := object())
        try:
            self.needs_polling.set()
            yield
        finally:
            self.duties.discard(duty)

    def stay_on_call(self, seconds: float) -> None:
        """Does the same for so long from now, when more messages are likely to come."""
        with self.lock:
            self._on_call_until = self.clock.monotonic() + seconds
            self.needs_polling.set()

    @property
    def is_on_call(self) -> bool:
        return bool(self.duties) or self.clock.monotonic() < self._on_call_until

    def do_chores(self) -> None:
        while self._chores:
            self._chores.popleft()()

    def receive(self) -> bool:
        """Delivers what has arrived, and says whether there was anything."""
        with self.lock:
            return not self.is_closed and self._mailbox is not None and self._mailbox.poll()

    def poll(self) -> None:
        """Delivers what has arrived, and looks for deaths."""
        with self.lock:
            if self.is_closed or not (self._mailbox and self.wire):
                return
            ended = self.wire.lifelines.ended()
            self._mailbox.drain()
            for peer in sorted(self._mailbox.broken.union(ended) - self.dead):
                self.declare_dead(peer)
            self.wire.native.reap(self.dead)

    def declare_dead(self, peer: Peer) -> None:
        """Tells every listener of a death. That takes proof, and silence is none."""
        with self.lock:
            if peer in self.dead or not (self._mailbox and self.wire):
                return
            self._mailbox.drain(floods_too=True)  # Its last words come first.
            self.dead.add(peer)
            self.clock.hold((id(self), peer), 0)
            self._mailbox.cut(peer)
            self.wire.lifelines.forget(peer)
            for address in list(self._listeners):
                self._deliver(peer, address, Died(), None)

    def write_off(self, peer: Peer) -> None:
        """Stops expecting a farewell from a peer that is silent, and may or may not be dead."""
        self._written_off.add(peer)

    def give_up_on(self, peer: Peer) -> None:
        """Writes a peer off, drops what is under way, and rules out finalising MPI."""
        with self.lock:
            if self._mailbox and peer not in self.silent:
                self.silent.add(peer)
                self.write_off(peer)
                self._mailbox.cut(peer)
                self._all_can_finalise = False

    def kill(self, peer: Peer) -> bool:
        """Ends a peer on this host. False if it is on another, and may be alive."""
        with self.lock:
            return peer in self.dead or bool(self.wire and self.wire.lifelines.kill(peer))

    def say_farewell(self, failed: bool, *, can_finalise: bool = True) -> None:
        """Tells every peer that this process will send no more."""
        with self.lock:
            if self.own not in self.farewells:
                for peer in range(self.size):
                    self.send(peer, _OWN_ADDRESS, _Farewell(failed, can_finalise))

    def busy_peers(self) -> set[Peer]:
        """Gives the peers to or from which a message is under way."""
        with self.lock:
            return self._mailbox.busy_peers() if self._mailbox else set()

    def awaited(self) -> set[Peer]:
        """Gives the peers to or from which a message can still be under way."""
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
        """Says whether every peer will finalise too. MPI waits for ever for one that does not."""
        return self.is_deserted and self._all_can_finalise and not self.has_lost_a_peer

    def close(self) -> None:
        with self.lock:
            if self.is_closed:
                return
            self.is_closed = True
            if self._mailbox and self.wire:
                for peer in range(self.size):
                    self.wire.lifelines.forget(peer)
                self.wire.stop_answering(self.dead)
                self._mailbox.close()
                is_in_use = self.dead or self.silent or self.wire.native.has_orphans
                if self.is_deserted and not is_in_use:
                    self.wire.free()

    def _deliver(self, peer: Peer, address: int, message: object, body: Body) -> None:
        """Never raises: a failure concerns the listener, not the thread that happens to poll."""
        try:
            self._hand_over(peer, address, message, body)
        except Exception as error:
            if address in self._listeners and not isinstance(message, Undelivered):
                self._deliver(peer, address, Undelivered(status_of(error)), None)
            else:
                logging.getLogger("paradev").exception("paradev could not handle a message")

    def _hand_over(self, peer: Peer, address: int, message: object, body: Body) -> None:
        if listener := self._listeners.get(address):
            listener(peer, message, body)
        elif service := self.services.get(type(message)):
            service(peer, message, body)
        elif isinstance(message, _Farewell):
            self.farewells[peer] = message.failed
            self._all_can_finalise &= message.can_finalise
        elif isinstance(message, _Hold):
            self.clock.hold((id(self), peer), message.seconds)
        elif isinstance(message, _Greeting):
            self.peers[peer] = process = message.process
            self._piece_limits.append(message.piece_bytes)
            if self.wire and peer != self.own and process.machine == self.wire.process.machine:
                self.wire.lifelines.watch(peer, process.pid)
        elif address == 0 and self.own not in self.farewells:
            self._early.append((peer, address, message, body))
        elif address == _OWN_ADDRESS and isinstance(message, Undelivered):
            logging.getLogger("paradev").error("paradev lost a message: %s", message.status.message)
