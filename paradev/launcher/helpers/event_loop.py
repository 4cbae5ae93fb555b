"""Waits for any of several descriptors, and calls its handler."""

import selectors
from collections.abc import Callable
from typing import Any

from paradev.process.clock import Clock

TICK_SECONDS = 0.125
"""The longest wait. The clock would take a much longer one for a suspension."""


class EventLoop:
    def __init__(self) -> None:
        self.clock = Clock()
        self._selector = selectors.DefaultSelector()

    def close(self) -> None:
        self._selector.close()

    def watch(self, source: Any, handler: Callable[[], None], *, writing: bool = False) -> None:
        self.ignore(source)
        event = selectors.EVENT_WRITE if writing else selectors.EVENT_READ
        self._selector.register(source, event, handler)

    def ignore(self, source: Any) -> None:
        if source in self._selector.get_map():
            self._selector.unregister(source)

    def run_once(self, seconds: float = TICK_SECONDS) -> None:
        """Returns within a tick, with or without an event."""
        for key, _ in self._selector.select(min(seconds, TICK_SECONDS)):
            if self._selector.get_map().get(key.fd) is key:  # An earlier handler may have left it.
                key.data()
