"""What a loop of steps does next. A state machine with no I/O.

It changes only by agreement, and travels to newcomers with the state. So every member has the same
one, and a spare can join at any point and take the same next action as the others.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from paradev.process.ids import Peer


class Action(enum.Enum):
    """What all members do next, each as one transaction."""

    COPY = enum.auto()
    ADMIT = enum.auto()
    COUNT_MAIL = enum.auto()
    SAFE_POINT = enum.auto()
    SAVE = enum.auto()
    SAVE_DURABLY = enum.auto()
    SAVE_BY_NAME = enum.auto()
    STEP = enum.auto()
    GIVE_UP = enum.auto()
    PAUSE = enum.auto()
    FINISH = enum.auto()


class Stamp(NamedTuple):
    """Tells a loop's safe points apart, and orders them."""

    launch: int
    epoch: int
    agreement: int


class LoopOptions(NamedTuple):
    """What the user asked for, by the names of the arguments."""

    steps: int | None
    min_ranks: int
    max_retries: int
    save_every: int
    has_checkpoint: bool
    safe_every: int | Literal["auto"] = 0

    def __str__(self) -> str:
        return (
            f"count={self.steps}, min_ranks={self.min_ranks}, max_retries={self.max_retries}, "
            f"save_every={self.save_every}, {'a' if self.has_checkpoint else 'no'} checkpoint"
        ) + f", safe_every={self.safe_every!r}" * bool(self.safe_every)


@dataclass
class Agenda:
    """The state of a loop that all its members share. It belongs to the loop's thread."""

    terms: LoopOptions
    has_blocks: bool = False
    has_per_rank: bool = False
    step: int = 0
    last_step: int | None = None
    """The number of steps after which the loop was stopped. A replay ends there too."""
    final_step: int | None = None
    """That number, if later runs are to take no more steps either."""
    named_saves: frozenset[tuple[int, str]] = frozenset()
    """The steps and names of those that are not durable yet. A replay makes them in its turn."""
    unseen_step: int | None = None
    """One that lost blocks during its named save. To the user it has not committed yet."""
    needs_copy: bool = True
    needs_deal: bool = False
    """Whether the blocks were dealt among other ranks than there are now."""
    has_vacancy: bool = False
    """Whether there is a place to offer to the spares."""
    is_over: bool = False
    is_terminating: bool = False
    is_pausing: bool = False
    """Whether the job is to be resized."""
    safe_point: Stamp | None = None
    """The last that counted. No other may take its memory."""
    safe_step: int | None = None
    """Its step, or None if a new one must be taken before the next step."""
    safe_hosts: frozenset[str] = frozenset()
    is_safe_point_due: bool = False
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
        if self.needs_deal:  # After any admission, so that the blocks move only once.
            return Action.COPY
        if self.named_saves and self.name_to_save():  # before anything else of this step is stored
            return Action.SAVE_BY_NAME
        if self.counts_mail and self.correspondents is None:
            return Action.COUNT_MAIL
        is_short = size < self.terms.min_ranks
        if step != self.safe_step and self._wants_safe_point(step, is_short):
            return Action.SAFE_POINT
        if self.is_over or is_short or self.is_pausing:
            if step != self.durable_step:
                return Action.SAVE_DURABLY
            return Action.FINISH if self.is_over else Action.GIVE_UP if is_short else Action.PAUSE
        if step % self.terms.save_every == 0 and step != self.saved_step:
            return Action.SAVE
        return Action.STEP

    def name_to_save(self) -> str | None:
        """Gives a name under which the present state is yet to be saved."""
        return min((name for step, name in self.named_saves if step == self.step), default=None)

    def _wants_safe_point(self, step: int, is_short: bool) -> bool:
        # A restart would rather have the last one, with the lost rank's `per_rank` values.
        if self.is_terminating or (is_short and self.has_per_rank):
            return False
        if not (every := self.terms.safe_every):
            return self.is_pausing and not self.is_over
        if self.safe_step is None or self.is_over or is_short or self.is_pausing:
            return True
        return self.is_safe_point_due if every == "auto" else step % every == 0

    def reach(self, step: int) -> None:
        """Goes to a step, which may be an earlier one."""
        self.step = step
        self.is_over = self.is_terminating or any(
            end is not None and step >= end for end in (self.terms.steps, self.last_step)
        )

    def stop(self, *, is_final: bool) -> None:
        self.last_step, self.is_over = self.step, True
        if is_final:
            self.final_step = self.step

    def note_safe_point(self, stamp: Stamp, hosts: frozenset[str]) -> None:
        self.safe_point, self.safe_step, self.safe_hosts = stamp, self.step, hosts
        self.is_safe_point_due = False

    def note_new_ranks(self, hosts: frozenset[str], *, has_newcomers: bool) -> None:
        """Follows a loss or an admission. Either may leave the safe point short of copies."""
        self.needs_deal = self.has_blocks
        if hosts != self.safe_hosts or (has_newcomers and self.has_per_rank):
            self.safe_step = None

    def go_on_from(self, step: int, safe_point: Stamp | None) -> None:
        """Takes up a stored state: that safe point's, or else a checkpoint's."""
        is_sound = self.safe_step is not None and safe_point == self.safe_point
        self.safe_point, self.safe_step = safe_point, step if is_sound else None
        self.is_safe_point_due = False
        if not safe_point:
            self.durable_step = step
        self.saved_step = self.durable_step  # A later save may have lacked the lost rank's part.
