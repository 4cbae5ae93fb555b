"""The messages of sends and receives, from when they leave one rank until another takes them.

A *letter* travels through a ring in shared memory, which is native/post.h's work, or else it is
*mailed* through the hub. Serials bring the two ways back into one order.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from paradev.collectives.messenger import Messenger
from paradev.native import _native
from paradev.process.ids import Peer
from paradev.status import Status
from paradev.transport.mailbox import Body, no_room_for
from paradev.values import parcels
from paradev.values.arrays import Array, Bytes
from paradev.values.leaves import Wrap

_INLINE_BYTES = 2048
BARE, LABELLED = -1, -2

Stamp = tuple[int, int]
"""When a message was sent: the device's epoch, and the turns that a loop has begun in it."""
Key = tuple[Peer, str | None]
"""The sender's peer, and the message's name."""


class Letter(NamedTuple):
    """The head of a message, whose body is an array."""

    stamp: Stamp
    name: str | None
    wrapping: int
    """`BARE` if the body is the value, and `LABELLED` if native code has packed the value in it.
    Otherwise the body is a sealed parcel, and this is where its manifest starts."""
    inline_body: bytes | None = None
    refusal: Status | None = None
    serial: int = 0


class Inbox:
    """The messages that have reached one rank. It does no I/O, and the hub's lock guards it."""

    def __init__(self) -> None:
        self.queues: dict[Key, deque[tuple[Letter, Array]]] = {}
        """None is empty. Native code looks at the keys, so that it overtakes no letter here."""
        self._void: list[tuple[Stamp, Stamp]] = []
        self._mark: Stamp | None = None
        self._taken: list[tuple[Key, Letter, Array]] = []

    def __len__(self) -> int:
        return sum(map(len, self.queues.values()))

    @property
    def floor(self) -> Stamp:
        """A message with no earlier stamp is neither dropped nor remembered."""
        return max(self._mark or (0, 0), *(end for _, end in self._void), (0, 0))

    def put(self, peer: Peer, letter: Letter, body: Array) -> None:
        if not any(start <= letter.stamp < end for start, end in self._void):
            self.queues.setdefault((peer, letter.name), deque()).append((letter, body))

    def has(self, key: Key, epoch: int) -> bool:
        """Whether a message waits, and is from no later epoch than this."""
        return key in self.queues and self.queues[key][0][0].stamp[0] <= epoch

    def first_key(self, peers: Collection[Peer], name: str | None, epoch: int) -> Key | None:
        """Where a message of this name from one of these peers waits."""
        keys = [(peer, name) for peer in peers] if len(peers) == 1 else self.queues
        found = (key for key in keys if key[1] == name and key[0] in peers)
        return next((key for key in found if self.has(key, epoch)), None)

    def take(self, key: Key) -> tuple[Letter, Array]:
        letter, body = self.queues[key][0]
        if self._mark and letter.stamp < self._mark:
            # The receiver's arrays are views of the body, and may be written to.
            self._taken.append((key, letter, body.copy()))
        self.queues[key].popleft()
        if rest := self.queues.pop(key):
            self.queues[key] = rest  # behind the other senders, for a receive from any
        return letter, body

    def put_back(self, key: Key, letter: Letter, body: Array) -> None:
        """Makes a message that was taken the next to be received."""
        self._taken = [taken for taken in self._taken if taken[1] is not letter]
        self.queues.setdefault(key, deque()).appendleft((letter, body))

    def mark(self, stamp: Stamp | None) -> None:
        """From now on, remembers each message from before `stamp` that is taken."""
        self._mark, self._taken = stamp, []

    def keys(self, *, before_mark: bool) -> set[Key]:
        """Where messages wait: any, or those from before the mark that `rewind` would leave."""
        if not (before_mark and self._mark):
            return set(self.queues)
        waiting = {key for key, queue in self.queues.items() if queue[0][0].stamp < self._mark}
        return waiting.union(key for key, _, _ in self._taken)

    def rewind(self) -> None:
        """Puts back the messages that `mark` has had remembered."""
        taken, self._taken = self._taken, []
        for message in reversed(taken):
            self.put_back(*message)

    def drop(self, start: Stamp, end: Stamp) -> None:
        """Drops what was sent from `start` until just before `end`, also if it arrives later."""
        self._void = [span for span in self._void if span[0] < start] + [(start, end)]
        queues = self.queues.copy()
        self.queues.clear()
        for (peer, _), queue in queues.items():
            for letter, body in queue:
                self.put(peer, letter, body)


class Office:
    """Sends a device's letters by the way that is open, and files those that come in the inbox.

    The hub's lock guards it, and its callers hold that, except in `open`.
    """

    def __init__(self, messenger: Messenger, post: _native.Post, inbox: Inbox, wrap: Wrap) -> None:
        self._messenger, self._post, self._inbox, self._wrap = messenger, post, inbox, wrap
        self._early: dict[Peer, deque[tuple[Letter, Array]]] = {}
        """Mailed letters that wait for earlier ones, which lie in a ring."""

    def send(self, peer: Peer, letter: Letter, body: Bytes) -> None:
        if letter.refusal or not self._post.send(peer, letter.name, body, letter.wrapping):
            letter = letter._replace(serial=self._post.sent_to(peer))
            if len(body) <= _INLINE_BYTES:
                self._messenger.tell(peer, letter._replace(inline_body=body.tobytes()))
            else:
                self._messenger.tell(peer, letter, body)
            self._post.note_mailed(peer)

    def accept(self, peer: Peer, letter: Letter, body: Body) -> None:
        """Takes a mailed letter from the hub."""
        if isinstance(body, Status):  # It keeps its place, so that later ones pair as they should.
            letter, body = letter._replace(refusal=body), None
        if body is None:
            body = np.frombuffer(bytearray(letter.inline_body or b""), np.uint8)
        self._early.setdefault(peer, deque()).append((letter, body))
        self._file_in_order()

    def collect(self, wanted: Key | None = None, out: object = None) -> None:
        """Files what has come. The first message under `wanted` may get `out` as its body."""
        if wanted:
            self._post.gather(*wanted, out)
        else:
            self._post.gather()
        while self._file_in_order():
            self._post.gather()

    def open(self, letter: Letter, body: Array) -> object:
        if letter.wrapping == BARE:
            return body
        if letter.wrapping == LABELLED:
            return self._post.open(body)
        return parcels.unseal(body, letter.wrapping, self._wrap)

    def _file_in_order(self) -> bool:
        """Says whether a mailed letter was among them, behind which more may wait in a ring."""
        self._post.hand_over(self._file_from_ring)
        has_mail = False
        for peer, early in list(self._early.items()):
            while early and self._post.admit(peer, early[0][0].serial):
                self._inbox.put(peer, *early.popleft())
                has_mail = True
            if not early:
                del self._early[peer]
        return has_mail

    def _file_from_ring(
        self, peer: Peer, stamp: Stamp, name: str | None, wrapping: int, body: Array | int
    ) -> None:
        letter = Letter(stamp, name, wrapping)
        if isinstance(body, int):
            letter, body = letter._replace(refusal=no_room_for(body)), np.empty(0, np.uint8)
        self._inbox.put(peer, letter, body)
