"""Points in the runtime at which a test can act, such as by injecting a fault."""

from __future__ import annotations

import enum
from collections.abc import Callable

from paradev.collectives.call import Calls


class Point(enum.Enum):
    COLLECTIVE = enum.auto()
    """A collective has its number, and has not sent anything."""
    TRANSFER = enum.auto()
    """A channel calls its check: when it waits, and when the observer has asked for it."""
    COLLECTIVE_END = enum.auto()
    """A collective has its result, and has not returned it."""
    STEP = enum.auto()
    """A step's block is being entered."""
    RECOVERY = enum.auto()
    """This rank has voted in a recovery, and does not know the outcome."""
    PAIR = enum.auto()
    """A send or a receive has been called, and has done nothing."""
    SAFE_POINT = enum.auto()
    """A safe point is due, and this rank has copied nothing for it."""
    REDISTRIBUTION = enum.auto()
    """Blocks are to be dealt again, and this rank has moved none."""
    PAIR_MIDWAY = enum.auto()
    """A send has handed its message over, or a receive has taken one. It has not returned."""
    SAFE_POINT_MIDWAY = enum.auto()
    """This rank has overwritten held memory for a safe point, which does not count yet."""
    REDISTRIBUTION_MIDWAY = enum.auto()
    """This rank has begun to hand blocks over, and has not installed its new ones."""


MOMENTS = {
    Point.COLLECTIVE: "collective",
    Point.RECOVERY: "recovery",
    Point.PAIR: "pair",
    Point.SAFE_POINT: "safe_point",
    Point.REDISTRIBUTION: "redistribution",
}
"""The points that a process counts, with their names in a fault."""

observer: Callable[[Point, int, int | None], bool] | None = None
"""Takes the point, this process's member and the running step. True asks for a `TRANSFER` soon.

Set it before opening a device. While there is one, every call passes through Python.
"""


def reach(point: Point, calls: Calls) -> None:
    if observer and not calls.messenger.is_lobby:
        member = calls.messenger.member_of(calls.hub.own)
        if observer(point, member, calls.step):
            calls.channel.interrupt()
