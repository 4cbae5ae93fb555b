"""Surrounding each tile with what `np.pad` of the whole array would put there.

Along one axis, a padded tile is a few *stretches*. Each comes from one tile, or lies beyond the
whole and is constant. Every choice of one stretch on each axis is a box to copy, so corners, wide
halos and wrapping need no cases of their own. Each rank works out from the layout which boxes it
gives and takes, in one order, so only their data travels.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from paradev.collectives.call import Call
from paradev.native import _native
from paradev.recovery.blocks.field import BlockField
from paradev.recovery.blocks.keys import Key, Keys
from paradev.recovery.blocks.layout import Layout
from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array, DType

_MODES = "constant", "edge", "wrap"

_Widths = tuple[tuple[int, ...], ...]
_Box = tuple[slice, ...]


class _Stretch(NamedTuple):
    target: slice
    tile: int
    """The index on this axis of the tile that it comes from."""
    source: slice
    """Its cells there. At an edge that is one cell, which is repeated."""


class _Recipe(NamedTuple):
    """How one padded tile is made."""

    shape: tuple[int, ...]
    own: list[tuple[_Box, Key, _Box]]
    """The boxes to copy from this rank's tiles: where to, from which, and from where in it."""
    foreign: list[tuple[_Box, int, int]]
    """Those from other ranks: where to, from which rank, and which of its boxes."""
    constant: list[tuple[_Box, int, int]]
    """Those beyond the whole, with their axis and side. As in `np.pad`, later axes take corners."""


class _Plan(NamedTuple):
    """One rank's part."""

    recipes: dict[Key, _Recipe]
    outgoing: list[list[tuple[Key, _Box]]]
    incoming: list[list[tuple[int, ...]]]
    """By rank, the boxes that go there, and the shapes of those that come from there."""


def padded(
    call: Call, field: BlockField, width: object, mode: object, value: object
) -> dict[Key, Array]:
    widths, modes, values = _checked_options(len(field.keys.grid or ()), width, mode, value)
    call.facts |= {"width": widths, "mode": modes, "value": values}
    layout, tiles = field.fit(call), field.values
    if layout.dtype.hasobject:
        raise InvalidArgumentError(f"cannot pad tiles of dtype {layout.dtype}")
    plan = _plan(field.keys, layout, widths, modes, call.view.rank, call.view.size)
    constants = [
        [_constant(each, layout.dtype) for each in sides] if its_mode == "constant" else []
        for sides, its_mode in zip(values, modes, strict=True)
    ]
    sends = [[np.ascontiguousarray(tiles[k][box]) for k, box in boxes] for boxes in plan.outgoing]
    arrived = [[_native.empty(shape, layout.dtype) for shape in each] for each in plan.incoming]
    call.move(sends, arrived)
    results = {}
    for key, recipe in plan.recipes.items():
        result = results[key] = _native.empty(recipe.shape, layout.dtype)
        for target, other, source in recipe.own:
            result[target] = tiles[other][source]
        for target, rank, index in recipe.foreign:
            result[target] = arrived[rank][index]
        for target, axis, side in recipe.constant:
            result[target] = constants[axis][side]
    return results


def _checked_options(
    axes: int, width: Any, mode: object, value: Any
) -> tuple[_Widths, tuple[str, ...], list[list[object]]]:
    """Gives each option by axis, and widths and values by side. `axes` are those of the grid."""
    if _is_several(width):
        axes = max(axes, len(width))
    if axes == 1 and _is_several(value) and len(value) == 2:
        value = [value]

    def spread(given: Any, name: str, count: int, what: str) -> list[Any]:
        entries = given if _is_several(given) else [given] * count
        if len(entries) != count:
            raise InvalidArgumentError(f"{name} takes one entry for each {what}, not {given!r:.80}")
        return [_plain(each) for each in entries]

    def by_axis(given: object, name: str) -> list[Any]:
        return spread(given, name, axes, f"of the {axes} axes that are padded")

    widths = tuple(tuple(spread(each, "width", 2, "side")) for each in by_axis(width, "width"))
    for each in itertools.chain(*widths):
        if type(each) is not int or each < 0:
            raise InvalidArgumentError(f"width must be an integer of 0 or more, not {each!r:.80}")
    for each in (modes := tuple(by_axis(mode, "mode"))):
        if not isinstance(each, str) or each not in _MODES:
            raise InvalidArgumentError(
                f"mode must be 'constant', 'edge' or 'wrap', not {each!r:.80}"
            )
    return widths, modes, [spread(each, "value", 2, "side") for each in by_axis(value, "value")]


def _is_several(option: object) -> bool:
    if isinstance(option, np.ndarray):
        return option.ndim > 0
    return isinstance(option, list | tuple)


