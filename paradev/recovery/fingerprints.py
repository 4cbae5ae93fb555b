"""Telling whether a batch, or a stream's position, is the one that was seen before."""

from __future__ import annotations

import io
import pickle
import zlib
from typing import Any

from paradev.values.leaves import Kind, as_array, kind_of


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = kind_of(value)
        if kind not in (Kind.ARRAY, Kind.TORCH):
            return NotImplemented
        # A tensor's own pickle holds its address, and an array's its layout.
        array = as_array(value, kind)
        return tuple, ((str(array.dtype), array.shape, zlib.crc32(array.tobytes())),)


def fingerprint(value: Any) -> int:
    """A checksum of the contents of anything that pickles, the same in every process."""
    pickler = _Pickler(file := io.BytesIO(), protocol=4)
    pickler.fast = True  # Otherwise it would matter which equal parts are one object.
    pickler.dump(value)
    return zlib.crc32(file.getbuffer())
