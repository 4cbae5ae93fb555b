"""What one rank holds of a map, and the collective in which the ranks pool that."""

from __future__ import annotations

import contextlib
import functools
import operator
import pickle
import reprlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from paradev.collectives import moves
from paradev.collectives.call import Call
from paradev.collectives.raised import Dumps, Raised
from paradev.process.ids import Member, Rank
from paradev.values import parcels
from paradev.values.arrays import Bytes
from paradev.values.leaves import Wrap

Parcel = bytes | tuple[Bytes, int]
"""A copy of an item or a result: a pickle or, if the value holds arrays, what `seal` gives."""


class Failure(NamedTuple):
    """An exception that every rank is to raise."""

    item: int
    """The index of the item, or -1 if it came of reading them. The lowest is raised."""
    note: str
    raised: Raised


class _Inventory(NamedTuple):
    has_items: bool
    results: bytes
    """A bit for each item."""
    victims: dict[Member, int]
    failure: Failure | None


class Stock:
    """The items, results and failures that a rank knows of. It belongs to the map's thread.

    Every rank holds all items, so they outlive any loss. A result is held by the rank that made it
    and by that rank's keeper, and after `pool` by all.
    """

    def __init__(self, wrap: Wrap, dumps: Dumps | None) -> None:
        self._wrap, self._dumps = wrap, dumps
        self.items: list[Parcel] | None = None
        self.results: dict[int, Parcel] = {}
        self.victims: dict[Member, int] = {}
        """The item that each lost member began last, if its result was lost too."""
        self.failure: Failure | None = None
        self._own_failure: tuple[Failure, Exception] | None = None

    def packed(self, value: object) -> Parcel:
        if self._dumps:
            return self._dumps(value)
        return parcels.pickle_without_arrays(value) or parcels.seal(value)

    def load(self, items: Any, rank: Rank) -> None:
        loaded: list[Parcel] = []
        try:
            for item in items:
                loaded.append(self.packed(item))
        except Exception as error:
            self.fail(error, -1, rank, f"reading item {len(loaded)}")
        else:
            self.items = loaded

    def item(self, index: int) -> object:
        """Gives a copy, which the function may change."""
        assert self.items
        parcel = self.items[index]
        return self._opened(parcel if isinstance(parcel, bytes) else (parcel[0].copy(), parcel[1]))

    def name(self, index: int) -> str:
        with contextlib.suppress(Exception):
            return f"item {index} ({reprlib.repr(self.item(index))})"
        return f"item {index}"

    def missing(self) -> list[int]:
        return [index for index in range(len(self.items or ())) if index not in self.results]

    def take_results(self) -> list[Any]:
        values: list[object] = []
        try:
            while self.results:
                values.append(self._opened(self.results.pop(len(values))))
        except Exception as error:
            error.add_note(f"map: raised while reading the result of {self.name(len(values))}")
            raise
        return values

    def fail(self, error: Exception, index: int, rank: Rank, activity: str) -> None:
        note = f"map: raised on rank {rank} while {activity}"
        self.failure = Failure(index, note, Raised.of(error, rank, self._dumps))
        self._own_failure = self.failure, error

    def error(self) -> Exception:
        """Gives the exception of `failure`, which is a copy unless it was raised here."""
        assert self.failure
        _, note, raised = self.failure
        if not self._own_failure or self._own_failure[0] != self.failure:
            return raised.rebuilt(note + raised.traceback)
        error = self._own_failure[1]
        error.add_note(note)
        return error

    def pool(self, call: Call) -> None:
        """Leaves every rank with the same stock. The lowest rank that holds a thing sends it."""
        own = _Inventory(self.items is not None, _bits_of(self.results), self.victims, self.failure)
        inventories: list[_Inventory] = call.share(own)
        failures = [each.failure for each in inventories if each.failure]
        self.failure = min(failures, key=lambda failure: failure.item, default=None)
        if self.failure:
            return
        have_items = [each.has_items for each in inventories]
        if any(have_items) and not all(have_items):
            root = have_items.index(True)
            self.items = moves.broadcast(call, self._wrap, self.items, root, is_checked=False)
        held = [int.from_bytes(each.results, "little") for each in inventories]
        if len(set(held)) > 1:
            rank, everywhere = call.view.rank, functools.reduce(operator.and_, held)
            due = held[rank] & ~functools.reduce(operator.or_, held[:rank], everywhere)
            sent = {index: self.results[index] for index in _indices_of(due)}
            for results in moves.all_gather(call, self._wrap, sent, parts=True):
                self.results |= results
        victims = {member: index for each in inventories for member, index in each.victims.items()}
        self.victims = {m: index for m, index in victims.items() if index not in self.results}

    def _opened(self, parcel: Parcel) -> object:
        if isinstance(parcel, bytes):
            return pickle.loads(parcel)
        return parcels.unseal(*parcel, self._wrap)


def _bits_of(indices: Iterable[int]) -> bytes:
    flags = np.bincount(np.fromiter(indices, np.intp))
    return np.packbits(flags, bitorder="little").tobytes()


def _indices_of(bits: int) -> list[int]:
    data = np.frombuffer(bits.to_bytes(bits.bit_length() // 8 + 1, "little"), np.uint8)
    indices: list[int] = np.flatnonzero(np.unpackbits(data, bitorder="little")).tolist()
    return indices
