"""How tiles fit together into one array."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from paradev.collectives.call import Call
from paradev.recovery.blocks.keys import Key, Keys
from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array, DType

_Form = tuple[DType, tuple[int, ...]]


class Layout(NamedTuple):
    """Where each tile lies in the whole. It is the same on every rank."""

    cuts: tuple[tuple[int, ...], ...]
    """For each axis of the grid, where each tile begins, and where the last one ends."""
    rest: tuple[int, ...]
    """The lengths of any further axes, which are not cut."""
    dtype: DType

    @property
    def shape(self) -> tuple[int, ...]:
        return *(cuts[-1] for cuts in self.cuts), *self.rest

    def offset(self, key: Key) -> tuple[int, ...]:
        return tuple([cuts[at] for cuts, at in zip(self.cuts, key, strict=True)])

    def region(self, key: Key) -> tuple[slice, ...]:
        return tuple([slice(*cuts[at : at + 2]) for cuts, at in zip(self.cuts, key, strict=True)])


def check_tile(name: str, keys: Keys, key: Key, value: object) -> None:
    axes = len(keys.grid or ())
    if type(value) is not np.ndarray or value.ndim < axes:
        found = _show((value.dtype, value.shape)) if type(value) is np.ndarray else None
        raise InvalidArgumentError(
            f"state.{name}[{key!r}] is a tile, so it must be a numpy array with {axes} or more "
            f"axes, not {found or type(value).__name__}"
        )


def agree(call: Call, name: str, keys: Keys, tiles: Iterable[Array]) -> Layout:
    """Gives the layout of all ranks' tiles, which follow the keys. Every rank raises alike."""
    shared = call.share([(tile.dtype, tile.shape) for tile in tiles])
    return fitted(name, keys, list(itertools.chain.from_iterable(shared)))


def fitted(name: str, keys: Keys, forms: Sequence[_Form]) -> Layout:
    """Gives the layout of tiles with these dtypes and shapes, in the order of the keys."""
    grid = keys.grid or ()
    dtype, rest = forms[0][0], forms[0][1][len(grid) :]

    def misfit(first: Key, other: Key, rule: str) -> InvalidArgumentError:
        lines = [f"  tile {key}  {_show(forms[keys.places[key]])}" for key in (first, other)]
        heading = f"the tiles of state.{name} do not fit together"
        return InvalidArgumentError("\n".join([heading, *lines, rule]))

    lengths: list[dict[int, tuple[int, Key]]] = [{} for _ in grid]
    for key, (its_dtype, shape) in zip(keys.all, forms, strict=True):
        if its_dtype != dtype or shape[len(grid) :] != rest:
            raise misfit(keys.all[0], key, "All need one dtype, and equal axes beyond the grid's.")
        for axis, at in enumerate(key):
            length, first = lengths[axis].setdefault(at, (shape[axis], key))
            if length != shape[axis]:
                raise misfit(
                    first, key, f"Both have index {at} on axis {axis}, so need one length there."
                )
    cuts = [(0, *itertools.accumulate(length for length, _ in each.values())) for each in lengths]
    return Layout(tuple(cuts), rest, dtype)


def _show(form: _Form) -> str:
    return f"{form[0]}{list(form[1])}"
