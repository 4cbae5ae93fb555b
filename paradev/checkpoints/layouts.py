"""Arrays with given strides. Numpy's and torch's order of addition follows an array's layout."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A view of a few items of a vast array must not cost the vast array's memory when it comes back.
_MAX_SPREAD = 64


def unusual_strides(array: NDArray[Any]) -> list[int] | None:
    """None for those of C order. Wide gaps are narrowed, which changes no order of addition."""
    if not array.nbytes:
        return None
    if array.flags.c_contiguous and 1 not in array.shape:
        return None
    strides = list(array.strides)
    if strides == [math.prod(array.shape[i + 1 :]) * array.itemsize for i in range(array.ndim)]:
        return None
    if _span(array.shape, strides, array.itemsize) > _MAX_SPREAD * array.nbytes:
        old = new = array.itemsize
        for axis in sorted(range(array.ndim), key=lambda axis: abs(strides[axis])):
            length, stride = array.shape[axis], abs(strides[axis])
            if stride and length > 1:
                new += 0 if stride == old else array.itemsize
                strides[axis] = new if strides[axis] > 0 else -new
                old, new = stride * length, new * length
    return strides


def copy_with(array: NDArray[Any], strides: Sequence[int] | None) -> NDArray[Any]:
    """The copy owns its memory, unless the strides leave gaps or run backwards."""
    if strides is None:
        return array.copy()
    span = _span(array.shape, strides, array.itemsize)
    if span > _MAX_SPREAD * array.nbytes:
        raise ValueError(f"strides of {strides} are too wide for the shape {array.shape}")
    start = -sum(min(0, (n - 1) * stride) for n, stride in zip(array.shape, strides, strict=True))
    memory = np.empty(span, np.uint8) if start or span > array.nbytes else None
    result: NDArray[Any] = np.ndarray(array.shape, array.dtype, memory, start, strides)
    result[...] = array
    return result


def faithful_copy(array: NDArray[Any]) -> NDArray[Any]:
    return copy_with(array, unusual_strides(array))


def _span(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    return itemsize + sum((n - 1) * abs(stride) for n, stride in zip(shape, strides, strict=True))
