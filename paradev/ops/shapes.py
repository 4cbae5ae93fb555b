"""Ops that rearrange or select elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from paradev.ops.registry import builtin, promoted, same_dtype


@builtin(np.reshape, same_dtype)
def reshape(x: Any, /, shape: Any) -> Any:
    return np.reshape(x, shape)


@builtin(np.ravel, same_dtype)
def ravel(x: Any, /) -> Any:
    return np.ravel(x)


@builtin(np.transpose, same_dtype)
def transpose(x: Any, /, axes: Any = None) -> Any:
    return np.transpose(x, axes)


@builtin(np.swapaxes, same_dtype)
def swapaxes(x: Any, /, axis1: int, axis2: int) -> Any:
    return np.swapaxes(x, axis1, axis2)


@builtin(np.expand_dims, same_dtype)
def expand_dims(x: Any, /, axis: Any) -> Any:
    return np.expand_dims(x, axis)


@builtin(np.squeeze, same_dtype)
def squeeze(x: Any, /, axis: Any = None) -> Any:
    return np.squeeze(x, axis)


@builtin(np.broadcast_to, same_dtype)
def broadcast_to(x: Any, /, shape: Any) -> Any:
    return np.broadcast_to(x, shape)


def _bind_arrays(arrays: Any, axis: Any = 0) -> Any:
    return tuple(arrays), {"axis": axis}


@builtin(np.concatenate, promoted, _bind_arrays)
def concatenate(*arrays: Any, axis: Any = 0) -> Any:
    return np.concatenate(arrays, axis)


@builtin(np.stack, lambda *dtypes, axis=0: np.result_type(*dtypes), _bind_arrays)
def stack(*arrays: Any, axis: int = 0) -> Any:
    return np.stack(arrays, axis)


INDEX_INPUT = "input"
"""Marks the places in a `getitem` key that the further inputs fill."""


@builtin(None, same_dtype)
def getitem(x: Any, /, *indices: Any, key: tuple[Any, ...]) -> Any:
    remaining = iter(indices)
    return x[tuple([next(remaining) if isinstance(part, str) else part for part in key])]
