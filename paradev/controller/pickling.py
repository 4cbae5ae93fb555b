"""Users' values and functions, pickled for another process with references for tensors."""

from __future__ import annotations

import io
import marshal
import pickle
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np

from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array

_INLINE_BYTES = 16 << 10


def pickled(
    value: Any,
    what: str,
    refer: Callable[[Any], int | None] | None = None,
    arrays: list[Array] | None = None,
) -> bytes:
    """Functions and classes from a script or a notebook go by value.

    `refer` may give a number to send in place of an object. Large buffers are put in `arrays`.
    """

    def is_inline(buffer: pickle.PickleBuffer) -> bool:
        if arrays is None or buffer.raw().nbytes <= _INLINE_BYTES:
            return True
        arrays.append(np.frombuffer(buffer.raw(), np.uint8))
        return False

    stream = io.BytesIO()
    try:
        _Pickler(stream, is_inline, refer).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidArgumentError(f"{what} cannot be sent to another process: {error}") from error
    return stream.getvalue()


def unpickled(data: bytes, resolve: Callable[[int], Any], arrays: Sequence[Array] = ()) -> Any:
    return _Resolving(data, resolve, arrays).load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, is_inline: Any, refer: Any) -> None:
        super().__init__(stream, 5, is_inline)
        self._refer = refer

    def persistent_id(self, value: Any) -> Any:
        return self._refer and self._refer(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class _Resolving(pickle.Unpickler):
    def __init__(self, data: bytes, resolve: Callable[[int], Any], arrays: Sequence[Array]) -> None:
        super().__init__(io.BytesIO(data), buffers=[array.data for array in arrays])
        self._resolve = resolve

    def persistent_load(self, number: Any) -> Any:
        return self._resolve(number)
