"""Hashes that show whether a read-only array has been written to all the same.

Numpy's `ufunc.at` ignores the flag, and so do a view made before it was set, `torch.from_numpy` and
compiled code. Nothing reports such a write, and looking for one costs a pass over the array. So an
array is hashed once, not in every step, and checked only when something depends on it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from paradev.values.arrays import Array

# Most new arrays are replaced in the next step, and hashing them all would slow every commit.
_BUDGET_BYTES = 2**20
_LEAST_COST = 2**15


class Seals:
    """It keeps no array alive."""

    def __init__(self) -> None:
        self._hashes: dict[int, tuple[weakref.ref[Array], int]] = {}
        self._waiting: list[weakref.ref[Array]] = []

    def add(self, arrays: Iterable[Array], *, is_thorough: bool) -> None:
        """Those beyond the budget wait for the next call, which seals the ones that have lasted."""
        waiting, self._waiting = self._waiting, []
        for reference in waiting:
            if (array := reference()) is not None:
                self._seal(array)
        budget = _BUDGET_BYTES
        for array in arrays:
            if id(array) not in self._hashes:
                if is_thorough or (cost := max(array.nbytes, _LEAST_COST)) <= budget:
                    budget -= 0 if is_thorough else cost
                    self._seal(array)
                else:
                    self._waiting.append(weakref.ref(array))

    def broken(self, limit: int | None = None) -> set[int]:
        """The ids of the changed arrays among the oldest `limit`. They are sealed anew."""
        found = set()
        for key, (reference, sealed) in list(islice(self._hashes.copy().items(), limit)):
            if (array := reference()) is not None and (present := _hash(array)) != sealed:
                self._hashes[key] = reference, present
                found.add(key)
        return found

    def _seal(self, array: Array) -> None:
        forget: Any = functools.partial(self._hashes.pop, id(array))
        self._hashes[id(array)] = weakref.ref(array, forget), _hash(array)


def _hash(array: Array) -> int:
    return xxhash.xxh3_64_intdigest(array.ravel("K").view(np.uint8).data) if array.nbytes else 0
