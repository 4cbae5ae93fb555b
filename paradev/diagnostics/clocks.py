"""Puts the clocks of several machines on one scale.

Times of day give a first guess. Collectives then correct it, with no traffic of their own: no rank
can leave one before every rank has arrived. So the error is at most the duration of the quickest
collective, and drift is corrected as it shows.
"""

from __future__ import annotations

import bisect
from collections.abc import Mapping

_REMEMBERED_CHANGES = 1024


class Clock:
    """A change never moves a time that has been converted, and never reorders two times."""

    def __init__(self, offset: int, is_aligned: bool) -> None:
        self.offset, self.is_aligned = offset, is_aligned
        self._latest = 0
        self._starts, self._pieces = [0], [(offset, 0)]

    def convert(self, time: int) -> int:
        if time > self._latest:
            self._latest = time
        if time > self._starts[-1]:
            offset, floor = self._pieces[-1]
        else:
            offset, floor = self._pieces[max(bisect.bisect_left(self._starts, time) - 1, 0)]
        time += offset
        return time if time > floor else floor

    def change(self, offset: int) -> None:
        self.offset = offset
        if self._starts[-1] == self._latest:
            self._pieces[-1] = offset, self._pieces[-1][1]
        else:
            self._pieces.append((offset, self.convert(self._latest)))
            self._starts.append(self._latest)
            del self._starts[:-_REMEMBERED_CHANGES], self._pieces[:-_REMEMBERED_CHANGES]


def align(windows: Mapping[Clock, tuple[int, int]], reference: Clock) -> None:
    """`windows` holds each machine's last arrival and first departure in one collective."""
    anchor = reference if reference in windows else max(windows, key=lambda c: c.is_aligned)
    arrival, departure = (time + anchor.offset for time in windows[anchor])
    for clock, (own_arrival, own_departure) in windows.items():
        if clock is not anchor:
            offset = min(max(clock.offset, arrival - own_departure), departure - own_arrival)
            if offset != clock.offset:
                clock.change(offset)
            clock.is_aligned |= anchor.is_aligned
