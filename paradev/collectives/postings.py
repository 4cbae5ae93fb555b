"""The receives that were made with `wait=False` and have not ended.

A message waits at its receiver anyway, so no thread serves them. One takes its message when it is
joined or polled, or when a later receive finds a message that is due to it.
"""

from __future__ import annotations

import abc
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


class Postings:
    """A device's pending receives. Their queues are the post's, and `lock` is the hub's."""

    def __init__(self, post: _native.Post, lock: _native.Lock) -> None:
        self._post, self._lock = post, lock
        self.issued = 0
        self._before_turn: dict[Posted, None] = {}

    def add(self, posted: Posted) -> None:
        posted.serial, self.issued = self.issued, self.issued + 1
        self._post.enqueue(posted.name, posted.peer, posted, posted.serial)

    def all(self) -> list[Posted]:
        """Gives them in the order of issue."""
        with self._lock:
            queues = [queue for named in self._post.posted.values() for queue in named.values()]
            return sorted(
                (posted for queue in queues for posted in queue), key=attrgetter("serial")
            )

    def drop(self, reason: str, is_chosen: Callable[[Posted], object] = bool) -> None:
        """Cancels them for good: all, or the chosen ones."""
        for posted in filter(is_chosen, self.all()):
            posted.drop(reason)
        self._before_turn = {old: None for old in self._before_turn if not is_chosen(old)}

    def begin_turn(self) -> None:
        self._before_turn = dict.fromkeys(self.all()) if self._post.posted else {}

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
        self._post.posted.clear()
        for posted in self._before_turn:
            posted.revive()
            if not posted.is_over:
                self._post.enqueue(posted.name, posted.peer, posted, posted.serial)
