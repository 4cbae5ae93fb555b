"""The one switch of the express path, on which a collective goes from the user's line to C.

An express call passes no Python of ours. So whatever has to bar a call, queue it, see it or count
it holds a *reason* at the gate, and the express path is on exactly when no reason is held.

A reason comes with a function that says whether it still lasts. The gate asks at the end of each
call that took the Python path, so nobody has to remember to open it again.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from paradev.collectives.call import Call
from paradev.native import _native
from paradev.status import FailedPreconditionError

Lasts = Callable[[], object]
Spectator = Callable[[Call, Any], Any]

_gates: weakref.WeakKeyDictionary[Gate, None] = weakref.WeakKeyDictionary()
_held_everywhere: dict[str, Lasts] = {}


def hold_everywhere(reason: str, lasts: Lasts) -> None:
    """Holds a reason at the gate of every device of this process, also of those to come."""
    _held_everywhere[reason] = lasts
    for reference in _gates.keyrefs():
        if gate := reference():
            gate.hold(reason, lasts, stops_pairs=True)


class _PerThread(threading.local):
    barred_because: str | None = None


class Gate:
    """Decides whether a device's next collective may run, and whether it may skip Python.

    Any thread may hold a reason. That takes no lock, so it is also safe in a forked child. Only
    the owner's calls can be express, and only the owner lifts reasons.
    """

    def __init__(self, sequence: _native.Sequence, is_caller_busy: Lasts) -> None:
        self._sequence, self._is_caller_busy = sequence, is_caller_busy
        self._reasons: dict[str, Lasts] = {}
        self.owner = threading.get_ident()
        """The thread that opened the device, or that has taken its place."""
        self.thread = _PerThread()
        """Its `barred_because` says why the calling thread may make no collectives."""
        self.barred_because: str | None = None
        """Why no thread may make collectives."""
        self.spectator: Spectator | None = None
        """Sees the result of each collective, and gives the one to return."""
        self.failed_ops = 0
        """How many ops failed since the last collective, without peers hearing of it."""
        _gates[self] = None
        self._reasons |= _held_everywhere
        self._pair_reasons = _held_everywhere.copy()
        self.note_queued()

    @property
    def reasons(self) -> list[str]:
        return list(self._reasons)

    def hold(self, reason: str, lasts: Lasts, *, stops_pairs: bool = False) -> None:
        """Turns the express path off, until `lasts()` is false at the end of an owner's call."""
        self._reasons[reason] = lasts
        self._sequence.express_thread = 0
        if stops_pairs:
            self.hold_pairs(reason, lasts)

    def hold_pairs(self, reason: str, lasts: Lasts) -> None:
        """Sends pair calls through Python, for as long as `lasts()` is true."""
        self._pair_reasons[reason] = lasts
        self._sequence.pairs_thread = 0

    def review_pairs(self) -> None:
        """Lets the calling thread's sends and receives skip Python, unless a reason stops them."""
        self._sequence.pairs_thread = threading.get_ident()  # first, so that a fresh hold wins
        if any(lasts() for lasts in list(self._pair_reasons.values())):
            self._sequence.pairs_thread = 0

    def review(self) -> None:
        """Lifts the reasons that are over. It follows each call, under the hub's lock."""
        if self._reasons and threading.get_ident() == self.owner:
            for reason in list(self._reasons):
                # It goes before it is asked, so that another thread's fresh hold is not lost.
                if (lasts := self._reasons.pop(reason))():
                    self._reasons[reason] = lasts
            # Nothing is called between the test and the store, so no `hold` comes between them.
            self._sequence.express_thread = 0 if self._reasons else self.owner

    def note_queued(self) -> None:
        """Says that ops may be queued, which a collective must not overtake."""
        self._reasons["queued ops"] = self._is_caller_busy
        self._sequence.express_thread = 0

    def hand_over(self) -> None:
        """Makes the calling thread the owner. It is for one who orders the threads' calls."""
        if self.owner != threading.get_ident():
            self.owner = threading.get_ident()  # First, or the old owner could lift what follows.
            self.note_queued()
            self.bar_thread(self.thread.barred_because)

    def bar_thread(self, message: str | None) -> None:
        """Bars the calling thread, or with None frees it. Its executor raises the message."""
        self.thread.barred_because = message
        if message:
            self.hold("a barred thread", lambda: self.thread.barred_because)

    @contextlib.contextmanager
    def barring(self, message: str) -> Iterator[None]:
        """Has every thread's collectives raise the message, before they take a number."""
        before, self.barred_because = self.barred_because, message
        try:
            self.hold("a bar", lambda: self.barred_because)
            yield
        finally:
            self.barred_because = before

    def check_unbarred(self) -> None:
        """Refuses a collective that takes no number, such as a reset, where others are barred."""
        if self.barred_because:
            raise FailedPreconditionError(self.barred_because)

    def set_spectator(self, spectator: Spectator | None) -> None:
        self.spectator = spectator
        self.hold("a spectator", lambda: self.spectator)

    def count_failure(self) -> None:
        """Counts an op that failed on this rank alone. The next collective compares the counts."""
        self.failed_ops += 1
        self.hold("failed ops", lambda: self.failed_ops)

    def take_failures(self) -> int:
        count, self.failed_ops = self.failed_ops, 0
        return count
