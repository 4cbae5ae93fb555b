"""Sends and receives. They take no sequence number: they match in order per pair and name."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from paradev.collectives import probes
from paradev.collectives.call import Calls, Interruption, Watch, checked_rank, checked_timeout
from paradev.collectives.failures import Failures, excuse_losses, unexcused_losses
from paradev.collectives.gate import Gate
from paradev.collectives.ledger import Departure
from paradev.collectives.letters import BARE, Inbox, Key, Letter, Office, Stamp
from paradev.collectives.messenger import Messenger
from paradev.collectives.postings import Posted, Postings
from paradev.collectives.targets import copy_into
from paradev.diagnostics.recorder import ANY_MEMBER, Category
from paradev.native import _native
from paradev.process import threads
from paradev.process.ids import Member, Peer, Rank
from paradev.status import DataLossError, InvalidArgumentError, error_for, status_of
from paradev.transport import mpi
from paradev.transport.mailbox import Body
from paradev.values import parcels
from paradev.values.arrays import Array
from paradev.values.leaves import Wrap

ANY_SOURCE: Any = ...


class Pairs:
    """A device's sends and receives on this rank.

    Any thread may call it, and the hub's lock guards its state. A reset or a shrink by hand drops
    the messages that are under way. A loop's recovery keeps them, but for those of the turn that it
    discards. A *turn* is one pass through the body of the user's loop over `steps`.

    The thread that was here last may make its next calls in `post`, with no Python, until the gate
    says otherwise. It comes back here to wait for long, and for whatever is unusual.
    """

    def __init__(
        self, messenger: Messenger, calls: Calls, gate: Gate, failures: Failures, wrap: Wrap
    ) -> None:
        self.messenger, self.collectives, self.failures = messenger, calls, failures
        self._hub, self._ledger, self._gate = messenger.hub, messenger.ledger, gate
        self.inbox = Inbox()
        self._stamp = self._turn_began = (0, 0)
        self._keeps_messages = False
        self.balance: Counter[str | None] = Counter()
        """By name, the messages sent less those received. Over all ranks, those under way."""
        self._balance_at_turn = self.balance.copy()
        self.correspondents: set[Peer] = set()
        """The peers at the other end of the calls behind `balance`."""
        self.lost: dict[str | None, str] = {}
        """The names whose messages would no longer pair up, and why."""
        self.has_survived_death = False
        """Whether a receive from any source has raised for a death, in this epoch."""
        self.post = _native.Post(
            calls.sequence,
            self._hub.lock,
            self._hub.own,
            self._hub.size,
            mpi.null_peer(),
            self.inbox.queues,
            self.balance,
            self.correspondents,
            self._finish_send,
            self.receive,
        )
        self.postings = Postings(self.post, self._hub.lock)
        self.office = Office(messenger, self.post, self.inbox, wrap)
        self._brief_post()
        failures.waits.post = self.post
        messenger.handle(Letter, self._accept)

    @property
    def calls(self) -> int:
        return self.post.calls

    @property
    def waiting_count(self) -> int:
        """The number of messages that have arrived and not been received."""
        with self._hub.lock:
            self._hub.poll()
            self.follow_epoch()
            self.office.collect()
            return len(self.inbox)

    def waiting(self, *, before_turn: bool) -> set[Key]:
        with self._hub.lock:
            self.office.collect()
            return self.inbox.keys(before_mark=before_turn)

    def lose(self, names: Mapping[str | None, str]) -> None:
        self.lost |= names
        self._gate.hold_pairs("lost messages", lambda: self.lost)

    def begin_turn(self) -> None:
        """Starts a turn that can be taken back. All ranks call it alike."""
        with self._hub.lock:
            self.follow_epoch()
            self._stamp = self._turn_began = self._stamp[0], self._stamp[1] + 1
            self.inbox.mark(self._stamp)
            self.postings.begin_turn()
            self.post.stamp = self.post.floor = _packed(self._stamp)
            if self.balance or self._balance_at_turn:
                self._balance_at_turn = self.balance.copy()

    def end_turns(self) -> None:
        with self._hub.lock:
            self.inbox.mark(None)
            self.postings.end_turns()
            self._brief_post()

    def undo_turn(self, *, is_over: bool) -> None:
        """Takes back what the turn has sent and received.

        Unless it `is_over`, it may go on to exchange more, in the epoch that its failure has begun.
        """
        with self._hub.lock:
            epoch, turn = self._stamp
            self.inbox.drop(self._turn_began, (epoch, turn + is_over))
            self.inbox.rewind()
            self.postings.undo_turn()
            self.balance.clear()
            self.balance.update(self._balance_at_turn)
            self._brief_post()

    @contextlib.contextmanager
    def keeping_messages(self) -> Iterator[None]:
        """An epoch that begins in this block inherits the messages that are under way."""
        with self._hub.lock:
            self.follow_epoch()
            self._keeps_messages = True
        try:
            yield
        finally:
            with self._hub.lock:
                self.follow_epoch()
                self._keeps_messages = False

    def forget(self) -> None:
        """Drops every message and receive so far, as a loop goes back. All ranks call it alike."""
        with self._hub.lock:
            self.follow_epoch()
            self._stamp = self._stamp[0], self._stamp[1] + 1
            self._drop_messages()
            self.postings.drop("was pending when its loop went back to an earlier step")
            self._brief_post()

    def _drop_messages(self) -> None:
        self.inbox.drop((0, 0), self._stamp)
        self.inbox.mark(None)
        self._balance_at_turn, self.lost = Counter(), {}
        self.settle()

    def settle(self) -> None:
        """Clears the counts. All ranks call it alike, once no message is under way."""
        self.balance.clear()
        self.correspondents.clear()

    def inherit(self, part: Pairs) -> None:
        """Goes on counting for a part that has closed, as it may not have on other ranks."""
        self.balance.update(part.balance)
        self.correspondents |= part.correspondents
        self.post.calls += part.calls

    def send(self, x: object, dest: object, name: str | None, timeout: object) -> None:
        self.messenger.check_open()
        if is_nobody(dest):
            return
        rank = checked_rank(dest, self.messenger.view.size, "dest")
        _check_name(name)
        with _native.Span(Category.SEND, "send", name, self.member(rank), x):
            probes.reach(probes.Point.PAIR, self.collectives)
            self._send(x, rank, name, timeout)
            probes.reach(probes.Point.PAIR_MIDWAY, self.collectives)
        self.end_call()

    def _finish_send(
        self,
        x: object,
        dest: Any,
        name: str | None,
        span: _native.Span | None,
        error: BaseException | None,
    ) -> None:
        """Ends an express send that has found no way through a ring, or could not pack `x`."""
        with span or _native.Span(Category.SEND, "send", name, self.member(dest), x):
            self._send(x, int(dest), name, None, error)

    def _send(
        self,
        x: object,
        rank: Rank,
        name: str | None,
        timeout: object,
        failure: BaseException | None = None,
    ) -> None:
        peer, label = self.messenger.view.peers[rank], f"send to rank {rank}" + _quoted(name)
        with self._hub.lock:
            self.follow_epoch()
            stoppage, stamp = self._ledger.pair_stoppage(), self._stamp
        if stoppage:
            raise self.failures.stoppage_error(stoppage, label)
        if peer in self._ledger.departures:
            raise self.failures.departure_error((peer,), label)
        try:
            if failure:
                raise failure
            if timeout is not None:
                checked_timeout(timeout)
            with self._hub.lock:
                if type(x) is np.ndarray and self.post.send(peer, name, x, BARE):
                    return self.post.count(peer, name, +1)
            body, manifest_start = parcels.seal(x)
        except Exception as error:
            # The receiver is told, or it would take our next message for this one.
            refusal = Letter(stamp, name, 0, refusal=status_of(error))
            self._send_letter(peer, refusal, np.empty(0, np.uint8))
            raise
        self._send_letter(peer, Letter(stamp, name, manifest_start), body)

    def _send_letter(self, peer: Peer, letter: Letter, body: Array) -> None:
        with self._hub.lock:
            self.office.send(peer, letter, body)
            self.post.count(peer, letter.name, +1)

    def receive(
        self,
        source: object,
        out: object,
        name: str | None,
        timeout: object,
        span: _native.Span | None = None,
    ) -> object:
        """Waits for a message. From `ANY_SOURCE`, it gives the sender's rank too.

        `span` is the record of an express call that has come this far.
        """
        if not span and (source := self.checked_source(source, name)) is None:
            return out
        rank = None if source is ANY_SOURCE else int(source)  # type: ignore[call-overload]
        span = span or self.receiving_span(rank, name)
        try:  # The end of a `with` block would let a signal in, after the message has been taken.
            return Receive(self, rank, out, name, timeout).run(span)
        except BaseException:
            span.end(True)
            raise

    def checked_source(self, source: object, name: object) -> Any:
        """Checks the arguments of a receive, and gives a rank, `ANY_SOURCE`, or None for nobody."""
        self.messenger.check_open()
        if is_nobody(source):
            return None
        if source is not ANY_SOURCE:
            source = checked_rank(source, self.messenger.view.size, "source")
        _check_name(name)
        probes.reach(probes.Point.PAIR, self.collectives)
        return source

    def receiving_span(self, rank: Rank | None, name: str | None) -> _native.Span:
        kind, member = ("recv_any", ANY_MEMBER) if rank is None else ("recv", self.member(rank))
        return _native.Span(Category.RECEIVE, kind, name, member, None)

    def member(self, rank: Rank) -> Member:
        return self.messenger.member_of(self.messenger.view.peers[rank])

    def end_call(self) -> None:
        """Notes a call's success, and lets this thread's next call skip Python if it may."""
        if unexcused_losses:
            excuse_losses()
        if self.collectives.sequence.pairs_thread != threading.get_ident():
            threads.note_user()
            with self._hub.lock:
                self.follow_epoch()
                self._gate.review_pairs()

    def catch_up(self) -> None:
        """Does a `follow_epoch` if one is due, for a caller without the lock."""
        if self._stamp[0] != self._ledger.epoch:
            with self._hub.lock:
                self.follow_epoch()

    def follow_epoch(self) -> None:
        if self._stamp[0] != self._ledger.epoch:
            self._stamp, self.has_survived_death = (self._ledger.epoch, 0), False
            if not self._keeps_messages:
                self._drop_messages()
            self.postings.drop("was pending when the device began a new epoch", self._is_outdated)
            self._brief_post()
        elif self.post.peers is not self.messenger.view.peers:
            self._brief_post()

    def _is_outdated(self, posted: Posted) -> bool:
        peers, rank = self.messenger.view.peers, posted.rank
        has_moved = rank is not None and peers[rank : rank + 1] != [posted.peer]
        return has_moved or not self._keeps_messages

    def _brief_post(self) -> None:
        post, peers = self.post, self.messenger.view.peers
        post.stamp, post.floor = _packed(self._stamp), _packed(self.inbox.floor)
        post.peers, post.members = peers, list(map(self.messenger.member_of, peers))

    def _accept(self, peer: Peer, letter: Letter, body: Body) -> None:
        self.follow_epoch()
        self.office.accept(peer, letter, body)


class Receive:
    """One receive that takes the way through Python. A `rank` of None is any source.

    A blocking one is `run`. A pending one, which is `posted`, drives the same steps itself.
    """

    def __init__(
        self,
        pairs: Pairs,
        rank: Rank | None,
        out: object,
        name: str | None,
        timeout: object,
        posted: Posted | None = None,
    ) -> None:
        self._pairs, self._rank, self._out, self._name = pairs, rank, out, name
        self._hub, self._ledger = pairs.messenger.hub, pairs.messenger.ledger
        self.view = view = pairs.messenger.view
        self._peers = view.peers if rank is None else [view.peers[rank]]
        self.label = ("recv_any" if rank is None else f"recv from rank {rank}") + _quoted(name)
        self._watch = Watch(self.label, pairs.collectives.timeout_for(timeout), self._hub.clock)
        self._timeout = timeout
        self._taken: tuple[Key, Letter, Array] | None = None
        self._serial = posted.serial if posted else pairs.postings.issued
        self.nap = pairs.post.nap if pairs.post.has_ring(self._peers) else None

    def run(self, span: _native.Span) -> object:
        self.check_start(self._pairs.failures.has_raised)
        return self.deliver(span, waits=True)

    def deliver(self, span: _native.Span, *, waits: bool = False) -> object:
        """Gives what the receive returns for the message that it takes, or has taken."""
        pairs, flaw = self._pairs, None
        try:
            if waits:
                self._hub.clock.wait_until(self.take, self.check, nap=self.nap)
            assert self._taken
            (peer, _), letter, body = self._taken
            rank = self.view.peers.index(peer) if self._rank is None else self._rank
            span.set_number(pairs.member(rank))
            span.arrive()
            probes.reach(probes.Point.PAIR_MIDWAY, pairs.collectives)
            value, flaw = self._open(letter, body, rank)
            if flaw is not None:
                raise flaw
            span.describe(value)
            if self._out is not None and value is not self._out:
                value = self._write(value)
            pairs.end_call()
            span.end(False)
            return (rank, value) if self._rank is None else value
        except BaseException as error:
            with self._hub.lock:  # Only its own flaw uses a message up. Ctrl-C, say, does not.
                if self._taken and error is not flaw:
                    key, letter, body = self._taken
                    pairs.inbox.put_back(key, letter, body.copy() if body is self._out else body)
                    pairs.post.count(*key, +1)
            raise

    def check_start(self, has_raised: bool) -> None:
        """`has_raised` says whether the user had met a failure before making this call."""
        pairs = self._pairs
        with self._hub.lock:
            pairs.follow_epoch()
        if self._name in pairs.lost:
            raise DataLossError(f"{self.label}: {pairs.lost[self._name]}", [self.view.rank])
        # What was sent before a failure can still be received, until the failure has been raised.
        known = has_raised and self._ledger.pair_stoppage()
        if known and not (isinstance(known, Departure) and pairs.has_survived_death):
            raise pairs.failures.stoppage_error(known, self.label)

    def take(self) -> bool:
        """Takes a message if one has come, once the earlier receives have had theirs."""
        while rival := self._take_or_find_rival():
            if not rival.poll():  # Another thread is at it.
                return False
        return bool(self._taken)

    def _take_or_find_rival(self) -> Posted | None:
        pairs, name, epoch = self._pairs, self._name, self._ledger.epoch
        with self._hub.lock:
            if not (key := pairs.inbox.first_key(self._peers, name, epoch)):
                self._hub.receive()
                pairs.follow_epoch()
                is_first = self._rank is not None and not self._rival(self._peers[0])
                pairs.office.collect((self._peers[0], name) if is_first else None, self._out)
            if key := key or pairs.inbox.first_key(self._peers, name, self._ledger.epoch):
                if rival := self._rival(key[0]):
                    return rival
                self._taken = key, *pairs.inbox.take(key)
                pairs.post.count(*key, -1)
        return None

    def _rival(self, peer: Peer) -> Posted | None:
        rival: Posted | None = self._pairs.post.rival(peer, self._name, self._serial)
        return rival

    def check(self, *, is_blocked: bool = True) -> None:
        """Raises if no message will come in time. Only a thread that `is_blocked` has stalled."""
        pairs, ledger, failures = self._pairs, self._ledger, self._pairs.failures
        with self._hub.lock:
            self._hub.poll()
            stoppage = ledger.pair_stoppage()
            others = [peer for peer in self._peers if peer != self._hub.own]
            are_gone = others and all(peer in ledger.departures for peer in others)
            if stoppage or are_gone:  # What a peer sent before that is in its ring by now.
                pairs.office.collect()
                if pairs.post.is_in_use(self._peers):
                    return
            if pairs.inbox.first_key(self._peers, self._name, ledger.epoch):
                return
        pairs.collectives.check_cancelled()
        if stoppage:
            pairs.has_survived_death |= self._rank is None and isinstance(stoppage, Departure)
            raise failures.stoppage_error(stoppage, self.label)
        if are_gone:
            raise failures.departure_error(tuple(others), self.label)
        if pairs.collectives.is_inside:
            pairs.collectives.check_running()
        if is_blocked:
            failures.waits.in_receive(self._watch, self._timeout, self._peers)
        elif not self._watch.has_passed:
            return
        try:
            failures.check_deadline(self._watch, self._suspects, None)
        except Interruption:
            assert failures.latest_local_abort
            raise failures.stoppage_error(failures.latest_local_abort, self.label) from None

    def _suspects(self) -> list[Rank]:
        if self._rank is not None:
            return [self._rank]
        gone = {self._hub.own, *self._ledger.departures}
        ranks = [rank for rank, peer in enumerate(self._peers) if peer not in gone]
        return ranks or [self.view.rank]

    def _open(self, letter: Letter, body: Array, rank: Rank) -> tuple[object, Exception | None]:
        """Gives the value, or else the error that the message stands for."""
        if refusal := letter.refusal:
            what = "its send failed"
            if letter.inline_body is None:
                what, rank = "the message was dropped", self.view.rank
            return None, error_for(refusal.code, f"{self.label}: {what}: {refusal.message}", [rank])
        try:
            return self._pairs.office.open(letter, body), None
        except Exception as error:
            try:  # A signal handler's exception does not come twice.
                self._pairs.office.open(letter, body)
            except Exception:
                error.add_note(f"{self.label}: the message could not be read, and was dropped")
                return None, error
            raise

    def _write(self, value: object) -> object:
        try:
            copy_into(self._out, value)
        except InvalidArgumentError as error:
            message = f"{self.label}: {error.message}. The message is still there to be received."
            raise InvalidArgumentError(message, [self.view.rank]) from None
        return self._out


def _packed(stamp: Stamp) -> int:
    return stamp[0] << 32 | stamp[1]


def is_nobody(peer: object) -> bool:
    """Whether it is None or `PROC_NULL`, which in an array of neighbours is a numpy integer."""
    return peer is None or (isinstance(peer, int | np.integer) and 0 > int(peer) == mpi.null_peer())


def _check_name(name: object) -> None:
    if name is not None and (not isinstance(name, str) or len(name) > 1000):
        raise InvalidArgumentError(
            f"name must be a string of at most 1000 characters: {name!r:.80}"
        )


def _quoted(name: object) -> str:
    return "" if name is None else f' "{name}"'
