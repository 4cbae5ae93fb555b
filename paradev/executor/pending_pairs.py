"""A rank's sends and receives with `wait=False`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from paradev.collectives.call import Watch
from paradev.collectives.line import Line, is_from_signal
from paradev.collectives.pairs import ANY_SOURCE, Pairs, Receive
from paradev.collectives.postings import Posted
from paradev.core.pending import FinishedOp, PendingOp, checked_patience, still_pending
from paradev.native import _native
from paradev.process import threads
from paradev.process.clock import Deadline
from paradev.process.frames import calling_frame, site_at
from paradev.process.ids import Peer
from paradev.process.shielding import shield
from paradev.status import CancelledError, StatusError

SENT = FinishedOp(None)
_OWN_FRAMES = 4  # the backend's, and three of this file


class _PairCall(PendingOp):
    """How a pending send or receive ends. An error is raised by a join, or else by a `sync`."""

    error: BaseException | None = None
    _result: object = None

    def __init__(self, line: Line, kind: str) -> None:
        frame = calling_frame(_OWN_FRAMES)
        self._line, self.kind, self._place = line, kind, frame and (frame.f_code, frame.f_lasti)

    @property
    def _site(self) -> str:
        return site_at(*self._place) if self._place else ""

    @property
    def done(self) -> bool:
        return True

    def join(self, timeout: float | None = None) -> Any:
        if self.error is not None:
            self._line.unseen.pop(self, None)
            raise self.error.with_traceback(None)
        return self._result

    def cancel(self) -> None:
        pass

    def fail(self, error: Exception) -> None:
        if is_from_signal(error):
            raise error
        error.add_note(f"{self.kind} was issued at {self._site}, with wait=False")
        self._line.unseen[self], self.error = None, error


def start_send(pairs: Pairs, x: object, dest: Any, name: str | None, timeout: object) -> PendingOp:
    """A send waits for no receiver, so it is made now, and only its error is kept for later."""
    try:
        if pairs.post[False, x, dest, None, None, name, timeout] is _native.DECLINED:
            pairs.send(x, dest, name, timeout)
    except Exception as error:
        return _failed(pairs, "send", error)
    return SENT


def start_receive(
    pairs: Pairs, source: Any, out: object, name: str | None, timeout: float | None
) -> PendingOp:
    kind = "recv_any" if source is ANY_SOURCE else "recv"
    if not pairs.post.is_plain_receive(source, name, timeout):
        threads.note_user()
        try:
            source = pairs.checked_source(source, name)
            if timeout is not None:
                pairs.collectives.timeout_for(timeout)
        except Exception as error:
            return _failed(pairs, kind, error)
        if source is None:
            return FinishedOp(out)
        pairs.catch_up()
    rank = None if source is ANY_SOURCE else source
    return PendingReceive(
        pairs, kind, rank, out, name, timeout or pairs.collectives.caller.timeout()
    )


def _failed(pairs: Pairs, kind: str, error: Exception) -> PendingOp:
    pairs.messenger.check_open()  # No `sync` or `close` is left to raise it.
    call = _PairCall(pairs.collectives.line, kind)
    call.fail(error)
    return call


class PendingReceive(_PairCall, Posted):
    """A receive that any thread may join, poll or cancel. One at a time looks for its message."""

    _receive: Receive | None = None
    """Made at the first look that finds no message, from when its deadline counts."""
    _is_claimed = _is_cancelled = False

    def __init__(
        self,
        pairs: Pairs,
        kind: str,
        rank: int | None,
        out: object,
        name: str | None,
        timeout: float | None,
    ) -> None:
        super().__init__(pairs.collectives.line, kind)
        self._pairs, self._out, self._timeout = pairs, out, timeout
        self.rank, self.name = rank, name
        self.peer = None if rank is None else pairs.messenger.view.peers[rank]
        self._follows_failure = pairs.failures.has_raised
        pairs.postings.add(self)

    @property
    def done(self) -> bool:
        if not self.poll():
            self._check(is_blocked=False)
        return self.is_over

    def join(self, timeout: float | None = None) -> Any:
        if timeout is not None:
            timeout = checked_patience(timeout)
            self.poll()
            self._wait(None, timeout)
        else:
            self.finish()
        return self._result if self.error is None else super().join()

    def cancel(self) -> None:
        if not self.is_over:
            self._is_cancelled = True
            self.poll()

    def poll(self, span: _native.Span | None = None) -> bool:
        self._look(self._find_generally, span)
        return self.is_over

    def finish(self) -> None:
        span = self._look(self._pairs.post.attempt, self.rank, self._out, self.name, self.serial)
        if not self.is_over:
            self._wait(span, None)

    def drop(self, reason: str) -> None:
        self.error = CancelledError(f"{self.kind} at {self._site} {reason}")
        self._end()

    def revive(self) -> None:
        if not self._is_cancelled:
            self._line.unseen.pop(self, None)
            self._receive, self._result, self.error, self.is_over = None, None, None, False

    def _declare_wait(self, ops: Sequence[PendingOp[object]], watch: Watch) -> None:
        """Receives on one device are together like one that takes from any of their sources."""
        pairs, sources = self._pairs, set[Peer]()
        for op in ops:
            if not isinstance(op, PendingReceive) or op._pairs is not pairs or op._timeout:
                return
            sources.update(pairs.messenger.view.peers if op.peer is None else [op.peer])
        pairs.failures.waits.in_receive(watch, None, sorted(sources))

    def _wait(self, span: _native.Span | None, timeout: float | None) -> None:
        if self.is_over:
            return
        pairs = self._pairs
        pairs.messenger.check_open()
        receive, clock = self._general(), pairs.messenger.hub.clock
        with span or pairs.receiving_span(self.rank, self.name) as span:
            clock.wait_until(
                lambda: self.poll(span),
                lambda: self._check(is_blocked=timeout is None),
                deadline=None if timeout is None else Deadline(timeout, clock.awake),
                nap=receive.nap,
            )
        if not self.done:
            raise still_pending(f"{receive.label} has not ended", timeout)

    def _general(self) -> Receive:
        if not self._receive or self._receive.view is not self._pairs.messenger.view:
            arguments = self.rank, self._out, self.name, self._timeout
            self._receive = Receive(self._pairs, *arguments, self)
        return self._receive

    def _look(self, find: Callable[..., object], *arguments: object) -> _native.Span | None:
        """Takes the message if it is there. An express look that fails may give its record."""
        with shield:  # A message that has been taken must not go astray.
            self._pairs.catch_up()
            if self._is_claimed or self.is_over:
                return None
            if self._is_cancelled:
                self.drop("was cancelled")
                return None
            self._is_claimed = True
            try:
                found = find(*arguments)
                if type(found) is _native.Span:
                    return found
                if found is not _native.DECLINED:
                    self._result = found
                    self._end()
            except Exception as error:
                self.fail(error)
                self._end()
            finally:
                self._is_claimed = False
        return None

    def _find_generally(self, span: _native.Span | None) -> object:
        self._pairs.messenger.check_open()
        receive = self._general()
        receive.check_start(self._follows_failure)
        if not receive.take():
            return _native.DECLINED
        if span:
            return receive.deliver(span)
        with self._pairs.receiving_span(self.rank, self.name) as span:
            return receive.deliver(span)

    def _check(self, *, is_blocked: bool) -> None:
        try:
            if not self.is_over:
                self._general().check(is_blocked=is_blocked)
        except StatusError as error:
            with shield:
                if not (self.is_over or self._is_claimed):
                    self.fail(error)
                    self._end()

    def _end(self) -> None:
        self._pairs.post.dequeue(self.name, self.peer, self)
        self._receive, self.is_over = None, True
