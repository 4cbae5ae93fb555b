"""Content hashes, for finding replicas that have drifted apart."""

import json
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from paradev.checkpoints.codec import Encoder, KeyPath
from paradev.values.arrays import byte_chunks

_X87_MANTISSA_BITS = 63
_X87_VALUE_BYTES = 10


def digest(nest: Any) -> str:
    """A hash of the types and bits in `nest`, whatever its memory layout or order of keys."""
    tree = Encoder(_hash_array, canonical=True).encode(nest, ("value",))
    return xxhash.xxh3_128_hexdigest(json.dumps(tree).encode())


def _hash_array(path: KeyPath, array: NDArray[Any]) -> str:
    hasher = xxhash.xxh3_128()
    padding = _padding(array.dtype) if array.size else None
    for chunk in byte_chunks(array):
        if padding is not None:
            chunk = np.where(padding, np.uint8(0), chunk.reshape(-1, array.itemsize))
        hasher.update(chunk.data)
    return hasher.hexdigest()


def _padding(dtype: np.dtype[Any]) -> NDArray[np.bool_] | None:
    """Which bytes of an item carry no value, and so hold whatever was in memory; or None."""
    if dtype.subdtype is not None:
        base = _padding(dtype.base)
        return None if base is None else np.resize(base, dtype.itemsize)
    if dtype.fields is not None:
        padding = np.ones(dtype.itemsize, bool)
        for field, offset, *_ in dtype.fields.values():
            inner = _padding(field)
            padding[offset : offset + field.itemsize] &= False if inner is None else inner
        return padding
    if dtype.type in (np.longdouble, np.clongdouble):
        real = np.finfo(np.longdouble)
        if real.nmant == _X87_MANTISSA_BITS:
            padding = np.arange(dtype.itemsize) % real.dtype.itemsize >= _X87_VALUE_BYTES
            return padding if dtype.isnative else padding[::-1]
    return None
