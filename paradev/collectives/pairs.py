"""Sends and receives. They take no sequence number: they match in order per pair and name."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from paradev.collectives.call import Watch, checked_rank, checked_timeout
from paradev.collectives.failures import going_on
from paradev.collectives.failures.reporting import Interruption
from paradev.collectives.group import Group
from paradev.collectives.inbox import Inbox, Key, Letter
from paradev.collectives.reductions import checked_target
from paradev.diagnostics.records import Category
from paradev.native import _native
from paradev.process.waiting import wait_until
from paradev.status import DataLossError, InvalidArgumentError, Status, error_for, status_of
from paradev.transport import mpi
from paradev.transport.mailbox import Body
from paradev.values import parcels
from paradev.values.arrays import Bytes
from paradev.values.leaves import Kind, Wrap, as_array, kind_of, object_name
from paradev.values.nests import Nest

_INLINE_BYTES = 2048


class Pairs:
    """A reset or a shrink by hand drops the messages that are under way. A loop's recovery keeps
    them, but for those of the turn that it discards."""

    def __init__(self, group: Group, wrap: Wrap) -> None:
        self._group, self._wrap = group, wrap
        self._inbox = Inbox()
        self._stamp = self._turn_began = (0, 0)
        self._keeps_messages = False
        self.balance: Counter[str | None] = Counter()
        """By name, the messages sent less those received. Over all ranks, those under way."""
        self._balance_at_turn = self.balance.copy()
        self.correspondents: set[int] = set()
        """The peers at the other end of the calls behind `balance`."""
        self.calls = 0
        self.lost: dict[str | None, str] = {}
        """The names whose messages would no longer pair up, and why."""
        group.handle(Letter, self._file)

    @property
    def waiting_count(self) -> int:
        """Messages that have arrived and not been received."""
        with self._group.hub.lock:
            self._group.hub.poll()
            self._follow_epoch()
            return len(self._inbox)

    def waiting(self, *, before_turn: bool) -> set[Key]:
        with self._group.hub.lock:
            return self._inbox.keys(before_mark=before_turn)

    def begin_turn(self) -> None:
        """All ranks call it alike, each time that a loop hands them a step."""
        with self._group.hub.lock:
            self._follow_epoch()
            self._stamp = self._turn_began = self._stamp[0], self._stamp[1] + 1
            self._inbox.mark(self._stamp)
            if self.balance or self._balance_at_turn:
                self._balance_at_turn = self.balance.copy()

    def end_turns(self) -> None:
        with self._group.hub.lock:
            self._inbox.mark(None)

    def undo_turn(self, *, is_over: bool) -> None:
        """Takes back what the turn has sent and received. Unless it `is_over`, it may go on to
        exchange more, in the epoch that its failure has begun."""
        with self._group.hub.lock:
            epoch, turn = self._stamp
            self._inbox.drop(self._turn_began, (epoch, turn + is_over))
            self._inbox.rewind()
            self.balance = self._balance_at_turn.copy()

    @contextlib.contextmanager
    def keeping_messages(self) -> Iterator[None]:
        """An epoch that begins in this block inherits the messages that are under way."""
        with self._group.hub.lock:
            self._follow_epoch()
            self._keeps_messages = True
        try:
            yield
        finally:
            with self._group.hub.lock:
                self._follow_epoch()
                self._keeps_messages = False

    def settle(self) -> None:
        """All ranks call it alike, when they know that no message is under way."""
        self.balance.clear()
        self.correspondents.clear()

    def inherit(self, part: Pairs) -> None:
        """Goes on counting for a part that has closed, as it may not have on other ranks."""
        self.balance.update(part.balance)
        self.correspondents |= part.correspondents
        self.calls += part.calls

    def send(self, x: Any, dest: Any, name: Any, timeout: Any) -> None:
        group = self._group
        group.check_open()
        if _is_nobody(dest):
            return
        rank = checked_rank(dest, group.size, "dest")
        _check_name(name)
        with _native.Span(Category.SEND, "send", name, self._member(rank), x):
            self._post(x, rank, name, timeout)
        if going_on.losses:
            going_on.note_success()

    def _post(self, x: Any, rank: int, name: str | None, timeout: Any) -> None:
        group = self._group
        peer, label = group.peers[rank], f"send to rank {rank}" + _quoted(name)
        with group.hub.lock:
            self._follow_epoch()
            stoppage, stamp = group.ledger.pair_stoppage(), self._stamp
        if stoppage:
            raise group.failures.stoppage_error(stoppage, label)
        if peer in group.ledger.departures:
            raise group.failures.departure_error((peer,), label)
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

    def _mail(self, peer: int, letter: Letter, body: Bytes | None = None) -> None:
        with self._group.hub.lock:
            self._group.tell(peer, letter, body)
            self._count(peer, letter.name, +1)

    def receive(self, source: Any, out: Any, name: Any, timeout: Any) -> Any:
        group = self._group
        group.check_open()
        if _is_nobody(source):
            return out
        rank = checked_rank(source, group.size, "source")
        _check_name(name)
        label = f"recv from rank {rank}" + _quoted(name)
        watch = Watch(label, group.call_timeout() if timeout is None else checked_timeout(timeout))
        key = group.peers[rank], name
        with group.hub.lock:
            self._follow_epoch()
        if name in self.lost:
            raise DataLossError(f"{label}: {self.lost[name]}", [group.rank])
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
                    raise InvalidArgumentError(message, [group.rank]) from None
            if going_on.losses:
                going_on.note_success()
            return value if out is None else out
        except BaseException as error:
            with group.hub.lock:  # Only its own flaw uses a message up. Ctrl-C, say, does not.
                if taken and error is not flaw:
                    self._inbox.put_back(key, *taken[0])
                    self._count(*key, +1)
            raise

    def _open(
        self, letter: Letter, body: Bytes, rank: int, label: str
    ) -> tuple[Any, Exception | None]:
        """The value, or else the error that the message stands for."""
        if refusal := letter.refusal:
            what = "its send failed"
            if letter.inline_body is None:
                what, rank = "the message was dropped", self._group.rank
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

    def _count(self, peer: int, name: str | None, change: int) -> None:
        with self._group.hub.lock:
            self.calls += 1
            self.correspondents.add(peer)
            self.balance[name] += change
            if not self.balance[name]:
                del self.balance[name]

    def _member(self, rank: int) -> int:
        return self._group.hub.peers[self._group.peers[rank]].member

    def _take(self, key: Key, rank: int, watch: Watch, taken: list[tuple[Letter, Bytes]]) -> None:
        group, ledger = self._group, self._group.ledger

        def has_arrived() -> bool:
            with group.hub.lock:
                if not self._inbox.has(key, ledger.epoch):
                    group.hub.receive()
                if self._inbox.has(key, ledger.epoch):
                    taken.append(self._inbox.take(key))
                    self._count(*key, -1)
            return bool(taken)

        def check() -> None:
            with group.hub.lock:
                group.hub.poll()
                if self._inbox.has(key, ledger.epoch):
                    return
                stoppage, is_gone = ledger.pair_stoppage(), key[0] in ledger.departures
            group.check_cancelled()
            if stoppage:
                raise group.failures.stoppage_error(stoppage, watch.label)
            if is_gone:
                raise group.failures.departure_error((key[0],), watch.label)
            if group.is_inside_call:
                group.failures.check_call()
            try:
                group.failures.check_deadline(watch, lambda: [rank], None)
            except Interruption:
                assert group.failures.latest_local_abort
                abort = group.failures.latest_local_abort
                raise group.failures.stoppage_error(abort, watch.label) from None

        # What was sent before a failure can still be received, until the failure has been raised.
        if group.failures.has_raised and (known := ledger.pair_stoppage()):
            raise group.failures.stoppage_error(known, watch.label)
        wait_until(has_arrived, check)

    def _file(self, peer: int, letter: Letter, body: Body) -> None:
        if isinstance(body, Status):  # It keeps its place, so that later ones pair as they should.
            letter, body = letter._replace(refusal=body), None
        if body is None:
            body = np.frombuffer(bytearray(letter.inline_body or b""), np.uint8)
        self._follow_epoch()
        self._inbox.put(peer, letter, body)

    def _follow_epoch(self) -> None:
        if self._stamp[0] != self._group.ledger.epoch:
            self._stamp = self._group.ledger.epoch, 0
            if not self._keeps_messages:
                self._inbox.drop((0, 0), self._stamp)
                self._inbox.mark(None)
                self._balance_at_turn, self.lost = Counter(), {}
                self.settle()


def _is_nobody(peer: object) -> bool:
    """Neighbours are often kept in an array, which makes `PROC_NULL` a numpy integer."""
    return mpi.is_null_peer(int(peer) if isinstance(peer, np.integer) else peer)


def _check_name(name: object) -> None:
    if name is not None and (not isinstance(name, str) or len(name) > 1000):
        raise InvalidArgumentError(
            f"name must be a string of at most 1000 characters: {name!r:.80}"
        )


def _quoted(name: object) -> str:
    return "" if name is None else f' "{name}"'


def copy_into(out: Any, value: Any) -> None:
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
