"""Lends the terminal to ranks at a breakpoint. `helpers/prompt.py` is the ranks' end."""

import json
import os
import select
import threading
from collections.abc import Callable

from paradev.launcher.output import Relay

# No answer may overfill a pipe, even when every byte of it is escaped.
_LONGEST_LINE_BYTES = 4096


class Debuggers:
    """Queues the ranks that are at a breakpoint, and gives the first one the terminal.

    It runs on the event loop's thread. The threads that forward input share only `input_is_free`.
    """

    def __init__(
        self, stdin: int | None, is_spread: bool, relay: Relay, tell: Callable[[str, int], None]
    ) -> None:
        """On several hosts, input is forwarded to rank 0 before anybody asks for it."""
        self._stdin, self._is_spread, self._relay, self._tell = stdin, is_spread, relay, tell
        self.input_is_free = threading.Event()
        """Cleared while input must not be forwarded."""
        self.input_is_free.set()
        self._queue: list[int] = []
        self._shown = ""
        self._typed: bytes | None = None
        """The line so far, while the rank waits for one."""

    @property
    def are_active(self) -> bool:
        return bool(self._queue)

    def enter(self, rank: int) -> None:
        self._queue.append(rank)
        if len(self._queue) == 1:
            self._begin_turn()

    def leave(self, rank: int) -> None:
        if self._queue[:1] == [rank]:
            self._flush()
            self._queue.pop(0)
            self._begin_turn()
        elif rank in self._queue:
            self._queue.remove(rank)

    def show(self, rank: int, text: str) -> None:
        if self._queue[:1] == [rank]:
            self._shown += text
            if text.endswith("\n"):
                self._flush()

    def ask(self, rank: int) -> None:
        if self._queue[:1] == [rank]:
            self._flush()
            self._typed = None if self._has_own_input(rank) else b""

    def read_input(self) -> None:
        """Takes what is there without waiting, and no more than was asked for."""
        while self._typed is not None and (byte := self._next_byte()) is not None:
            self._typed += byte
            if byte in (b"", b"\n") or len(self._typed) == _LONGEST_LINE_BYTES:
                self._tell(json.dumps(self._typed.decode(errors="replace")), self._queue[0])
                self._typed = None

    def _next_byte(self) -> bytes | None:
        if self._stdin is None:
            return b""
        poller = select.poll()
        poller.register(self._stdin, select.POLLIN)
        try:
            return os.read(self._stdin, 1) if poller.poll(0) else None
        except OSError:  # The terminal has gone.
            return b""

    def _has_own_input(self, rank: int) -> bool:
        return self._is_spread and rank == 0

    def _begin_turn(self) -> None:
        self._typed = None
        if self._queue and not self._has_own_input(self._queue[0]):
            self.input_is_free.clear()
        else:
            self.input_is_free.set()
        if self._queue:
            self._tell(json.dumps(self._has_own_input(self._queue[0])), self._queue[0])

    def _flush(self) -> None:
        if self._shown:
            self._relay.dialogue(self._queue[0], self._shown)
            self._shown = ""
