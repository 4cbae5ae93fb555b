"""Ops that select elements, and those that put their cotangents back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paradev.ops import registry
from paradev.ops.definitions import Axes, InputDType
from paradev.ops.derivatives import CONSTANT, Applied, Changes, Derivative, Tensor, filled, widened
from paradev.ops.registry import (
    Arguments,
    Binder,
    F,
    NumpyFunction,
    Trait,
    builtin,
    index_dtype,
    promoted,
)
from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array, DType
from paradev.values.leaves import Handle

INDEX_INPUT = "input"
"""Marks the places in a `key` that the further inputs fill."""
Key = tuple[Any, ...]
"""The integers, slices and the like of an index, and `INDEX_INPUT` for each array."""


def split_key(key: object) -> tuple[Key, list[object]]:
    """Splits what stands between brackets into an attr, and the arrays in it, which are inputs."""
    parts, indices = [], []
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, str):
            raise InvalidArgumentError("a tensor cannot be indexed by a field name")
        is_input = isinstance(part, Handle | np.ndarray | list | tuple | range)
        parts.append(INDEX_INPUT if is_input else part)
        if is_input:
            is_empty = isinstance(part, Sequence) and not part
            indices.append(np.zeros(0, int) if is_empty else part)
    return tuple(parts), indices


def _filled_key(key: Key, indices: Sequence[Array]) -> Key:
    remaining = iter(indices)
    return tuple([next(remaining) if isinstance(part, str) else part for part in key])


def _put_back(applied: Applied, g: Tensor, x: Tensor, *indices: Tensor, key: Key) -> Tensor:
    return applied.call("scatter_add", np.zeros_like(x), g, *indices, key=key)


@builtin(transpose=_put_back, traits=Trait.VIEW | Trait.TAKES_MASKS)
def getitem(x: Array, /, *indices: Array, key: Key) -> Array:
    return x[_filled_key(key, indices)]


def _scatter_reverse(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Changes:
    (_, values, *indices), taken = applied.inputs, None
    if needed[1]:
        taken = applied.call("getitem", cotangents[0], *indices, **applied.attrs)
        taken = applied.call("sum_like", taken, values)
    return [cotangents[0], taken, *[None] * len(indices)]


def _scatter_forward(applied: Applied, tangents: Changes) -> Changes:
    if tangents[1] is None:
        return tangents[:1]
    both = filled(tangents[:2], applied.inputs[:2])
    return [applied.call("scatter_add", *both, *applied.inputs[2:], **applied.attrs)]


def _sum_dtype(x: InputDType, values: InputDType, *indices: InputDType, key: Key) -> DType:
    return promoted(np.dtype(x), values)


@builtin(dtype=_sum_dtype, derivative=Derivative(_scatter_reverse, _scatter_forward))
def scatter_add(x: Array, values: Array, /, *indices: Array, key: Key) -> Array:
    dtype = np.result_type(np.asarray(x), values)
    if not indices:  # Without index arrays no element comes twice.
        result = np.array(x, dtype)
        result[key] += values
        return result
    result = np.array(x, widened(dtype))
    terms = np.asarray(values, dtype).astype(result.dtype, copy=False)
    np.add.at(result, _filled_key(key, indices), terms)
    return result.astype(dtype, copy=False)


def _selection(
    numpy: NumpyFunction | None = None, bind: Binder | None = None, traits: Trait = Trait.NONE
) -> Callable[[F], F]:
    """Registers a kernel whose output is made of its first input's elements, and zeros."""

    def register(kernel: F) -> F:
        name = (numpy or kernel).__name__

        def transpose(applied: Applied, g: Tensor, *inputs: Tensor, **attrs: object) -> Tensor:
            return applied.call("unselect", g, *inputs, of=name, **attrs)

        return builtin(numpy, bind=bind, transpose=transpose, traits=traits)(kernel)

    return register


def _select_again(
    applied: Applied, h: Tensor, g: Tensor, x: Tensor, *indices: Tensor, of: str, **attrs: object
) -> Tensor:
    return applied.call(of, h, *indices, **attrs)


