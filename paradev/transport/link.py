"""A device's data between processes, as frames over MPI.

MPI only ever touches frames, never a user's array, so a call can be abandoned at any point. Each
frame bears its call's number and fingerprint, and frames match in order for each pair of peers.
What an abandoned call leaves behind is dropped by the next one that hears from that peer.

A request that was posted and then forgotten would swallow a frame, and MPI would use its buffer
after it was freed. So requests change hands only under the shield.
"""

from __future__ import annotations

import struct
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import NoReturn

import numpy as np

from paradev.native import _native
from paradev.process.ids import Peer
from paradev.process.shielding import shield
from paradev.transport import mpi
from paradev.transport.hub import Hub
from paradev.transport.mailbox import FIRST_FREE_TAG
from paradev.values.arrays import Array, bytes_of

_HEADER = struct.Struct("QQQ")  # The call's number, its fingerprint, and the bytes still to come.
_START = _native.FRAME_HEADER_BYTES
_LARGEST_PAYLOAD = 256 << 10  # It stays in the cache from being filled until it is sent.
_WINDOW_BYTES = 2 << 20  # How far a sender may run ahead, which bounds what MPI buffers.
_LATE_SECONDS = 1e-3

Cut = list[memoryview]
"""The parts of arrays that travel in one frame."""


