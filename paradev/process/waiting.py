"""How to wait for something that has to be polled."""

import os
import time
from collections.abc import Callable

_BUSY_SECONDS = 1e-3
_LONGEST_NAP = 5e-3


def nap_after(waited: float) -> float:
    """How long to sleep, so that sleeping adds only a small share to any wait."""
    return min(max(waited, _BUSY_SECONDS) / 8, _LONGEST_NAP)


def wait_until(ready: Callable[[], object], check: Callable[[], object]) -> None:
    """Polls `ready`. Once the wait is no longer brief, `check` gets to end it by raising."""
    if ready():
        return
    start = time.monotonic()
    while not ready():
        waited = time.monotonic() - start
        if waited < _BUSY_SECONDS:
            os.sched_yield()
        else:
            check()
            time.sleep(nap_after(waited))
