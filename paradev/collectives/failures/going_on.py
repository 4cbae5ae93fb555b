"""Tells the supervisor when a program has caught the loss of a rank and gone on without it.

A program that only tidies up and leaves must still fail, so that the job is restarted. The sign of
going on is a later call that succeeds on any device, outside `except` and `finally` blocks.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

from paradev.process import launch

if TYPE_CHECKING:
    from paradev.collectives.group import Group

losses: set[int] = set()
"""The members that an error has named since the last call that succeeded."""
groups: weakref.WeakKeyDictionary[Group, None] = weakref.WeakKeyDictionary()


def note_losses(members: Iterable[int]) -> None:
    if launch.is_supervised():
        losses.update(members)
        for reference in groups.keyrefs():
            if group := reference():
                group.stop_express()  # An express call would succeed unseen.


def note_success() -> None:
    if losses and sys.exception() is None:
        lost = sorted(losses)
        losses.difference_update(lost)
        launch.tell_supervisor("recovered", lost=lost)
