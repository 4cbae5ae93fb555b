"""Names for threads that mean the same on every rank.

Two threads that share a device could pair with each other's calls on a peer, without ever
overlapping in time. So a thread's name goes into the fingerprint. Python's own names will not do:
their numbers shift as soon as one rank starts a thread that the others do not.
"""

import re
import threading
from collections import defaultdict, deque

_local = threading.local()
_named: defaultdict[str, deque[int]] = defaultdict(lambda: deque(maxlen=1024))


def thread_name() -> str:
    """This thread's name without its digits, then its place among the threads so named."""
    if not hasattr(_local, "name"):
        stem, own = _stem(threading.current_thread()), threading.get_native_id()
        # An older sibling either still runs, or has been here and so is on record.
        siblings = {thread.native_id for thread in threading.enumerate() if _stem(thread) == stem}
        place = sum(1 for other in siblings.union(_named[stem]) if other and other < own)
        _named[stem].append(own)
        _local.name = f"{stem} {place + 1}"
    name: str = _local.name
    return name


def _stem(thread: threading.Thread) -> str:
    return re.sub(r"[-_]?\d+", "", thread.name)
