"""The clock of every deadline, and the loop in which a thread waits for what has to be polled.

The clock stands still while no peer can be blamed for its silence. A process cannot see that it
was suspended, only that it has not read the clock for a while. Every wait polls, and so does the
progress thread, so a long gap between two readings is time in which this process did not run. The
peers of a rank that is stopped alone go on reading theirs.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Hashable

_LONGEST_TICK_SECONDS = 0.25
_BUSY_SECONDS = 1e-3
_LONGEST_NAP = 5e-3


class Deadline:
    """A limit on a wait that begins when the deadline is made. None is no limit.

    `read` is a clock's `now` for a user's timeout, which a debugger may hold, and its `awake` for a
    brief wait that must end regardless. Look at a deadline at least every quarter of a second, or
    its clock takes the gap for a suspension.
    """

    def __init__(self, seconds: float | None, read: Callable[[], float]) -> None:
        self.seconds = math.inf if seconds is None else seconds
        self._read, self._start = read, read()

    @property
    def waited(self) -> float:
        return self._read() - self._start

    @property
    def left(self) -> float:
        return self.seconds - self.waited

    @property
    def has_passed(self) -> bool:
        return self.waited >= self.seconds


class Clock:
    """Tells the time in which a process ran, and lets its threads wait.

    Any thread may use it, and it takes no lock: threads that race can only set it back, which makes
    a deadline late. A simulation overrides the three calls to the kernel.
    """

    monotonic = staticmethod(time.monotonic)
    sleep = staticmethod(time.sleep)
    give_way = staticmethod(os.sched_yield)

    def __init__(self) -> None:
        self._last = self.monotonic(), 0.0, 0.0
        """The kernel's clock, the time awake and the time not held, at the last reading."""
        self._holds: dict[Hashable, float] = {}

    def now(self) -> float:
        """Gives the seconds in which this process ran and deadlines were not held."""
        return self._read()[2]

    def awake(self) -> float:
        """Gives the seconds in which this process ran, held or not."""
        return self._read()[1]

    def hold(self, holder: Hashable, seconds: float) -> None:
        """Stops `now` for so long, in place of this holder's last wish. 0 ends its hold."""
        self._holds[holder] = self.awake() + seconds

    def wait_until(
        self,
        ready: Callable[[], object],
        check: Callable[[], object] | None = None,
        *,
        deadline: Deadline | None = None,
        longest_nap: float = _LONGEST_NAP,
        nap: Callable[[float], None] | None = None,
    ) -> bool:
        """Polls `ready` until it is true, or gives False once the deadline has passed.

        It spins for a millisecond and then takes naps that grow. Before each nap it calls `check`,
        which may end the wait by raising. `nap` is a way to sleep that news can cut short.
        """
        if ready():
            return True
        start = self.monotonic()
        while not ready():
            if deadline and deadline.has_passed:
                return False
            waited = self.monotonic() - start
            if waited < _BUSY_SECONDS:
                self.give_way()
                continue
            if check:
                check()
            (nap or self.sleep)(nap_after(waited, longest_nap))
        return True

    def _read(self) -> tuple[float, float, float]:
        before, awake, counted = self._last
        real = self.monotonic()
        tick = min(real - before, _LONGEST_TICK_SECONDS)
        is_held = self._holds and max(self._holds.values()) > awake
        self._last = reading = real, awake + tick, counted if is_held else counted + tick
        return reading


def nap_after(waited: float, longest: float = _LONGEST_NAP) -> float:
    """Says how long to sleep, so that sleeping adds only a small share to any wait."""
    return min(max(waited, _BUSY_SECONDS) / 8, longest)


process_clock = Clock()
"""The clock of this process. Code that has a hub at hand uses the hub's, which may be simulated."""
now, awake, wait_until = process_clock.now, process_clock.awake, process_clock.wait_until
