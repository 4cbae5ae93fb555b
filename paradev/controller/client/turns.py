"""Only one lane at a time may use a device's collectives, or ranks could order them differently."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from paradev.controller.client.lanes import Lane
from paradev.controller.protocol import ALONE, NUMBERED
from paradev.process.shielding import shield

T = TypeVar("T")

_NAP_SECONDS = 1e-3


class Turns:
    """It takes functions, since Ctrl-C can leave a generator's `with` block holding a lock."""

    def __init__(self, lane: Lane) -> None:
        self._lock = lane.context.session.lock
        self._last = lane, 0
        self.holds: set[object] = set()
        """While there are any, the turn stays where it is, even when that lane's work is over."""

    def take(
        self,
        lane: Lane,
        send: Callable[[int], T],
        *,
        needs_room: bool = False,
        may_go_alone: bool = False,
    ) -> T:
        """`send` gets a mode, and queues one instruction."""
        while True:
            if needs_room:
                lane.make_room()
            with self._lock:
                if needs_room and lane.unfinished >= lane.limit:
                    continue  # Another thread was faster, and nobody may wait under this lock.
                other, serial = self._last
                if other is not lane:
                    serial = min(serial, other.serial)  # Its `send` may have raised.
                if other is lane or (other.is_past(serial) and not self.holds):
                    self._last = lane, lane.serial + 1
                    return send(NUMBERED)
                if may_go_alone:
                    return send(ALONE)
            other.wait_for(serial)
            if self.holds:
                time.sleep(_NAP_SECONDS)
                shield.admit()

    def follow(self, send: Callable[[Lane], T]) -> T:
        """Queues on the lane that has the turn, and so waits for no rank, which may be lost."""
        with self._lock:
            lane = self._last[0]
            self._last = lane, lane.serial + 1
            return send(lane)
