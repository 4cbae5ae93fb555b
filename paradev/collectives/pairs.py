"""Sends and receives. They take no sequence number: they match in order per pair and name."""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from paradev.collectives.call import Calls, Interruption, Watch, checked_rank, checked_timeout
from paradev.collectives.failures import Failures, excuse_losses, unexcused_losses
from paradev.collectives.messenger import Messenger
from paradev.collectives.reductions import checked_target
from paradev.diagnostics.recorder import Category
from paradev.native import _native
from paradev.process.ids import Member, Peer, Rank
from paradev.status import DataLossError, InvalidArgumentError, Status, error_for, status_of
from paradev.transport import mpi
from paradev.transport.mailbox import Body
from paradev.values import parcels
from paradev.values.arrays import Bytes
from paradev.values.leaves import Kind, Wrap, as_array, kind_of, object_name
from paradev.values.nests import Nest

_INLINE_BYTES = 2048

Stamp = tuple[int, int]
"""When a message was sent: the device's epoch, and the turns that a loop has begun in it."""
Key = tuple[Peer, str | None]
"""The sender's peer, and the message's name."""


class Letter(NamedTuple):
    """The head of a message. Its body holds the arrays, then their pickled layouts and skeleton."""

    stamp: Stamp
    name: str | None
    manifest_start: int
    inline_body: bytes | None
    refusal: Status | None = None


class Inbox:
    """The messages that have reached one rank. It does no I/O, and the hub's lock guards it."""

    def __init__(self) -> None:
        self._queues: dict[Key, deque[tuple[Letter, Bytes]]] = {}
        self._void: list[tuple[Stamp, Stamp]] = []
        self._mark: Stamp | None = None
        self._taken: list[tuple[Key, Letter, Bytes]] = []

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def put(self, peer: Peer, letter: Letter, body: Bytes) -> None:
        if not any(start <= letter.stamp < end for start, end in self._void):
            self._queues.setdefault((peer, letter.name), deque()).append((letter, body))

    def has(self, key: Key, epoch: int) -> bool:
        """Whether a message waits, and is from no later epoch than this."""
        return key in self._queues and self._queues[key][0][0].stamp[0] <= epoch

    def take(self, key: Key) -> tuple[Letter, Bytes]:
        letter, body = self._queues[key][0]
        if self._mark and letter.stamp < self._mark:
            # The receiver's arrays are views of the body, and may be written to.
            self._taken.append((key, letter, body.copy()))
        self._queues[key].popleft()
        if not self._queues[key]:
            del self._queues[key]
        return letter, body

    def put_back(self, key: Key, letter: Letter, body: Bytes) -> None:
        """Makes a message that was taken the next to be received."""
        self._taken = [taken for taken in self._taken if taken[1] is not letter]
        self._queues.setdefault(key, deque()).appendleft((letter, body))

    def mark(self, stamp: Stamp | None) -> None:
        """From now on, remembers each message from before `stamp` that is taken."""
        self._mark, self._taken = stamp, []

    def keys(self, *, before_mark: bool) -> set[Key]:
        """Where messages wait: any, or those from before the mark that `rewind` would leave."""
        if not (before_mark and self._mark):
            return set(self._queues)
        waiting = {key for key, queue in self._queues.items() if queue[0][0].stamp < self._mark}
        return waiting.union(key for key, _, _ in self._taken)

    def rewind(self) -> None:
        """Puts back the messages that `mark` has had remembered."""
        taken, self._taken = self._taken, []
        for message in reversed(taken):
            self.put_back(*message)

    def drop(self, start: Stamp, end: Stamp) -> None:
        """Drops what was sent from `start` until just before `end`, also if it arrives later."""
        self._void = [span for span in self._void if span[0] < start] + [(start, end)]
        queues, self._queues = self._queues, {}
        for (peer, _), queue in queues.items():
            for letter, body in queue:
                self.put(peer, letter, body)


