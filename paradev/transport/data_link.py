"""Bulk data between the ranks of one device, straight from and into arrays.

Pieces carry no label: they match by order. A call that is abandoned may leave some unreceived, so
both ends count, and the next call first discards the difference.
"""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from paradev.transport import mpi
from paradev.transport.hub import Hub
from paradev.transport.mailbox import FIRST_FREE_TAG, Bytes
from paradev.transport.waiting import wait_until


class DataLink:
    def __init__(self, hub: Hub, addresses: dict[int, int], check: Callable[[], object]) -> None:
        assert hub.wire
        self._hub, self._wire, self._check = hub, hub.wire, check
        tag_count = hub.wire.largest_tag - FIRST_FREE_TAG
        self._tags = {peer: FIRST_FREE_TAG + at % tag_count for peer, at in addresses.items()}
        self.sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        self._sends: deque[tuple[int, mpi.Request]] = deque()
        self._receives: deque[tuple[int, mpi.Request]] = deque()
        self._cancelled: list[tuple[int, mpi.Request]] = []

    def send(self, peer: int, data: Bytes) -> None:
        piece = self._hub.piece_bytes
        try:
            for start in range(0, len(data), piece):
                request = self._wire.send(peer, self._tags[peer], data[start : start + piece])
                self.sent[peer] += 1
                self._sends.append((peer, request))
        except mpi.LinkError:
            self._lose(peer)

    def receive(self, peer: int, into: Bytes) -> None:
        piece, tag = self._hub.piece_bytes, self._tags[self._hub.own]
        try:
            for start in range(0, len(into), piece):
                request = self._wire.receive(peer, tag, into[start : start + piece])
                self._received[peer] += 1
                self._receives.append((peer, request))
        except mpi.LinkError:
            self._lose(peer)

    def finish_receives(self) -> None:
        self._finish(self._receives)

    def finish_sends(self) -> None:
        self._finish(self._sends)

    def abandon(self) -> None:
        while self._sends:
            self._hub.adopt(*self._sends.popleft())
        while self._receives:
            peer, request = self._receives.pop()
            if request and peer not in self._hub.dead:
                with contextlib.suppress(mpi.LinkError):
                    mpi.cancel(request)
            self._cancelled.append((peer, request))

    def discard_leftovers(self, sent_here: dict[int, int]) -> None:
        """`sent_here` has each live peer's count of all the pieces that it has sent us."""
        while self._cancelled:
            peer, request = self._cancelled[-1]
            if peer in sent_here:
                wait_until(self._is_last_cancel_settled, self._check)
            else:
                self._hub.adopt(peer, request)
            self._cancelled.pop()
        for peer, count in sent_here.items():
            while self._received[peer] < count:
                self.receive(peer, np.empty(self._hub.piece_bytes, np.uint8))
                self.finish_receives()

    def close(self) -> None:
        self.abandon()
        while self._cancelled:
            self._hub.adopt(*self._cancelled.pop())

    def _is_last_cancel_settled(self) -> bool:
        peer, request = self._cancelled[-1]
        try:
            cancelled = mpi.was_cancelled(request)
        except mpi.LinkError:
            self._lose(peer)
        self._received[peer] -= bool(cancelled)
        return cancelled is not None

    def _finish(self, requests: deque[tuple[int, mpi.Request]]) -> None:
        while requests:
            peer, request = requests[0]
            try:
                if not mpi.is_done(request):
                    wait_until(lambda: mpi.is_done(requests[0][1]), self._check)
            except mpi.LinkError:
                self._lose(peer)
            requests.popleft()

    def _lose(self, peer: int) -> NoReturn:
        self._hub.declare_dead(peer)
        self._check()
        raise AssertionError("the check must end a call whose peer has died")
