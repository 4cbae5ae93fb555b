"""Stand-ins for plain arrays, so that a derivative can follow what numpy does with them.

They are tensors of a device that has no ranks, and runs each op at once in this process.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from paradev.core.dispatch import Dispatcher, PerThread, active, array_of
from paradev.core.tensor import ParallelTensor, StandIn
from paradev.executor import packing
from paradev.ops.registry import Op
from paradev.ops.running import NUMPY_REFUSALS, refusal
from paradev.status import InvalidArgumentError


class _Here(Dispatcher):
    size = 1

    def __init__(self) -> None:
        super().__init__(self)
        self.thread = PerThread()

    def tensor(self, value: Any) -> Any:
        return self.convey(packing.TENSOR, value)

    def apply(self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
        for x in inputs:
            if isinstance(x, ParallelTensor) and x._context is not self:
                return x._context.apply(op, inputs, attrs)
        return super().apply(op, inputs, attrs)

    def run_eagerly(self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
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

    def run_for_all(self, op: Any, *arguments: Any) -> NoReturn:
        raise InvalidArgumentError(f"{op.name} needs a device. Pass it device.tensor(x).")

    run_collective = run_for_all  # type: ignore[assignment]

    def run_packing(self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
        return op.kernel(self, *inputs, **attrs)

    def copy_of(self, value: Any, dtype: Any = None) -> ParallelTensor:
        return StandIn(self, array_of(value, dtype))

    def reject(self, name: str, error: Exception) -> NoReturn:
        raise error from None

    def check_open(self) -> None:
        pass


here = _Here()


def as_tensor(value: Any) -> Any:
    if value is None or isinstance(value, ParallelTensor):
        return value
    return active.tracer.context.device.tensor(value) if active.tracer else here.copy_of(value)
