"""The ranks of one device, and the life of a collective among them.

A call takes its number before anything can go wrong, so that a rank which refuses it, cancels it or
drops it stays in step. It then runs on the channel, which calls `check` whenever it has to wait.
Failures travel apart from the data, as messages into each rank's ledger.

An op that runs on all ranks is one call. Collectives inside its kernel share its number, so its
failure on one rank frees peers that wait in any of them.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from paradev.collectives import probes
from paradev.collectives.call import Call, Origin, Watch, checked_timeout
from paradev.collectives.description import label
from paradev.collectives.failures import going_on
from paradev.collectives.failures.ledger import (
    DEATH,
    Abort,
    Casualty,
    Departure,
    Ledger,
    Manner,
    Noticed,
    Report,
    Reset,
)
from paradev.collectives.failures.reporting import Failures, Interruption
from paradev.collectives.threads import ThreadNames
from paradev.native import _native
from paradev.process.shielding import shield
from paradev.process.waiting import nap_after, wait_until
from paradev.status import (
    AbortedError,
    CancelledError,
    Code,
    FailedPreconditionError,
    InvalidArgumentError,
    Status,
    StatusError,
    UnavailableError,
    status_of,
)
from paradev.transport import lifetime
from paradev.transport.channel import Channel, SoloChannel
from paradev.transport.channels import Channels
from paradev.transport.hub import Died, Hub, Listener
from paradev.transport.mailbox import Body, Undelivered
from paradev.transport.placement import Placement
from paradev.values.arrays import Bytes

T = TypeVar("T")


class Group:
    def __init__(self, hub: Hub, timeout: float) -> None:
        """A group of one that listens already. `connect` adds the others."""
        self.hub, self.timeout = hub, timeout
        self.made_at = time.monotonic()
        self.sequence = _native.Sequence()
        self.ledger = Ledger([hub.own])
        self.peers, self.rank, self.size = [hub.own], 0, 1
        self.addresses: dict[int, int] = {}
        """Where each peer listens, for all that are or may become ranks."""
        self.placement = Placement(self.peers)
        self.channel: Channel = SoloChannel()
        self.express: Channel = self.channel
        self._channels = Channels(hub, self.sequence, self.check, self._lose)
        self._handlers: dict[type, Listener] = dict.fromkeys(_NEWS, self._record)
        self._handlers[Undelivered] = self._on_undelivered
        self._unhandled: list[tuple[int, Any, Body]] = []
        self.failed_ops = 0
        """Since the last collective, counting those that peers have not heard of."""
        self.step: int | None = None
        self.is_cancelled: Callable[[], bool] = lambda: False
        """Whether the op that the calling thread runs has been cancelled."""
        self.call_timeout: Callable[[], float] = lambda: self.timeout
        """The deadline of the calling thread's calls, where they give none."""
        self.may_express: Callable[[], bool] = lambda: True
        self.spectator: Callable[[Call, Any], Any] | None = None
        """Sees the result of each collective, and gives the one to return."""
        self.is_lobby = False
        """The lobby only opens devices: threads take turns in it, and no deadline aborts it."""
        self.closed_because: str | None = None
        self.barred_because: str | None = None
        self.failures = Failures(self)
        self._opener, self._thread_names = threading.get_ident(), ThreadNames()
        self._call: Call | None = None
        self._watch: Watch | None = None
        self._is_in_kernel = False
        going_on.groups[self] = None
        self.address = self.addresses[hub.own] = hub.listen(self._on_message)

    def connect(self, addresses: dict[int, int], segment: _native.Segment | None) -> None:
        """`addresses` is in rank order."""
        with self.hub.lock:
            self.addresses = addresses
            self._channels.connect(addresses, segment)
            self.renew(0, list(addresses), 0)
            for peer in self.hub.dead:
                self._on_message(peer, Died(), None)

    def renew(self, epoch: int, peers: list[int], number: int) -> None:
        """Begins an epoch with these ranks, whose calls go on from `number`.

        A call that another thread has running, and that an abort is ending, is waited for: its
        transfer must not see the segment's seats change.
        """
        watch = Watch("", self.timeout)

        def has_renewed() -> bool:
            with self.hub.lock:
                self.stop_express()
                if self.sequence.holder and not self.is_inside_call:
                    return False
                self._begin_epoch(epoch, peers, number)
                return True

        def check() -> None:
            if watch.waited > watch.timeout:
                reason = "another thread's op on the device did not end while its ranks changed"
                self.depart(error := FailedPreconditionError(reason))
                raise error

        wait_until(has_renewed, check)

    def _begin_epoch(self, epoch: int, peers: list[int], number: int) -> None:
        if going_on.losses:  # Whoever drops a rank also decides what to tell the supervisor.
            going_on.losses -= {self.hub.peers[peer].member for peer in self.peers}
        self.peers, self.rank, self.size = peers, peers.index(self.hub.own), len(peers)
        self.ledger.renew(epoch, peers)
        self.failures.renew()
        self._thread_names = ThreadNames()
        self.sequence.number, self.failed_ops = number, 0
        self.placement = self._channels.place(peers, reduces=not self.is_lobby)
        self.channel = self.express = self._channels.open(peers, self.placement)

    @property
    def transport(self) -> str:
        return self._channels.transport

    def handle(self, kind: type, handler: Listener) -> None:
        """Gives a handler the messages of one type, also any that a faster peer has sent."""
        with self.hub.lock:
            self._handlers[kind] = handler
            early, self._unhandled = self._unhandled, []
            for message in early:
                self._on_message(*message)

    def tell(self, peer: int, message: Any, body: Bytes | None = None) -> None:
        if peer in self.addresses:
            self.hub.send(peer, self.addresses[peer], message, body)

    def announce(self, message: Any) -> None:
        """Tells every rank, this one included."""
        with self.hub.lock:
            for peer in self.peers:
                self.tell(peer, message)

    def check_open(self) -> None:
        if self.closed_because:
            raise FailedPreconditionError(self.closed_because)

    def calling_thread(self) -> str | None:
        """Its name, unless it opened the device."""
        is_nameless = threading.get_ident() == self._opener or self.is_lobby
        return None if is_nameless else self._thread_names.current()

    def hand_over(self) -> None:
        """The calling thread takes the opener's place. For one who orders the threads' calls."""
        if self._opener != threading.get_ident():
            self._opener = threading.get_ident()
            self.stop_express()

    @property
    def is_inside_call(self) -> bool:
        return self.sequence.holder == threading.get_ident()

    @property
    def is_waiting(self) -> bool:
        """Whether this rank is in a collective, and not in the kernel of an op."""
        return bool(self.sequence.holder) and not self._is_in_kernel

    @property
    def finished(self) -> int:
        return self.sequence.number - bool(self.sequence.holder)

    def run(
        self,
        kind: str,
        body: Callable[..., T],
        *arguments: Any,
        name: str | None = None,
        timeout: float | None = None,
        origin: Origin | None = None,
        is_op: bool = False,
    ) -> T:
        """Runs `body(call, *arguments)` as the next collective."""
        self.check_open()
        if self.barred_because:
            raise FailedPreconditionError(self.barred_because)
        call = Call(self, kind, name, timeout)
        call.site = origin.site if origin else None
        if self.is_inside_call:
            if not self._is_in_kernel:  # A signal handler has broken into a collective.
                raise self.failures.overlap(kind)
            try:
                self.sequence.begin_inner(kind, name)
                return self._attempt(call, body, arguments, is_nested=True)
            finally:
                self.sequence.end_inner()
                self._call, self._watch, self._is_in_kernel = None, None, True
        try:
            with self.hub.lock:  # A renewal may be under way.
                is_taken = self.sequence.take(kind, name, timeout)
            if not is_taken:
                raise self.failures.overlap(kind)
            self._add_history(call, origin)
            return self._attempt(call, body, arguments, is_op=is_op)
        except BaseException as error:
            with self.hub.lock:
                if self.is_inside_call:
                    self.failures.ensure_report(error, call)
            raise
        finally:
            with shield:
                if self.is_inside_call:
                    self.release()

    def _attempt(
        self,
        call: Call,
        body: Callable[..., T],
        arguments: tuple[Any, ...],
        *,
        is_op: bool = False,
        is_nested: bool = False,
    ) -> T:
        """Runs a call that has its number. Whatever ends it early is settled with the peers."""
        try:
            self._call, self._watch, self._is_in_kernel = call, None, False
            call.check_options()
            if probes.observer:
                probes.reach(probes.Point.COLLECTIVE, self)
            if is_op:
                self._call, self._is_in_kernel = None, True
                result = body(call, *arguments)
                self._call, self._is_in_kernel = call, False
                self._exchange_statuses(call)
            else:
                self.failures.check_stoppage()
                result = body(call, *arguments)
                if self.spectator:
                    result = self.spectator(call, result)
            if probes.observer:
                probes.reach(probes.Point.COLLECTIVE_END, self)
            if going_on.losses and not self.is_lobby:
                going_on.note_success()
            return result
        except BaseException as error:
            self._call, self._is_in_kernel = call, False
            call.is_final &= not is_nested  # The op's own closing exchange is still to come.
            failure = self._conclude(error, call)
            if failure is error:
                raise
            raise failure from None if isinstance(error, _SIGNALS) else error

    def _conclude(self, error: BaseException, call: Call) -> BaseException:
        with self.hub.lock:
            for peer in self.ledger.untold_deaths():
                self.announce(Casualty(peer))
        return self.failures.conclude(error, call)

    def _exchange_statuses(self, call: Call) -> None:
        """Ends an op. An abort on request stops the exchange, but leaves the result good."""
        try:
            call.meet()
        except Interruption:
            if not self.failures.spares_ops(self.sequence.number):
                raise
            self.channel.abandon()

    def conclude_express(self, error: BaseException, x: Any, op: str | None) -> BaseException:
        """What to raise for an express call that has failed. Only reductions have an op."""
        if not self.is_inside_call or self._call or self._is_in_kernel:
            return error
        call = Call(self, self.sequence.kind or "", self.sequence.name, self.sequence.timeout)
        call.subject, call.op, call.has_free_rows, call.is_final = x, op, op is None, True
        try:
            return self._conclude(error, call)
        except BaseException as interrupt:
            with self.hub.lock:
                self.failures.ensure_report(interrupt, call)
            raise
        finally:
            with shield:
                self.release()

    def skip(self, kind: str, error: BaseException, site: str) -> None:
        """Posts a failure in place of the next collective, and waits for nobody."""
        status = status_of(error)
        with self.hub.lock:
            if not self.closed_because and self.sequence.take(kind, None, None):
                try:
                    call = Call(self, kind, None, None)
                    call.site = site
                    self.failures.report(call, status, is_final=True)
                finally:
                    self.failed_ops = 0
                    self.release()

    def watch(self) -> Watch:
        sequence = self.sequence
        if not self._watch or self._watch.number != sequence.number:
            source = self._call or sequence
            timeout = self.call_timeout() if source.timeout is None else source.timeout
            try:
                timeout = checked_timeout(timeout)
            except InvalidArgumentError:
                timeout = self.timeout
            named = label(source.kind, sequence.number, source.name)
            self._watch = Watch(named, timeout, sequence.number)
        return self._watch

    def check(self) -> float:
        """Ends a channel's wait by raising, or says how long it may sleep."""
        probes.reach(probes.Point.TRANSFER, self)
        self.hub.poll()
        self.check_cancelled()
        self.failures.check_call()
        watch = self.watch()
        self.failures.check_deadline(watch, self.channel.suspects, self.sequence.number)
        # A post wakes a sleeper in shared memory, so only failures wait for the nap to end.
        return max(nap_after(watch.waited), 1e-3)

    def _lose(self, peer: int) -> NoReturn:
        """Ends a call for which MPI has failed to reach a peer."""
        self.hub.declare_dead(peer)
        self.check()
        self.announce(Casualty(peer))
        raise Interruption

    def check_cancelled(self) -> None:
        self.check_open()
        if self.is_cancelled():
            raise CancelledError("the op was cancelled")

    def place_of(self, rank: int) -> str:
        """Where a rank that cannot be asked was last known to be."""
        sequence = self.sequence
        last = label(sequence.kind, sequence.number, sequence.name)
        if self.is_inside_call and not self.channel.has_entered(rank):
            last = label(sequence.previous_kind, sequence.number - 1, sequence.previous_name)
        where = "no collective yet" if last.startswith("None ") else f"last known op {last}"
        return f"host {self.hub.peers[self.peers[rank]].host}, {where}"

    def stop_express(self) -> None:
        self.sequence.express_thread = 0

    def depart(self, ending: BaseException | None) -> None:
        """Leaves for good. A call that another thread has running fails."""
        if self.closed_because:
            return
        if ending is not None and lifetime.is_failure(ending):
            found = status_of(ending)
            prefix = f"{type(ending).__name__}: " if isinstance(ending, StatusError) else ""
            manner = Manner.RAISED
            status = Status(Code.ABORTED, prefix + found.message, found.traceback)
        else:
            trace = lifetime.where_script_ended() if ending is None else status_of(ending).traceback
            manner, status = Manner.LEFT, Status(Code.UNAVAILABLE, "", trace)
        is_knock_on = isinstance(ending, UnavailableError | AbortedError) and bool(ending.ranks)
        with self.hub.lock:
            self.close("the device is closed")
            for peer in () if self.is_lobby else self.peers:
                self.hub.deadlines[peer] = max(self.timeout, self.hub.deadlines.get(peer, 0))
            for peer in self.addresses:
                self.tell(peer, Departure(manner, self.finished, status, is_knock_on))

    def close(self, reason: str) -> None:
        """Makes the group unusable without a word to anybody."""
        with self.hub.lock:
            self.closed_because = reason
            self.stop_express()
            self.channel.interrupt()
            self.hub.forget(self.address)
            if not self.sequence.holder:
                self._free_channel()

    def disown(self) -> None:
        """In a forked child, where no lock or MPI call is safe."""
        self.closed_because = "this device belongs to the process that forked this one"
        self.stop_express()

    def _free_channel(self) -> None:
        self._channels.close()
        self.channel = self.express = SoloChannel()

    def _add_history(self, call: Call, origin: Origin | None) -> None:
        """Adds the facts that show whether the ranks came to this call the same way."""
        failed_ops, self.failed_ops = self.failed_ops, 0
        if failed_ops:
            call.facts["count of failed ops"] = failed_ops
        thread = origin.thread if origin else self.calling_thread()
        if thread and call.name is None:
            call.facts["thread"] = thread

    def release(self) -> None:
        """Ends the call whose number this thread holds."""
        self._call, self._watch, self._is_in_kernel = None, None, False
        self.failures.end_call()
        thread = threading.get_ident()
        with self.hub.lock:
            number, self.sequence.holder = self.sequence.number, 0
            self.ledger.forget_reports_before(number + 1)
            if self.closed_because:
                self._free_channel()
            elif thread == self._opener and self.ledger.is_clean and self.may_express():
                is_watched = self.failed_ops or probes.observer or going_on.losses
                self.sequence.express_thread = 0 if is_watched or self.barred_because else thread

    def _on_message(self, peer: int, message: Any, body: Body) -> None:
        if handler := self._handlers.get(type(message)):
            handler(peer, message, body)
        else:
            self._unhandled.append((peer, message, body))

    def _on_undelivered(self, peer: int, loss: Undelivered, body: object) -> None:
        """Nothing says what the message was, so no call may go on as if none were missing."""
        status, sender = loss.status, self.hub.peers[peer].member
        text = f"rank {self.rank} could not read a message of member {sender}: {status.message}"
        code = Code.INTERNAL if status.code is Code.UNKNOWN else status.code
        self.failures.abort(Status(code, text, status.traceback), [self.rank])

    def _record(self, peer: int, news: Any, body: object) -> None:
        self.ledger.record(peer, DEATH if isinstance(news, Died) else news)
        self.stop_express()
        self.channel.interrupt()


_NEWS = (Abort, Casualty, Departure, Died, Noticed, Report, Reset)
# These only steer a call towards its real error, and would clutter a traceback.
_SIGNALS = (Interruption, _native.MismatchError)
