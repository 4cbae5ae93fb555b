"""What a derivative can follow: floating-point tensors, and stand-ins for plain arrays.

Stand-ins are tensors of a device that has no ranks, and runs each op at once in this process.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, TypeGuard

import numpy as np
from numpy.typing import DTypeLike

from paradev.core.dispatch import Dispatcher, PerThread, active, array_of, known_dtype
from paradev.core.tensor import ParallelTensor, StandIn
from paradev.executor import packing
from paradev.ops.derivatives import is_real
from paradev.ops.kernels import NUMPY_REFUSALS, Attrs, refusal
from paradev.ops.numpy_calls import NumpyCall, Result
from paradev.ops.registry import Op
from paradev.status import InvalidArgumentError
from paradev.values.nests import OpenNest


class _StandInDevice(Dispatcher):
    """This is the stand-ins' context, and their device too. It holds no state of its own."""

    def __init__(self) -> None:
        super().__init__(self)
        self.thread = PerThread()

    def tensor(self, value: object) -> object:
        return self.convey(packing.TENSOR, value)

    def apply(self, op: Op, inputs: Sequence[object], attrs: Attrs) -> object:
        for x in inputs:
            if isinstance(x, ParallelTensor) and x._context is not self:
                return x._context.apply(op, inputs, attrs)
        return super().apply(op, inputs, attrs)

    def run_eagerly(self, op: Op, inputs: Sequence[object], attrs: Attrs) -> object:
        if op.takes_context:
            raise InvalidArgumentError(f"{op.name} needs a device. Pass it device.tensor(x).")
        inputs = self.place_all(op, inputs)
        self.checked_dtypes(op, inputs, attrs)
        values = [x._readable() if isinstance(x, StandIn) else x for x in inputs]
        if not op.is_builtin:
            result = op.kernel(*values, **attrs)
            is_lone = op.output_count == 1
            return self.copy_of(result) if is_lone else tuple(map(self.copy_of, result or ()))
        try:
            return StandIn(self, np.asarray(op.kernel(*values, **attrs)))
        except NUMPY_REFUSALS as error:
            raise refusal(op, values, error) from None

    def run_numpy(self, call: NumpyCall, inputs: Sequence[ParallelTensor]) -> Result:
        result = call(*[x._wait() for x in inputs])
        return result.with_arrays([StandIn(self, array) for array in result.arrays])

    def run_for_all(self, op: Any, *arguments: object) -> NoReturn:
        raise InvalidArgumentError(f"{op.name} needs a device. Pass it device.tensor(x).")

    run_collective = run_for_all  # type: ignore[assignment]

    def copy_of(self, value: object, dtype: DTypeLike | None = None) -> ParallelTensor:
        return StandIn(self, array_of(value, dtype))

    def check_open(self) -> None:
        pass


_device = _StandInDevice()


def as_tensor(value: object) -> ParallelTensor | None:
    """Gives a stand-in for a plain value, or within a trace a tensor of the trace's device."""
    if value is None or isinstance(value, ParallelTensor):
        return value
    return active.tracer.context.device.tensor(value) if active.tracer else _device.copy_of(value)


def with_stand_ins(value: object) -> object:
    def replaced(x: object) -> object:
        return as_tensor(x) if isinstance(x, np.ndarray) and _is_inexact(x.dtype) else x

    return OpenNest(value).map(replaced)


def can_vary(x: object) -> TypeGuard[ParallelTensor]:
    """Says whether a derivative follows it. A complex tensor is followed only to be refused."""
    if not isinstance(x, ParallelTensor):
        return False
    dtype = known_dtype(x)
    return dtype is None or _is_inexact(dtype)


def _is_inexact(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and (dtype.kind in "fc" or is_real(dtype))


def leaves_of(value: object) -> list[object]:
    try:
        return OpenNest(value).leaves
    except InvalidArgumentError:  # What contains itself is no nest, and travels as an object.
        return []
