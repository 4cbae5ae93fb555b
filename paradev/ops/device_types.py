"""Device types other than the CPU, and the values that lie in their memory."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paradev.ops.definitions import Shape
from paradev.status import InternalError
from paradev.values.arrays import Array, DType
from paradev.values.leaves import contiguous


class DeviceType:
    """The hooks of a plugin, as `register_device` describes them.

    Any thread may use it. Its one lock is held while the `start` hook runs, so that a second device
    waits for that to end.
    """

    def __init__(
        self, name: str, version: tuple[int, int], hooks: dict[str, Callable[..., Any]]
    ) -> None:
        self.name, self.version, self.hooks = name, version, hooks
        self._is_started, self._starting = False, threading.Lock()

    def start(self, index: int) -> None:
        with self._starting:
            if not self._is_started and "start" in self.hooks:
                self.hooks["start"](index)
            self._is_started = True

    def supports(self, dtype: DType) -> bool:
        return "supports" not in self.hooks or bool(self.hooks["supports"](dtype))

    def hold(self, value: object) -> Any:
        """Copies an array to the device. What the device cannot hold stays as it is."""
        if not isinstance(value, np.ndarray) or not self.supports(value.dtype):
            return value
        memory = self.hooks["allocate"](value.shape, value.dtype)
        buffer = Buffer(self, memory, value.shape, value.dtype)
        self.hooks["copy_to_device"](contiguous(value), memory)
        return buffer

    def adopt(self, memory: object, op: str, known: Sequence[object]) -> Buffer:
        """Wraps what a kernel gave. Memory that a `known` buffer has gets no second owner."""
        for buffer in known:
            if type(buffer) is Buffer and buffer.memory is memory:
                return buffer
        try:
            shape, dtype = self.hooks["describe"](memory)
            return Buffer(self, memory, tuple(shape), np.dtype(dtype))
        except Exception as error:
            raise InternalError(
                f"the {self.name} kernel of {op} must return that device's memory: {memory!r:.200}"
            ) from error


class Buffer:
    """A value in a plugin's memory. It never changes, and frees that memory when it goes."""

    __slots__ = ("__weakref__", "_copy_to_host", "dtype", "memory", "shape")

    def __init__(self, owner: DeviceType, memory: object, shape: Shape, dtype: DType) -> None:
        self.memory, self.shape, self.dtype = memory, shape, dtype
        self._copy_to_host = owner.hooks["copy_to_host"]
        if "free" in owner.hooks:
            weakref.finalize(self, owner.hooks["free"], memory).atexit = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def on_host(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        self._copy_to_host(self.memory, array)
        return array


def on_host(value: Any) -> Any:
    """Copies a buffer to the host. Any other value stays as it is."""
    return value.on_host() if type(value) is Buffer else value


def read_only(array: Array) -> Array:
    """Gives a view of a tensor's array that cannot be written."""
    # A view can be made writable again for as long as its base is.
    (array.base if isinstance(array.base, np.ndarray) else array).flags.writeable = False
    view = array.view()
    view.flags.writeable = False
    return view


registered: dict[str, DeviceType] = {}
"""The device types of this process, by name."""
