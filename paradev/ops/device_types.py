"""The interface through which a plugin supplies the memory of another device type."""

from __future__ import annotations

import math
import numbers
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paradev.ops import journal
from paradev.ops.kernels import checked_device_type, register_kernel
from paradev.ops.registry import CPU
from paradev.status import AlreadyExistsError, FailedPreconditionError, InternalError
from paradev.values.arrays import Array
from paradev.values.leaves import contiguous

MAJOR, MINOR = 1, 0
_REQUIRED = ("allocate", "copy_to_device", "copy_to_host", "describe")
_OPTIONAL = ("start", "supports", "free")


class DeviceType:
    def __init__(self, name: str, version: tuple[int, int], hooks: dict[str, Any]) -> None:
        self.name, self.version, self.hooks = name, version, hooks
        self._is_started, self._starting = False, threading.Lock()

    def start(self, index: int) -> None:
        with self._starting:
            if not self._is_started and "start" in self.hooks:
                self.hooks["start"](index)
            self._is_started = True

    def supports(self, dtype: np.dtype[Any]) -> bool:
        return "supports" not in self.hooks or bool(self.hooks["supports"](dtype))

    def hold(self, value: Any) -> Any:
        """A buffer of an array. What the device cannot hold stays as it is."""
        if not isinstance(value, np.ndarray) or not self.supports(value.dtype):
            return value
        memory = self.hooks["allocate"](value.shape, value.dtype)
        buffer = Buffer(self, memory, value.shape, value.dtype)
        self.hooks["copy_to_device"](contiguous(value), memory)
        return buffer

    def adopt(self, memory: Any, op: str, known: Sequence[Any]) -> Buffer:
        """What a kernel gave. Memory that a `known` buffer has must not get a second owner."""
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
    """A value in a plugin's memory. It never changes."""

    __slots__ = ("__weakref__", "_copy_to_host", "dtype", "memory", "shape")

    def __init__(
        self, owner: DeviceType, memory: Any, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self.memory, self.shape, self.dtype = memory, shape, dtype
        self._copy_to_host: Callable[[Any, Array], object] = owner.hooks["copy_to_host"]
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
    return value.on_host() if type(value) is Buffer else value


def read_only(array: Array) -> Array:
    """For an array of a tensor. A view can be made writable for as long as its base is."""
    (array.base if isinstance(array.base, np.ndarray) else array).flags.writeable = False
    view = array.view()
    view.flags.writeable = False
    return view


registered: dict[str, DeviceType] = {}


def register_device(device_type: str, plugin: Any, *, version: tuple[int, int]) -> None:
    """Adds a device type on this rank. `plugin` is any object that has the hooks as attributes.

    `version` is that of the interface for which the plugin was written. This is (1, 0).
    """
    name = checked_device_type(device_type)
    is_pair = isinstance(version, tuple | list) and len(version) == 2
    if not (is_pair and all(isinstance(n, numbers.Integral) and int(n) >= 0 for n in version)):
        raise FailedPreconditionError(
            f"the plugin for {name} must declare a version such as ({MAJOR}, {MINOR}), not "
            f"{version!r:.80}"
        )
    if version[0] != MAJOR:
        raise FailedPreconditionError(
            f"the plugin for {name} was built for version {version[0]}.{version[1]} of the device "
            f"interface, and this paradev has {MAJOR}.{MINOR}. Upgrade the older of the two."
        )
    found = {hook: getattr(plugin, hook, None) for hook in (*_REQUIRED, *_OPTIONAL)}
    hooks = {hook: f for hook, f in found.items() if f is not None or hook in _REQUIRED}
    if missing := [hook for hook, function in hooks.items() if not callable(function)]:
        raise FailedPreconditionError(
            f"the plugin for {name} has no function for the hook {', '.join(missing)}"
        )
    if name == CPU or name in registered:
        raise AlreadyExistsError(f"there is already a device type {name}")
    registered[name] = DeviceType(name, (int(version[0]), int(version[1])), hooks)
    journal.record("device type", registered[name], lambda: registered.pop(name))
    for op in "copy", "stop_gradient", "custom_gradient":
        register_kernel(op, name, priority=-1)(_first_input)


def _first_input(x: Any, *others: Any) -> Any:
    """Values never change, so on any device these ops can share their input's memory."""
    return NotImplemented if type(x) in (int, float, complex) else x
