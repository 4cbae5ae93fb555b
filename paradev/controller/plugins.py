"""Gives workers the kernels that were registered in the controller's process."""

from __future__ import annotations

import dataclasses
import functools
import pickle
from collections.abc import Callable
from typing import Any

from paradev.controller.pickling import pickled
from paradev.ops import kernels
from paradev.ops.kernels import KernelDef
from paradev.ops.registry import CPU
from paradev.status import InvalidArgumentError


class _Sent:
    """Unpickled only if it is called, since a worker that has the kernel uses its own."""

    def __init__(self, kernel: KernelDef) -> None:
        self._data: bytes | str
        try:
            self._data = pickled(kernel.function, f"the kernel {kernel}")
        except InvalidArgumentError as error:
            self._data = error.message

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        if isinstance(self._data, str):
            raise InvalidArgumentError(self._data)
        function: Callable[..., Any] = pickle.loads(self._data)
        return function

    def __call__(self, /, *values: Any, **attrs: Any) -> Any:
        return self._function(*values, **attrs)


def kernels_for(device_type: str) -> list[KernelDef]:
    return [
        dataclasses.replace(kernel, function=_Sent(kernel))
        for each in list(kernels.registered.values())
        for kernel in each
        if kernel.device_type in (CPU, device_type)
    ]
