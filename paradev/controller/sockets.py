"""Connects a controller that is no MPI process by Unix sockets, which no other host can reach.

Nothing here blocks, so a worker that is stopped in the middle of a message holds up nobody.
"""

from __future__ import annotations

import math
import os
import pickle
import select
import socket
import struct
from collections import deque
from collections.abc import Generator, Sequence

import numpy as np

from paradev.controller.connections import LostArrays, Receiver, warn_of_severance
from paradev.process.shielding import Lock
from paradev.transport.mailbox import no_room_for
from paradev.values.arrays import Array, bytes_of, dtype_code

_HEADER = struct.Struct("qq")  # the lengths of the message, and of its arrays' layouts
_CREDENTIALS = struct.Struct("iII")
_BUFFER_BYTES = 4 << 20
_SINK = memoryview(bytearray(1 << 16))


def is_own_user(connection: socket.socket) -> bool:
    """Tells whether the peer is this user. The sockets have no file, and so no permissions.

    Both ends unpickle, so both must ask.
    """
    found = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(found)[1] == os.geteuid())


class _Peer:
    """Holds one peer's socket, with what is waiting to go and the message that is coming in."""

    def __init__(self, member: int, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self.member, self.socket = member, sock
        self.outgoing: deque[memoryview] = deque()
        self.arrived: deque[tuple[bytes | None, list[Array]]] = deque()
        self._gaps = self._parse()
        self._gap = next(self._gaps)

    def write(self) -> None:
        try:
            while self.outgoing:
                sent = self.socket.send(self.outgoing[0], socket.MSG_NOSIGNAL)
                if sent < len(self.outgoing[0]):
                    self.outgoing[0] = self.outgoing[0][sent:]
                    return
                self.outgoing.popleft()
        except BlockingIOError:
            pass
        except ConnectionError:  # Reading finds that out, after the peer's last words.
            self.outgoing.clear()

    def read(self) -> None:
        """Reads what is there, up to the end of one message."""
        try:
            while not self.arrived:
                if not (count := self.socket.recv_into(self._gap)):
                    raise ConnectionResetError
                self._gap = self._gap[count:]
                while not self._gap:
                    self._gap = next(self._gaps)
        except BlockingIOError:
            pass
        except ConnectionError:
            self.arrived.append((None, []))
        except Exception as error:
            warn_of_severance(self.member, repr(error))
            self.arrived.append((None, []))

    def _parse(self) -> Generator[memoryview]:
        """Yields each place that is to be filled next."""
        header = bytearray(_HEADER.size)
        while True:
            yield memoryview(header)
            length, layout_length = _HEADER.unpack(header)
            text = memoryview(bytearray(length + layout_length))
            yield text
            layouts = pickle.loads(text[length:]) if layout_length else ()
            try:
                arrays = [np.empty(shape, dtype) for dtype, shape in layouts]
            except MemoryError:
                total = sum(math.prod(shape) * np.dtype(code).itemsize for code, shape in layouts)
                arrays = LostArrays(no_room_for(total))
                yield from (_SINK[: total - start] for start in range(0, total, len(_SINK)))
            else:
                yield from [bytes_of(array).data for array in arrays]
            self.arrived.append((text[:length].tobytes(), arrays))
            del arrays  # or they would live until the next message


class SocketConnection:
    """Carries messages over one socket for each peer. Any thread may use it.

    `_lock` guards all peers, and is held while `receiver` is called. A message of None tells
    the receiver that a peer has gone.
    """

    def __init__(self, sockets: dict[int, socket.socket]) -> None:
        self.receiver: Receiver = lambda member, message, arrays: None
        self._peers = {member: _Peer(member, s) for member, s in sockets.items()}
        self._by_descriptor = {p.socket.fileno(): p for p in self._peers.values()}
        self._lock = Lock()
        self._writing: set[_Peer] = set()
        self._poller = select.poll()
        for descriptor in self._by_descriptor:
            self._poller.register(descriptor, select.POLLIN)

    def send(self, member: int, message: bytes, arrays: Sequence[Array] = ()) -> None:
        layouts = pickle.dumps([(dtype_code(a.dtype), a.shape) for a in arrays]) if arrays else b""
        head = _HEADER.pack(len(message), len(layouts)) + message + layouts
        with self._lock:
            if peer := self._peers.get(member):
                peer.outgoing.append(memoryview(head))
                for array in arrays:
                    peer.outgoing.append(bytes_of(array).data)
                peer.write()
                if peer.outgoing:
                    self._writing.add(peer)

    def poll(self) -> bool:
        with self._lock:
            if self._writing:
                for peer in self._writing:
                    peer.write()
                self._writing = {p for p in self._writing if p.outgoing}
            events = self._poller.poll(0)
            for descriptor, _ in events:
                peer = self._by_descriptor[descriptor]
                peer.read()
                if peer.arrived:
                    message, arrays = peer.arrived.popleft()
                    if message is None:
                        self._drop(peer)
                    self._deliver(peer, message, arrays)
            return bool(events)

    def nap(self, seconds: float) -> None:
        poller = select.poll()  # Several threads may nap at once.
        with self._lock:
            for descriptor, peer in self._by_descriptor.items():
                room = select.POLLOUT if peer.outgoing else 0
                poller.register(descriptor, select.POLLIN | room)
        poller.poll(seconds * 1e3)

    @property
    def is_busy(self) -> bool:
        return bool(self._writing)

    def close(self) -> None:
        with self._lock:
            for peer in list(self._peers.values()):
                self._drop(peer)

    def _deliver(self, peer: _Peer, message: bytes | None, arrays: list[Array]) -> None:
        try:
            self.receiver(peer.member, message, arrays)
        except Exception as error:
            if message is None:
                raise
            warn_of_severance(peer.member, repr(error))
            self._drop(peer)
            self.receiver(peer.member, None, [])

    def _drop(self, peer: _Peer) -> None:
        self._poller.unregister(peer.socket)
        del self._peers[peer.member], self._by_descriptor[peer.socket.fileno()]
        self._writing.discard(peer)
        peer.socket.close()
