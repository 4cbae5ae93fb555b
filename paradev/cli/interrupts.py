"""Turns requests to stop a job into something that the supervisor can wait for."""

import contextlib
import os
import signal
from collections.abc import Iterator


class Interrupts:
    """`send` may be called from any thread or signal handler."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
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
        os.write(self._writer, bytes([number]))

    def receive(self) -> int:
        return os.read(self._reader, 1)[0]

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Takes over INT, TERM and HUP. Only the main thread may."""
        meanings = {signal.SIGINT: signal.SIGINT, signal.SIGTERM: signal.SIGTERM}
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
            meanings[signal.SIGHUP] = signal.SIGTERM
        with contextlib.ExitStack() as stack:
            for number in meanings:
                previous = signal.signal(
                    number, lambda n, _: self.send(meanings[signal.Signals(n)])
                )
                stack.callback(signal.signal, number, previous)
            yield
