"""An array's bytes in C order, a bounded piece at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Small enough to bound a strided array's copy. Large enough that a background thread seldom
# has to win the GIL back, which takes 5 ms each time while the main thread runs Python.
CHUNK_BYTES = 16 * 2**20


def byte_chunks(array: NDArray[Any]) -> Iterator[NDArray[np.uint8]]:
    """Flat pieces of whole items. They are views if `array` is C-contiguous."""
    if array.nbytes:
        # Opaque items are copied whole, where numpy would skip a structure's padding.
        yield from _split(np.atleast_1d(array).view(f"V{array.itemsize}"))


def flat_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """All the pieces as one. It is a view if `array` is C-contiguous."""
    if not array.nbytes:
        return np.empty(0, np.uint8)
    return np.atleast_1d(array).view(f"V{array.itemsize}").ravel().view(np.uint8)


def _split(items: NDArray[Any]) -> Iterator[NDArray[np.uint8]]:
    row_bytes = items.nbytes // len(items)
    if row_bytes > CHUNK_BYTES and items.ndim > 1:
        for row in items:
            yield from _split(row)
        return
    rows_per_chunk = max(1, CHUNK_BYTES // row_bytes)
    for start in range(0, len(items), rows_per_chunk):
        yield np.ascontiguousarray(items[start : start + rows_per_chunk]).ravel().view(np.uint8)
