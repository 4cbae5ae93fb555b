"""Ordered messages of any size between ranks, which never make the sender wait.

A message is pickled into an envelope, for which each peer has a receive posted at all times. A
large one continues in a body, which is received in pieces before that peer's next envelope.
The letters of pair calls travel in the same envelopes, and native/envelopes.h sorts them out.

The hub's lock keeps signal handlers out, but memory can run short anywhere. So each step is noted
before it is taken, and the next poll takes up what an exception has cut short. A body for which
there is no room is received into a sink, and its receiver is told.
"""

from __future__ import annotations

import pickle
import struct
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from paradev.native import _native
from paradev.process.ids import Peer
from paradev.status import Code, Status, status_of
from paradev.transport import mpi
from paradev.values.arrays import Bytes

Body = Bytes | Status | None
"""A status stands for a body that could not be received, and says why."""

_ENVELOPE_TAG, _BODY_TAG, PING_TAG, FIRST_FREE_TAG = range(4)
_ENVELOPE_BYTES = 32 << 10
# Few peers can afford larger envelopes, which carry a long letter at less cost.
_LARGEST_ENVELOPE_BYTES, _ALL_ENVELOPES_BYTES = 256 << 10, 8 << 20
# The address, the bytes of the body or -1, those of each piece, and whether it holds the message.
# The zeros before them tell it from a letter's record.
_HEADER = struct.Struct("=4xiqi?")
_NEW_FAILURE, _ONLY_LETTERS = -2, -3


class Undelivered(NamedTuple):
    """Comes in place of a message that could not be read or handled."""

    status: Status


class _Transfer:
    """Pieces on their way to or from one peer, each with its tag."""

    def __init__(self, wire: mpi.Wire, peer: Peer, *, is_outgoing: bool) -> None:
        self.peer, self._is_done = peer, wire.is_done
        self._post: Callable[[Peer, int, mpi.Buffer], mpi.Request] = (
            wire.send if is_outgoing else wire.receive
        )
        self.unposted: deque[tuple[int, mpi.Buffer]] = deque()
        self._posted: deque[mpi.Request] = deque()

    def advance(self) -> bool:
        """Posts what it can, and says whether all pieces are through."""
        unposted, posted = self.unposted, self._posted
        while unposted:
            tag, piece = unposted[0]
            posted.append(self._post(self.peer, tag, piece))
            unposted.popleft()
        while posted and self._is_done(posted[0]):
            posted.popleft()
        return not posted


