"""Hashes of contents, for finding copies that differ. Neither depends on memory layout."""

from __future__ import annotations

import io
import json
import pickle
import zlib
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from paradev.checkpoints.codec import Encoder, KeyPath
from paradev.values.arrays import Array, DType, byte_chunks
from paradev.values.leaves import ADAPTED_KINDS, Kind, as_array, kind_of

_X87_MANTISSA_BITS = 63
_X87_VALUE_BYTES = 10


def digest(nest: object) -> str:
    """Hashes the types and bits in a nest that can be stored, whatever its order of keys."""
    tree = Encoder(_hash_array, canonical=True).encode(nest, ("value",))
    return xxhash.xxh3_128_hexdigest(json.dumps(tree).encode())


def _hash_array(path: KeyPath, array: Array) -> str:
    hasher = xxhash.xxh3_128()
    padding = _padding(array.dtype) if array.size else None
    for chunk in byte_chunks(array):
        if padding is not None:
            chunk = np.where(padding, np.uint8(0), chunk.reshape(-1, array.itemsize))
        hasher.update(chunk.data)
    return hasher.hexdigest()


def _padding(dtype: DType) -> NDArray[np.bool_] | None:
    """Says which bytes of an item carry no value, and so hold whatever was in memory, if any."""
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


class _ContentPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        kind = kind_of(value)
        if kind is not Kind.ARRAY and kind not in ADAPTED_KINDS:
            return NotImplemented
        # A tensor's own pickle holds its address, and an array's its layout.
        array = as_array(value, kind)
        return tuple, ((str(array.dtype), array.shape, zlib.crc32(array.tobytes())),)


def checksum(value: object) -> int:
    """Hashes anything that pickles, alike in every process. Checkpoints hold such hashes."""
    pickler = _ContentPickler(file := io.BytesIO(), protocol=4)
    pickler.fast = True  # Otherwise it would matter which equal parts are one object.
    pickler.dump(value)
    return zlib.crc32(file.getbuffer())
