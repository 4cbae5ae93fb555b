"""Ops that reshape, broadcast and join.

Those that end in `_like` take a second tensor for its shape, which rules may not read themselves.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from paradev.ops.derivatives import (
    Applied,
    Changes,
    Derivative,
    Reverse,
    Tensor,
    filled,
    linear,
    widened,
)
from paradev.ops.registry import builtin, promoted, same_dtype


def second_dtype(first: Any, second: Any, *others: Any, **attrs: Any) -> Any:
    return second


def _undone_by(name: str, inverse: str) -> Derivative:
    return linear(name, lambda applied, g, x, *_, **attrs: applied.call(inverse, g, x))


def _own_inverse(name: str) -> Derivative:
    return linear(name, lambda applied, g, x, **attrs: applied.call(name, g, **attrs))


@builtin(np.reshape, same_dtype, derivative=_undone_by("reshape", "reshape_like"))
def reshape(x: Any, /, shape: Any) -> Any:
    return np.asarray(x).reshape(shape)


@builtin(None, same_dtype, derivative=_undone_by("reshape_like", "reshape_like"))
def reshape_like(x: Any, like: Any, /) -> Any:
    return np.asarray(x).reshape(np.shape(like))


@builtin(np.ravel, same_dtype, derivative=_undone_by("ravel", "reshape_like"))
def ravel(x: Any, /) -> Any:
    return np.ravel(x)


@builtin(np.expand_dims, same_dtype, derivative=_undone_by("expand_dims", "reshape_like"))
def expand_dims(x: Any, /, axis: Any) -> Any:
    return np.expand_dims(x, axis)


@builtin(np.squeeze, same_dtype, derivative=_undone_by("squeeze", "reshape_like"))
def squeeze(x: Any, /, axis: Any = None) -> Any:
    return np.squeeze(x, axis)


def _transpose_back(applied: Applied, g: Tensor, x: Tensor, axes: Any = None) -> Tensor:
    if axes is not None:
        axes = tuple(np.argsort(np.ravel(axes) % max(np.size(axes), 1)).tolist())
    return applied.call("transpose", g, axes=axes)


@builtin(np.transpose, same_dtype, derivative=linear("transpose", _transpose_back))
def transpose(x: Any, /, axes: Any = None) -> Any:
    return np.asarray(x).transpose(axes)


@builtin(np.swapaxes, same_dtype, derivative=_own_inverse("swapaxes"))
def swapaxes(x: Any, /, axis1: int, axis2: int) -> Any:
    return np.swapaxes(x, axis1, axis2)


def _move_back(applied: Applied, g: Tensor, x: Tensor, source: Any, destination: Any) -> Tensor:
    return np.moveaxis(g, destination, source)


@builtin(np.moveaxis, same_dtype, derivative=linear("moveaxis", _move_back))
def moveaxis(x: Any, /, source: Any, destination: Any) -> Any:
    return np.moveaxis(x, source, destination)


@builtin(np.flip, same_dtype, derivative=_own_inverse("flip"))
def flip(x: Any, /, axis: Any = None) -> Any:
    return np.flip(x, axis)


@builtin(np.broadcast_to, same_dtype, derivative=_undone_by("broadcast_to", "sum_like"))
def broadcast_to(x: Any, /, shape: Any) -> Any:
    return np.broadcast_to(x, shape)


@builtin(None, second_dtype, derivative=_undone_by("broadcast_like", "sum_like"))
def broadcast_like(x: Any, like: Any, /) -> Any:
    """`x` with the shape and dtype of `like`."""
    x, like = np.asarray(x), np.asarray(like)
    if x.shape == like.shape and x.dtype == like.dtype:
        return x
    result = np.empty(like.shape, like.dtype)
    result[...] = x
    return result


@builtin(None, second_dtype, derivative=_undone_by("sum_like", "broadcast_like"))
def sum_like(x: Any, like: Any, /) -> Any:
    """Undoes broadcasting: `x` summed to the shape of `like`, and cast to its dtype."""
    x = np.asarray(x)
    if x.shape != like.shape:
        x = sum_to(x, like.shape)
    return x if x.dtype == like.dtype else x.astype(like.dtype)


def sum_to(x: Any, shape: tuple[int, ...]) -> Any:
    axes = _broadcast_axes(shape, x.shape)
    if not axes:
        return x
    if x.itemsize < 4:
        return np.add.reduce(x, axes, widened(x.dtype)).reshape(shape).astype(x.dtype)
    return np.add.reduce(x, axes).reshape(shape)


@functools.lru_cache(1024)
def _broadcast_axes(small: tuple[int, ...], large: tuple[int, ...]) -> tuple[int, ...]:
    added = len(large) - len(small)
    stretched = [axis for axis, n in enumerate(small, added) if added < 0 or n != large[axis]]
    if added < 0 or any(small[axis - added] != 1 for axis in stretched):
        raise ValueError("a gradient must have the shape of its input, or a broadcast of it")
    return (*range(added), *stretched)


@builtin(None, second_dtype, derivative=_undone_by("conform", "conform"))
def conform(x: Any, like: Any, /) -> Any:
    """A user's tangent or cotangent for `like`: checked for its shape, and cast to its dtype."""
    x, like = np.asarray(x), np.asarray(like)
    if x.shape != like.shape:
        raise ValueError("a tangent or cotangent must have the shape of its tensor")
    return x.astype(like.dtype, copy=False)


def _joining(name: str, reverse: Reverse) -> Derivative:
    def forward(applied: Applied, tangents: Changes) -> Changes:
        return [applied.call(name, *filled(tangents, applied.inputs), **applied.attrs)]

    return Derivative(reverse, forward)


def _bind_arrays(arrays: Any, axis: Any = 0) -> Any:
    return tuple(arrays), {"axis": axis}


def _parts(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Changes:
    g, axis = cotangents[0], applied.attrs.get("axis", 0)
    starts = applied.call("part_starts", *applied.inputs, axis=axis)
    return [
        applied.call("part_like", g, x, starts, index=index, axis=axis) if needed[index] else None
        for index, x in enumerate(applied.inputs)
    ]


def _layers(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Changes:
    layers: Tensor = applied.call(
        "moveaxis", cotangents[0], source=applied.attrs.get("axis", 0), destination=0
    )
    return [layers[index] if is_needed else None for index, is_needed in enumerate(needed)]


@builtin(np.concatenate, promoted, _bind_arrays, derivative=_joining("concatenate", _parts))
def concatenate(*arrays: Any, axis: Any = 0) -> Any:
    return np.concatenate(arrays, axis)


@builtin(
    np.stack,
    lambda *dtypes, axis=0: np.result_type(*dtypes),
    _bind_arrays,
    derivative=_joining("stack", _layers),
)
def stack(*arrays: Any, axis: int = 0) -> Any:
    return np.stack(arrays, axis)
