"""Numpy's arrays: the names of their dtypes, their bytes, and their strides.

Numpy's and torch's order of addition follows an array's strides, so a copy that must lead to the
same bits keeps them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
DType = np.dtype[Any]

_NUMBERS = (np.inexact, np.integer, np.bool)

# Small enough to bound a strided array's copy. Large enough that a background thread seldom
# has to win the GIL back, which takes 5 ms each time while the main thread runs Python.
CHUNK_BYTES = 16 * 2**20

# A view of a few items of a vast array must not cost the vast array's memory when it comes back.
_MAX_SPREAD = 64


def dtype_name(dtype: DType) -> str:
    """Names a dtype for a message or a comparison, whatever its byte order."""
    return str(dtype.newbyteorder("="))


def dtype_code(dtype: DType) -> str | DType:
    """Gives what is the same for equal dtypes, however they were made, and is quick to pickle."""
    return dtype.str if issubclass(dtype.type, _NUMBERS) else dtype


def is_ml_dtype(dtype: DType) -> bool:
    """Says whether it is one of ml_dtypes' numbers, such as bfloat16. Files store those by name."""
    return dtype.type.__module__ == "ml_dtypes"


def ml_dtype(name: str) -> DType:
    """Gives ml_dtypes' dtype of that name, which may come from a file, or raises ValueError."""
    import ml_dtypes

    found = vars(ml_dtypes).get(name)
    if not (isinstance(found, type) and issubclass(found, np.generic)):
        raise ValueError(f"{name!r:.40} is not a dtype")
    return np.dtype(found)


def bytes_of(array: Array) -> Bytes:
    """Gives a view of the bytes of a C-contiguous array of any fixed-size dtype."""
    return array.reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)


def byte_chunks(array: Array) -> Iterator[Bytes]:
    """Yields the bytes in C order, in pieces of whole items. Those of a C array are views."""
    if array.nbytes:
        # Opaque items are copied whole, where numpy would skip a structure's padding.
        yield from _split(np.atleast_1d(array).view(f"V{array.itemsize}"))


def _split(items: Array) -> Iterator[Bytes]:
    row_bytes = items.nbytes // len(items)
    if row_bytes > CHUNK_BYTES and items.ndim > 1:
        for row in items:
            yield from _split(row)
        return
    rows_per_chunk = max(1, CHUNK_BYTES // row_bytes)
    for start in range(0, len(items), rows_per_chunk):
        yield np.ascontiguousarray(items[start : start + rows_per_chunk]).ravel().view(np.uint8)


def unusual_strides(array: Array) -> list[int] | None:
    """Gives the strides unless they are C's, with wide gaps narrowed. That changes no sum."""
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


def copy_with(array: Array, strides: Sequence[int] | None) -> Array:
    """Copies into these strides. The copy owns its memory, unless they leave gaps or run back."""
    if strides is None:
        return array.copy()
    span = _span(array.shape, strides, array.itemsize)
    if span > _MAX_SPREAD * array.nbytes:
        raise ValueError(f"strides of {strides} are too wide for the shape {array.shape}")
    start = -sum(min(0, (n - 1) * stride) for n, stride in zip(array.shape, strides, strict=True))
    memory = np.empty(span, np.uint8) if start or span > array.nbytes else None
    result: Array = np.ndarray(array.shape, array.dtype, memory, start, strides)
    result[...] = array
    return result


def faithful_copy(array: Array) -> Array:
    """Makes a copy on which arithmetic gives the same bits as on `array`."""
    return copy_with(array, unusual_strides(array))


def _span(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    return itemsize + sum((n - 1) * abs(stride) for n, stride in zip(shape, strides, strict=True))
