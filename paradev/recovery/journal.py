"""Undoing a step's changes to a dict of fields, in place.

Arrays are made read-only, so they need no copy. Containers have a shadow that lasts from step to
step (native/scans/shadows.c). What else can change is captured anew at each mark.
"""

from __future__ import annotations

import functools
import pickle
import weakref
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, cast

import numpy as np
import xxhash

from paradev.native import _scans
from paradev.recovery import constants, generators
from paradev.recovery.objects import TORCH, Frozen, Undo, is_live
from paradev.status import DataLossError
from paradev.values import containers, records
from paradev.values.arrays import Array
from paradev.values.containers import is_namedtuple
from paradev.values.leaves import Handle, Kind, Pin, adapter_of, is_jax_array
from paradev.values.records import has_state_dict

_Shadow = tuple[object, list[Any], dict[int, Any]]
"""A container, its items at the mark, and the shadows of those by place. Keys count as items."""

# Most new arrays are replaced in the next step, and hashing them all would slow every commit.
_BUDGET_BYTES = 2**20
_LEAST_COST = 2**15

_RECORDS = records.is_storable, records.attributes


class Unstorable(Exception):
    """The nest holds a value whose changes could not be undone."""


class Journal:
    """Undoes the changes to one dict of fields since its `mark`.

    It owns the shadows and the hashes of the arrays, and belongs to the loop's thread.
    """

    def __init__(self, fields: dict[str, object], *, is_constant: bool = False) -> None:
        self.fields, self.is_constant = fields, is_constant
        self.has_had_handles = False
        self.copies_arrays = False
        """For a program that writes to read-only arrays."""
        self.copies_objects = True
        """It need not, if live objects are only ever replaced."""
        self._shadow: _Shadow = fields, [], {}
        self._writes = _WriteDetector()
        self._pins: dict[int, Pin] = {}
        """For each JAX array of the shadow, by its id, what outlasts a step's donating it."""
        self._undos: list[Undo] | None = None
        self._stamps: list[tuple[object, object]] = []

    def freeze(self) -> list[object]:
        """Makes every array read-only, and lists the live objects. A mark stays as it is."""
        return _live(self._scan(is_thorough=True))

    def settle(self) -> None:
        """Is `freeze` for large values: it lets go of those that were replaced, and hashes none."""
        self._scan(is_thorough=None)

    def objects(self) -> list[object]:
        """Lists the live objects. Unlike `freeze`, it changes and refuses nothing."""
        mutables, _ = _scans.scan(self._shadow, None, *_RECORDS, Handle, False)
        return list(filter(is_live, _live(mutables)))

    def mark(self, *, is_thorough: bool, frozen: Frozen | None = None) -> None:
        """Makes the present values those to which `roll_back` returns."""
        self._undos = None
        mutables = self._scan(is_thorough)
        undos = [_capture(each) for each in mutables if isinstance(each, _numpy_mutables())]
        if len(undos) < len(mutables) and self.copies_objects:
            undos += TORCH.adapter.capture(_live(mutables), frozen)
        if self.copies_arrays:
            undos += map(_capture_array, _arrays_in(self._shadow))
        if self.is_constant:
            self._stamps = [(each, _stamp(each)) for each in mutables]
        self._undos = undos

    def has_changed(self) -> bool:
        """Says whether constant fields have been changed in place since the mark, arrays apart."""
        return _differs(self._shadow) or any(_stamp(each) != then for each, then in self._stamps)

    def unmark(self) -> None:
        self._undos = None

    def roll_back(self) -> None:
        if self._undos is not None:
            kept = {key: leaf for key, pin in self._pins.items() if id(leaf := pin()) != key}
            if kept:
                _substitute(self._shadow, kept)
            _restore(self._shadow)
            for undo in self._undos:
                undo()
            self._pins = {}  # So that the next scan finds any array that a pin did not save.

    def written_fields(self, limit: int | None = None) -> list[str]:
        """Names the fields with an array that has changed since it came, or was last checked."""
        if not (changed := self._writes.changed(limit)):
            return []
        _, items, nested = self._shadow
        return [
            items[at - 1]
            for at in range(1, len(items), 2)
            if not changed.isdisjoint(
                map(id, _arrays_in(nested.get(at) or (None, [items[at]], {})))
            )
        ]

    def _scan(self, is_thorough: bool | None) -> list[object]:
        is_kept = self._undos is None
        try:
            mutables, arrivals = _scans.scan(self._shadow, _Admission(), *_RECORDS, Handle, is_kept)
        except BaseException:
            if is_kept:
                self._shadow = self.fields, [], {}
            raise
        if is_kept:
            held = filter(is_jax_array, mutables)
            self._pins = {id(each): self._pins.get(id(each)) or _pinned(each) for each in held}
            arrays = [each for each in arrivals if type(each) is np.ndarray]
            self.has_had_handles |= len(arrays) < len(arrivals)
            if is_thorough is None:
                self._writes.expect(arrays)
            else:
                self._writes.add(arrays, is_thorough=is_thorough)
        return [each for each in mutables if isinstance(each, _numpy_mutables()) or is_live(each)]


