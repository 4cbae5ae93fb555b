"""A State's fields as a tree of plain values, with notes on what a tree cannot show.

The notes are tables keyed by path. `revive.py` reads them.

ties      the path at which the same object stood first
origins   for each of torch's objects: its path at the start, or its type if a step made it
traits    what has changed in it beyond its state dict
overlaps  the tensors that share memory
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from paradev.checkpoints.codec import ForParallelTensor
from paradev.recovery import foreign, generators, overlaps
from paradev.recovery.notices import KeyPath
from paradev.recovery.origins import Origins
from paradev.values import containers
from paradev.values.arrays import faithful_copy
from paradev.values.leaves import Handle


class Flat(NamedTuple):
    values: dict[str, Any]
    notes: dict[str, Any]


class Flattener:
    """A later dict of fields may have ties to an earlier one.

    What it gives shares containers with the fields. It shares torch's memory unless it `copies`,
    and numpy's unless it `copies_arrays`. Without `origins` it only takes stock.
    """

    def __init__(
        self, origins: Origins | None, *, copies: bool = False, copies_arrays: bool = False
    ) -> None:
        self.objects: dict[KeyPath, Any] = {}
        """Torch's, each at its first path."""
        self.handles: dict[KeyPath, ForParallelTensor] = {}
        self.ties: dict[KeyPath, KeyPath] = {}
        self.tied: dict[KeyPath, Any] = {}
        """The object at each path of `ties`."""
        self._origins, self._copies, self._copies_arrays = origins, copies, copies_arrays
        self._seen: dict[int, tuple[KeyPath, Any]] = {}

    def flatten(self, fields: dict[str, Any]) -> Flat:
        values = {name: self.plain(value, (name,)) for name, value in fields.items()}
        origins: dict[KeyPath, KeyPath | str] = {}
        changes = {}
        for path, live in self.objects.items():
            if path[0] in fields and self._origins:
                origin = self._origins.path_of(live)
                if origin or not foreign.is_value(live):
                    origins[path] = origin or type(live).__name__
                    changes[path] = self._origins.changes_of(live)
        shared = overlaps.find(self.objects)
        notes = {
            "ties": {path: first for path, first in self.ties.items() if path[0] in fields},
            "origins": origins,
            "traits": {path: found for path, found in changes.items() if found},
            "overlaps": [each for each in shared if any(at[0] in fields for at, _, _ in each)],
        }
        return Flat(values, notes)

    def plain(self, value: Any, path: KeyPath) -> Any:
        if containers.is_atom(value) or (isinstance(value, tuple) and containers.are_atoms(value)):
            return value
        if seen := self._seen.get(id(value)):
            self.ties[path], self.tied[path] = seen[0], value
            return seen[1]
        plain = self._converted(value, path)
        self._seen[id(value)] = path, plain
        return plain

    def _converted(self, value: Any, path: KeyPath) -> Any:
        if containers.is_container(value):
            return containers.mapped(value, lambda key, item: self.plain(item, (*path, key)))
        if type(value) is np.ndarray:
            return faithful_copy(value) if self._copies_arrays else value
        if isinstance(value, Handle):
            self.handles[path] = ForParallelTensor(value.numpy())
            return self.handles[path]
        if foreign.is_live(value):
            self.objects[path] = value
            return foreign.stand_in(value, copies=self._copies) if self._origins else value
        if type(value) is np.random.Generator:
            generators.assemble(value, functools.partial(self._note_part, path))
        return value

    def _note_part(self, path: KeyPath, name: str, part: Any) -> Any:
        return self.plain(part, (*path, name))
