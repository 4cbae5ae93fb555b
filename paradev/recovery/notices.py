"""Warnings about a State, each given once for the job, and what those about `per_rank` need."""

from __future__ import annotations

import logging
from collections.abc import Collection, Hashable, Iterable

from paradev.checkpoints import Snapshot
from paradev.checkpoints.codec import KeyPath
from paradev.status import name_ranks

_REMEDY = (
    "If results depend on them, keep them among the fields, or give the State a checkpoint and run "
    "with min_ranks at the job's size, --restarts and no spares"
)


class Notices:
    """Remembers which warnings one State has had."""

    def __init__(self) -> None:
        self.is_first_rank = True
        self._given: set[Hashable] = set()

    def warn(self, topic: Hashable, text: str, *, is_own: bool = False) -> None:
        """Warns once for each topic. All ranks find the same, so only the first says it.

        What `is_own` to this rank is said here, whatever the rank.
        """
        if topic not in self._given and (is_own or self.is_first_rank):
            logging.getLogger("paradev").warning("paradev: %s", text)
        self._given.add(topic)


def name_path(path: KeyPath) -> str:
    return f"state.{path[0]}" + "".join(f"[{key!r}]" for key in path[1:])


def name_fields(names: Iterable[str]) -> str:
    return ", ".join(f"state.{name}" for name in names)


class Roster:
    """The members that began a State's steps, against which losses and resumes are judged."""

    def __init__(self, names: Collection[str], notices: Notices) -> None:
        self.members: tuple[int, ...] = ()
        """Those that began the steps, if there are `per_rank` fields."""
        self._names, self._notices = names, notices
        self._has_lost = False

    def short_of(self, present: Collection[int]) -> tuple[int, ...]:
        """Gives all the members if any of them is not present, as `Snapshot.short_of` wants."""
        return () if set(self.members).issubset(present) else self.members

    def note_losses(self, present: Collection[int], step: int) -> None:
        self._has_lost = bool(self.short_of(present))
        if self._has_lost:
            lost = _name_members(set(self.members).difference(present))
            self._notices.warn(
                "lost",
                f"the per_rank values of {name_fields(self._names)} were lost with {lost} after "
                f"{step} steps, and any spare that joins begins with its initial ones. {_REMEDY}.",
            )

    def would_lack(self, short_of: tuple[int, ...]) -> bool:
        """Says whether this job has all the members of one that stored a state after a loss."""
        return bool(self.members) and short_of == self.members and not self._has_lost

    def should_go_back(self, newest: Snapshot) -> bool:
        """Says whether this job restarts one that saved `newest` after a loss, and went on."""
        return self.would_lack(newest.short_of) and not newest.notes.get("ended")

    def note_going_back(self, newest: Snapshot, step: int) -> None:
        lost = _name_members(set(self.members) - newest.per_rank.keys())
        self._notices.warn(
            "back",
            f"going back to step {step}, since the checkpoint of step {newest.step} lacks the "
            f"per_rank values of {name_fields(self._names)} for {lost}."
            + " To go on from it with initial values there, remove the earlier files."
            * bool(step),
        )

    def note_resume(
        self,
        origin: str,
        step: int,
        names: Iterable[str],
        held: Collection[int],
        short_of: tuple[int, ...],
    ) -> None:
        """Warns unless a checkpoint or safe point `held` the values of just these members."""
        faults = []
        if missing := set(self.members).difference(held):
            faults.append(f"none for {_name_members(missing)}, so the initial values stay there")
        if extra := set(held).difference(self.members):
            faults.append(f"those of {_name_members(extra)}, which this job lacks and drops")
        if lost := set(short_of).difference(held, missing):
            faults.append(f"none for {_name_members(lost)}, which its run had lost")
        if faults:
            self._notices.warn(
                "resumed",
                f"of the per_rank values of {name_fields(names)}, the {origin} of step {step} has "
                f"{', and '.join(faults)}. If results depend on them, resume on the ranks that "
                "saved it, or keep them among the fields, which fit any number of ranks.",
            )


def _name_members(members: Collection[int]) -> str:
    return name_ranks(members).replace("rank", "member")