class _Admission:
    """Gives what stands in a State for a value. A view that is met twice gets one copy."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[object, Array]] = {}

    def __call__(self, value: Any, is_in_record: bool = False) -> object:
        if type(value) is tuple or is_namedtuple(value):
            return containers.mapped(value, self._in_tuple)
        if type(value) not in (np.ndarray, np.void, np.record):
            if type(value) is np.random.Generator or is_live(value) or is_jax_array(value):
                return value
            if records.is_storable(value) or (is_in_record and constants.is_known(value)):
                return value
            raise Unstorable
        if value.dtype.hasobject:
            raise Unstorable
        if value.base is not None and not _is_safe_view(value):
            if id(value) not in self._copies:
                self._copies[id(value)] = value, value.copy("K")
            value = self._copies[id(value)][1]
        if type(value) is np.ndarray:
            value.setflags(write=False)
        return value

    def _in_tuple(self, index: Hashable, item: object) -> object:
        """Admits an item at once, since a tuple cannot take a copy when the scan comes to it."""
        return self(item) if isinstance(item, tuple | np.ndarray | np.void) else item


def _is_safe_view(view: Any) -> bool:
    """Says whether it cannot change through its base, and acts as a recovery's copy would."""
    base = view.base
    is_fixed = type(base) is np.ndarray and base.base is None and not base.flags.writeable
    return is_fixed and type(view) is np.ndarray and view.flags.c_contiguous and view.flags.aligned


def _pinned(array: object) -> Pin:
    if (pin := adapter_of(Kind.JAX).pin(array)) is None:
        raise DataLossError(
            "a JAX array of the State has been deleted, as by donate_argnums. If a step that was "
            "then undone did that, its value is lost. Donate only what the State does not hold."
        )
    return pin


def _numpy_mutables() -> tuple[type, ...]:
    return np.random.Generator, np.void


def _live(mutables: list[object]) -> list[object]:
    found = {id(each): each for each in mutables if not isinstance(each, _numpy_mutables())}
    return list(found.values())


def _capture(value: Any) -> Undo:
    if not isinstance(value, np.void):
        return generators.capture(value)
    saved = value.copy()

    def undo() -> None:
        for name in value.dtype.names or ():
            value[name] = saved[name]

    return undo


def _capture_array(array: Array) -> Undo:
    owner: Any = array if array.base is None else array.base
    saved = owner.copy("K")

    def undo() -> None:
        owner.setflags(write=True)
        owner[...] = saved
        owner.setflags(write=False)

    return undo


def _arrays_in(shadow: object) -> Iterator[Array]:
    if type(shadow) is tuple:
        _, items, nested = shadow
        for at, item in enumerate(items):
            if type(item) is np.ndarray:
                yield item
            elif at in nested or isinstance(item, tuple):
                yield from _arrays_in(nested.get(at, (item, item, {})))


