"""Names for threads that mean the same on every rank.

Two threads that share a device could pair with each other's calls on a peer, without ever
overlapping in time. So a thread's name goes into the fingerprint. Python's own names will not do:
their numbers shift as soon as one rank starts a thread that the others do not.
"""

import re
import threading
from collections import defaultdict, deque

OPENING_THREAD = "opening thread"


class ThreadNames:
    """Each device has its own, and a reset renews them, so that no old quarrel shifts a name."""

    def __init__(self) -> None:
        self._local = threading.local()
        self._named: defaultdict[str, deque[int]] = defaultdict(lambda: deque(maxlen=1024))

    def current(self) -> str:
        """This thread's name without its digits, then its place among the threads so named."""
        if not hasattr(self._local, "name"):
            stem, own = _stem(threading.current_thread()), threading.get_native_id()
            # An older sibling either still runs, or has been here and so is on record.
            running = {other.native_id for other in threading.enumerate() if _stem(other) == stem}
            place = sum(1 for other in running.union(self._named[stem]) if other and other < own)
            self._named[stem].append(own)
            self._local.name = f"{stem} {place + 1}"
        name: str = self._local.name
        return name


def _stem(thread: threading.Thread) -> str:
    return re.sub(r"[-_]?\d+", "", thread.name)
