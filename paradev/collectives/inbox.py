"""The pair messages that have reached one rank, and how a discarded step's are taken back.

It does no I/O, and the hub's lock covers it.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from paradev.status import Status
from paradev.values.arrays import Bytes

Stamp = tuple[int, int]
"""When a message was sent: the device's epoch, and the turns that a loop has begun in it."""
Key = tuple[int, str | None]
"""The sender's peer, and the message's name."""


class Letter(NamedTuple):
    """Its body holds the arrays, then their pickled layouts and skeleton."""

    stamp: Stamp
    name: str | None
    manifest_start: int
    inline_body: bytes | None
    refusal: Status | None = None


class Inbox:
    def __init__(self) -> None:
        self._queues: dict[Key, deque[tuple[Letter, Bytes]]] = {}
        self._void: list[tuple[Stamp, Stamp]] = []
        self._mark: Stamp | None = None
        self._taken: list[tuple[Key, Letter, Bytes]] = []

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def put(self, peer: int, letter: Letter, body: Bytes) -> None:
        if not any(start <= letter.stamp < end for start, end in self._void):
            self._queues.setdefault((peer, letter.name), deque()).append((letter, body))

    def has(self, key: Key, epoch: int) -> bool:
        """Whether a message waits, and is from no later epoch than this."""
        return key in self._queues and self._queues[key][0][0].stamp[0] <= epoch

    def take(self, key: Key) -> tuple[Letter, Bytes]:
        letter, body = self._queues[key][0]
        if self._mark and letter.stamp < self._mark:
            # The receiver's arrays are views of the body, and may be written to.
            self._taken.append((key, letter, body.copy()))
        self._queues[key].popleft()
        if not self._queues[key]:
            del self._queues[key]
        return letter, body

    def put_back(self, key: Key, letter: Letter, body: Bytes) -> None:
        """Makes a message that was taken the next to be received."""
        self._taken = [taken for taken in self._taken if taken[1] is not letter]
        self._queues.setdefault(key, deque()).appendleft((letter, body))

    def mark(self, stamp: Stamp | None) -> None:
        """From now on, remembers each message from before `stamp` that is taken."""
        self._mark, self._taken = stamp, []

    def keys(self, *, before_mark: bool) -> set[Key]:
        """Where messages wait: any, or those from before the mark that `rewind` would leave."""
        if not (before_mark and self._mark):
            return set(self._queues)
        waiting = {key for key, queue in self._queues.items() if queue[0][0].stamp < self._mark}
        return waiting.union(key for key, _, _ in self._taken)

    def rewind(self) -> None:
        """Puts back the messages that `mark` has had remembered."""
        taken, self._taken = self._taken, []
        for message in reversed(taken):
            self.put_back(*message)

    def drop(self, start: Stamp, end: Stamp) -> None:
        """Drops what was sent from `start` until just before `end`, also if it arrives later."""
        self._void = [span for span in self._void if span[0] < start] + [(start, end)]
        queues, self._queues = self._queues, {}
        for (peer, _), queue in queues.items():
            for letter, body in queue:
                self.put(peer, letter, body)
