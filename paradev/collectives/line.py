"""The collectives that have been issued and have not ended, and who runs them.

Each has a *ticket* in the device's *line*. Whichever thread needs the line to move takes the first
ticket, and makes that call as a blocking one would be made. So a call takes its number only then,
and peers cannot tell that it was pending. A join runs the calls itself, since waking a thread
costs many times what a small call does. A background thread takes up what is not joined at once.
"""

from __future__ import annotations

import contextlib
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from threading import get_ident
from types import TracebackType
from typing import Protocol

from paradev.collectives.messenger import Messenger
from paradev.native import _native
from paradev.process.clock import Deadline
from paradev.process.frames import site_at
from paradev.process.shielding import shield
from paradev.status import CancelledError, FailedPreconditionError

# How long the background thread leaves a new call to its issuer, who may join it at once.
_GRACE_SECONDS = 5e-5
# For how long it then cannot be roused if that has happened, so that a tight loop rarely pays.
_REST_SECONDS = 2e-3
_LONGEST_NAP = 5e-3


class Ticket(_native.Ticket):
    """One collective from its issue on, with all that it must remember of that moment.

    It has either the `fields` of an express call, or the `work` that makes the call in Python.
    Either runs with its issuer's context variables, which hold the run options and `np.errstate`.
    """

    line: Line
    thread: str | None = None
    failed_ops = 0
    trace: TracebackType | None = None
    """The error's own traceback, which would otherwise grow with every join."""

    @property
    def site(self) -> str:
        """The user's line that issued it."""
        return self.place if isinstance(self.place, str) else site_at(self.place, self.offset)


class Failed(Protocol):
    kind: str
    error: BaseException | None


class _Bell:
    """Ends one thread's wait, or else the next. Unlike an `Event`, it can stand Ctrl-C anywhere."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # It has been rung already.
            self._lock.release()

    def wait(self, seconds: float = -1) -> None:
        self._lock.acquire(timeout=seconds)


class Line(_native.Line):
    """Runs a device's tickets one at a time, in the order of their issue.

    Any thread may use it. Native code changes the tickets and whose turn it is, each in one step.
    `run_in_python` makes the calls that the express path declines.
    """

    tickets: deque[Ticket]
    running: Ticket | None

    def __init__(
        self,
        messenger: Messenger,
        sequence: _native.Sequence,
        express: _native.Express,
        run_in_python: Callable[[Ticket], object],
    ) -> None:
        super().__init__(express, sequence, deque())
        self._messenger, self._sequence, self.run_in_python = messenger, sequence, run_in_python
        self.unseen: dict[Failed, None] = {}
        """The pending calls, pair calls too, whose error nobody has collected, oldest first."""
        self.joiners: set[int] = set()
        """The threads that can do nothing until another has run a call."""
        self.rests_until = 0.0
        """Until this `time.monotonic()`, the background thread leaves the calls to a joiner."""
        self._thread: threading.Thread | None = None
        self._alarm, self._call_ended = _Bell(), _Bell()

    @property
    def own_turn(self) -> Ticket | None:
        """The ticket that the calling thread is running."""
        return self.running if self.runner == get_ident() else None

    @property
    def is_awaited(self) -> bool:
        """Whether a thread of the user's can do nothing until the first call has ended."""
        is_in_background = self._thread and self._thread.ident == self.runner
        return bool(self.joiners or (self.running and not is_in_background))

    def rouse(self) -> None:
        """Has the background thread look at the line now."""
        with self._messenger.lock:
            if not self._thread:
                name = "paradev-executor-pending"
                thread = threading.Thread(target=self._serve, name=name, daemon=True)
                thread.start()
                self._thread = thread
            self.is_asleep = False
            self._alarm.ring()

    def finish(self, ticket: Ticket) -> None:
        """Returns when the ticket is over, having run what no other thread has taken."""
        while not ticket.is_over:
            if self._messenger.closed_because or not self.advance():
                try:
                    self.joiners.add(get_ident())
                    self._nap(_LONGEST_NAP)
                finally:
                    self.joiners.discard(get_ident())

    def watch(self, ticket: Ticket, seconds: float) -> bool:
        """Says whether the ticket is over in time. It runs nothing, or it could not leave."""
        deadline = Deadline(seconds, self._messenger.hub.clock.awake)
        while not ticket.is_over:
            self._messenger.check_open()
            self.rouse()
            if deadline.has_passed:
                return False
            self._nap(max(min(deadline.left, _LONGEST_NAP), 0))
        return True

    def drain(self, seconds: float | None = None) -> bool:
        """Waits for the calls issued so far, unless the calling thread is inside one."""
        try:
            last = self.tickets[-1]
        except IndexError:
            return True
        if self.is_inside:
            return True
        if seconds is not None:
            return self.watch(last, seconds)
        self.finish(last)
        return True

    def take_unseen(self) -> list[BaseException]:
        """Gives the errors that nobody has collected, which thereby are."""
        failed, self.unseen = self.unseen, {}
        return [ticket.error for ticket in failed if ticket.error is not None]

    def drop_all(self, reason: str) -> None:
        """Ends the calls that have not begun. They take no number, so peers must not expect one."""
        with shield:
            while ticket := self.pop_waiting():
                ticket.error = CancelledError(f"{ticket.kind} at {ticket.site} {reason}")
                ticket.is_over = True
            self.unseen.clear()
            self._alarm.ring()

    @property
    def is_inside(self) -> bool:
        """Whether the calling thread is in a call, and so could not wait for a later one."""
        return bool(self.own_turn) or self._sequence.holder == get_ident()

    def _nap(self, seconds: float) -> None:
        self._messenger.check_open()
        if self.is_inside:
            raise FailedPreconditionError("a call cannot wait for one that comes after it")
        self._call_ended.wait(seconds)

    def _note_failure(self, ticket: Ticket, has_begun: bool) -> None:
        """Keeps a call's error for its join, or raises one that has only struck the call."""
        with shield:
            error = ticket.error
            assert error is not None
            if is_from_signal(error):
                cancellation = CancelledError(
                    f"{ticket.kind} at {ticket.site} was left by {error!r}"
                )
                ticket.error = cancellation if has_begun else None
                raise error
            error.add_note(f"{ticket.kind} was issued at {ticket.site}, with wait=False")
            ticket.trace = error.__traceback__
            if not (ticket.is_cancelled and isinstance(error, CancelledError)):
                self.unseen[ticket] = None

    def _serve(self) -> None:
        while not self._messenger.closed_because:
            self.is_asleep = True  # First, so that an issue after the look rouses it.
            if not self.tickets:
                self._alarm.wait()
            self.is_asleep = False
            number = self._sequence.number
            if self.tickets:
                self._alarm.wait(_GRACE_SECONDS)
            is_resting = time.monotonic() < self.rests_until
            if self._sequence.number != number or self.running or not self.tickets or is_resting:
                self._alarm.wait(_REST_SECONDS)
                continue
            while self.advance():
                self._call_ended.ring()


def is_from_signal(error: BaseException) -> bool:
    """Whether a handler raised it. It is then for the joiner, whichever call it has struck."""
    if threading.current_thread() is not threading.main_thread():
        return False
    handlers = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
    frames = traceback.walk_tb(error.__traceback__)
    return not isinstance(error, Exception) or any(frame.f_code in handlers for frame, _ in frames)
