"""The clock of every deadline. It stands still while no peer can be blamed for its silence.

A process cannot see that it was suspended, only that it has not read the clock for a while. Every
wait polls, and so does the progress thread, so a long gap between two readings is time in which
this process did not run. The peers of a rank that is stopped alone go on reading theirs.
"""

from __future__ import annotations

import time
from collections.abc import Hashable

_LONGEST_TICK_SECONDS = 0.25


class Clock:
    """It takes no lock. Threads that race can only set it back, which makes a deadline late."""

    def __init__(self) -> None:
        self._last = time.monotonic(), 0.0, 0.0
        """The kernel's clock, the time awake and the time not held, at the last reading."""
        self._holds: dict[Hashable, float] = {}

    def now(self) -> float:
        """Seconds in which this process ran and deadlines were not held."""
        return self._read()[2]

    def awake(self) -> float:
        """Seconds in which this process ran, for brief waits that must end even during a hold."""
        return self._read()[1]

    def hold(self, holder: Hashable, seconds: float) -> None:
        """Stops `now` for so long, in place of this holder's last wish. 0 ends its hold."""
        self._holds[holder] = self.awake() + seconds

    def _read(self) -> tuple[float, float, float]:
        before, awake, counted = self._last
        real = time.monotonic()
        tick = min(real - before, _LONGEST_TICK_SECONDS)
        is_held = self._holds and max(self._holds.values()) > awake
        self._last = reading = real, awake + tick, counted if is_held else counted + tick
        return reading


_clock = Clock()
now, awake, hold = _clock.now, _clock.awake, _clock.hold
