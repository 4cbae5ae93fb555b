"""The thread that keeps messages moving while the user's threads are elsewhere."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from paradev.process.waiting import nap_after

# A thread that waits for a peer polls for itself, so nothing urgent depends on this.
_IDLE_SECONDS = 0.05


class ProgressThread:
    def __init__(self, poll: Callable[[], bool]) -> None:
        """`poll` says whether messages are still under way."""
        self.wake = threading.Event()
        self._poll, self._has_failed = poll, False
        threading.Thread(target=self._run, name="paradev-progress", daemon=True).start()

    def _run(self) -> None:
        busy_since = time.monotonic()
        while True:
            if self._survive_poll():
                time.sleep(min(nap_after(time.monotonic() - busy_since), 1e-3))
            else:
                self.wake.wait(_IDLE_SECONDS)
                self.wake.clear()
                busy_since = time.monotonic()

    def _survive_poll(self) -> bool:
        try:
            return self._poll()
        except Exception:  # Such as a MemoryError, which may pass. The next poll takes up the work.
            if not self._has_failed:
                self._has_failed = True
                with contextlib.suppress(MemoryError):
                    logging.getLogger("paradev").exception("paradev could not move its messages")
            return False
