"""The ranks of one device, and the life of a collective among them.

A call takes its number before anything can go wrong, so that a rank which refuses it, cancels it or
drops it stays in step. It then runs on the channel, which calls `check` whenever it has to wait.
Failures travel apart from the data, as messages into each rank's ledger.

An op that runs on all ranks is one call. Collectives inside its kernel share its number, so its
failure on one rank frees peers that wait in any of them.
"""

from __future__ import annotations

import re
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar, get_args

from paradev.collectives import express, probes
from paradev.collectives.call import (
    ENDED,
    ISSUED,
    KERNEL,
    PREPARING,
    Call,
    Caller,
    Calls,
    Interruption,
    Origin,
)
from paradev.collectives.failures import Failures, excuse_losses, unexcused_losses
from paradev.collectives.gate import Gate
from paradev.collectives.ledger import DEATH, Casualty, Departure, Manner, News
from paradev.collectives.line import Ticket
from paradev.collectives.messenger import Messenger, View
from paradev.collectives.pairs import Pairs
from paradev.native import _native
from paradev.process.clock import Deadline, nap_after
from paradev.process.ids import Member, Peer
from paradev.status import (
    AbortedError,
    Code,
    FailedPreconditionError,
    Status,
    StatusError,
    UnavailableError,
    status_of,
)
from paradev.transport import lifetime
from paradev.transport.channels import Channel, Channels, SoloChannel
from paradev.transport.exit_hook import is_failure
from paradev.transport.hub import Died, Hub
from paradev.transport.mailbox import Undelivered
from paradev.values.leaves import Wrap

T = TypeVar("T")

# These only steer a call towards its real error, and would clutter a traceback.
_SIGNALS = (Interruption, _native.MismatchError)


