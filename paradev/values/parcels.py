"""Pickling a value with its arrays beside the pickle, so that they are not copied into it.

`pack` is for ranks: each array keeps its kind, and the receiver can allocate it before it arrives.
`seal` puts that in one buffer. `dumps` is for values that refer to objects which stay behind.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paradev.native import _native
from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array, Bytes, DType, bytes_of, dtype_code
from paradev.values.leaves import (
    ADAPTED_KINDS,
    ARRAY_KINDS,
    Kind,
    Wrap,
    adapter_of,
    as_array,
    contiguous,
    kind_of,
    restore,
)

Layout = tuple[str | DType, tuple[int, ...], int]
"""An array's dtype, shape and kind, in a form that is quick to pickle."""


_ALIGNMENT = 16
_INLINE_BYTES = 16 << 10
_ARRAY = Kind.ARRAY.value
_EXACT_AS_ITEMS = frozenset(np.dtype(code).type for code in "?bhilBHILefd")
_UNPICKLABLE = pickle.PicklingError, TypeError, AttributeError, RecursionError


def pack(value: object) -> tuple[bytes | None, list[Layout], list[Array]]:
    """Gives a pickled skeleton, which is None for a lone array, and the arrays with layouts."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return None, [(dtype_code(value.dtype), value.shape, _ARRAY)], [contiguous(value)]
    stream = io.BytesIO()
    packer = _Packer(stream)
    try:
        packer.dump(value)
    except _UNPICKLABLE as error:
        raise InvalidArgumentError(f"the value cannot be pickled: {error}") from error
    return stream.getvalue(), packer.layouts, packer.arrays


def pickle_without_arrays(value: object) -> bytes | None:
    """Pickles a value, or gives None if it is for `pack`, which also says why it cannot be."""
    try:
        _ArraylessPickler(stream := io.BytesIO(), 5).dump(value)
    except _UNPICKLABLE:
        return None
    return stream.getvalue()


def allocate(layouts: list[Layout]) -> list[Array]:
    return [_native.empty(shape, dtype) for dtype, shape, _ in layouts]


def unpack(skeleton: bytes | None, layouts: list[Layout], arrays: list[Array], wrap: Wrap) -> Any:
    if skeleton is None:
        return arrays[0]
    leaves = [restore(a, Kind(layout[2]), wrap) for a, layout in zip(arrays, layouts, strict=True)]
    return _Unpacker(skeleton, leaves).load()


def _padded(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def seal(x: object) -> tuple[Bytes, int]:
    """Copies a value into one buffer, and also gives where its arrays end there."""
    skeleton, layouts, arrays = pack(x)
    manifest = np.frombuffer(pickle.dumps((skeleton, layouts), 5), np.uint8)
    body, start = np.empty(sum(_padded(a.nbytes) for a in arrays) + len(manifest), np.uint8), 0
    for array in arrays:
        body[start : start + array.nbytes] = bytes_of(array)
        body[start + array.nbytes : start + _padded(array.nbytes)] = 0
        start += _padded(array.nbytes)
    body[start:] = manifest
    return body, start


def unseal(body: Bytes, manifest_start: int, wrap: Wrap) -> Any:
    skeleton, layouts = pickle.loads(body[manifest_start:].data)
    arrays, start = [], 0
    for dtype, shape, _ in layouts:
        arrays.append(np.ndarray(shape, dtype, body, start))
        start += _padded(arrays[-1].nbytes)
    return unpack(skeleton, layouts, arrays, wrap)


def _leaf(index: int) -> None:
    """Stands in a skeleton for an array. `_Unpacker` supplies the real function."""


class _Packer(pickle.Pickler):
    """Pickles a skeleton, and collects the arrays that it leaves out."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, 5)
        self.layouts: list[Layout] = []
        self.arrays: list[Array] = []

    def reducer_override(self, value: object) -> Any:
        kind = kind_of(value)
        if kind in ADAPTED_KINDS:
            if (reduction := adapter_of(kind).reduce(value)) is not None:
                return reduction
        elif kind not in (Kind.ARRAY, Kind.TENSOR):
            return NotImplemented
        array = contiguous(as_array(value, kind))
        self.layouts.append((dtype_code(array.dtype), array.shape, kind.value))
        self.arrays.append(array)
        return _leaf, (len(self.arrays) - 1,)


class _ArraylessPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is type:
            return NotImplemented
        # numpy's own way pickles the dtype, which takes ten times as long. A NaN keeps its bits.
        if kind in _EXACT_AS_ITEMS and value == value:
            return kind, (value.item(),)
        if kind_of(value) in ARRAY_KINDS:
            raise pickle.PicklingError
        return NotImplemented


class _Unpacker(pickle.Unpickler):
    def __init__(self, skeleton: bytes, leaves: list[object]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._leaves = leaves

    def find_class(self, module: str, name: str) -> object:
        if (module, name) == (__name__, _leaf.__name__):
            return self._leaves.__getitem__
        return super().find_class(module, name)


Refer = Callable[[object], int | None]
"""Gives a number to pickle in place of an object, or None to pickle the object."""


class ReferringPickler(pickle.Pickler):
    """The pickler of `dumps`. Mix it into another, such as cloudpickle's, to use that one."""

    refer: Refer | None = None

    def persistent_id(self, value: object) -> int | None:
        return self.refer(value) if self.refer else None


def dumps(
    value: object,
    refer: Refer | None = None,
    beside: list[Array] | None = None,
    pickler_class: type[ReferringPickler] = ReferringPickler,
) -> bytes:
    """Pickles a value with numbers for some objects. Its large buffers are added to `beside`."""

    def is_inline(buffer: pickle.PickleBuffer) -> bool:
        if beside is None or buffer.raw().nbytes <= _INLINE_BYTES:
            return True
        beside.append(np.frombuffer(buffer.raw(), np.uint8))
        return False

    pickler = pickler_class(stream := io.BytesIO(), 5, buffer_callback=is_inline)
    pickler.refer = refer
    pickler.dump(value)
    return stream.getvalue()


def loads(data: bytes, resolve: Callable[[int], object], beside: Sequence[Array] = ()) -> Any:
    """Undoes `dumps`. `resolve` gives the object for each number."""
    unpickler = _Resolver(io.BytesIO(data), buffers=[array.data for array in beside])
    unpickler.resolve = resolve
    return unpickler.load()


class _Resolver(pickle.Unpickler):
    resolve: Callable[[int], object]

    def persistent_load(self, number: int) -> object:
        return self.resolve(number)
