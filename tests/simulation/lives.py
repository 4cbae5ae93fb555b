"""Ranks on which faults strike from the first message of the opening to the last of the exit."""

import contextlib
import os
import sys
from typing import NamedTuple

import paradev
from paradev.process.shielding import shield
from paradev.transport import lifetime
from simulation.world import Process, World

_PACKAGE = os.path.dirname(paradev.__file__) + os.sep


class Suspension(NamedTuple):
    """Every rank is stopped, and later continued."""

    member: int
    message: int
    seconds: float
    after_a_death: bool = False

    def strike(self, process):
        process.world.now += self.seconds


class Shortage(NamedTuple):
    """Memory runs out as a message is posted."""

    member: int
    message: int
    after_a_death: bool = False

    def strike(self, process):
        raise MemoryError


class Alarm(Exception):
    pass


class Signal(NamedTuple):
    """A handler raises, so many of paradev's calls after the message, or as soon as it may run."""

    member: int
    message: int
    calls: int
    error: type[BaseException]
    after_a_death: bool = False

    def strike(self, process):
        left = self.calls

        def count(frame, event, argument):
            nonlocal left
            if event in ("call", "c_return") and frame.f_code.co_filename.startswith(_PACKAGE):
                left -= 1
                # Python would ignore the exception in a generator that is being discarded.
                if left < 0 and not shield.is_up and frame.f_code.co_name != "<genexpr>":
                    raise self.error  # which also removes this function

        sys.setprofile(count)


class Life(Process):
    def __init__(self, world, member):
        super().__init__(world, member)
        self._is_open, self.ended_at = True, None

    def await_the_others(self):
        pass

    def hold_the_gil(self, seconds):
        self.pause(seconds, seconds)

    def make_progress(self):
        with shield, contextlib.suppress(MemoryError):  # No handler runs on the progress thread.
            super().make_progress()

    def die(self, fate):
        sys.setprofile(None)
        if not self.fate:
            self.ended_at = self.world.now
        super().die(fate)

    def _leave(self):
        with contextlib.suppress(Alarm, KeyboardInterrupt, MemoryError):  # The process just ends.
            if self.hub and self.hub.piece_bytes:
                lifetime._leave_hubs([self.hub], failed=bool(self.error))
        self.die("raised" if self.error else "finished")


class WholeLives(World):
    process_type = Life