class Group:
    """Runs a device's collectives on this rank, and changes its ranks.

    Each part owns one kind of state, and none knows the group:

    | Part | Owns |
    |---|---|
    | `messenger` | the view, the peers' addresses, and the ledger of failures |
    | `calls` | the numbers, the running call, the line of pending ones, and the channel |
    | `gate` | the reasons for which a call may not run, or may not skip Python |
    | `failures` | the exchanges by which all ranks come to the same error |

    Others read the group's attributes, and only the group writes them.

    One thread at a time runs a call, and any thread may abort or close. The hub's lock is held to
    begin or end a call and to install a view, but never while a call's body runs.
    """

    def __init__(self, hub: Hub, timeout: float, *, is_lobby: bool = False) -> None:
        """Makes a group of one that listens already. `connect` adds the others."""
        self.hub = hub
        self.messenger = messenger = Messenger(hub, timeout, is_lobby=is_lobby)
        self.express = _native.Express(self._finish_express)
        """Makes the calls that skip Python."""
        self.calls = calls = Calls(messenger, self.express, self._run_ticket)
        self.gate = Gate(calls.sequence, lambda: calls.caller.is_busy())
        self.failures = Failures(messenger, calls)
        # Copies of what the parts own. They are on hot paths, where a property would cost a call.
        self.ledger, self.sequence, self.line = messenger.ledger, calls.sequence, calls.line
        self.view, self.check_open = messenger.view, messenger.check_open
        self.peers, self.rank, self.size = self.view.peers, self.view.rank, self.view.size
        self.step, self.closed_because = calls.step, messenger.closed_because
        self._channels = Channels(hub, self.sequence, self.check, self._lose)
        self._thread_names = ThreadNames()
        self.gate.hold("a probe", lambda: probes.observer, stops_pairs=True)
        for kind in *get_args(News), Died:
            messenger.handle(kind, self._record)
        messenger.handle(Undelivered, self._on_undelivered)
        messenger.listen()

    @property
    def transport(self) -> str:
        return self._channels.transport

    @property
    def timeout(self) -> float:
        return self.messenger.timeout

    def set_timeout(self, seconds: float) -> None:
        self.messenger.timeout = seconds

    @property
    def members(self) -> list[Member]:
        return [self.hub.peers[peer].member for peer in self.peers]

    @property
    def machines(self) -> list[str]:
        return [self.hub.peers[peer].machine for peer in self.peers]

    def set_step(self, step: int | None) -> None:
        """Labels the calls that follow, so that those of different steps cannot pair up."""
        self.step = self.calls.step = step
        self.sequence.salt = 0 if step is None else step + 1

    def serve(self, caller: Caller, wrap: Wrap) -> Pairs:
        """Takes on the device's executor, and gives it the device's sends and receives."""
        self.calls.caller, self._wrap = caller, wrap
        pairs = Pairs(self.messenger, self.calls, self.gate, self.failures, wrap)
        self._channels.serve(pairs.post)
        return pairs

    def calling_thread(self) -> str | None:
        """Gives the name of the calling thread, unless it opened the device."""
        is_nameless = threading.get_ident() == self.gate.owner or self.messenger.is_lobby
        return None if is_nameless else self._thread_names.current()

    # The ranks

    def connect(self, addresses: dict[Peer, int], segment: _native.Segment | None) -> None:
        """Begins the first epoch. `addresses` is in rank order."""
        with self.hub.lock:
            self.messenger.addresses = addresses
            self._channels.connect(addresses, segment)
            self.install_view(0, list(addresses), 0)
            for peer in self.hub.dead:
                self._record(peer, Died(), None)

    def use_segment(self, segment: _native.Segment) -> None:
        """Has the transfers that follow go through a segment. It is called inside a call."""
        with self.hub.lock:
            self._channels.connect(self.messenger.addresses, segment)
            topology = self._channels.place(self.peers, reduces=True)
            self._use(self._channels.open(self.peers, topology))

    def install_view(self, epoch: int, peers: list[Peer], number: int) -> None:
        """Begins an epoch with these ranks, whose calls go on from `number`.

        A call that another thread has running, and that an abort is ending, is waited for: its
        transfer must not see the segment's seats change.
        """
        deadline = Deadline(self.timeout, self.hub.clock.now)

        def has_installed() -> bool:
            with self.hub.lock:
                self._doubt_ledger()
                if self.sequence.holder and not self.calls.is_inside:
                    return False
                self._install(epoch, peers, number)
                return True

        if not self.hub.clock.wait_until(has_installed, deadline=deadline):
            reason = "another thread's op on the device did not end while its ranks changed"
            self.depart(error := FailedPreconditionError(reason))
            raise error

    def _install(self, epoch: int, peers: list[Peer], number: int) -> None:
        messenger, sequence = self.messenger, self.sequence
        # Whoever drops a rank also decides what to tell the supervisor.
        unexcused_losses.difference_update(map(messenger.member_of, self.peers))
        topology = self._channels.place(peers, reduces=not messenger.is_lobby)
        view = View(epoch, list(peers), peers.index(self.hub.own), len(peers), topology)
        self.view = messenger.view = view
        self.peers, self.rank, self.size = view.peers, view.rank, view.size
        self.ledger.renew(epoch, view.peers)
        self.calls.begin_epoch()
        self.gate.take_failures()
        self.failures.begin_epoch()
        self._thread_names = ThreadNames()
        # A trace matches the ranks' records of a call by these.
        identity = messenger.addresses[peers[0]], epoch, *map(messenger.member_of, peers)
        sequence.device, sequence.ranks = hash(identity) & 0xFFFFFFFF, view.size
        sequence.number = number
        self._use(self._channels.open(view.peers, topology))

    def reset(self, timeout: float) -> None:
        """Waits for every rank to do the same, then begins an epoch that is free of aborts."""
        call, ledger = Call(self.calls, "reset_collectives", None, timeout), self.ledger
        try:
            with self.hub.lock:
                if not self.calls.begin(call):
                    raise self.failures.overlap(call.kind)
            gave_up = self.failures.meet_for_reset(call)
            with self.hub.lock:
                number = call.number if gave_up else ledger.highest_reset_number()
                self.install_view(ledger.epoch + 1, self.peers, number)
                if gave_up:
                    self.messenger.announce(gave_up._replace(epoch=ledger.epoch, start=0))
                failure = ledger.failed_reset()
            if failure:
                raise self.failures.stoppage_error(failure, call.kind)
        finally:
            with self.hub.lock:
                self._end(call)

    def depart(self, ending: BaseException | None) -> None:
        """Leaves for good. A call that another thread has running fails."""
        if self.closed_because:
            return
        if ending is not None and is_failure(ending):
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
            for peer in () if self.messenger.is_lobby else self.peers:
                self.hub.deadlines[peer] = max(self.timeout, self.hub.deadlines.get(peer, 0))
            agreements = self.ledger.agreements
            departure = Departure(manner, self.calls.finished, status, is_knock_on, agreements)
            for peer in self.messenger.addresses:
                self.messenger.tell(peer, departure)

    def close(self, reason: str) -> None:
        """Makes the group unusable without a word to anybody."""
        with self.hub.lock:
            self._refuse_calls(reason)
            self.line.drop_all(f"had not begun, and {reason}")
            self.calls.channel.interrupt()
            self.hub.forget(self.messenger.address)
            if not self.sequence.holder:
                self._free_channel()

    def disown(self) -> None:
        """Closes the group in a forked child, where no lock or MPI call is safe."""
        self._refuse_calls("this device belongs to the process that forked this one")

    def _refuse_calls(self, reason: str) -> None:
        self.closed_because = self.messenger.closed_because = reason
        self.gate.hold("closed", lambda: True, stops_pairs=True)

    def _free_channel(self) -> None:
        self._channels.close()
        self._use(SoloChannel(self.sequence))

    def _use(self, channel: Channel) -> None:
        self.calls.channel = channel
        self.express.use(channel.carrier)

    # The life of a call

    def run(
        self,
        kind: str,
        body: Callable[[Call], T],
        *,
        name: str | None = None,
        timeout: float | None = None,
        origin: Origin | None = None,
        is_op: bool = False,
    ) -> T:
        """Runs `body(call)` as the next collective. An op then exchanges statuses."""
        self.check_open()
        if self.gate.barred_because:
            raise FailedPreconditionError(self.gate.barred_because)
        calls = self.calls
        call = Call(calls, kind, name, timeout, origin, is_op)
        if self.sequence.holder and calls.is_inside:
            return self._run_inner(call, body)
        if self.line.tickets:
            self._wait_for_line(call)
        return self._take_turn(call, body)

    def issue(self, ticket: Ticket) -> None:
        """Leaves a call to be made behind those that are pending, also while another runs."""
        with self.hub.lock:
            ticket.failed_ops = self.gate.take_failures()
            self.line.add(ticket)
            if self.closed_because:
                self.line.drop_all(f"had not begun, and {self.closed_because}")
            self.gate.review()

    def run_issued(
        self, kind: str, body: Callable[[Call], T], name: str | None, timeout: float | None
    ) -> T:
        """The `work` of a ticket. Its issue has passed the bars, so those of now do not count."""

        def unless_cancelled(call: Call) -> T:
            self.calls.check_cancelled()
            return body(call)

        self.check_open()
        return self._take_turn(Call(self.calls, kind, name, timeout), unless_cancelled)

    def skip(self, kind: str, error: BaseException, site: str) -> None:
        """Posts a failure in place of the next collective, and waits for nobody."""
        call, status = Call(self.calls, kind, origin=Origin(None, site)), status_of(error)
        with self.hub.lock:
            if self.line.tickets and not self.line.own_turn:
                ticket = Ticket(self.line, kind, site)
                ticket.work = partial(self.skip, kind, error, site)
                self.issue(ticket)
            elif not self.closed_because and self.calls.begin(call):
                try:
                    self.failures.report(call, status, is_final=True)
                finally:
                    if not self.line.running:
                        self.gate.take_failures()
                    self._end(call)
            elif self.line.own_turn:
                self.check_open()
                raise self.failures.overlap(kind)

    def _run_ticket(self, ticket: Ticket) -> object:
        if ticket.work:
            return ticket.work()
        given = dict(zip(express.FIELDS, ticket.fields[1:], strict=True))
        body = express.whole_call(ticket.kind, given, self._wrap)
        return self.run_issued(ticket.kind, body, given["name"], given["timeout"])

    def _finish_express(
        self, error: BaseException | None, record: tuple[str, int], *fields: object
    ) -> object:
        """Ends an express call that has failed, or whose ranks have to take the general way."""
        calls, call = self.calls, None
        try:
            given: dict[str, Any] = dict(zip(express.FIELDS, fields, strict=True))
            body = express.rest_of_call(error, record[0], given, self._wrap)
            has_failed, error = error is not None, None  # Or its traceback would keep it alive.
            if not calls.is_inside:
                return self.run(record[0], body, name=given["name"], timeout=given["timeout"])
            call = calls.running = calls.current()
            if not has_failed:
                call.phase = PREPARING
            return self._attempt(call, body)
        except BaseException as failure:
            with self.hub.lock:
                if calls.is_inside:
                    self.failures.ensure_report(failure, call := calls.current())
            raise
        finally:
            with self.hub.lock:
                if call:
                    self._end(call)

    def resume(self, body: Callable[[Call], T]) -> T:
        """Ends the call that other native code than the express path has begun on this thread."""
        return self._take_turn(self.calls.current(), body, has_begun=True)

    def _wait_for_line(self, call: Call) -> None:
        """Lets the pending calls go first. A deadline of the call's own covers that wait too."""
        seconds = call.timeout or self.calls.caller.timeout()
        is_limited = isinstance(seconds, int | float) and seconds > 0  # A bad one raises later.
        try:
            has_drained = self.line.drain(seconds if is_limited else None)
        except BaseException as error:
            self.skip(call.kind, error, call.site)
            raise
        if not has_drained:
            message = f"{call.kind} waited {seconds:g} s behind calls pending on rank {self.rank}"
            self.failures.abort(Status(Code.DEADLINE_EXCEEDED, message), [self.rank])
            self.line.drain()

    def _add_history(self, call: Call) -> None:
        """Adds the facts that show whether the ranks came to this call the same way."""
        if ticket := self.line.running:
            call.stand_for(ticket)
        if failed_ops := ticket.failed_ops if ticket else self.gate.take_failures():
            call.facts["count of failed ops"] = failed_ops
        thread = call.origin.thread if call.origin else self.calling_thread()
        if thread and call.name is None:
            call.facts["thread"] = thread

    def _take_turn(self, call: Call, body: Callable[[Call], T], has_begun: bool = False) -> T:
        """Runs a call from its beginning to its end."""
        try:
            with self.hub.lock:  # A new view may be under way.
                if has_begun:
                    self.calls.running = call
                elif not self.calls.begin(call):
                    raise self.failures.overlap(call.kind)
            self._add_history(call)
            return self._attempt(call, body)
        except BaseException as error:
            with self.hub.lock:
                if self.calls.is_inside:
                    self.failures.ensure_report(error, call)
            raise
        finally:
            with self.hub.lock:
                self._end(call)

    def _run_inner(self, call: Call, body: Callable[[Call], T]) -> T:
        """Runs a collective inside the kernel of an op, under the op's number."""
        op = self.calls.running
        if not op or op.phase is not KERNEL:  # A signal handler has broken into a collective.
            raise self.failures.overlap(call.kind)
        call.outer, call.number, call.view, call.phase = op, op.number, op.view, PREPARING
        try:
            self.calls.running = call
            self.sequence.begin_inner(call.kind, call.name)
            return self._attempt(call, body)
        finally:
            self.calls.running, call.phase = op, ENDED
            self.sequence.end_inner()

    def _attempt(self, call: Call, body: Callable[[Call], T]) -> T:
        """Runs the body of a call that has begun. What ends it early is settled with the peers."""
        try:
            call.check_options()
            if probes.observer:
                probes.reach(probes.Point.COLLECTIVE, self.calls)
            if call.is_op and not call.outer:
                call.phase = KERNEL
                result = body(call)
                call.phase = PREPARING
                self._exchange_statuses(call)
            else:
                is_new = call.phase is PREPARING
                if is_new and self.ledger.stoppages and self.ledger.stoppage(call.number):
                    raise Interruption
                result = body(call)
                if self.gate.spectator:
                    result = self.gate.spectator(call, result)
            if probes.observer:
                probes.reach(probes.Point.COLLECTIVE_END, self.calls)
            if unexcused_losses and not self.messenger.is_lobby:
                excuse_losses()
            return result
        except BaseException as error:
            failure = self.failures.conclude(error, call)
            if failure is error:
                raise
            raise failure from None if isinstance(error, _SIGNALS) else error

    def _exchange_statuses(self, op: Call) -> None:
        """Ends an op. An abort on request stops the exchange, but leaves the result good."""
        try:
            op.meet()
        except Interruption:
            if not self.failures.leaves_result_good(op):
                raise
            self.calls.channel.abandon()

    def _end(self, call: Call) -> None:
        """Ends a call if it has begun. It runs under the lock, so no signal cuts it short."""
        if call.phase is not ISSUED and call.phase is not ENDED:
            self.calls.end(call)
            if self.closed_because:
                self._free_channel()
            self.gate.review()

    # What the channel and the messenger call

    def check(self) -> float:
        """Ends a channel's wait by raising, or says how long it may sleep."""
        calls = self.calls
        probes.reach(probes.Point.TRANSFER, calls)
        self.hub.poll()
        calls.check_cancelled()
        calls.check_running()
        watch = calls.current().watch
        self.failures.check_deadline(watch, calls.channel.suspects, self.sequence.number)
        # A post wakes a sleeper in shared memory, so only failures wait for the nap to end.
        return max(nap_after(watch.waited), 1e-3)

    def _lose(self, peer: Peer) -> NoReturn:
        """Ends a call for which MPI has failed to reach a peer."""
        self.hub.declare_dead(peer)
        self.check()
        self.messenger.announce(Casualty(peer))
        raise Interruption

    def _record(self, peer: Peer, news: News | Died, body: object) -> None:
        self.ledger.record(peer, DEATH if isinstance(news, Died) else news)
        self._doubt_ledger()
        self.calls.channel.interrupt()

    def _doubt_ledger(self) -> None:
        """Has the next call look at the ledger, as an express call would only if it had to wait."""
        self.gate.hold("news of a failure", lambda: self.ledger.stoppages, stops_pairs=True)

    def _on_undelivered(self, peer: Peer, loss: Undelivered, body: object) -> None:
        """Nothing says what the message was, so no call may go on as if none were missing."""
        status, sender = loss.status, self.messenger.member_of(peer)
        text = f"rank {self.rank} could not read a message of member {sender}: {status.message}"
        code = Code.INTERNAL if status.code is Code.UNKNOWN else status.code
        self.failures.abort(Status(code, text, status.traceback), [self.rank])


class ThreadNames:
    """Gives threads names that mean the same on every rank.

    Two threads that share a device could pair with each other's calls on a peer, without ever
    overlapping in time. So a thread's name goes into the fingerprint. Python's own names will not
    do: their numbers shift as soon as one rank starts a thread that the others do not. Each epoch
    has names of its own, so that a thread of an earlier one shifts none.
    """

    def __init__(self) -> None:
        self._local = threading.local()
        self._named: defaultdict[str, deque[int]] = defaultdict(lambda: deque(maxlen=1024))

    def current(self) -> str:
        """This thread's name without its digits, then its place among the threads so named."""
        if not hasattr(self._local, "name"):
            stem, own = _stem(threading.current_thread()), threading.get_native_id()
            # An older sibling either still runs, or has been here and so is on record.
            running = {other.native_id for other in threading.enumerate() if _stem(other) == stem}
            place = sum(1 for other in running.union(self._named[stem]) if other and other < own)
            self._named[stem].append(own)
            self._local.name = f"{stem} {place + 1}"
        name: str = self._local.name
        return name


def _stem(thread: threading.Thread) -> str:
    return re.sub(r"[-_]?\d+", "", thread.name)
