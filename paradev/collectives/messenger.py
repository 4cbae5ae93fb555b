"""A device's control plane on one rank: who its ranks are, and messages to and from them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from paradev.collectives.ledger import Ledger
from paradev.process.clock import Deadline
from paradev.process.ids import Member, Peer, Rank
from paradev.status import FailedPreconditionError
from paradev.transport.hub import Hub, Listener
from paradev.transport.mailbox import Body
from paradev.transport.topology import Topology
from paradev.values.arrays import Bytes

M = TypeVar("M")
Reply = Callable[[object], None]

# How long a rank waits for answers. Progress threads give them, so a busy rank is not late.
_PATIENCE_SECONDS = 0.5


@dataclass(frozen=True, slots=True)
class View:
    """The ranks of a device during one epoch. A reset or a change of ranks begins the next."""

    epoch: int
    peers: list[Peer]
    """In rank order. Nobody changes the list."""
    rank: Rank
    size: int
    topology: Topology


class _Question(NamedTuple):
    serial: int
    content: object


class _Answer(NamedTuple):
    serial: int
    content: object


class Messenger:
    """Sends a device's control messages, and hands those that arrive to their handlers.

    It owns the peers' addresses, the view, and the ledger of the failures that this rank has heard
    of. Any thread may use it. The hub's `lock` guards its state. Handlers run under that lock, on
    whichever thread polls, so they must not wait.
    """

    address: int
    """Where this rank listens, from `listen` on."""

    def __init__(self, hub: Hub, timeout: float, *, is_lobby: bool) -> None:
        self.hub, self.lock, self.made_at = hub, hub.lock, hub.clock.monotonic()
        self.timeout = timeout
        """The deadline of the waits that give none, in seconds."""
        self.is_lobby = is_lobby
        """The lobby only opens devices: threads take turns in it, and no deadline aborts it."""
        self.is_guarded = False
        """Whether the calls are those of an mpi4py communicator, and not of a device."""
        self.view = View(0, [hub.own], 0, 1, Topology([hub.own]))
        self.ledger = Ledger(self.view.peers)
        self.addresses: dict[Peer, int] = {}
        """Where each peer listens, for all that are or may become ranks."""
        self.closed_because: str | None = None
        self._handlers: dict[type, Listener] = {_Question: self._answer, _Answer: self._note}
        self._unhandled: list[tuple[Peer, object, Body]] = []
        self._responders: dict[type, Callable[[Peer, Any, Reply], None]] = {}
        self._serials = itertools.count()
        self._answers: dict[int, dict[Peer, Any]] = {}  # by serial: threads may ask at once

    def listen(self) -> None:
        self.address = self.addresses[self.hub.own] = self.hub.listen(self.deliver)

    def check_open(self) -> None:
        if self.closed_because:
            raise FailedPreconditionError(self.closed_because)

    def member_of(self, peer: Peer) -> Member:
        return self.hub.peers[peer].member

    def tell(self, peer: Peer, message: object, body: Bytes | None = None) -> None:
        """Sends a message without waiting. A peer gets one sender's messages in order."""
        if peer in self.addresses:
            self.hub.send(peer, self.addresses[peer], message, body)

    def announce(self, message: object) -> None:
        """Tells every rank, this one included."""
        with self.lock:
            for peer in self.view.peers:
                self.tell(peer, message)

    def handle(self, kind: type[M], handler: Callable[[Peer, M, Body], None]) -> None:
        """Gives a handler the messages of one type, also any that a faster peer has sent."""
        with self.lock:
            self._handlers[kind] = handler
            early, self._unhandled = self._unhandled, []
            for message in early:
                self.deliver(*message)

    def deliver(self, peer: Peer, message: object, body: Body) -> None:
        if handler := self._handlers.get(type(message)):
            handler(peer, message, body)
        else:
            self._unhandled.append((peer, message, body))

    def ask(
        self, questions: Mapping[Peer, object], is_enough: Callable[[Mapping[Peer, M]], bool]
    ) -> dict[Peer, M]:
        """Gives the peers' answers once they are enough, or those that come within a moment."""
        serial, deadline = next(self._serials), Deadline(_PATIENCE_SECONDS, self.hub.clock.awake)
        answers = self._answers[serial] = {}
        try:
            for peer, question in questions.items():
                self.tell(peer, _Question(serial, question))
            if not is_enough(answers):
                self.wait_until(lambda: is_enough(answers) or deadline.has_passed)
        finally:
            del self._answers[serial]
        return answers

    def answer(self, kind: type[M], responder: Callable[[Peer, M, Reply], None]) -> None:
        """Gives a responder the questions of one type. It may reply later, from any thread."""
        self._responders[kind] = responder

    def wait_until(
        self, ready: Callable[[], object], check: Callable[[], object] | None = None
    ) -> None:
        """Delivers messages until `ready`, which runs under the lock. `check` may raise."""

        def poll() -> object:
            with self.lock:
                self.hub.poll()
                return ready()

        self.hub.clock.wait_until(poll, check)

    def _answer(self, peer: Peer, question: _Question, body: Body) -> None:
        reply = functools.partial(self._reply, peer, question.serial)
        self._responders[type(question.content)](peer, question.content, reply)

    def _reply(self, peer: Peer, serial: int, content: object) -> None:
        with self.lock:
            if not self.closed_because:
                self.tell(peer, _Answer(serial, content))

    def _note(self, peer: Peer, answer: _Answer, body: Body) -> None:
        self._answers.get(answer.serial, {})[peer] = answer.content
