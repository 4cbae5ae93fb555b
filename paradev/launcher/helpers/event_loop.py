"""The event loop of the supervisor and of a host agent."""

from __future__ import annotations

import selectors
from collections.abc import Callable
from typing import TYPE_CHECKING

from paradev.process.clock import Clock

if TYPE_CHECKING:
    from _typeshed import FileDescriptorLike

TICK_SECONDS = 0.125
"""The longest wait. The clock would take a much longer one for a suspension."""


class EventLoop:
    """Waits for any of several descriptors, and calls its handler. One thread uses it."""

    def __init__(self) -> None:
        self.clock = Clock()
        self._selector = selectors.EpollSelector()

    def fileno(self) -> int:
        """It is readable when a handler is due, so one loop can run inside another."""
        return self._selector.fileno()

    def close(self) -> None:
        self._selector.close()

    def watch(
        self, source: FileDescriptorLike, handler: Callable[[], object], *, writing: bool = False
    ) -> None:
        self.ignore(source)
        event = selectors.EVENT_WRITE if writing else selectors.EVENT_READ
        self._selector.register(source, event, handler)

    def ignore(self, source: FileDescriptorLike) -> None:
        if source in self._selector.get_map():
            self._selector.unregister(source)

    def run_once(self, seconds: float = TICK_SECONDS) -> None:
        """Handles what is ready. It returns within a tick, even if nothing is."""
        for key, _ in self._selector.select(min(seconds, TICK_SECONDS)):
            if self._selector.get_map().get(key.fd) is key:  # An earlier handler may have left it.
                key.data()
