"""The receives that were made with `wait=False` and have not ended.

A message waits at its receiver anyway, so no thread serves them. One takes its message when it is
joined or polled, or when a later receive finds a message that is due to it.
"""

from __future__ import annotations

import abc
from collections import OrderedDict
from collections.abc import Callable
from operator import attrgetter

from paradev.native import _native
from paradev.process.ids import Peer, Rank


class Posted(abc.ABC):
    """A pending receive. A `rank` and `peer` of None is any source."""

    rank: Rank | None
    peer: Peer | None
    name: str | None
    serial: int
    """Its place in the order of issue."""
    is_over = False

    @abc.abstractmethod
    def poll(self) -> bool:
        """Takes its message if that has come, and says whether it is over."""

    @abc.abstractmethod
    def finish(self) -> None:
        """Waits until it is over."""

    @abc.abstractmethod
    def drop(self, reason: str) -> None:
        """Ends it with `CancelledError`."""

    @abc.abstractmethod
    def revive(self) -> None:
        """Forgets how it has ended, unless its user cancelled it."""


# A plain dict would take ever longer to find its first key, as the keys before it go.
Queue = OrderedDict[Posted, None]


class Postings:
    """A device's pending receives. `lock` is the hub's, which guards the queues."""

    def __init__(self, lock: _native.Lock) -> None:
        self._lock = lock
        self.by_name: dict[str | None, dict[Peer | None, Queue]] = {}
        """By name and source, in the order of issue. None is empty, as native code tests names."""
        self.issued = 0
        self._before_turn: dict[Posted, None] = {}

    def add(self, posted: Posted) -> None:
        with self._lock:
            posted.serial, self.issued = self.issued, self.issued + 1
            self._enqueue(posted)

    def _enqueue(self, posted: Posted) -> None:
        queues = self.by_name.setdefault(posted.name, {})
        queues.setdefault(posted.peer, OrderedDict())[posted] = None

    def remove(self, posted: Posted) -> None:
        with self._lock:
            queues = self.by_name.get(posted.name, {})
            if posted not in queues.get(posted.peer, ()):
                return
            del queues[posted.peer][posted]
            if not queues[posted.peer]:
                del queues[posted.peer]
            if not queues:
                del self.by_name[posted.name]

    def all(self) -> list[Posted]:
        """Gives them in the order of issue."""
        with self._lock:
            queues = [queue for named in self.by_name.values() for queue in named.values()]
            return sorted(
                (posted for queue in queues for posted in queue), key=attrgetter("serial")
            )

    def rival(self, peer: Peer | None, name: str | None, serial: int) -> Posted | None:
        """The first that was issued before this serial, and may be due a message from `peer`."""
        with self._lock:
            first = None
            queues = self.by_name.get(name, {})
            for source in queues if peer is None else (peer, None):
                if source in queues and (head := next(iter(queues[source]))).serial < serial:
                    first, serial = head, head.serial
            return first

    def drop(self, reason: str, is_chosen: Callable[[Posted], object] = bool) -> None:
        """Cancels them for good: all, or the chosen ones."""
        for posted in filter(is_chosen, self.all()):
            posted.drop(reason)
        self._before_turn = {old: None for old in self._before_turn if not is_chosen(old)}

    def begin_turn(self) -> None:
        self._before_turn = dict.fromkeys(self.all()) if self.by_name else {}

    def end_turns(self) -> None:
        self._before_turn = {}

    def of_turn(self) -> list[Posted]:
        return [posted for posted in self.all() if posted not in self._before_turn]

    def undo_turn(self) -> None:
        """The turn's messages are taken back, so the older receives wait for theirs again.

        The caller holds the lock.
        """
        for posted in self.of_turn():
            posted.drop("was cancelled, since its step was rolled back")
        self.by_name.clear()
        for posted in self._before_turn:
            posted.revive()
            if not posted.is_over:
                self._enqueue(posted)
