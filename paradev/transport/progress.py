"""The thread that keeps messages moving while the user's threads are elsewhere."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from paradev.transport.waiting import nap_after

# A thread that waits for a peer polls for itself, so nothing urgent depends on this.
_IDLE_SECONDS = 0.05


class ProgressThread:
    def __init__(self, poll: Callable[[], bool]) -> None:
        """`poll` says whether messages are still under way."""
        self.wake = threading.Event()
        self._poll = poll
        threading.Thread(target=self._run, name="paradev-progress", daemon=True).start()

    def _run(self) -> None:
        busy_since = time.monotonic()
        while True:
            if self._poll():
                time.sleep(min(nap_after(time.monotonic() - busy_since), 1e-3))
            else:
                self.wake.wait(_IDLE_SECONDS)
                self.wake.clear()
                busy_since = time.monotonic()
