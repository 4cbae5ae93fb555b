"""Connects a controller that is no MPI process by Unix sockets, which no other host can reach.

Nothing here blocks, so a worker that is stopped in the middle of a message holds up nobody.

A socket copies twice, so large arrays are *lent*: the message says where they lie, and the receiver
reads them from there and answers. If it could not, as where the system forbids that, the message is
sent again with the arrays' bytes. Later messages wait for the answer, and so keep their order.
"""

from __future__ import annotations

import enum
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
from paradev.native import _native
from paradev.process import syscalls
from paradev.process.shielding import Lock
from paradev.transport.mailbox import no_room_for
from paradev.values.arrays import Array, DType, bytes_of, dtype_code

_HEADER = struct.Struct("qqq")  # the kind, and the lengths of the message and of its arrays' notes
_CREDENTIALS = struct.Struct("iII")
_BUFFER_BYTES = 4 << 20
_SEAL_BYTES = 16
_SINK = memoryview(bytearray(1 << 16))

_Layouts = list[tuple[str | DType, tuple[int, ...]]]


class _Kind(enum.IntEnum):
    WHOLE = enum.auto()
    """A message, and then the bytes of its arrays."""
    LENT = enum.auto()
    READ = enum.auto()
    """This and the next answer a lent message."""
    UNREAD = enum.auto()


def is_own_user(connection: socket.socket) -> bool:
    """Tells whether the peer is this user. The sockets have no file, and so no permissions.

    Both ends unpickle, so both must ask.
    """
    return _credentials(connection)[1] == os.geteuid()


def _credentials(connection: socket.socket) -> tuple[int, ...]:
    """Gives the ids of the peer's process, user and group."""
    found = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(found)


def _layouts(arrays: Sequence[Array]) -> _Layouts:
    return [(dtype_code(array.dtype), array.shape) for array in arrays]


def _allocated(layouts: _Layouts) -> list[Array]:
    return [_native.empty(shape, dtype) for dtype, shape in layouts]


class _Peer:
    """Holds one peer's socket, with what is waiting to go and the message that is coming in."""

    def __init__(self, member: int, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self.member, self.socket, self._pid = member, sock, _credentials(sock)[0]
        self.outgoing: deque[memoryview] = deque()
        self.held: list[tuple[bytes, Sequence[Array]]] = []
        """The message that is lent, and those behind it."""
        self.arrived: deque[tuple[bytes | None, list[Array]]] = deque()
        self._seal = np.frombuffer(bytearray(os.urandom(_SEAL_BYTES)), np.uint8)
        """Read after lent arrays, it shows that they were this process's, and still on loan."""
        self._gaps = self._parse()
        self._gap = next(self._gaps)

    def post(self, message: bytes, arrays: Sequence[Array]) -> None:
        if self.held:
            self.held.append((message, arrays))
        elif arrays and sum(array.nbytes for array in arrays) >= _BUFFER_BYTES:
            self.held.append((message, arrays))
            addresses = [array.ctypes.data for array in (*arrays, self._seal)]
            notes = _layouts(arrays), addresses, self._seal.tobytes()
            self._post_head(_Kind.LENT, message, pickle.dumps(notes))
        else:
            self._post_whole(message, arrays)

    def close(self) -> None:
        self._seal[:] = 0
        self.held.clear()
        self.socket.close()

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

    def _post_head(self, kind: _Kind, message: bytes = b"", notes: bytes = b"") -> None:
        header = _HEADER.pack(kind, len(message), len(notes))
        self.outgoing.append(memoryview(header + message + notes))

    def _post_whole(self, message: bytes, arrays: Sequence[Array]) -> None:
        self._post_head(_Kind.WHOLE, message, pickle.dumps(_layouts(arrays)) if arrays else b"")
        for array in arrays:
            self.outgoing.append(bytes_of(array).data)

    def _parse(self) -> Generator[memoryview]:
        """Yields each place that is to be filled next."""
        header = bytearray(_HEADER.size)
        while True:
            yield memoryview(header)
            kind, length, notes_length = _HEADER.unpack(header)
            text = memoryview(bytearray(length + notes_length))
            yield text
            message = text[:length].tobytes()
            notes = pickle.loads(text[length:]) if notes_length else []
            if kind == _Kind.WHOLE:
                yield from self._receive_whole(message, notes)
            elif kind == _Kind.LENT:
                was_read = self._borrow(message, *notes)
                self._post_head(_Kind.READ if was_read else _Kind.UNREAD)
            else:
                self._end_loan(was_read=kind == _Kind.READ)

    def _receive_whole(self, message: bytes, layouts: _Layouts) -> Generator[memoryview]:
        try:
            arrays = _allocated(layouts)
        except MemoryError:
            total = sum(math.prod(shape) * np.dtype(code).itemsize for code, shape in layouts)
            arrays = LostArrays(no_room_for(total))
            yield from (_SINK[: total - start] for start in range(0, total, len(_SINK)))
        else:
            yield from [bytes_of(array).data for array in arrays]
        self.arrived.append((message, arrays))

    def _borrow(self, message: bytes, layouts: _Layouts, addresses: list[int], seal: bytes) -> bool:
        """Takes in a lent message, if its arrays can be read."""
        try:
            arrays, found = _allocated(layouts), np.empty_like(self._seal)
            for address, array in zip(addresses, (*arrays, found), strict=True):
                syscalls.read_memory(self._pid, address, array.ctypes.data, array.nbytes)
        except (OSError, MemoryError):
            return False
        if was_read := found.tobytes() == seal:
            self.arrived.append((message, arrays))
        return was_read

    def _end_loan(self, *, was_read: bool) -> None:
        (lent, *behind), self.held = self.held, []
        if not was_read:
            self._post_whole(*lent)
        for message, arrays in behind:
            self.post(message, arrays)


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
        with self._lock:
            if peer := self._peers.get(member):
                peer.post(message, arrays)
                self._write(peer)

    def poll(self) -> bool:
        with self._lock:
            for peer in list(self._writing):
                self._write(peer)
            events = self._poller.poll(0)
            for descriptor, _ in events:
                peer = self._by_descriptor[descriptor]
                peer.read()
                self._write(peer)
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

    def _write(self, peer: _Peer) -> None:
        peer.write()
        if peer.outgoing or peer.held:
            self._writing.add(peer)
        else:
            self._writing.discard(peer)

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
        peer.close()
