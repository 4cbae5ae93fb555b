"""Turns requests to stop a job into something that the supervisor can wait for."""

import contextlib
import os
import select
import signal
from collections.abc import Iterator

from paradev.launcher.helpers.signals import STOP_REQUESTS, USER_SIGNALS

_SENT = 0x80  # Marks a byte from `send`, which asks to stop even if its signal is USR1 or USR2.


class Interrupts:
    """A pipe of signals for a job. Any thread may `send`, and the supervisor receives.

    `last` is the latest request to stop, if there was one. It is never cleared.
    """

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self.last: int | None = None

    def __enter__(self) -> "Interrupts":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._reader)
        os.close(self._writer)

    def fileno(self) -> int:
        return self._reader

    def send(self, number: int) -> None:
        self.last = number
        os.write(self._writer, bytes([number | _SENT]))

    def receive(self) -> tuple[int, bool]:
        """Gives the next signal for the ranks, and whether it asks them to stop."""
        byte = os.read(self._reader, 1)[0]
        number = byte & ~_SENT
        return signal.SIGTERM if number == signal.SIGHUP else number, byte not in USER_SIGNALS

    def drain(self) -> None:
        """Drops the signals that have come while there are no ranks to pass them to."""
        while select.select([self], [], [], 0)[0]:
            self.receive()

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Takes over INT, TERM, HUP, USR1 and USR2. Only the main thread may."""
        numbers = [signal.SIGINT, signal.SIGTERM, *USER_SIGNALS]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
            numbers.append(signal.SIGHUP)
        with contextlib.ExitStack() as stack:
            # A Python handler would not wake us if another thread took the signal.
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._writer))
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, self._note))
            yield

    def _note(self, number: int, _frame: object) -> None:
        if number in STOP_REQUESTS:
            self.last = number
