"""Carries out a job's faults inside its ranks.

Importing this module makes it the observer of `collectives/probes.py`. `paradev/__init__.py` does
so in a job that has faults.
"""

import itertools
import json
import os
import resource
import signal
import subprocess
import threading
import time

from paradev.collectives import probes
from paradev.collectives.probes import MOMENTS, Point
from paradev.launcher.faults import Fault
from paradev.launcher.helpers import command_for
from paradev.process import launch, syscalls

# A channel's first check may come before it has sent anything.
_CHECKS_TO_BE_INSIDE = 2
_STARTS = {
    Point.PAIR_MIDWAY: Point.PAIR,
    Point.SAFE_POINT_MIDWAY: Point.SAFE_POINT,
    Point.REDISTRIBUTION_MIDWAY: Point.REDISTRIBUTION,
}


class _Transfer(threading.local):
    """The faults that wait for the calling thread to get inside its collective."""

    def __init__(self) -> None:
        self.due: list[int] = []
        self.checks = 0


class _Injector:
    """Counts the points that this process reaches, and fires each fault at its moment.

    It is called on any thread that uses a device, and takes no lock: whoever removes a fault from
    `_pending` fires it.
    """

    def __init__(self) -> None:
        # A rank's subprocess inherits the variable, and is no member.
        plan = json.loads(os.environ.get("PARADEV_FAULTS", "[]")) if launch.is_supervised() else []
        self._pending = {index: Fault(**settings) for index, settings in plan}
        self._counts = {point: itertools.count(1) for point in Point}
        self._begun: dict[Point, list[int]] = {point: [] for point in MOMENTS}
        """The faults that wait for the middle of what has begun, or else of the next such thing."""
        self._transfer = _Transfer()

    def __call__(self, point: Point, member: int, step: int | None) -> bool:
        """Returns whether it must be called again from inside the running collective."""
        if point is Point.STEP:
            self._fire(self._due(member, "step", step))
        elif point in MOMENTS and point is not Point.COLLECTIVE:
            number = next(self._counts[point])
            self._begun[point] += self._due(member, MOMENTS[point], number, midway=True)
            self._fire(self._due(member, MOMENTS[point], number))
        elif point in _STARTS:
            self._fire(self._begun[_STARTS[point]])
        else:
            return self._follow_collective(point, member)
        return False

    def _follow_collective(self, point: Point, member: int) -> bool:
        transfer = self._transfer
        if point is Point.COLLECTIVE:
            number = next(self._counts[point])
            self._fire(self._due(member, "collective", number))
            transfer.due += self._due(member, "transfer", number)
            transfer.checks = 0
        elif transfer.due:
            transfer.checks += 1
            if point is Point.COLLECTIVE_END or transfer.checks == _CHECKS_TO_BE_INSIDE:
                due, transfer.due = transfer.due, []
                self._fire(due)
        return bool(transfer.due)

    def _due(self, member: int, moment: str, number: int | None, midway: bool = False) -> list[int]:
        return [
            index
            for index, fault in list(self._pending.items())
            if number is not None
            and (fault.rank, getattr(fault, moment), fault.midway) == (member, number, midway)
        ]

    def _fire(self, indices: list[int]) -> None:
        for index in indices:
            if fault := self._pending.pop(index, None):
                # The pipe keeps this for the supervisor, however soon the process dies.
                launch.tell_supervisor("fault", index=index)
                _strike(fault)


def _strike(fault: Fault) -> None:
    match fault.kind, fault.seconds:
        case "kill", _:
            signal.raise_signal(signal.SIGKILL)
        case "crash", _:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.raise_signal(signal.SIGSEGV)
        case "exit", _:
            os._exit(1)
        case "raise", _:
            raise RuntimeError(f"injected fault {fault}")
        case "hang", _:
            while True:
                time.sleep(3600)
        case "freeze", None:
            signal.raise_signal(signal.SIGSTOP)
        case "freeze", seconds:
            with open(syscalls.pidfd_open(os.getpid()), "rb", buffering=0) as own:
                command = command_for("signals:freeze", str(own.fileno()), str(seconds))
                subprocess.run(command, pass_fds=[own.fileno()], check=True)
        case "delay", seconds if seconds:
            time.sleep(seconds)


probes.observer = _Injector()
