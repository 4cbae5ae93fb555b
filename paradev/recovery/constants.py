"""What a record in a State may hold though no file can: an enum, a function, a path or the like.

Such a *constant* is stored as a description, and a process that loads it puts in its own. So it
must be one that every run of the script has: a member of an enum, or one that a State began with.
"""

from __future__ import annotations

import enum
import functools
from collections import defaultdict

from paradev.checkpoints.codec import KeyPath
from paradev.recovery.notices import name_path
from paradev.status import FailedPreconditionError
from paradev.values import containers, records

_initial: set[str] = set()
"""The descriptions of those in the first values of this process's fields and blocks."""


def note_initial(value: object) -> list[object]:
    """Lets records hold the constants that are in this value, and lists those."""
    found = list(filter(records.is_constant, containers.leaves(value)))
    _initial.update(map(records.spelled, found))
    return found


def is_known(value: object) -> bool:
    if isinstance(value, enum.Enum) and value.name in type(value).__members__:
        return True
    return records.is_constant(value) and records.spelled(value) in _initial


class Finder:
    """Finds this process's constants for stored descriptions, first among the present fields."""

    def __init__(self, fields: object) -> None:
        self._fields = fields

    @functools.cached_property
    def _held(self) -> dict[str, list[object]]:
        held = defaultdict(list)
        for each in filter(records.is_constant, containers.leaves(self._fields)):
            held[records.spelled(each)].append(each)
        return held

    @functools.cached_property
    def _members(self) -> dict[str, object]:
        classes = [cls for cls in records.subclasses(enum.Enum) if isinstance(cls, enum.EnumType)]
        held = [type(each[0]) for each in self._held.values() if isinstance(each[0], enum.Enum)]
        return {
            records.spelled(member): member
            for cls in (*classes, *held)
            for member in getattr(cls, "__members__", {}).values()
        }

    def find(self, text: str, present: object, path: KeyPath) -> object:
        """`present` is the value at the same path, which tells two closures of one name apart."""
        if records.is_constant(present) and records.spelled(present) == text:
            return present
        found = self._held.get(text, [])
        if found and all(each == found[0] for each in found):
            return found[0]
        if not found and text in self._members:
            return self._members[text]
        raise FailedPreconditionError(
            f"{name_path(path)} is {text} in the job's state, from its checkpoint or from another "
            f"rank, and this State has {'several' if found else 'none'} of that description. Such "
            "a value is not stored, so give State(...) the same one, in that place."
        )
