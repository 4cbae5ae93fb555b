"""Users' values and functions, pickled for another process with references for tensors."""

from __future__ import annotations

import dataclasses
import functools
import marshal
import pickle
from types import CodeType
from typing import Any

import cloudpickle

from paradev.ops import kernels
from paradev.ops.kernels import KernelDef
from paradev.ops.registry import CPU, Kernel
from paradev.status import InvalidArgumentError
from paradev.values import parcels
from paradev.values.arrays import Array


def pickled(
    value: object,
    what: str,
    refer: parcels.Refer | None = None,
    arrays: list[Array] | None = None,
) -> bytes:
    """Pickles a value. Functions and classes from a script or a notebook go by value.

    `refer` may give a number to send in place of an object. Large buffers are put in `arrays`.
    """
    try:
        return parcels.dumps(value, refer, arrays, _Pickler)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidArgumentError(f"{what} cannot be sent to another process: {error}") from error


class _Pickler(parcels.ReferringPickler, cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class SentKernel:
    """A kernel that is unpickled only if it is called: a worker that has it uses its own."""

    def __init__(self, kernel: KernelDef) -> None:
        self._data: bytes | str
        try:
            self._data = pickled(kernel.function, f"the kernel {kernel}")
        except InvalidArgumentError as error:
            self._data = error.message

    @functools.cached_property
    def _function(self) -> Kernel:
        if isinstance(self._data, str):
            raise InvalidArgumentError(self._data)
        function: Kernel = pickle.loads(self._data)
        return function

    def __call__(self, /, *values: object, **attrs: object) -> object:
        return self._function(*values, **attrs)


def kernels_for(device_type: str) -> list[KernelDef]:
    """Lists the kernels that were registered in this process, in the form that workers get."""
    return [
        dataclasses.replace(kernel, function=SentKernel(kernel))
        for each in list(kernels.registered.values())
        for kernel in each
        if kernel.device_type in (CPU, device_type)
    ]
