"""The thread that keeps messages moving while the user's threads are elsewhere."""

from __future__ import annotations

import os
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
        self._exit_plan: tuple[float, int] | None = None
        threading.Thread(target=self._run, name="paradev-progress", daemon=True).start()

    def end_process_after(self, seconds: float, code: int) -> None:
        """Turns the thread into a watchdog. No new one can be started during shutdown."""
        self._exit_plan = seconds, code
        self.wake.set()

    def stand_down(self) -> None:
        self._exit_plan = None

    def _run(self) -> None:
        busy_since = time.monotonic()
        while not (plan := self._exit_plan):
            if self._poll():
                time.sleep(min(nap_after(time.monotonic() - busy_since), 1e-3))
            else:
                self.wake.wait(_IDLE_SECONDS)
                self.wake.clear()
                busy_since = time.monotonic()
        time.sleep(plan[0])
        if self._exit_plan:
            os._exit(plan[1])
