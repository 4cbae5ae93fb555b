"""Ops that reshape, broadcast and join.

Those that end in `_like` take a second tensor for its shape, which rules may not read themselves.
"""

# numpy's stubs leave the results of indexing and of most methods untyped.
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from paradev.ops.definitions import Axes, InputDType, Shape
from paradev.ops.derivatives import Applied, Changes, Derivative, Reverse, Tensor, filled, widened
from paradev.ops.registry import Arguments, F, NumpyFunction, Trait, builtin, common_dtype, promoted
from paradev.values.arrays import Array


def _second_dtype(first: InputDType, second: InputDType) -> InputDType:
    return second


def _undone_by(inverse: str) -> Callable[..., Tensor]:
    """Makes the transpose of an op whose change of shape that `_like` op takes back."""
    return lambda applied, g, x, *_, **attrs: applied.call(inverse, g, x)


def _own_inverse(name: str) -> Callable[..., Tensor]:
    return lambda applied, g, x, **attrs: applied.call(name, g, **attrs)


def _reshaping(numpy: NumpyFunction | None = None) -> Callable[[F], F]:
    """Registers a kernel that keeps the order of the elements."""
    return builtin(numpy, transpose=_undone_by("reshape_like"), traits=Trait.VIEW)


@_reshaping(np.reshape)
def reshape(x: Array, /, shape: int | Shape) -> Array:
    return np.asarray(x).reshape(shape)


@_reshaping(np.ravel)
def ravel(x: Array, /) -> Array:
    return np.ravel(x)


@_reshaping(np.expand_dims)
def expand_dims(x: Array, /, axis: int | Sequence[int]) -> Array:
    return np.expand_dims(x, axis)


@_reshaping(np.squeeze)
def squeeze(x: Array, /, axis: Axes = None) -> Array:
    return np.squeeze(x, axis)


@_reshaping()
def reshape_like(x: Array, like: Array, /) -> Array:
    return np.asarray(x).reshape(np.shape(like))


def _transpose_back(applied: Applied, g: Tensor, x: Tensor, axes: Axes = None) -> Tensor:
    if axes is not None:
        axes = tuple(np.argsort(np.ravel(axes) % max(np.size(axes), 1)).tolist())
    return applied.call("transpose", g, axes=axes)


@builtin(np.transpose, transpose=_transpose_back, traits=Trait.VIEW)
def transpose(x: Array, /, axes: Axes = None) -> Array:
    return np.asarray(x).transpose(axes)


@builtin(np.swapaxes, transpose=_own_inverse("swapaxes"), traits=Trait.VIEW)
def swapaxes(x: Array, /, axis1: int, axis2: int) -> Array:
    return np.swapaxes(x, axis1, axis2)


def _move_back(applied: Applied, g: Tensor, x: Tensor, source: int, destination: int) -> Tensor:
    return applied.call("moveaxis", g, source=destination, destination=source)


@builtin(np.moveaxis, transpose=_move_back, traits=Trait.VIEW)
def moveaxis(x: Array, /, source: int, destination: int) -> Array:
    return np.moveaxis(x, source, destination)


@builtin(np.flip, transpose=_own_inverse("flip"))
def flip(x: Array, /, axis: Axes = None) -> Array:
    return np.flip(x, axis)


@builtin(np.broadcast_to, transpose=_undone_by("sum_like"), traits=Trait.VIEW)
def broadcast_to(x: Array, /, shape: int | Shape) -> Array:
    return np.broadcast_to(x, shape)


@builtin(dtype=_second_dtype, transpose=_undone_by("sum_like"), traits=Trait.VIEW)
def broadcast_like(x: Array, like: Array, /) -> Array:
    """Gives `x` with the shape and dtype of `like`."""
    x, like = np.asarray(x), np.asarray(like)
    if x.shape == like.shape and x.dtype == like.dtype:
        return x
    result = np.empty(like.shape, like.dtype)
    result[...] = x
    return result


@builtin(dtype=_second_dtype, transpose=_undone_by("broadcast_like"), traits=Trait.VIEW)
def sum_like(x: Array, like: Array, /) -> Array:
    """Undoes broadcasting: `x` summed to the shape of `like`, and cast to its dtype."""
    x = np.asarray(x)
    if x.shape != like.shape:
        x = sum_to(x, like.shape)
    return x if x.dtype == like.dtype else x.astype(like.dtype)


def sum_to(x: Array, shape: Shape) -> Array:
    """Sums over the axes along which that shape was broadcast."""
    axes = _broadcast_axes(shape, x.shape)
    if not axes:
        return x
    if x.itemsize < 4:
        return np.add.reduce(x, axes, widened(x.dtype)).reshape(shape).astype(x.dtype)
    return np.add.reduce(x, axes).reshape(shape)


@functools.lru_cache(1024)
def _broadcast_axes(small: Shape, large: Shape) -> tuple[int, ...]:
    added = len(large) - len(small)
    stretched = [axis for axis, n in enumerate(small, added) if added < 0 or n != large[axis]]
    if added < 0 or any(small[axis - added] != 1 for axis in stretched):
        raise ValueError("a gradient must have the shape of its input, or a broadcast of it")
    return (*range(added), *stretched)


@builtin(dtype=_second_dtype, transpose=_undone_by("conform"), traits=Trait.VIEW)
def conform(x: Array, like: Array, /) -> Array:
    """Checks the shape of a user's tangent or cotangent for `like`, and casts it to that dtype."""
    x, like = np.asarray(x), np.asarray(like)
    if x.shape != like.shape:
        raise ValueError("a tangent or cotangent must have the shape of its tensor")
    return x.astype(like.dtype, copy=False)


def _joining(name: str, reverse: Reverse) -> Derivative:
    def forward(applied: Applied, tangents: Changes) -> Changes:
        return [applied.call(name, *filled(tangents, applied.inputs), **applied.attrs)]

    return Derivative(reverse, forward)


def _bind_arrays(arrays: Sequence[object], axis: object = 0) -> Arguments:
    return tuple(arrays), {"axis": axis}


def _parts(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Changes:
    g, axis = cotangents[0], applied.attrs.get("axis", 0)
    starts = applied.call("part_starts", *applied.inputs, axis=axis)
    return [
        applied.call("part_like", g, x, starts, index=index, axis=axis) if needed[index] else None
        for index, x in enumerate(applied.inputs)
    ]


def _layers(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Changes:
    axis = applied.attrs.get("axis", 0)
    layers = applied.call("moveaxis", cotangents[0], source=axis, destination=0)
    return [layers[index] if is_needed else None for index, is_needed in enumerate(needed)]


@builtin(
    np.concatenate, dtype=promoted, bind=_bind_arrays, derivative=_joining("concatenate", _parts)
)
def concatenate(*arrays: Array, axis: int | None = 0) -> Array:
    return np.concatenate(arrays, axis)


@builtin(np.stack, dtype=common_dtype, bind=_bind_arrays, derivative=_joining("stack", _layers))
def stack(*arrays: Array, axis: int = 0) -> Array:
    return np.stack(arrays, axis)
