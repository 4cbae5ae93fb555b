"""What a loop of steps does next. A state machine with no I/O.

It changes only by agreement, and travels to newcomers with the state. So every member has the same
one, and a spare can join at any point and take the same next action as the others.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from paradev.process.ids import Peer


class Action(enum.Enum):
    """What all members do next, each as one transaction."""

    COPY = enum.auto()
    ADMIT = enum.auto()
    COUNT_MAIL = enum.auto()
    SAVE = enum.auto()
    SAVE_DURABLY = enum.auto()
    STEP = enum.auto()
    GIVE_UP = enum.auto()
    FINISH = enum.auto()


class LoopOptions(NamedTuple):
    """What the user asked for, by the names of the arguments."""

    steps: int | None
    min_ranks: int
    max_retries: int
    save_every: int
    has_checkpoint: bool

    def __str__(self) -> str:
        return (
            f"count={self.steps}, min_ranks={self.min_ranks}, max_retries={self.max_retries}, "
            f"save_every={self.save_every}, {'a' if self.has_checkpoint else 'no'} checkpoint"
        )


@dataclass
class Agenda:
    """The state of a loop that all its members share. It belongs to the loop's thread."""

    terms: LoopOptions
    needs_copy: bool = True
    has_vacancy: bool = False
    """Whether there is a place to offer to the spares."""
    is_over: bool = False
    is_terminating: bool = False
    saved_step: int = 0
    durable_step: int = 0
    counts_mail: bool = False
    """Whether pair messages are counted again before each step. See `messages.py`."""
    unreceived: list[str | None] = field(default_factory=list)
    """The names of the messages that were under way at the last count."""
    correspondents: set[Peer] | None = None
    """The peers that those may concern. None, for any, from a step's end until the next count."""
    is_mail_in_doubt: bool = False
    """Whether a rank has been lost since a count that may be out of date."""
    lost_mail: dict[str | None, str] = field(default_factory=dict)

    def next_action(self, step: int, size: int) -> Action:
        if self.needs_copy:
            return Action.COPY
        if self.has_vacancy and not self.is_over:
            return Action.ADMIT
        if self.counts_mail and self.correspondents is None:
            return Action.COUNT_MAIL
        if self.is_over or size < self.terms.min_ranks:
            if step != self.durable_step:
                return Action.SAVE_DURABLY
            return Action.FINISH if self.is_over else Action.GIVE_UP
        if step % self.terms.save_every == 0 and step != self.saved_step:
            return Action.SAVE
        return Action.STEP

    def reach(self, step: int) -> None:
        self.is_over |= self.terms.steps is not None and step >= self.terms.steps