class Mailbox:
    """Owns a hub's requests on the wire, and the buffers that MPI may touch for them.

    Every peer that is not cut has exactly one thing coming in: an envelope or a body. Messages from
    one peer are therefore delivered in the order sent. Any thread may call it, but only under the
    hub's lock, which `deliver` runs under too.
    """

    def __init__(self, wire: mpi.Wire, deliver: Callable[[Peer, int, object, Body], None]) -> None:
        """`deliver` takes a peer, an address, a message and its body, and must not raise."""
        self._wire = wire
        self._deliver = deliver
        self.piece_bytes = wire.piece_bytes(one_host=False)
        self.broken: set[Peer] = set()
        """Peers whose requests MPI has failed."""
        room = max(_ENVELOPE_BYTES, min(_ALL_ENVELOPES_BYTES // wire.size, _LARGEST_ENVELOPE_BYTES))
        self.envelopes = _native.Envelopes(wire.native, wire.size, _ENVELOPE_TAG, room, self.broken)
        self._sink = np.empty(mpi.LARGEST_PIECE_BYTES, np.uint8)
        self._bodies: dict[Peer, tuple[_Transfer, Bytes | Status]] = {}
        self._outboxes = [_Transfer(wire, peer, is_outgoing=True) for peer in range(wire.size)]
        self._sending: set[Peer] = set()
        # MPI may still touch the buffer of an unfinished request, so each is kept for good.
        self._unfinished: list[object] = []
        self._cut = {wire.rank}
        self.envelopes.cut(wire.rank)
        for peer in range(wire.size):
            self.envelopes.listen(peer)

    @property
    def is_busy(self) -> bool:
        return bool(self.busy_peers()) or self.envelopes.has_backlog

    def busy_peers(self) -> set[Peer]:
        return self._sending.union(self._bodies, self.envelopes.busy_peers())

    def send(self, peer: Peer, address: int, message: object, body: Bytes | None = None) -> None:
        """Queues a message. One with a body must be small, and the body must not change."""
        if peer in self._cut:
            return
        data, size = pickle.dumps(message, 5), self.piece_bytes
        is_long = body is None and _HEADER.size + len(data) > min(size, _ENVELOPE_BYTES)
        if is_long:
            data, body = b"", np.frombuffer(data, np.uint8)
        header = _HEADER.pack(address, -1 if body is None else len(body), size, is_long)
        pieces: list[tuple[int, mpi.Buffer]] = [(_ENVELOPE_TAG, header + data)]
        if body is not None:
            pieces += self._pieces(body, len(body), size)
        self._sending.add(peer)
        self._outboxes[peer].unposted += pieces
        if self._advance(self._outboxes[peer]):
            self._sending.discard(peer)

    def poll(self) -> bool:
        """Delivers all that has arrived, and says whether there was anything."""
        delivered = False
        while (found := self.envelopes.find()) >= 0:
            self._open(found)
            delivered = True
        if found == _NEW_FAILURE:  # MPI does not always say which request it was.
            self.broken.update(self._wire.failed_peers())
        if self._sending or self._bodies:
            for peer in list(self._sending):
                if self._advance(self._outboxes[peer]):
                    self._sending.discard(peer)
            for peer, (transfer, body) in list(self._bodies.items()):
                if self._advance(transfer):
                    address, message, rest = self._read(peer, body)
                    self.envelopes.listen(peer)
                    del self._bodies[peer]
                    self._deliver(peer, address, message, rest)
                    delivered = True
        return delivered or found == _ONLY_LETTERS

    def drain(self, *, floods_too: bool = False) -> None:
        """Polls until nothing more comes."""
        # After a quiet spell, MPI may need one call to notice a message and one to give it.
        self.poll()
        while self.poll() or (floods_too and self.envelopes.has_backlog):
            pass

    def cut(self, peer: Peer) -> None:
        """Stops all traffic with a peer that is lost, without touching its requests again."""
        self._cut.add(peer)
        self.envelopes.cut(peer)
        self._unfinished.append(self._bodies.pop(peer, None))
        self._sending.discard(peer)

    def close(self) -> None:
        self.envelopes.cancel()
        for peer in range(self._wire.size):
            self.cut(peer)

    def _pieces(self, body: Bytes | Status, length: int, size: int) -> Iterator[tuple[int, Bytes]]:
        for start in range(0, length, size):
            yield _BODY_TAG, self._sink if isinstance(body, Status) else body[start : start + size]

    def _open(self, peer: Peer) -> None:
        address, length, size, _ = _HEADER.unpack_from(envelope := self.envelopes.content(peer))
        if length < 0:
            message = _unpickled(envelope[_HEADER.size :])
            self.envelopes.listen(peer)
            self._deliver(peer, address, message, None)
            return
        body: Bytes | Status
        try:
            body = np.empty(length, np.uint8)
        except MemoryError:
            body = no_room_for(length)
        transfer = _Transfer(self._wire, peer, is_outgoing=False)
        transfer.unposted += self._pieces(body, length, size)
        self._bodies[peer] = transfer, body
        self.envelopes.pause(peer)

    def _read(self, peer: Peer, body: Bytes | Status) -> tuple[int, object, Body]:
        """Gives the address, message and body, once the body is through."""
        address, _, _, is_long = _HEADER.unpack_from(envelope := self.envelopes.content(peer))
        if not is_long:
            return address, _unpickled(envelope[_HEADER.size :]), body
        message = Undelivered(body) if isinstance(body, Status) else _unpickled(body.data)
        return address, message, None

    def _advance(self, transfer: _Transfer) -> bool:
        try:
            return transfer.peer not in self.broken and transfer.advance()
        except mpi.WireError:
            self.broken.add(transfer.peer)
            return False


def no_room_for(length: int) -> Status:
    return Status(Code.RESOURCE_EXHAUSTED, f"there was no memory for its {length:,} bytes")


def _unpickled(data: memoryview) -> object:
    try:
        return pickle.loads(data)
    except Exception as error:
        return Undelivered(status_of(error))