class Pairs:
    """A device's sends and receives on this rank.

    Any thread may call it, and the hub's lock guards its state. A reset or a shrink by hand drops
    the messages that are under way. A loop's recovery keeps them, but for those of the turn that it
    discards. A *turn* is one pass through the body of the user's loop over `steps`.
    """

    def __init__(self, messenger: Messenger, calls: Calls, failures: Failures, wrap: Wrap) -> None:
        self.messenger, self.collectives = messenger, calls
        self._hub, self._ledger, self._failures = messenger.hub, messenger.ledger, failures
        self._wrap = wrap
        self._inbox = Inbox()
        self._stamp = self._turn_began = (0, 0)
        self._keeps_messages = False
        self.balance: Counter[str | None] = Counter()
        """By name, the messages sent less those received. Over all ranks, those under way."""
        self._balance_at_turn = self.balance.copy()
        self.correspondents: set[Peer] = set()
        """The peers at the other end of the calls behind `balance`."""
        self.calls = 0
        self.lost: dict[str | None, str] = {}
        """The names whose messages would no longer pair up, and why."""
        messenger.handle(Letter, self._file)

    @property
    def waiting_count(self) -> int:
        """The number of messages that have arrived and not been received."""
        with self._hub.lock:
            self._hub.poll()
            self._follow_epoch()
            return len(self._inbox)

    def waiting(self, *, before_turn: bool) -> set[Key]:
        with self._hub.lock:
            return self._inbox.keys(before_mark=before_turn)

    def begin_turn(self) -> None:
        """Starts a turn that can be taken back. All ranks call it alike."""
        with self._hub.lock:
            self._follow_epoch()
            self._stamp = self._turn_began = self._stamp[0], self._stamp[1] + 1
            self._inbox.mark(self._stamp)
            if self.balance or self._balance_at_turn:
                self._balance_at_turn = self.balance.copy()

    def end_turns(self) -> None:
        with self._hub.lock:
            self._inbox.mark(None)

    def undo_turn(self, *, is_over: bool) -> None:
        """Takes back what the turn has sent and received.

        Unless it `is_over`, it may go on to exchange more, in the epoch that its failure has begun.
        """
        with self._hub.lock:
            epoch, turn = self._stamp
            self._inbox.drop(self._turn_began, (epoch, turn + is_over))
            self._inbox.rewind()
            self.balance = self._balance_at_turn.copy()

    @contextlib.contextmanager
    def keeping_messages(self) -> Iterator[None]:
        """An epoch that begins in this block inherits the messages that are under way."""
        with self._hub.lock:
            self._follow_epoch()
            self._keeps_messages = True
        try:
            yield
        finally:
            with self._hub.lock:
                self._follow_epoch()
                self._keeps_messages = False

    def settle(self) -> None:
        """Clears the counts. All ranks call it alike, once no message is under way."""
        self.balance.clear()
        self.correspondents.clear()

    def inherit(self, part: Pairs) -> None:
        """Goes on counting for a part that has closed, as it may not have on other ranks."""
        self.balance.update(part.balance)
        self.correspondents |= part.correspondents
        self.calls += part.calls

    def send(self, x: object, dest: object, name: str | None, timeout: object) -> None:
        self.messenger.check_open()
        if _is_nobody(dest):
            return
        rank = checked_rank(dest, self.messenger.view.size, "dest")
        _check_name(name)
        with _native.Span(Category.SEND, "send", name, self._member(rank), x):
            self._post(x, rank, name, timeout)
        if unexcused_losses:
            excuse_losses()

    def _post(self, x: object, rank: Rank, name: str | None, timeout: object) -> None:
        peer, label = self.messenger.view.peers[rank], f"send to rank {rank}" + _quoted(name)
        with self._hub.lock:
            self._follow_epoch()
            stoppage, stamp = self._ledger.pair_stoppage(), self._stamp
        if stoppage:
            raise self._failures.stoppage_error(stoppage, label)
        if peer in self._ledger.departures:
            raise self._failures.departure_error((peer,), label)
        try:
            if timeout is not None:
                checked_timeout(timeout)
            body, manifest_start = parcels.seal(x)
        except Exception as error:
            # The receiver is told, or it would take our next message for this one.
            self._mail(peer, Letter(stamp, name, 0, b"", status_of(error)))
            raise
        if len(body) <= _INLINE_BYTES:
            self._mail(peer, Letter(stamp, name, manifest_start, body.tobytes()))
        else:
            self._mail(peer, Letter(stamp, name, manifest_start, None), body)

    def _mail(self, peer: Peer, letter: Letter, body: Bytes | None = None) -> None:
        with self._hub.lock:
            self.messenger.tell(peer, letter, body)
            self._count(peer, letter.name, +1)

    def receive(self, source: object, out: object, name: str | None, timeout: object) -> object:
        self.messenger.check_open()
        if _is_nobody(source):
            return out
        rank = checked_rank(source, self.messenger.view.size, "source")
        _check_name(name)
        label = f"recv from rank {rank}" + _quoted(name)
        watch = Watch(label, self.collectives.timeout_for(timeout), self._hub.clock)
        key = self.messenger.view.peers[rank], name
        with self._hub.lock:
            self._follow_epoch()
        if name in self.lost:
            raise DataLossError(f"{label}: {self.lost[name]}", [self.messenger.view.rank])
        taken: list[tuple[Letter, Bytes]] = []
        flaw = None
        try:
            with _native.Span(Category.RECEIVE, "recv", name, self._member(rank), None) as span:
                self._take(key, rank, watch, taken)
                span.arrive()
                value, flaw = self._open(*taken[0], rank, label)
                if flaw is not None:
                    raise flaw
                span.describe(value)
            if out is not None:
                try:
                    copy_into(out, value)
                except InvalidArgumentError as error:
                    advice = "The message is still there to be received."
                    message = f"{label}: {error.message}. {advice}"
                    raise InvalidArgumentError(message, [self.messenger.view.rank]) from None
            if unexcused_losses:
                excuse_losses()
            return value if out is None else out
        except BaseException as error:
            with self._hub.lock:  # Only its own flaw uses a message up. Ctrl-C, say, does not.
                if taken and error is not flaw:
                    self._inbox.put_back(key, *taken[0])
                    self._count(*key, +1)
            raise

    def _open(
        self, letter: Letter, body: Bytes, rank: Rank, label: str
    ) -> tuple[object, Exception | None]:
        """Gives the value, or else the error that the message stands for."""
        if refusal := letter.refusal:
            what = "its send failed"
            if letter.inline_body is None:
                what, rank = "the message was dropped", self.messenger.view.rank
            return None, error_for(refusal.code, f"{label}: {what}: {refusal.message}", [rank])
        try:
            return parcels.unseal(body, letter.manifest_start, self._wrap), None
        except Exception as error:
            try:  # A signal handler's exception does not come twice.
                parcels.unseal(body, letter.manifest_start, self._wrap)
            except Exception:
                error.add_note(f"{label}: the message could not be read, and was dropped")
                return None, error
            raise

    def _count(self, peer: Peer, name: str | None, change: int) -> None:
        with self._hub.lock:
            self.calls += 1
            self.correspondents.add(peer)
            self.balance[name] += change
            if not self.balance[name]:
                del self.balance[name]

    def _member(self, rank: Rank) -> Member:
        return self.messenger.member_of(self.messenger.view.peers[rank])

    def _take(self, key: Key, rank: Rank, watch: Watch, taken: list[tuple[Letter, Bytes]]) -> None:
        ledger, failures = self._ledger, self._failures

        def has_arrived() -> bool:
            with self._hub.lock:
                if not self._inbox.has(key, ledger.epoch):
                    self._hub.receive()
                if self._inbox.has(key, ledger.epoch):
                    taken.append(self._inbox.take(key))
                    self._count(*key, -1)
            return bool(taken)

        def check() -> None:
            with self._hub.lock:
                self._hub.poll()
                if self._inbox.has(key, ledger.epoch):
                    return
                stoppage, is_gone = ledger.pair_stoppage(), key[0] in ledger.departures
            self.collectives.check_cancelled()
            if stoppage:
                raise failures.stoppage_error(stoppage, watch.label)
            if is_gone:
                raise failures.departure_error((key[0],), watch.label)
            if self.collectives.is_inside:
                self.collectives.check_running()
            try:
                failures.check_deadline(watch, lambda: [rank], None)
            except Interruption:
                assert failures.latest_local_abort
                abort = failures.latest_local_abort
                raise failures.stoppage_error(abort, watch.label) from None

        # What was sent before a failure can still be received, until the failure has been raised.
        if failures.has_raised and (known := ledger.pair_stoppage()):
            raise failures.stoppage_error(known, watch.label)
        self._hub.clock.wait_until(has_arrived, check)

    def _file(self, peer: Peer, letter: Letter, body: Body) -> None:
        if isinstance(body, Status):  # It keeps its place, so that later ones pair as they should.
            letter, body = letter._replace(refusal=body), None
        if body is None:
            body = np.frombuffer(bytearray(letter.inline_body or b""), np.uint8)
        self._follow_epoch()
        self._inbox.put(peer, letter, body)

    def _follow_epoch(self) -> None:
        if self._stamp[0] != self._ledger.epoch:
            self._stamp = self._ledger.epoch, 0
            if not self._keeps_messages:
                self._inbox.drop((0, 0), self._stamp)
                self._inbox.mark(None)
                self._balance_at_turn, self.lost = Counter(), {}
                self.settle()


def _is_nobody(peer: object) -> bool:
    """Whether it is None or `PROC_NULL`, which in an array of neighbours is a numpy integer."""
    return mpi.is_null_peer(int(peer) if isinstance(peer, np.integer) else peer)


def _check_name(name: object) -> None:
    if name is not None and (not isinstance(name, str) or len(name) > 1000):
        raise InvalidArgumentError(
            f"name must be a string of at most 1000 characters: {name!r:.80}"
        )


def _quoted(name: object) -> str:
    return "" if name is None else f' "{name}"'


def copy_into(out: object, value: object) -> None:
    """Writes a nest into the arrays of `out`, none of which changes unless all fit."""
    targets, sources = Nest(out), Nest(value)
    if targets.keys != sources.keys:
        raise InvalidArgumentError("out must have the same keys and nesting as the message")
    pairs = []
    for target, source in zip(targets.leaves, sources.leaves, strict=True):
        if source is None and target is None:
            continue
        if (kind := kind_of(source)) is Kind.OBJECT:
            raise InvalidArgumentError(f"out cannot hold a value that is {object_name(source)}")
        array = as_array(source, kind)
        pairs.append((checked_target(target, array.dtype, array.shape), array))
    for target, array in pairs:
        target[...] = array
