"""Waits for any of several descriptors, and calls its handler."""

import selectors
import time
from collections.abc import Callable
from typing import Any

_LONGEST_WAIT_SECONDS = 3600


class News:
    def __init__(self) -> None:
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

    def handle(self, deadline: float) -> None:
        timeout = min(deadline - time.monotonic(), _LONGEST_WAIT_SECONDS)
        for key, _ in self._selector.select(timeout):
            if self._selector.get_map().get(key.fd) is key:  # An earlier handler may have left it.
                key.data()
