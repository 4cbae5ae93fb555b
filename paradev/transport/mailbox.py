"""Ordered messages of any size between ranks, which never make the sender wait.

A message is a pickled envelope, for which each peer has a receive posted at all times. A large one
continues in a body, which is received in pieces before that peer's next envelope.
"""

from __future__ import annotations

import contextlib
import pickle
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paradev.transport import mpi

Bytes = NDArray[np.uint8]

_ENVELOPE_TAG, _BODY_TAG = 0, 1
FIRST_FREE_TAG = 2
_ENVELOPE_BYTES = 32 << 10


class Mailbox:
    """Not thread-safe: the hub's lock covers it."""

    def __init__(self, wire: mpi.Wire, deliver: Callable[[int, Any, Bytes | None], None]) -> None:
        self._wire = wire
        self._deliver = deliver
        self.piece_bytes = wire.piece_bytes(one_host=False)
        self.broken: set[int] = set()
        """Peers whose link MPI has failed."""
        self._buffers = [np.empty(_ENVELOPE_BYTES, np.uint8) for _ in range(wire.size)]
        self._envelopes = [wire.null_request] * wire.size
        self._bodies: dict[int, tuple[Any, Bytes, deque[mpi.Request]]] = {}
        self._sends: dict[int, deque[mpi.Request]] = {}
        # MPI may still touch the buffer of an unfinished request, so each is kept for good.
        self._unfinished: list[Any] = []
        self._cut = {wire.rank}
        for peer in range(wire.size):
            self._listen(peer)

    @property
    def is_busy(self) -> bool:
        return bool(self._sends or self._bodies)

    def send(self, peer: int, message: Any, body: Bytes | None = None) -> None:
        """`body` must not change afterwards. A message with a body must itself be small."""
        if peer in self._cut:
            return
        envelope = pickle.dumps((message, -1 if body is None else len(body)), 5)
        if len(envelope) > _ENVELOPE_BYTES:
            body = np.frombuffer(envelope, np.uint8)
            envelope = pickle.dumps((None, len(body)), 5)
        requests = self._sends.setdefault(peer, deque())
        try:
            requests.append(self._wire.send(peer, _ENVELOPE_TAG, envelope))
            for piece in () if body is None else self._pieces(body):
                requests.append(self._wire.send(peer, _BODY_TAG, piece))
        except mpi.LinkError:
            self.broken.add(peer)
        if self._drained(peer, requests):
            self._sends.pop(peer, None)

    def poll(self) -> bool:
        """Delivers all that has arrived, and says whether there was anything."""
        delivered = False
        while (peer := self._next_envelope()) >= 0:
            self._open(peer)
            delivered = True
        if self._sends or self._bodies:
            for peer, requests in list(self._sends.items()):
                if self._drained(peer, requests):
                    del self._sends[peer]
            for peer, (message, body, requests) in list(self._bodies.items()):
                if self._drained(peer, requests):
                    del self._bodies[peer]
                    self._listen(peer)
                    if message is None:
                        self._deliver(peer, pickle.loads(body.data)[0], None)
                    else:
                        self._deliver(peer, message, body)
                    delivered = True
        return delivered

    def cut(self, peer: int) -> None:
        """Stops all traffic with a dead peer, without touching its requests again."""
        self._cut.add(peer)
        self._unfinished += self._envelopes[peer], self._bodies.pop(peer, None)
        self._unfinished.append(self._sends.pop(peer, None))
        self._envelopes[peer] = self._wire.null_request

    def close(self) -> None:
        for peer, request in enumerate(self._envelopes):
            if request:
                with contextlib.suppress(mpi.LinkError):
                    mpi.cancel(request)
                    mpi.is_done(request)
            self.cut(peer)

    def _pieces(self, body: Bytes) -> list[Bytes]:
        size = self.piece_bytes if len(body) > _ENVELOPE_BYTES else _ENVELOPE_BYTES
        return [body[start : start + size] for start in range(0, len(body), size)]

    def _listen(self, peer: int) -> None:
        if peer not in self._cut:
            try:
                self._envelopes[peer] = self._wire.receive(peer, _ENVELOPE_TAG, self._buffers[peer])
            except mpi.LinkError:
                self.broken.add(peer)

    def _next_envelope(self) -> int:
        try:
            return self._wire.first_done(self._envelopes)
        except mpi.LinkError:
            # MPI has freed the request that failed, and does not say which it was.
            self.broken.update(self._wire.failed_peers())
            self.broken.update(
                peer
                for peer, request in enumerate(self._envelopes)
                if not request and peer not in self._cut and peer not in self._bodies
            )
            return -1

    def _open(self, peer: int) -> None:
        message, body_bytes = pickle.loads(self._buffers[peer].data)
        if body_bytes < 0:
            self._listen(peer)
            self._deliver(peer, message, None)
            return
        body = np.empty(body_bytes, np.uint8)
        requests: deque[mpi.Request] = deque()
        self._bodies[peer] = message, body, requests
        try:
            requests.extend(
                self._wire.receive(peer, _BODY_TAG, part) for part in self._pieces(body)
            )
        except mpi.LinkError:
            self.broken.add(peer)

    def _drained(self, peer: int, requests: deque[mpi.Request]) -> bool:
        try:
            while requests and mpi.is_done(requests[0]):
                requests.popleft()
        except mpi.LinkError:
            self.broken.add(peer)
        return not requests and peer not in self.broken