@builtin(transpose=_select_again)
def unselect(g: Array, x: Array, /, *indices: Array, of: str, **attrs: object) -> Array:
    """Transposes any selection. Selecting from positions shows where each element was."""
    positions = np.arange(1, x.size + 1).reshape(x.shape)
    origins = registry.find(of).kernel(positions, *indices, **attrs)
    sums = np.zeros(x.size + 1, widened(g.dtype))
    np.add.at(sums, np.ravel(origins), g.ravel().astype(sums.dtype, copy=False))
    return sums[1:].reshape(x.shape).astype(g.dtype, copy=False)


@_selection(np.tile)
def tile(x: Array, /, reps: int | Sequence[int]) -> Array:
    return np.tile(x, reps)


@_selection(np.roll)
def roll(x: Array, /, shift: int | Sequence[int], axis: Axes = None) -> Array:
    return np.roll(x, shift, axis)


@_selection(np.tril)
def tril(x: Array, /, k: int = 0) -> Array:
    return np.tril(x, k)


@_selection(np.triu)
def triu(x: Array, /, k: int = 0) -> Array:
    return np.triu(x, k)


@_selection(np.diag)
def diag(x: Array, /, k: int = 0) -> Array:
    return np.diag(x, k)


@_selection(np.diagonal)
def diagonal(x: Array, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    return np.diagonal(x, offset, axis1, axis2)


def _bind_take(
    a: object, indices: object, axis: object = None, *, mode: str = "raise"
) -> Arguments:
    return (a, indices), {"axis": axis, "mode": mode}


@_selection(np.take, _bind_take)
def take(x: Array, indices: Array, /, axis: int | None = None, *, mode: Any = "raise") -> Array:
    return np.take(x, indices, axis, mode=mode)


@_selection(np.take_along_axis, lambda arr, indices, axis=-1: ((arr, indices), {"axis": axis}))
def take_along_axis(x: Array, indices: Array, /, axis: int | None = -1) -> Array:
    return np.take_along_axis(x, indices, axis)


def _bind_repeat(a: object, repeats: object, axis: object = None) -> Arguments:
    return (a, repeats), {"axis": axis}


@_selection(np.repeat, _bind_repeat, Trait.TAKES_COUNTS)
def repeat(x: Array, repeats: Array, /, axis: int | None = None) -> Array:
    return np.repeat(x, repeats, axis)


_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def _bind_pad(array: object, pad_width: object, mode: object = "constant") -> Arguments:
    if mode not in _PAD_MODES:
        raise TypeError("the other modes compute values, and are left to numpy")
    return (array,), {"pad_width": pad_width, "mode": mode}


@_selection(np.pad, _bind_pad)
def pad(x: Array, /, pad_width: Any, mode: Any = "constant") -> Array:
    if mode not in _PAD_MODES:
        raise ValueError(f"mode must be constant, edge, reflect, symmetric or wrap, not {mode!r}")
    return np.pad(x, pad_width, mode)


@_selection(traits=Trait.VIEW)
def section(
    x: Array, /, *, sections: int | tuple[int, ...], index: int, axis: int, is_even: bool
) -> Array:
    """Gives one of the arrays of `np.split` or `np.array_split`."""
    if isinstance(sections, tuple):
        start, stop = (None, *sections, None)[index : index + 2]
    else:
        share, odd = divmod(np.size(x, axis), sections)
        if odd and is_even:
            raise ValueError(f"axis {axis} does not divide into {sections} equal sections")
        start, stop = [part * share + min(part, odd) for part in (index, index + 1)]
    return _span(x, start, stop, axis)


def _span(x: Array, start: int | None, stop: int | None, axis: int) -> Array:
    return x.swapaxes(0, axis)[start:stop].swapaxes(0, axis)


@builtin(dtype=index_dtype, derivative=CONSTANT)
def part_starts(*parts: Array, axis: int | None) -> Array:
    """Gives where each part starts in their concatenation."""
    return np.cumsum([0, *[np.size(part, axis) for part in parts[:-1]]], dtype=np.int64)


@_selection(traits=Trait.VIEW)
def part_like(x: Array, like: Array, starts: Array, /, *, index: int, axis: int | None) -> Array:
    """Cuts the part that came from `like` out of a concatenation."""
    start = starts[index]
    return _span(x, start, start + np.size(like, axis), axis or 0).reshape(np.shape(like))


@builtin(np.argsort, dtype=lambda x, **attrs: np.intp, derivative=CONSTANT)
def argsort(
    x: Array, /, axis: int | None = -1, kind: Any = None, *, stable: bool | None = None
) -> Array:
    return np.argsort(x, axis, kind, stable=stable)
