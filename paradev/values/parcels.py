"""Any picklable value, with its arrays taken out so that they travel without being pickled."""

from __future__ import annotations

import io
import pickle
import sys
from typing import Any

import numpy as np

from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array, Bytes, bytes_of
from paradev.values.leaves import Kind, Wrap, as_array, contiguous, kind_of, restore, to_torch

Layout = tuple[Any, tuple[int, ...], int]
"""An array's dtype, shape and kind, in a form that is quick to pickle."""


_ALIGNMENT = 16
_NUMBERS = (np.inexact, np.integer, np.bool)
_ARRAY = Kind.ARRAY.value


def dtype_code(dtype: np.dtype[Any]) -> Any:
    """The same for equal dtypes, however they were made, and quick to pickle for numbers."""
    return dtype.str if issubclass(dtype.type, _NUMBERS) else dtype


def pack(value: Any) -> tuple[bytes | None, list[Layout], list[Array]]:
    """A skeleton, which is None for a lone array, and the arrays with their layouts."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return None, [(dtype_code(value.dtype), value.shape, _ARRAY)], [contiguous(value)]
    stream = io.BytesIO()
    packer = _Packer(stream)
    try:
        packer.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidArgumentError(f"the value cannot be pickled: {error}") from error
    return stream.getvalue(), packer.layouts, packer.arrays


def allocate(layouts: list[Layout]) -> list[Array]:
    return [np.empty(shape, dtype) for dtype, shape, _ in layouts]


def unpack(skeleton: bytes | None, layouts: list[Layout], arrays: list[Array], wrap: Wrap) -> Any:
    if skeleton is None:
        return arrays[0]
    leaves = [restore(a, Kind(layout[2]), wrap) for a, layout in zip(arrays, layouts, strict=True)]
    return _Unpacker(skeleton, leaves).load()


def _padded(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def seal(x: Any) -> tuple[Bytes, int]:
    """A copy of the value as it is now in one buffer, and where its arrays end there."""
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


def _leaf(index: int) -> Any:
    """Stands in a skeleton for an array. `_Unpacker` supplies the real function."""


def _staged(tensor: Any, device_type: str) -> Any:
    """On the receiver's own device of the sender's type, if it has one."""
    module = getattr(sys.modules["torch"], device_type, None)
    return tensor if module and not module.is_available() else tensor.to(device_type)


class _Packer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, 5)
        self.layouts: list[Layout] = []
        self.arrays: list[Array] = []

    def reducer_override(self, value: Any) -> Any:
        kind = kind_of(value)
        # A subclass, such as torch's Parameter, pickles itself around a plain tensor.
        is_plain_torch = kind is Kind.TORCH and type(value).__name__ == "Tensor"
        if kind not in (Kind.ARRAY, Kind.TENSOR) and not is_plain_torch:
            return NotImplemented
        array = contiguous(as_array(value, kind))
        if is_plain_torch and not value.is_cpu:
            return _staged, (to_torch(array), value.device.type)
        self.layouts.append((dtype_code(array.dtype), array.shape, kind.value))
        self.arrays.append(array)
        return _leaf, (len(self.arrays) - 1,)


class _Unpacker(pickle.Unpickler):
    def __init__(self, skeleton: bytes, leaves: list[Any]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._leaves = leaves

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _leaf.__name__):
            return self._leaves.__getitem__
        return super().find_class(module, name)