def _stamp(value: Any) -> object:
    """Gives something that is not the same after a change to a generator or a live object."""
    if isinstance(value, np.random.Generator):
        bits: Any = value.bit_generator
        return pickle.dumps((bits.state, getattr(bits.seed_seq, "n_children_spawned", None)))
    if isinstance(value, np.void):
        return value.tobytes()
    parts = containers.leaves(value.state_dict()) if has_state_dict(value) else [value]
    return [getattr(part, "_version", None) for part in parts]  # Torch counts a tensor's writes.


def _differs(shadow: _Shadow) -> bool:
    container, items, nested = shadow
    if not isinstance(container, tuple):
        container = containers.opened(container)
        present = (
            list(chain.from_iterable(container.items()))
            if isinstance(container, dict)
            else container
        )
        try:
            if present != items:  # It looks only at those that are not the same object.
                return True
        except (ValueError, RuntimeError):  # Such as two arrays.
            return True
    return any(_differs(inner) for inner in nested.values() if type(inner) is tuple)


def _substitute(shadow: _Shadow, leaves: dict[int, object]) -> _Shadow:
    """Puts these leaves in the place of those with their ids. A tuple has to be made anew."""
    container, items, nested = shadow
    for at, inner in nested.items():
        if type(inner) is tuple:
            nested[at] = _substitute(inner, leaves)
            items[at] = nested[at][0]
        elif id(inner) in leaves:
            items[at] = nested[at] = leaves[id(inner)]
    if isinstance(container, tuple):
        container = containers.mapped(container, lambda at, _: items[cast(int, at)])
    return container, items, nested


def _restore(shadow: _Shadow) -> None:
    container, items, nested = shadow
    if isinstance(container, list):
        container[:] = items
    elif isinstance(container, dict):
        container.clear()
        container.update(zip(items[::2], items[1::2], strict=True))
    elif not isinstance(container, tuple):
        records.refill(container, dict(zip(items[::2], items[1::2], strict=True)))
    for inner in nested.values():
        if type(inner) is tuple:
            _restore(inner)


class _WriteDetector:
    """Finds the read-only arrays that have been written to all the same. It keeps none alive.

    A view made before the flag was set ignores it, and so do `torch.from_numpy`, compiled code and
    numpy 2.4's `ufunc.at`. Nothing reports such a write, and looking for one costs a pass over the
    array. So an array is hashed once, and checked only when something depends on it.
    """

    def __init__(self) -> None:
        self._hashes: dict[int, tuple[weakref.ref[Array], int]] = {}
        self._waiting: list[weakref.ref[Array]] = []
        self._expected: list[weakref.ref[Array]] = []

    def expect(self, arrays: Iterable[Array]) -> None:
        """Has the next `add` take these as new, if they last."""
        self._expected += map(weakref.ref, arrays)

    def add(self, arrays: Iterable[Array], *, is_thorough: bool) -> None:
        """Hashes new arrays. Those beyond the budget wait for the next call, if they last."""
        waiting, self._waiting = self._waiting, []
        for reference in waiting:
            if (array := reference()) is not None:
                self._remember(array)
        if self._expected:
            lasting = (each for reference in self._expected if (each := reference()) is not None)
            arrays, self._expected = [*arrays, *lasting], []
        budget = _BUDGET_BYTES
        for array in arrays:
            if id(array) not in self._hashes:
                if is_thorough or (cost := max(array.nbytes, _LEAST_COST)) <= budget:
                    budget -= 0 if is_thorough else cost
                    self._remember(array)
                else:
                    self._waiting.append(weakref.ref(array))

    def changed(self, limit: int | None = None) -> set[int]:
        """Gives the ids of the changed arrays among the oldest `limit`, and hashes them anew."""
        found = set()
        for key, (reference, earlier) in list(islice(self._hashes.copy().items(), limit)):
            if (array := reference()) is not None and (present := _hash(array)) != earlier:
                self._hashes[key] = reference, present
                found.add(key)
        return found

    def _remember(self, array: Array) -> None:
        forget: Any = functools.partial(self._hashes.pop, id(array))
        self._hashes[id(array)] = weakref.ref(array, forget), _hash(array)


def _hash(array: Array) -> int:
    return xxhash.xxh3_64_intdigest(array.ravel("K").view(np.uint8).data) if array.nbytes else 0
