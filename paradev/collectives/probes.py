"""Points in the runtime at which a test can act, such as by injecting a fault."""

from __future__ import annotations

import enum
import importlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paradev.collectives.group import Group


class Point(enum.Enum):
    COLLECTIVE = enum.auto()
    """A collective has its number, and has not sent anything."""
    TRANSFER = enum.auto()
    """A channel calls its check: when it waits, and after `channel.interrupt()`."""
    COLLECTIVE_END = enum.auto()
    """A collective has its result, and has not returned it."""
    STEP = enum.auto()
    """A step's block is being entered. `group.step` is its number."""
    RECOVERY = enum.auto()
    """This rank has voted in a recovery, and does not know the outcome."""


def _inject_faults(point: Point, group: Group) -> None:
    # By name and late, since the injector is built on this layer.
    importlib.import_module("paradev.testing.injector").observe(point, group)


observer: Callable[[Point, Group], None] | None = (
    _inject_faults if "PARADEV_FAULTS" in os.environ else None
)
"""Set it before opening a device. While there is one, every collective passes through Python."""


def reach(point: Point, group: Group) -> None:
    if observer and not group.is_lobby:
        observer(point, group)
