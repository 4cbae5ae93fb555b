"""Ops that select elements, and those that put their cotangents back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paradev.ops import registry
from paradev.ops.derivatives import (
    CONSTANT,
    Applied,
    Changes,
    Derivative,
    Tensor,
    filled,
    linear,
    widened,
)
from paradev.ops.registry import Binder, F, builtin, same_dtype
from paradev.status import InvalidArgumentError
from paradev.values.leaves import Handle

INDEX_INPUT = "input"
"""Marks the places in a `key` that the further inputs fill."""


def split_key(key: Any) -> tuple[tuple[Any, ...], list[Any]]:
    """What stands between brackets, as an attr and as the arrays in it, which become inputs."""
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


def _filled_key(key: tuple[Any, ...], indices: Sequence[Any]) -> tuple[Any, ...]:
    remaining = iter(indices)
    return tuple([next(remaining) if isinstance(part, str) else part for part in key])


def _put_back(applied: Applied, g: Tensor, x: Tensor, *indices: Tensor, key: Any) -> Tensor:
    return applied.call("scatter_add", np.zeros_like(x), g, *indices, key=key)


@builtin(None, same_dtype, derivative=linear("getitem", _put_back))
def getitem(x: Any, /, *indices: Any, key: tuple[Any, ...]) -> Any:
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


def _sum_dtype(x: Any, values: Any, *indices: Any, **attrs: Any) -> Any:
    return registry.promoted(np.dtype(x), values)


@builtin(None, _sum_dtype, derivative=Derivative(_scatter_reverse, _scatter_forward))
def scatter_add(x: Any, values: Any, /, *indices: Any, key: tuple[Any, ...]) -> Any:
    dtype = np.result_type(np.asarray(x), values)
    if not indices:  # Without index arrays no element comes twice.
        result = np.array(x, dtype)
        result[key] += values
        return result
    result = np.array(x, widened(dtype))
    terms = np.asarray(values, dtype).astype(result.dtype, copy=False)
    np.add.at(result, _filled_key(key, indices), terms)
    return result.astype(dtype, copy=False)


def _selection(numpy: Any, binder: Binder | None = None) -> Callable[[F], F]:
    """Registers a kernel whose output is made of its first input's elements, and zeros."""

    def register(kernel: F) -> F:
        name = kernel.__name__

        def transpose(applied: Applied, g: Tensor, *inputs: Tensor, **attrs: Any) -> Tensor:
            return applied.call("unselect", g, *inputs, of=name, **attrs)

        return builtin(numpy, same_dtype, binder, derivative=linear(name, transpose))(kernel)

    return register


def _select_again(
    applied: Applied, h: Tensor, g: Tensor, x: Tensor, *indices: Tensor, of: str, **attrs: Any
) -> Tensor:
    return applied.call(of, h, *indices, **attrs)


@builtin(None, same_dtype, derivative=linear("unselect", _select_again))
def unselect(g: Any, x: Any, /, *indices: Any, of: str, **attrs: Any) -> Any:
    """The transpose of any selection. Selecting from positions shows where each element was."""
    positions = np.arange(1, x.size + 1).reshape(x.shape)
    origins = registry.find(of).kernel(positions, *indices, **attrs)
    sums = np.zeros(x.size + 1, widened(g.dtype))
    np.add.at(sums, np.ravel(origins), g.ravel().astype(sums.dtype, copy=False))
    return sums[1:].reshape(x.shape).astype(g.dtype, copy=False)


def _bind_take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Any:
    return (a, indices), {"axis": axis, "mode": mode}


@_selection(np.take, _bind_take)
def take(x: Any, indices: Any, /, axis: Any = None, *, mode: Any = "raise") -> Any:
    return np.take(x, indices, axis, mode=mode)


@_selection(np.take_along_axis, lambda arr, indices, axis=-1: ((arr, indices), {"axis": axis}))
def take_along_axis(x: Any, indices: Any, /, axis: Any = -1) -> Any:
    return np.take_along_axis(x, indices, axis)


@_selection(np.repeat, lambda a, repeats, axis=None: ((a, repeats), {"axis": axis}))
def repeat(x: Any, repeats: Any, /, axis: Any = None) -> Any:
    return np.repeat(x, repeats, axis)


@_selection(np.tile)
def tile(x: Any, /, reps: Any) -> Any:
    return np.tile(x, reps)


@_selection(np.roll)
def roll(x: Any, /, shift: Any, axis: Any = None) -> Any:
    return np.roll(x, shift, axis)


@_selection(np.tril)
def tril(x: Any, /, k: int = 0) -> Any:
    return np.tril(x, k)


@_selection(np.triu)
def triu(x: Any, /, k: int = 0) -> Any:
    return np.triu(x, k)


@_selection(np.diag)
def diag(x: Any, /, k: int = 0) -> Any:
    return np.diag(x, k)


@_selection(np.diagonal)
def diagonal(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return np.diagonal(x, offset, axis1, axis2)


@_selection(np.pad)
def pad(x: Any, /, pad_width: Any, mode: Any = "constant") -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise ValueError(f"mode must be constant, edge, reflect, symmetric or wrap, not {mode!r}")
    return np.pad(x, pad_width, mode)


@_selection(None)
def section(x: Any, /, *, sections: Any, index: int, axis: int, is_even: bool) -> Any:
    """One of the arrays that `np.split` or `np.array_split` gives."""
    if isinstance(sections, tuple):
        start, stop = (None, *sections, None)[index : index + 2]
    else:
        share, odd = divmod(np.size(x, axis), sections)
        if odd and is_even:
            raise ValueError(f"axis {axis} does not divide into {sections} equal sections")
        start, stop = [part * share + min(part, odd) for part in (index, index + 1)]
    return _span(x, start, stop, axis)


def _span(x: Any, start: Any, stop: Any, axis: int) -> Any:
    return x.swapaxes(0, axis)[start:stop].swapaxes(0, axis)


@builtin(None, lambda *dtypes, axis: np.int64, derivative=CONSTANT)
def part_starts(*parts: Any, axis: int | None) -> Any:
    """Where each lies in their concatenation."""
    return np.cumsum([0, *[np.size(part, axis) for part in parts[:-1]]], dtype=np.int64)


@_selection(None)
def part_like(x: Any, like: Any, starts: Any, /, *, index: int, axis: int | None) -> Any:
    start = starts[index]
    return _span(x, start, start + np.size(like, axis), axis or 0).reshape(np.shape(like))


@builtin(np.argsort, lambda x, **attrs: np.intp, derivative=CONSTANT)
def argsort(x: Any, /, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return np.argsort(x, axis, kind, stable=stable)
