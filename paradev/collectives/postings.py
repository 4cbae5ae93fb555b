"""The receives that were made with `wait=False` and have not ended.

A message waits at its receiver anyway, so no thread serves them. One takes its message when it is
joined or polled, or when a later receive finds a message that is due to it.
"""

from __future__ import annotations

import abc
from collections.abc import Callable

from paradev.process.ids import Peer, Rank


class Posted(abc.ABC):
    """A pending receive. A `rank` and `peer` of None is any source."""

    rank: Rank | None
    peer: Peer | None
    name: str | None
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
    """A device's pending receives. Each change is one step under the GIL, so it has no lock."""

    def __init__(self) -> None:
        self.by_name: dict[str | None, dict[Posted, None]] = {}
        """Each in the order of issue, and none empty. Native code looks at the names."""
        self._before_turn: dict[Posted, None] = {}

    def add(self, posted: Posted) -> None:
        self.by_name.setdefault(posted.name, {})[posted] = None

    def remove(self, posted: Posted) -> None:
        if posted in (named := self.by_name.get(posted.name, {})):
            del named[posted]
            if not named:
                del self.by_name[posted.name]

    def all(self) -> list[Posted]:
        return [posted for named in list(self.by_name.values()) for posted in list(named)]

    def rivals(self, peer: Peer | None, name: str | None, own: Posted | None) -> list[Posted]:
        """Those that were issued before a receive, and may be due the same message."""
        found = []
        for posted in list(self.by_name.get(name, ())):
            if posted is own:
                break
            if peer is None or posted.peer in (None, peer):
                found.append(posted)
        return found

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
        """The turn's messages are taken back, so the older receives wait for theirs again."""
        for posted in self.of_turn():
            posted.drop("was cancelled, since its step was rolled back")
        self.by_name.clear()
        for posted in self._before_turn:
            posted.revive()
            if not posted.is_over:
                self.add(posted)