def _plain(option: Any) -> object:
    """Gives Python's form of a numpy number or string, which ranks can compare by its repr."""
    is_scalar = isinstance(option, np.generic | np.ndarray) and not option.ndim
    return option.item() if is_scalar and option.dtype.kind in "biufcU" else option


def _constant(value: object, dtype: DType) -> Array:
    """Converts a value on every rank, also on those that have no use for it."""
    constant = np.empty((), dtype)
    try:
        if value is None:  # numpy would make it NaN.
            raise TypeError
        constant[()] = value
    except (TypeError, ValueError, OverflowError):
        raise InvalidArgumentError(
            f"tiles of {dtype} cannot hold the value {value!r:.80}"
        ) from None
    return constant


class _Axis:
    """The padded tiles along one axis, by their index on it."""

    def __init__(self, cuts: Sequence[int], width: Sequence[int], mode: str) -> None:
        self._cuts, self._mode = cuts, mode
        self.lengths: list[int] = []
        self.stretches: list[list[_Stretch]] = []
        self.beyond: list[list[tuple[slice, int]]] = []
        """The constant stretches, with their sides."""
        self.readers: defaultdict[int, set[int]] = defaultdict(set)
        """For each tile, those that take a stretch from it."""
        for start, stop in itertools.pairwise(cuts):
            self._add(start - width[0], stop + width[1])

    def _add(self, start: int, stop: int) -> None:
        cuts, end, at = self._cuts, self._cuts[-1], start
        stretches, beyond = [], []
        while at < stop:
            if 0 <= at < end or self._mode == "wrap":
                tile = bisect.bisect_right(cuts, cell := at % end) - 1
                count = taken = min(stop - at, cuts[tile + 1] - cell)
            else:
                tile = bisect.bisect_right(cuts, cell := 0 if at < 0 else end - 1) - 1
                count, taken = (min(stop, 0) if at < 0 else stop) - at, 1
            target, first = slice(at - start, at - start + count), cell - cuts[tile]
            if 0 <= at < end or self._mode != "constant":
                stretches.append(_Stretch(target, tile, slice(first, first + taken)))
                self.readers[tile].add(len(self.lengths))
            else:
                beyond.append((target, int(at >= 0)))
            at += count
        self.lengths.append(stop - start)
        self.stretches.append(stretches)
        self.beyond.append(beyond)


def _axes(layout: Layout, widths: _Widths, modes: tuple[str, ...]) -> Iterator[_Axis]:
    """Gives every axis of the tiles. Those beyond the grid's have one tile."""
    all_cuts = [*layout.cuts, *((0, length) for length in layout.rest)]
    if len(widths) > len(all_cuts):
        raise InvalidArgumentError(
            f"width is given for {len(widths)} axes, but the tiles have {len(all_cuts)}. For the "
            "two sides of one axis, write [(before, after)]."
        )
    for axis, cuts in enumerate(all_cuts):
        width, mode = (widths[axis], modes[axis]) if axis < len(widths) else ((0, 0), "constant")
        if not cuts[-1] and any(width) and mode != "constant":
            raise InvalidArgumentError(f"axis {axis} is empty, so {mode!r} has nothing to repeat")
        yield _Axis(cuts, width, mode)


@functools.lru_cache(8)
def _plan(
    keys: Keys, layout: Layout, widths: _Widths, modes: tuple[str, ...], rank: int, size: int
) -> _Plan:
    axes, cut_axes = list(_axes(layout, widths, modes)), len(layout.cuts)
    plan = _Plan({}, [[] for _ in range(size)], [[] for _ in range(size)])

    def along_axes(key: Any) -> Iterator[tuple[_Axis, int]]:
        return zip(axes, (*key, *[0] * len(layout.rest)), strict=True)

    readers: set[Any] = set()
    for key in keys.of_rank(rank, size):
        shape = tuple(axis.lengths[at] for axis, at in along_axes(key))
        plan.recipes[key] = recipe = _Recipe(shape, [], [], [])
        for number, (axis, at) in enumerate(along_axes(key)):
            for target, side in axis.beyond[at]:
                recipe.constant.append(((*[slice(None)] * number, target), number, side))
        readers.update(itertools.product(*[a.readers[at] for a, at in along_axes(key)][:cut_axes]))

    for key in sorted(readers.union(plan.recipes)):
        for stretches in itertools.product(*[axis.stretches[at] for axis, at in along_axes(key)]):
            target, index, source = zip(*stretches, strict=True)
            other = index[:cut_axes]
            if key not in plan.recipes:
                if other in plan.recipes:
                    plan.outgoing[keys.owner(key, size)].append((other, source))
            elif other in plan.recipes:
                plan.recipes[key].own.append((target, other, source))
            else:
                shapes = plan.incoming[giver := keys.owner(other, size)]
                plan.recipes[key].foreign.append((target, giver, len(shapes)))
                shapes.append(tuple(each.stop - each.start for each in source))
    return plan
