"""Checks, made at every call, that what a trace has frozen is still so."""

from __future__ import annotations

import functools
import mmap
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import xxhash

from paradev.graph.ir import identity
from paradev.values.leaves import as_array, kind_of

ATOMS = (int, float, complex, str, bytes, range, np.number, np.bool_, type(None))
MISSING = object()
_BYTES_PER_CHECK = 512  # A hash of that many costs about as much as looking at one variable.


class Guard(NamedTuple):
    """A guard holds for as long as `read` gives `value`."""

    name: str
    """The variable or attribute through which the code gets there."""
    read: Callable[[], object]
    value: object
    cost: int = 1

    def holds(self) -> bool:
        return is_same(attempt(self.read), self.value)


class Guards:
    """This checks many guards at once, and quickly while each reads the very same object."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._guards = list(guards)
        self._reads = [guard.read for guard in self._guards]
        self._values = [guard.value for guard in self._guards]

    @property
    def cost(self) -> int:
        """What checking them costs, in looks at one variable."""
        return sum(guard.cost for guard in self._guards)

    def costliest(self) -> Guard:
        return max(self._guards, key=lambda guard: guard.cost)

    def hold(self) -> bool:
        try:
            if all(map(operator.is_, map(operator.call, self._reads), self._values)):
                return True
        except Exception:  # It has been deleted, or has changed size under another thread.
            pass
        return self.first_broken() is None

    def first_broken(self) -> Guard | None:
        return next((guard for guard in self._guards if not guard.holds()), None)


def attempt(read: Callable[[], object]) -> object:
    try:
        return read()
    except Exception:
        return MISSING


def is_same(found: object, value: object) -> bool:
    return found is value or (
        isinstance(value, ATOMS)
        and type(found) is type(value)
        and identity(found) == identity(value)
    )


def items_of(container: Iterable[object]) -> list[object]:
    """Gives a container's items, and of a dict the keys too."""
    if isinstance(container, dict):
        return [*container, *dict.values(container)]
    return list(container.flat if isinstance(container, np.ndarray) else container)


def of_items(name: str, container: Iterable[object], items: list[object]) -> Guard:
    return Guard(name, functools.partial(_has_items, container, items), True, len(items))


def of_memory(name: str, value: object) -> Guard:
    """Guards the bytes of an array, a torch tensor or a buffer."""
    if _is_read_only(value):
        return Guard(name, functools.partial(_is_read_only, value), True)
    read = functools.partial(_has_digest, value, _digest(value))
    return Guard(name, read, True, as_array(value, kind_of(value)).nbytes // _BYTES_PER_CHECK)


def _is_read_only(value: object) -> bool:
    """Says whether the array is read-only, and all that it is a view of."""
    while isinstance(value, np.ndarray) and not value.flags.writeable:
        if value.base is None or isinstance(value.base, bytes | mmap.mmap):
            return True
        value = value.base
    return False


def _has_items(container: Iterable[object], items: list[object]) -> bool:
    found = items_of(container)
    return len(found) == len(items) and (
        all(map(operator.is_, found, items)) or all(map(is_same, found, items))
    )


def _has_digest(value: object, digest: object) -> bool:
    return _digest(value) == digest


def _digest(value: object) -> object:
    array = value if type(value) is np.ndarray else as_array(value, kind_of(value))
    return array.shape, array.dtype, xxhash.xxh3_128_digest(array.ravel("K").view(np.uint8).data)