class Link:
    """Sends and receives the frames of one device, and outlasts the device's changes of ranks.

    It owns the frames and their requests. Only the thread that is inside the device's call uses it,
    so it has no lock; `interrupt` alone may come from any thread. `native/reducer.c` calls it too.
    `check` ends a wait by raising, and `lose` raises for a peer whose request MPI has failed.
    """

    def __init__(
        self,
        hub: Hub,
        addresses: dict[Peer, int],
        sequence: _native.Sequence,
        check: Callable[[], object],
        lose: Callable[[Peer], NoReturn],
    ) -> None:
        assert hub.wire
        self._hub, self._wire, self._sequence, self._check = hub, hub.wire, sequence, check
        self._lose: Callable[[Peer], NoReturn] = lose
        self._is_done, self._monotonic = hub.wire.is_done, hub.clock.monotonic
        tag_count = hub.wire.largest_tag - FIRST_FREE_TAG
        self._tags = {peer: FIRST_FREE_TAG + at % tag_count for peer, at in addresses.items()}
        self._own_tag = self._tags[hub.own]
        self.payload_bytes = min(hub.piece_bytes - _START, _LARGEST_PAYLOAD)
        self._spares: list[memoryview] = []
        self._sends: deque[tuple[Peer, mpi.Request, memoryview]] = deque()
        self._receives: dict[Peer, deque[tuple[mpi.Request, memoryview]]] = defaultdict(deque)
        self.blank = self._spare()
        """The frame whose payload `send` sends next."""
        self._is_blank_taken = False
        self._number = self._fingerprint = 0
        self._idle_since, self._is_interrupted = 0.0, False

    def begin(self, fingerprint: int) -> None:
        """Starts a transfer of the running call.

        Frames cannot be withdrawn, so a late rank could complete a call that its peers have given
        up. It looks for their word first.
        """
        self._number, self._fingerprint = self._sequence.number, fingerprint
        if self._is_blank_taken:  # An exception has cut a send short.
            self.blank, self._is_blank_taken = self._spare(), False
        if self._is_interrupted or self._monotonic() - self._idle_since > _LATE_SECONDS:
            self._is_interrupted = False
            self._check()

    def send(self, peer: Peer, nbytes: int, to_come: int = 0) -> None:
        frame, sends = self.blank, self._sends
        _HEADER.pack_into(frame, 0, self._number, self._fingerprint, to_come)
        try:
            with shield:
                self._is_blank_taken = True
                request = self._wire.send(peer, self._tags[peer], frame[: _START + nbytes])
                sends.append((peer, request, frame))
                while sends:
                    peer, request, frame = sends[0]
                    if not self._is_done(request):
                        break
                    sends.popleft()
                    self._spares.append(frame)
        except mpi.WireError:
            self._lose(peer)
        self.blank, self._is_blank_taken = self._spare(), False

    def expect(self, peer: Peer, count: int) -> None:
        """Makes room for frames ahead of time, which spares MPI a copy."""
        receives = self._receives[peer]
        try:
            while len(receives) < count:
                frame = self._spare()
                with shield:
                    receives.append((self._wire.receive(peer, self._own_tag, frame), frame))
        except mpi.WireError:
            self._lose(peer)

    def receive(self, peer: Peer) -> memoryview:
        """Gives the next frame of this call, which is good until the link is used again."""
        if self._is_interrupted:
            self._is_interrupted = False
            self._check()
        receives = self._receives[peer]
        while True:
            if not receives:
                self.expect(peer, 1)
            request, frame = receives[0]
            self._await(peer, request)
            number, fingerprint, _ = _HEADER.unpack_from(frame)
            if number > self._number:  # The peer has given this call up, and will say why.
                self._hub.clock.wait_until(lambda: False, self._check)
            receives.popleft()
            self._spares.append(frame)
            if number == self._number:
                if fingerprint != self._fingerprint:
                    raise _native.MismatchError
                return frame

    def finish(self) -> None:
        """Sees the sends off, since they may only move while this rank polls."""
        while self._sends:
            self._await(*self._sends[0][:2])
            self._spares.append(self._sends.popleft()[2])
        self._idle_since = self._monotonic()

    def tell(self, peer: Peer, data: bytes) -> None:
        """Sends bytes whose length the peer does not know."""
        for start in range(0, len(data) or 1, self.payload_bytes):
            part = data[start : start + self.payload_bytes]
            self.blank[_START : _START + len(part)] = part
            self.send(peer, len(part), len(data) - start)

    def hear(self, peer: Peer) -> bytes:
        parts = []
        while True:
            frame = self.receive(peer)
            to_come = _HEADER.unpack_from(frame)[2]
            parts.append(bytes(frame[_START : _START + to_come]))
            if to_come <= self.payload_bytes:
                return b"".join(parts)

    def swap(self, dest: Peer, sent: list[Array], source: Peer, received: list[Array]) -> None:
        """Sends one peer arrays, while filling others from a second. Either list may be empty."""
        outgoing, incoming = list(self._cuts(sent)), list(self._cuts(received))
        window = _WINDOW_BYTES // self.payload_bytes
        for start in range(0, max(len(outgoing), len(incoming)), window):
            stop = start + window
            self.expect(source, len(incoming[start:stop]))
            for cut in outgoing[start:stop]:
                frame, at = self.blank, _START
                for part in cut:
                    frame[at : (at := at + len(part))] = part
                self.send(dest, at - _START)
            for cut in incoming[start:stop]:
                frame, at = self.receive(source), _START
                for part in cut:
                    part[:] = frame[at : (at := at + len(part))]
            if stop < len(incoming):
                self.send(source, 0)
            if stop < len(outgoing):
                self.receive(dest)

    def abandon(self) -> None:
        """Leaves the sends to the hub. The receives stay posted, for whatever comes next."""
        with shield:
            while self._sends:
                self._hub.adopt(*self._sends.popleft()[:2])

    def interrupt(self) -> None:
        self._is_interrupted = True

    def close(self) -> None:
        self.abandon()
        self._spares.clear()
        while self._receives:
            peer, receives = self._receives.popitem()
            for request, _ in receives:
                if request and peer not in self._hub.dead:
                    self._wire.cancel(request)
                self._hub.adopt(peer, request)

    def _spare(self) -> memoryview:
        if self._spares:
            return self._spares.pop()
        return np.empty(_START + self.payload_bytes, np.uint8).data

    def _cuts(self, arrays: list[Array]) -> Iterator[Cut]:
        cut: Cut = []
        room = self.payload_bytes
        for array in arrays:
            rest = bytes_of(array).data
            while len(rest) >= room:
                yield [*cut, rest[:room]]
                cut, rest, room = [], rest[room:], self.payload_bytes
            if rest:
                cut.append(rest)
                room -= len(rest)
        if cut:
            yield cut

    def _await(self, peer: Peer, request: mpi.Request) -> None:
        try:
            if not self._is_done(request):
                self._hub.clock.wait_until(lambda: self._is_done(request), self._check)
        except mpi.WireError:
            self._lose(peer)
