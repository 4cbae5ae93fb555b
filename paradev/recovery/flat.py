"""A State's fields as a tree of plain values, and back into the objects that a rank has.

That flat form is what a newcomer is sent, what replicas are compared by, and what a checkpoint
stores. The way back keeps the objects to which the user may hold references: a model, a list of
losses or a generator.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from paradev.checkpoints.codec import (
    ForConstant,
    ForJaxArray,
    ForParallelTensor,
    KeyPath,
    StandIn,
    check_storable,
)
from paradev.recovery import constants, generators
from paradev.recovery.notices import name_path
from paradev.recovery.objects import (
    TORCH,
    Notes,
    Origins,
    Restore,
    is_live,
    keeps_identity,
    live_objects,
)
from paradev.status import FailedPreconditionError, InvalidArgumentError
from paradev.values import containers, records
from paradev.values.arrays import Array, faithful_copy
from paradev.values.containers import item_of
from paradev.values.leaves import Handle, Kind, Traits, Wrap, adapter_of, is_jax_array


class Flat(NamedTuple):
    """Fields as plain values, with notes on what a tree cannot show."""

    values: dict[str, object]
    notes: Notes


class Flattener:
    """Makes fields flat. A later dict of fields may have ties to an earlier one.

    What it gives shares containers with the fields. It shares torch's memory unless it `copies`,
    and numpy's unless it `copies_arrays`. Without `origins` it only takes stock.
    """

    def __init__(
        self, origins: Origins | None, *, copies: bool = False, copies_arrays: bool = False
    ) -> None:
        self.objects: dict[KeyPath, object] = {}
        """The live ones, each at its first path."""
        self.handles: dict[KeyPath, ForParallelTensor] = {}
        self.ties: dict[KeyPath, KeyPath] = {}
        self.tied: dict[KeyPath, object] = {}
        """The object at each path of `ties`."""
        self._origins, self._copies, self._copies_arrays = origins, copies, copies_arrays
        self._seen: dict[int, tuple[KeyPath, object]] = {}
        self._depth = 0
        """The number of records that it is inside."""

    def flatten(self, fields: dict[str, object]) -> Flat:
        values = {name: self.plain(value, (name,)) for name, value in fields.items()}
        ties = {path: first for path, first in self.ties.items() if path[0] in fields}
        notes = Notes(ties=ties, origins={}, traits={}, overlaps=[])
        if self.objects and self._origins:
            notes |= TORCH.adapter.notes_on(self.objects, self._origins, fields)
        return Flat(values, notes)

    def plain(self, value: object, path: KeyPath) -> object:
        if containers.is_atom(value) or (isinstance(value, tuple) and containers.are_atoms(value)):
            return value
        if self._depth and (constant := _as_constant(value, path)):
            return constant
        if seen := self._seen.get(id(value)):
            self.ties[path], self.tied[path] = seen[0], value
            return seen[1]
        plain = self._converted(value, path)
        self._seen[id(value)] = path, plain
        return plain

    def _converted(self, value: object, path: KeyPath) -> object:
        if containers.is_container(value):
            is_record = not isinstance(value, dict | list | tuple)
            self._depth += is_record
            plain = containers.mapped(value, lambda key, item: self.plain(item, (*path, key)))
            self._depth -= is_record
            return plain
        if type(value) is np.ndarray:
            return faithful_copy(value) if self._copies_arrays else value
        if isinstance(value, Handle):
            self.handles[path] = ForParallelTensor(value.numpy())
            return self.handles[path]
        if is_jax_array(value) and self._origins:
            is_weak = bool(getattr(value, "weak_type", False))
            return ForJaxArray((adapter_of(Kind.JAX).to_array(value), is_weak))
        if is_live(value):
            self.objects[path] = value
            return TORCH.adapter.stand_in(value, copies=self._copies) if self._origins else value
        if type(value) is np.random.Generator:
            generators.assemble(value, functools.partial(self._note_part, path))
        return value

    def _note_part(self, path: KeyPath, name: str, part: object) -> object:
        return self.plain(part, (*path, name))


def _as_constant(value: object, path: KeyPath) -> ForConstant | None:
    if containers.is_container(value) or is_live(value) or not records.is_constant(value):
        return None
    if not constants.is_known(value):
        raise InvalidArgumentError(
            f"cannot store {name_path(path)}: it is {records.spelled(value)}, which no file can "
            "hold and State(...) was not given, so a resume would lack it. Use a string or an enum."
        )
    return ForConstant(records.spelled(value))


def take_stock(fields: dict[str, object]) -> Flattener:
    """Finds the live objects and the ties among these fields, and converts nothing."""
    stock = Flattener(None)
    stock.flatten(fields)
    return stock


def check_value(value: object, name: str) -> None:
    """Raises InvalidArgumentError if a State cannot hold it."""
    with contextlib.suppress(RecursionError):  # The check below says where.
        # `Blocks` itself is built on this module.
        if any(
            isinstance(leaf, Mapping) and hasattr(type(leaf), "all_keys")
            for leaf in containers.leaves(value)
        ):
            raise InvalidArgumentError(
                f"cannot store state.{name}: it holds Blocks or Tiles. They must be fields of "
                "their own from the start, as in State({'u': Blocks(...)}), and not in per_rank."
            )
        value = Flattener(Origins({})).plain(value, (name,))
    check_storable(value, f"state.{name}")


def copied_in(value: object, name: str) -> object:
    """Checks the first value of a field or a block, and gives what the State is to hold for it."""
    if adapter := TORCH.if_in_use():
        adapter.check_field(value, f"state.{name}")
    kept: list[object] = []
    with contextlib.suppress(RecursionError):  # The check says where.
        kept += constants.note_initial(value)
    check_value(value, name)
    kept += filter(keeps_identity, live_objects(value))
    return copy.deepcopy(value, {id(found): found for found in kept})


class Reviver:
    """Undoes a `Flattener`, for one copy of the job's state.

    Live objects take their contents at once. Nothing else of the old fields changes until
    `overwrite`, which follows the commit.
    """

    def __init__(self, parts: list[Flat], origins: Origins, wrap: Wrap, *, is_fresh: bool) -> None:
        self._parts, self._origins, self._wrap, self._is_fresh = parts, origins, wrap, is_fresh
        self._ties = {at: to for part in parts for at, to in part.notes.get("ties", {}).items()}
        self._overlaps = [each for part in parts for each in part.notes.get("overlaps", ())]
        self._wanted = {*self._ties.values(), *(at for each in self._overlaps for at, _, _ in each)}
        self._built: dict[KeyPath, object] = {}
        """The results at the wanted paths."""

    @functools.cached_property
    def _restore(self) -> Restore:
        """What loads live objects. It is made at the first, since that imports torch."""
        notes = [part.notes for part in self._parts]
        return TORCH.adapter.restorer(notes, self._origins, is_fresh=self._is_fresh)

    def revive(self, old: dict[str, object]) -> dict[str, object]:
        self._finder = constants.Finder(old)
        new = {
            name: self._visit(old[name], value, (name,))
            for part in self._parts
            for name, value in part.values.items()
        }
        for overlap in self._overlaps:
            with _fitting(overlap[0][0], self._built.get(overlap[0][0])):
                TORCH.adapter.join(overlap, self._built)
        return new

    def _visit(self, old: object, new: object, path: KeyPath) -> object:
        result: object
        if self._ties.get(path) in self._built:
            result = self._built[self._ties[path]]
        elif containers.is_container(new):
            result = containers.mapped(
                new, lambda key, item: self._visit(item_of(old, key), item, (*path, key))
            )
        elif isinstance(new, ForParallelTensor):
            result = self._wrap(faithful_copy(new.content))
        elif isinstance(new, ForJaxArray):
            result = self._jax_array(old, *new.content)
        elif isinstance(new, ForConstant):
            result = self._constant(old, new.content, path)
        elif isinstance(new, StandIn):
            with _fitting(path, old):
                result = self._restore(old, new, path)
        elif type(new) is np.random.Generator:
            result = generators.assemble(new, functools.partial(self._part, path))
        else:
            result = new
        if path in self._wanted:
            self._built[path] = result
        return result

    def _jax_array(self, old: object, array: Array, is_weak: bool) -> object:
        like = Traits(array.dtype.name, is_weak, old if is_jax_array(old) else None)
        return adapter_of(Kind.JAX).from_array(array.copy(), like)

    def _constant(self, old: object, text: str, path: KeyPath) -> object:
        return self._finder.find(text, old, path)

    def _part(self, path: KeyPath, name: str, part: object) -> object:
        return self._visit(None, part, (*path, name))


def overwrite(old: dict[str, object], new: dict[str, object]) -> dict[str, object]:
    """Gives `new`, in the containers and generators of `old` where they match.

    What `new` holds twice stays one object, and what only `old` holds twice is used once.
    """
    done: dict[int, object] = {}
    used: set[int] = set()

    def adopt(old: object, new: object) -> object:
        if not containers.is_container(new) and not generators.is_part(new):
            return new
        if id(new) not in done:
            if type(old) is type(new) and id(old) not in used:
                used.add(id(old))
            else:
                old = None
            if containers.is_container(new):
                content = containers.mapped(new, lambda key, item: adopt(item_of(old, key), item))
                done[id(new)] = _refilled(old, content)
            else:
                done[id(new)] = generators.overwrite(old, new, adopt)
        return done[id(new)]

    return {name: adopt(old[name], value) for name, value in new.items()}


def _refilled(target: object, content: Any) -> object:
    if target is None or target is content or containers.is_fixed(target):
        return content
    if isinstance(target, list):
        target[:] = content
    elif isinstance(target, dict):
        target.clear()
        target.update(content)
    else:
        records.refill(target, records.attributes(content))
    return target


@contextlib.contextmanager
def _fitting(path: KeyPath, old: object) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise FailedPreconditionError(
            f"{name_path(path)} ({type(old).__name__}) does not fit the job's state, from its "
            f"checkpoint or from another rank: {error}"
        ) from error
